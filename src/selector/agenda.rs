//! Which trial a study runs next, and whether it can pay for it.

use fastrand::Rng;

use super::contest::{Move, TRANSFER_BYTES_PER_SECOND};
use super::lane::{Lane, attention};
use super::proof::{self, Panel};
use super::record::Record;
use super::study::Study;
use super::verdict::Finding;
use super::{Context, prior};
use crate::kernel::DeviceKind;
use crate::message::{DeviceId, Standing, Step, Trial};

/// Jobs timed before the first trial, so that a problem which is met once costs nothing.
const SAMPLES_BEFORE_TRIALS: usize = 3;

/// Tuning seldom gains more than this, so a device that is further behind gets no trials.
const MOST_GAIN: f64 = 4.0;

/// A run shorter than this costs less than the trial around it, so a trial has several.
const SHORT: f64 = 250e-6;

/// The share of serving time that goes to audits, and the same again to reviews.
const UPKEEP: f64 = 0.002;

/// A winner must have agreed at its shape this often before its search counts as stopped.
const EARLY_AGREEMENTS: u32 = 2;

/// A candidate's runs on the job: in a proof, and at most in an audit, where they take about as
/// long as the reference's one. Their outputs are all kept, up to this many bytes.
const PROOF_REPEATS: usize = 2;
const MOST_AUDIT_REPEATS: usize = 8;
const MOST_KEPT_BYTES: usize = 32 << 20;

/// A trial's cost is foreseen from its kernels' best runs, so it may be this many times that.
const OVERRUN: f64 = 1.25;

/// Proofs that a first job may wait for.
const FIRST_PROOFS: usize = 4;

/// What pays for a trial, beside the budget as a whole.
#[derive(Clone, Copy, PartialEq)]
enum Purse {
    Search,
    Audits,
    Reviews,
}

/// The trial that a study is waiting for.
#[derive(Clone, Copy)]
pub(super) struct Pending {
    trial: u64,
    pub next: Move,
    purse: Purse,
}

#[derive(Default)]
pub(super) struct Agenda {
    pending: Option<Pending>,
    /// The trial that was on offer when a tuner came or went. If it had begun, it still counts.
    withdrawn: Option<Pending>,
    /// The seconds in the purses for audits and reviews.
    audits: f64,
    reviews: f64,
    /// Whether nothing is left to search or to settle.
    pub is_settled: bool,
    /// Callers that are tuning the problem.
    tuners: u32,
}

impl Agenda {
    pub fn is_tuning(&self) -> bool {
        self.tuners > 0
    }

    pub fn count_tuner(&mut self, begins: bool) {
        self.tuners = if begins { self.tuners + 1 } else { self.tuners.saturating_sub(1) };
        (self.withdrawn, self.is_settled) = (self.pending.take().or(self.withdrawn), false);
    }

    /// Gives up on the trial that is on offer, and looks at everything again.
    pub fn reopen(&mut self) {
        (self.pending, self.withdrawn, self.is_settled) = (None, None, false);
    }

    pub fn cancel(&mut self, trial: u64) {
        self.pending.take_if(|pending| pending.trial == trial);
    }

    /// A reference needs no audits, so what it serves does not pay for any.
    pub fn earn(&mut self, serving: f64, standing: &Standing, context: &Context) {
        let earned = serving * UPKEEP.min(context.settings.budget / 4.0);
        self.audits += if *standing == Standing::Reference { 0.0 } else { earned };
        self.reviews += if self.is_settled { earned } else { 0.0 };
    }

    pub fn conclude(&mut self, finding: &Finding) -> Option<Pending> {
        let is_it = |pending: &mut Pending| pending.trial == finding.trial;
        let pending = self.pending.take_if(is_it).or_else(|| self.withdrawn.take_if(is_it))?;
        match pending.purse {
            Purse::Search => {}
            Purse::Audits => self.audits -= finding.cost,
            Purse::Reviews => self.reviews -= finding.cost,
        }
        Some(pending)
    }
}

/// The seconds that a trial should take in all, and in its longest run.
#[derive(Clone, Copy)]
struct Cost {
    all: f64,
    longest: f64,
}

impl Study {
    /// The next trial, if one is due and can be paid for. `funds` is what a device may spend.
    pub fn next_trial(
        &mut self,
        id: u64,
        context: &Context,
        funds: impl Fn(DeviceId) -> f64,
        random: &mut Rng,
    ) -> Option<Trial> {
        let (unbudgeted, balance) = (self.agenda.is_tuning(), self.account.balance());
        let is_ready =
            self.samples >= if self.is_learned || unbudgeted { 1 } else { SAMPLES_BEFORE_TRIALS };
        self.agenda.is_settled |= self.problem().output_bytes() == 0;
        if !is_ready
            || self.agenda.pending.is_some()
            || self.problem().output_bytes() == 0
            || (balance <= 0.0 && !unbudgeted)
        {
            return None;
        }
        let (lane, next, purse) = self.next_move(context, random)?;
        let cost = self.cost(&self.lanes[lane], next, context)?;
        // So that learning is never over its budget by more than one run. Once it has had that
        // one, it also leaves room for the noise in what runs have cost and will cost.
        let reserve = if self.account.learning > 0.0 { self.lanes[lane].noise() } else { 0.0 };
        if !unbudgeted
            && balance.min(funds(DeviceId(lane))) <= OVERRUN * (cost.all - cost.longest) + reserve
        {
            return None;
        }
        let steps = self.steps(&self.lanes[lane], next, context, random).unwrap_or_default();
        let lane = &mut self.lanes[lane];
        if steps.is_empty() {
            lane.contest.unseedable = true;
            return None;
        }
        if purse == Purse::Reviews {
            lane.count_review();
        } else if lane.open_question(context.max_trial()).is_none() && matches!(next, Move::Time(_))
        {
            lane.count_second_look();
        }
        let upcoming = match unbudgeted {
            true => lane.look_ahead(self.subject.scene(context, lane.device), random),
            false => Vec::new(),
        };
        self.agenda.pending = Some(Pending { trial: id, next, purse });
        Some(Trial {
            id,
            problem: self.problem().clone(),
            steps,
            keep_outputs: !matches!(next, Move::Time(_)),
            unbudgeted,
            upcoming,
        })
    }

    /// Whether a proof on this lane should fit in `max_trial`. If not, no new variant there can win.
    pub fn can_prove(&self, lane: &Lane, context: &Context) -> bool {
        let candidate = lane.serving().and_then(Record::best_time).unwrap_or(lane.guess);
        let rounds = if proof::needs_full_size(self.problem()) { 2.0 } else { 1.0 };
        self.comparison(lane, candidate, 1, context)
            .is_some_and(|cost| rounds * cost.all <= context.max_trial())
    }

    /// The reference of another target, if this lane has one of its own to hold against it.
    pub fn other_reference<'a>(
        &'a self,
        lane: &Lane,
        context: &Context,
    ) -> Option<(&'a Lane, &'a Record)> {
        let target = |lane: &Lane| context.devices[lane.device.0].target;
        let mut others = self
            .lanes
            .iter()
            .filter(|other| target(other) != target(lane) && lane.reference().is_some());
        others.find_map(|other| Some((other, other.reference()?)))
    }

    /// See [`Context::first_proofs`].
    pub fn first_proofs(&self, context: &Context) -> Vec<Trial> {
        let (mut lanes, mut random) =
            (Vec::from_iter(&self.lanes), Rng::with_seed(context.settings.seed));
        lanes.sort_by(|a, b| a.guess.total_cmp(&b.guess));
        let is_constrained = context.constraints(self.problem()).next().is_some();
        let candidates = lanes.into_iter().filter(|_| is_constrained).flat_map(|lane| {
            let scene = self.subject.scene(context, lane.device);
            let records = Vec::from_iter(scene.kernels().filter_map(|kernel| {
                Some(scene.record(kernel, scene.first_variant(kernel).ok()?))
            }));
            records
                .into_iter()
                .filter(|record| !record.is_rejected())
                .map(move |record| (lane, record))
        });
        let prove = |(lane, record): (&Lane, Record)| {
            let (witness, reference) = self.witness(lane)?;
            let panel = Panel {
                runners: vec![(witness.device, &reference.kernel), (lane.device, &record.kernel)],
                devices: &context.devices,
            };
            let steps = panel.seeded(true, true, &mut random).ok()?;
            Some(Trial {
                id: 0,
                problem: self.problem().clone(),
                steps,
                keep_outputs: true,
                unbudgeted: true,
                upcoming: Vec::new(),
            })
        };
        candidates.filter_map(prove).take(FIRST_PROOFS).collect()
    }

    /// An audit that has been saved up for comes first. Then on each device come open questions,
    /// and then new variants. A look back at old ones is last.
    fn next_move(&mut self, context: &Context, random: &mut Rng) -> Option<(usize, Move, Purse)> {
        let longest = context.max_trial();
        let audit = self.active.and_then(|lane| Some((lane, self.audit(lane, context)?)));
        if let Some((lane, (next, cost, _))) = audit.filter(|_| !self.agenda.is_tuning())
            && cost.all <= self.agenda.audits
        {
            return Some((lane, next, Purse::Audits));
        }
        // A proof from another shape is put to the test here before anything else is.
        let early_audit = |least: u32| {
            audit
                .filter(|(_, (.., agreements))| *agreements < least)
                .map(|(lane, (next, ..))| (lane, next, Purse::Search))
        };
        if let Some(first) = early_audit(1) {
            return Some(first);
        }

        for index in 0..self.lanes.len() {
            self.lanes[index].contest.unprovable = !self.can_prove(&self.lanes[index], context);
        }
        let (searched, reviewed) = self.lanes_in_play(context);
        let mut follow_up = None;
        for index in searched {
            let (scene, lane) =
                (self.subject.scene(context, DeviceId(index)), &mut self.lanes[index]);
            let is_calm = lane.contest.settled
                && !lane.pace.slowed
                && lane.pace.probe().is_none()
                && lane.contest.owed.is_none()
                && !self.agenda.is_tuning();
            let next = match lane.open_question(longest) {
                Some(next @ Move::Time(_)) if is_calm => {
                    follow_up = follow_up.or(Some((index, next)));
                    continue;
                }
                None if lane.contest.settled => None,
                question => question
                    .or_else(|| {
                        lane.explore(scene, !self.agenda.is_tuning(), random).map(Move::Time)
                    })
                    .or_else(|| lane.open_question(longest))
                    .or_else(|| lane.second_look(longest)),
            };
            match next {
                Some(next) => return Some((index, next, Purse::Search)),
                None => (lane.contest.settled, lane.pace.slowed) = (true, false),
            }
        }
        if let Some(last) = early_audit(EARLY_AGREEMENTS) {
            return Some(last);
        }
        if !std::mem::replace(&mut self.agenda.is_settled, true) {
            self.agenda.audits = self.agenda.audits.min(0.0);
        }

        let review = || {
            let lane = *reviewed.get(
                self.lanes
                    .iter()
                    .map(|lane| lane.contest.reviews)
                    .sum::<usize>()
                    .checked_rem(reviewed.len())?,
            )?;
            let others = reviewed.iter().copied().filter(|&other| other != lane);
            [lane].into_iter().chain(others).find_map(|lane| {
                Some((lane, self.lanes[lane].review(self.active != Some(lane), longest)?))
            })
        };
        let (lane, next) = Some(())
            .filter(|()| self.agenda.reviews > 0.0 && !self.agenda.is_tuning())
            .and_then(|()| follow_up.or_else(review))?;
        // One sample of a device may have been a cold start, which its next run will not repeat.
        let cost = self.cost(&self.lanes[lane], next, context)?.all;
        let is_doubtful = self.lanes[lane].serving == Some(next.index())
            && self.lanes[lane].records[next.index()].samples.len() == 1;
        (is_doubtful || cost <= self.agenda.reviews).then_some((lane, next, Purse::Reviews))
    }

    /// The lanes worth a search, the most neglected first, and those worth a review.
    fn lanes_in_play(&self, context: &Context) -> (Vec<usize>, Vec<usize>) {
        let best = self
            .lanes
            .iter()
            .filter(|lane| lane.serving.is_some())
            .map(|lane| lane.outlook(context))
            .fold(f64::MAX, f64::min);
        let is_near = |index: usize, time: f64| {
            // A software GPU runs on the CPU's own cores, so it gets no benefit of the doubt.
            let gain = if context.devices[index].kind == DeviceKind::SoftwareGpu {
                1.0
            } else {
                MOST_GAIN
            };
            self.active == Some(index) || time / gain <= best
        };
        let is_allowed = |index: usize| {
            context
                .constraints(self.problem())
                .all(|rule| rule.allow_device(&context.devices[index]))
        };
        let rested = (0..self.lanes.len()).filter(|&index| {
            self.account.serving >= self.lanes[index].contest.rest_until && is_allowed(index)
        });
        // A device that measured far worse than it looks may only have had a cold start.
        let reviewed = Vec::from_iter(rested.filter(|&index| {
            let (lane, handicap) = (&self.lanes[index], prior::handicap(&context.devices[index]));
            is_near(index, lane.outlook(context).min(handicap * lane.guess))
        }));
        let mut searched = reviewed.clone();
        searched.retain(|&index| {
            let lane = &self.lanes[index];
            let has_proven_rival = lane.time() <= context.max_trial()
                && lane.rivals(context.max_trial()).any(|rival| lane.records[rival].is_trusted());
            is_near(index, lane.outlook(context)) && (!lane.contest.unprovable || has_proven_rival)
        });
        let attention = |index: usize| {
            attention(self.lanes[index].records.len(), self.lanes[index].time(), best)
        };
        searched.sort_by(|&a, &b| attention(a).total_cmp(&attention(b)));
        (searched, reviewed)
    }

    /// An audit of what serves on a lane, its cost, and how often that has agreed here so far.
    fn audit(&self, lane: usize, context: &Context) -> Option<(Move, Cost, u32)> {
        let lane = Some(&self.lanes[lane])
            .filter(|lane| self.account.serving >= lane.contest.rest_until)?;
        let index =
            lane.serving.filter(|&index| lane.records[index].standing == Standing::Proven)?;
        let cost = self
            .cost(lane, Move::Audit(index), context)
            .filter(|cost| cost.all <= context.max_trial())?;
        Some((Move::Audit(index), cost, lane.records[index].agreements))
    }

    fn cost(&self, lane: &Lane, next: Move, context: &Context) -> Option<Cost> {
        let record = &lane.records[next.index()];
        let (time, runs) =
            (record.best_time().unwrap_or(lane.time()), self.runs(lane, next, context));
        match next {
            Move::Time(_) => (time <= context.max_trial())
                .then_some(Cost { all: time * runs as f64, longest: time }),
            _ => self.comparison(lane, time, runs, context),
        }
    }

    fn comparison(&self, lane: &Lane, time: f64, runs: usize, context: &Context) -> Option<Cost> {
        let (witness, reference) = self.witness(lane)?;
        let reference = reference.best_time().unwrap_or(witness.time());
        let on_gpu =
            |lane: &Lane| usize::from(context.devices[lane.device.0].kind != DeviceKind::Cpu);
        let bytes = (runs * on_gpu(lane) + on_gpu(witness)) * self.problem().output_bytes();
        let all = reference + time * runs as f64 + bytes as f64 / TRANSFER_BYTES_PER_SECOND;
        Some(Cost { all, longest: reference.max(time) })
    }

    /// How often the candidate runs on the job.
    fn runs(&self, lane: &Lane, next: Move, context: &Context) -> usize {
        let record = &lane.records[next.index()];
        let time = record.best_time().unwrap_or(lane.time());
        let kept = (MOST_KEPT_BYTES / self.problem().output_bytes().max(1)).max(1);
        let runs = match next {
            // A software driver compiles again at the first dispatch.
            Move::Time(_) if record.time().is_none() => {
                1 + usize::from(
                    time < SHORT || context.devices[lane.device.0].kind == DeviceKind::SoftwareGpu,
                )
            }
            Move::Time(_) => {
                if time < SHORT {
                    4
                } else {
                    1
                }
            }
            Move::Prove(_) => PROOF_REPEATS.min(kept),
            Move::Audit(_) => {
                let reference = self
                    .witness(lane)
                    .and_then(|(_, reference)| reference.best_time())
                    .unwrap_or(time);
                ((reference.max(SHORT) / time) as usize).clamp(1, MOST_AUDIT_REPEATS.min(kept))
            }
            Move::Appeal(_) => 1,
        };
        runs.min((context.max_trial() / time / 2.0) as usize).max(1)
    }

    fn steps(
        &self,
        lane: &Lane,
        next: Move,
        context: &Context,
        random: &mut Rng,
    ) -> Option<Vec<Step>> {
        let (kernel, runs) = (&lane.records[next.index()].kernel, self.runs(lane, next, context));
        if let Move::Time(_) = next {
            return Some(vec![Step {
                device: lane.device,
                kernel: kernel.clone(),
                data: None,
                runs: runs as u32,
                witness: false,
            }]);
        }
        let second =
            self.other_reference(lane, context).filter(|_| matches!(next, Move::Appeal(_)));
        let references = second
            .into_iter()
            .chain([self.witness(lane)?])
            .map(|(lane, record)| (lane.device, &record.kernel));
        let panel = Panel {
            runners: references.chain([(lane.device, kernel)]).collect(),
            devices: &context.devices,
        };
        let mut steps = Vec::new();
        if !matches!(next, Move::Audit(_)) && !lane.contest.unseedable {
            let has_passed = self.subject.family.has_passed_battery(
                lane.device,
                kernel,
                context.trust(lane.device, &self.subject.all),
            );
            steps = panel.seeded(!has_passed, false, random).ok()?;
        }
        steps.extend(panel.on_the_job(runs));
        Some(steps)
    }

    /// The reference that a lane's candidates are proven against: its own, or else another's.
    fn witness<'a>(&'a self, lane: &'a Lane) -> Option<(&'a Lane, &'a Record)> {
        [lane].into_iter().chain(&self.lanes).find_map(|lane| Some((lane, lane.reference()?)))
    }
}
