//! One problem on one device: its candidates, and which of them serves.

use std::sync::Arc;

use fastrand::Rng;

use super::contest::Contest;
use super::drift::Pace;
use super::family::{self, Family, Sighting};
use super::record::Record;
use super::search::{Field, Search};
use super::{Context, prior};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Implementations, KernelDescriptor};
use crate::kernel::{DeviceKind, Point, Problem, Value};
use crate::message::{DeviceId, Standing};
use crate::profile::Saved;

/// Of the variants known from other shapes, this many are looked at. This many that may serve are
/// taken in, and this many that would need a proof.
const RECALLED: usize = 64;
const ADOPTED: usize = 12;
const ADOPTED_UNPROVEN: usize = 3;

/// For a new shape, a forecast counts as this many of its deviations faster than it is.
const OPTIMISM: f64 = 0.7;

/// A search ends once this many variants have followed its best. It is fewer where it began with
/// several winners from other shapes.
const PATIENCE: usize = 128;
const PATIENCE_WITH_NEIGHBOURS: usize = 32;
const SEVERAL: usize = 4;

/// What a lane is about.
#[derive(Clone, Copy)]
pub(super) struct Scene<'a> {
    pub context: &'a Context,
    pub problem: &'a Problem,
    pub all: &'a Implementations,
    pub family: &'a Family,
    /// See [`Context::trust`].
    pub trust: Fingerprint,
    pub device: DeviceId,
}

impl<'a> Scene<'a> {
    pub fn info(&self) -> &'a DeviceInfo {
        &self.context.devices[self.device.0]
    }

    /// The operation's kernels that are written for this device.
    pub fn kernels(&self) -> impl Iterator<Item = &'a KernelDescriptor> {
        self.all.kernels.values().filter(|kernel| kernel.template().target() == self.info().target)
    }

    pub fn objection_to_kernel(&self, kernel: &KernelDescriptor) -> Option<String> {
        self.context
            .constraints(self.problem)
            .find_map(|rule| rule.object_to_kernel(kernel, self.info()))
    }

    pub fn objection(&self, kernel: &KernelDescriptor, variant: &ComputeKernel) -> Option<String> {
        let to_variant = || {
            self.context
                .constraints(self.problem)
                .find_map(|rule| rule.object_to_variant(kernel, variant))
        };
        self.objection_to_kernel(kernel).or_else(to_variant)
    }

    /// A kernel's pinned variant, or else its default one.
    pub fn first_variant(&self, kernel: &KernelDescriptor) -> crate::Result<ComputeKernel> {
        let pinned = self.context.constraints(self.problem).find_map(|rule| rule.pinned(kernel));
        kernel.template().at(pinned.unwrap_or(Ok(Point::DEFAULT))?, self.problem, self.info())
    }

    /// A variant with the standing that quarantines, proofs and constraints give it here.
    pub fn record(&self, kernel: &KernelDescriptor, variant: ComputeKernel) -> Record {
        let mut record = Record {
            objection: self.objection(kernel, &variant),
            ..Record::new(variant, Standing::Unproven)
        };
        let is_covered = self.cover(&mut record);
        record.standing = match self.context.evidence(self.device, record.identity, self.all) {
            Some(evidence) => Standing::Rejected(evidence.why),
            None if kernel.is_reference() && record.kernel.point == Point::DEFAULT => {
                Standing::Reference
            }
            None if is_covered => Standing::Proven,
            // Once may have been chance.
            None if self.deaths(record.identity) >= 2 => {
                Standing::Rejected("the process has died twice during its trials".into())
            }
            None => Standing::Unproven,
        };
        record
    }

    /// Brings a record up to date with its proofs, and returns whether they let it serve here.
    pub fn cover(&self, record: &mut Record) -> bool {
        let cover = self.family.cover(self.device, &record.kernel, self.trust);
        record.agreements = record.agreements.max(cover.on_a_job.into());
        let is_any_shape =
            record.kernel.template().any_shape() && !self.context.settings.is_strict();
        record.has_passed_small = if is_any_shape { cover.long } else { cover.small };
        record.is_outdated = cover.is_outdated;
        cover.in_full || (cover.long && is_any_shape)
    }

    fn deaths(&self, identity: Fingerprint) -> u32 {
        let device = self.context.profile.device(self.info());
        device.and_then(|entry| entry.deaths.get(&identity).copied()).unwrap_or(0)
    }

    /// A variant from another shape or another process, if it is unchanged and meant for this one.
    fn recall<'v>(
        &self,
        name: &str,
        values: impl Iterator<Item = (&'v str, &'v Value)>,
        identity: Fingerprint,
    ) -> Option<Record> {
        let kernel = self
            .all
            .kernels
            .get(name)
            .filter(|kernel| kernel.template().target() == self.info().target)?;
        let variant = kernel
            .template()
            .at(kernel.template().space.point_of(values)?, self.problem, self.info())
            .ok()?;
        Some(self.record(kernel, variant)).filter(|record| record.identity == identity)
    }
}

pub(super) struct Lane {
    pub device: DeviceId,
    pub records: Vec<Record>,
    pub serving: Option<usize>,
    /// What `frozen` mode would serve with.
    pub baseline: Option<usize>,
    /// The roofline's seconds.
    pub guess: f64,
    pub contest: Contest,
    pub pace: Pace,
    /// Made when the first is needed, since most problems are met too seldom for any.
    searches: Option<Vec<Search>>,
    patience: usize,
}

impl Lane {
    pub fn new(scene: Scene<'_>, known: &[Saved]) -> Self {
        let mut lane = Self {
            device: scene.device,
            records: Vec::new(),
            serving: None,
            baseline: None,
            guess: prior::guess(scene.problem, scene.info()),
            contest: Contest::default(),
            pace: Pace::default(),
            searches: None,
            patience: PATIENCE,
        };
        for kernel in scene
            .all
            .references
            .iter()
            .filter(|kernel| kernel.template().target() == scene.info().target)
        {
            let default = kernel.template().at(Point::DEFAULT, scene.problem, scene.info());
            lane.records.extend(default.map(|variant| scene.record(kernel, variant)));
        }
        let winner = lane.restore(scene, known);
        lane.adopt(scene);
        if known.is_empty() {
            // With `any_shape`, an outdated proof would have covered this shape too.
            let is_general =
                |record: &Record| record.is_due_upgrade() && record.kernel.template().any_shape();
            let has_proven = lane.records.iter().any(|record| record.standing == Standing::Proven);
            lane.contest.outdated =
                lane.records.iter().position(is_general).filter(|_| !has_proven);
        }
        let [greedy, hopeful] = lane.foresee(scene, winner.is_some());
        lane.serving = winner.or(if scene.context.may_explore() { hopeful } else { greedy });
        let reference = lane
            .records
            .iter()
            .position(|record| record.standing == Standing::Reference && record.may_serve());
        lane.resume_sitting();
        lane.baseline = winner.or(reference.filter(|_| !scene.family.inherited)).or(greedy);
        lane
    }

    /// Takes in saved candidates, and returns the one that served.
    fn restore(&mut self, scene: Scene<'_>, known: &[Saved]) -> Option<usize> {
        let mut winners = Vec::new();
        for saved in known {
            let Some(index) = self.find(saved.identity).or_else(|| {
                Some(self.push(scene.recall(&saved.kernel, saved.values(), saved.identity)?))
            }) else {
                continue;
            };
            let record = &mut self.records[index];
            saved.seconds().for_each(|time| record.samples.add(time));
            if let Some(why) =
                saved.failure.clone().filter(|_| record.standing != Standing::Reference)
            {
                record.fail(why);
            }
            let is_able = record.may_serve() || record.is_due_upgrade();
            winners.extend(Some(index).filter(|_| saved.serving && is_able));
        }
        // Processes that share a profile may each have left a winner of their own.
        winners.sort_by(|&a, &b| self.records[a].rank().total_cmp(&self.records[b].rank()));
        self.contest.outdated =
            winners.first().copied().filter(|&index| !self.records[index].may_serve());
        winners.into_iter().find(|&index| self.records[index].may_serve())
    }

    /// Takes in the variants that serve the nearest shapes.
    pub fn adopt(&mut self, scene: Scene<'_>) {
        let (mut proven, mut unproven) = (0, 0);
        for name in scene.family.variants(self.device, scene.problem).iter().take(RECALLED) {
            if proven == ADOPTED {
                break;
            }
            if let Some(index) = self.find(name.identity) {
                proven += usize::from(self.records[index].may_serve());
                continue;
            }
            let values = name.parameters.iter().map(|(name, value)| (name.as_str(), value));
            let Some(record) = scene
                .recall(&name.kernel, values, name.identity)
                .filter(|record| !record.is_rejected())
            else {
                continue;
            };
            *if record.may_serve() { &mut proven } else { &mut unproven } += 1;
            if record.may_serve() || unproven <= ADOPTED_UNPROVEN {
                self.records.push(record);
            }
        }
        if proven + unproven > SEVERAL
            && self.records.iter().filter(|record| record.time().is_none()).count() >= SEVERAL
        {
            self.patience = PATIENCE_WITH_NEIGHBOURS;
        }
    }

    /// Predicts each candidate. Of those that may serve, returns the one that looks fastest, and the
    /// one that might be.
    fn foresee(&mut self, scene: Scene<'_>, is_known: bool) -> [Option<usize>; 2] {
        let able = Vec::from_iter(
            (0..self.records.len()).filter(|&index| !self.records[index].is_rejected()),
        );
        let identities = Vec::from_iter(able.iter().map(|&index| self.records[index].identity));
        let forecasts = if is_known {
            Vec::new()
        } else {
            scene.family.forecast(self.device, scene.problem, &identities)
        };
        for (&index, forecast) in able.iter().zip(&forecasts) {
            self.records[index].predicted =
                Some(self.guess * forecast.mean.clamp(-20.0, 20.0).exp());
        }
        [0.0, OPTIMISM].map(|optimism| {
            let hope = |at: usize| {
                let (record, deviation) = (
                    &self.records[able[at]],
                    forecasts.get(at).map_or(0.0, |forecast| forecast.deviation),
                );
                record
                    .time()
                    .or(record.predicted.map(|time| time / (optimism * deviation).exp()))
                    .unwrap_or(f64::MAX)
            };
            let trusted = (0..able.len()).filter(|&at| self.records[able[at]].may_serve());
            trusted.min_by(|&a, &b| hope(a).total_cmp(&hope(b))).map(|at| able[at])
        })
    }

    /// Whether it may yet try new variants.
    pub fn is_searching(&self) -> bool {
        self.searches.as_ref().is_none_or(|searches| searches.iter().any(|search| !search.finished))
    }

    pub fn find(&self, identity: Fingerprint) -> Option<usize> {
        self.records.iter().position(|record| record.identity == identity)
    }

    pub fn push(&mut self, record: Record) -> usize {
        self.records.push(record);
        self.records.len() - 1
    }

    pub fn serving(&self) -> Option<&Record> {
        self.serving.map(|index| &self.records[index])
    }

    pub fn reference(&self) -> Option<&Record> {
        self.records.iter().find(|record| record.standing == Standing::Reference)
    }

    /// A faster kernel that would serve here if it had `any_shape`.
    pub fn held_back(&self, context: &Context) -> Option<&Record> {
        /// A lead that is worth an author's attention.
        const LEAD: f64 = 1.1;

        let time = self.serving()?.expected().filter(|_| !context.settings.is_strict())?;
        self.records.iter().find(|record| {
            record.standing == Standing::Unproven
                && record.objection.is_none()
                && record.has_passed_small
                && !record.kernel.template().any_shape()
                && record.expected().is_some_and(|own| LEAD * own < time)
        })
    }

    /// A job's seconds here, measured if they can be.
    pub fn time(&self) -> f64 {
        self.serving().and_then(Record::expected).unwrap_or(self.guess)
    }

    /// The time by which it is ranked among the devices.
    pub fn outlook(&self, context: &Context) -> f64 {
        let measured = self.serving().and_then(Record::time);
        measured.unwrap_or_else(|| self.time() * prior::handicap(&context.devices[self.device.0]))
    }

    pub fn serve_with(&mut self, index: Option<usize>) {
        self.pace.hand_over(
            self.serving,
            index,
            index.and_then(|index| self.records[index].time()),
        );
        let scatter = self.serving().and_then(Record::deviation);
        index.into_iter().for_each(|index| self.records[index].scatter = scatter);
        (self.serving, self.contest.sitting) = (index, None);
    }

    /// Where the serving candidate no longer may, the best that does takes over.
    pub fn replace_if_rejected(&mut self) {
        if self.serving().is_some_and(Record::is_rejected) {
            let time = |index: usize| self.records[index].expected().unwrap_or(f64::MAX);
            let able = (0..self.records.len()).filter(|&index| self.records[index].may_serve());
            self.serve_with(able.min_by(|&a, &b| time(a).total_cmp(&time(b))));
        }
    }

    /// Tells the family of a candidate's time here.
    pub fn teach(&self, scene: Scene<'_>, index: usize) {
        let record = &self.records[index];
        if let Some(time) = record.time().filter(|_| !record.is_rejected()) {
            let sighting = Sighting::new(
                &scene.problem.extents(),
                time / self.guess,
                self.serving == Some(index),
            );
            scene.family.observe(
                self.device,
                record.identity,
                &record.kernel,
                record.is_trusted(),
                sighting,
            );
        }
    }

    /// Adds a variant that has not been tried, from the template that deserves one most.
    pub fn explore(&mut self, scene: Scene<'_>, thrifty: bool, random: &mut Rng) -> Option<usize> {
        let time = self.time();
        let stuck = Vec::from_iter(
            scene.kernels().map(KernelDescriptor::name).filter(|it| self.is_stuck(it)),
        );
        let searches = self.searches.get_or_insert_with(|| open_searches(scene));
        loop {
            let attention = |search: &Search| {
                let tried = search.tried(&self.records);
                attention(
                    tried.len(),
                    tried
                        .iter()
                        .filter_map(|record| record.time())
                        .reduce(f64::min)
                        .unwrap_or(time),
                    time,
                )
            };
            let open = searches
                .iter_mut()
                .filter(|search| !search.finished && !stuck.contains(&search.template.name()))
                .map(|search| (attention(search), search));
            let (_, search) = open.min_by(|a, b| a.0.total_cmp(&b.0))?;
            let kernel = &scene.all.kernels[search.template.name()];
            let admit = |point| {
                let variant = kernel.template().at(point, scene.problem, scene.info()).ok()?;
                scene.objection(kernel, &variant).is_none().then_some(variant)
            };
            let field = Field { listed: scene.context.listed.as_ref(), admit: &admit, thrifty };
            let is_open = !search.is_spent(&self.records, self.patience);
            match is_open.then(|| search.propose(&self.records, &field, random)).flatten() {
                None => search.finished = true,
                Some(variant) => {
                    self.records.push(scene.record(kernel, variant));
                    if self.records.last().is_some_and(|record| !record.is_rejected()) {
                        return Some(self.records.len() - 1);
                    }
                }
            }
        }
    }

    /// Keeps a variant waiting for each thread that can compile, and returns those. On a GPU, a
    /// search with no budget would otherwise spend nearly all of its time waiting for one compile.
    pub fn look_ahead(&mut self, scene: Scene<'_>, random: &mut Rng) -> Vec<Arc<ComputeKernel>> {
        let is_compiled = scene.info().kind != DeviceKind::Cpu;
        let wanted = if is_compiled { scene.context.tuning_threads - 1 } else { 0 };
        let is_untried = |record: &&Record| {
            record.time().is_none()
                && !record.is_rejected()
                && record.may_fit(scene.context.max_trial())
        };
        while self.records.iter().filter(is_untried).count() < wanted
            && self.explore(scene, false, random).is_some()
        {}
        let untried = self.records.iter().filter(is_untried).take(wanted);
        // A death counts against all that are being compiled, so none may get its second that way.
        let innocent = untried.filter(|record| scene.deaths(record.identity) == 0);
        innocent.map(|record| record.kernel.clone()).collect()
    }

    /// Each candidate of which something is known.
    pub fn save(&self) -> Vec<Saved> {
        let known = self
            .records
            .iter()
            .enumerate()
            .filter(|(_, record)| record.failure.is_some() || record.time().is_some());
        // A winner stays one while it waits for its new proof.
        let waiting = self.contest.outdated.filter(|&index| self.records[index].is_due_upgrade());
        known.map(|(index, record)| record.save(waiting.or(self.serving) == Some(index))).collect()
    }
}

/// A search for each kernel that is allowed. It opens with what won on each device in the profile,
/// at the nearest shape: a hint, and no more. On this device, that is what won before an edit.
fn open_searches(scene: Scene<'_>) -> Vec<Search> {
    let extents = scene.problem.extents();
    let families = scene
        .context
        .profile
        .all_devices(scene.info())
        .filter_map(|entry| entry.families.get(&scene.family.name));
    let nearest = families.filter_map(|entry| {
        entry.shapes.values().min_by(|a, b| {
            family::distance(&a.extents, &extents)
                .total_cmp(&family::distance(&b.extents, &extents))
        })
    });
    let hints =
        Vec::from_iter(nearest.flat_map(|shape| &shape.candidates).filter(|saved| saved.serving));
    let open = |kernel: &KernelDescriptor| {
        let mut search = Search::new(Arc::clone(kernel.template()));
        let own = hints.iter().filter(|saved| saved.kernel == kernel.name());
        own.filter_map(|saved| kernel.template().space.point_of(saved.values()))
            .for_each(|point| search.open_with(point));
        search
    };
    let is_pinned = scene.context.is_pinned(scene.problem);
    scene
        .kernels()
        .filter(|kernel| !is_pinned && scene.objection_to_kernel(kernel).is_none())
        .map(open)
        .collect()
}

/// How much a template or a device has been looked at, for what it has shown. The one with the
/// least is next, so one that is twice as slow as the best gets a quarter of the trials.
pub(super) fn attention(trials: usize, time: f64, best: f64) -> f64 {
    trials as f64 * (time / best).powi(2)
}
