//! One problem across all devices: what its jobs and its trials have shown.

use std::sync::Arc;

use super::agenda::{Agenda, Pending};
use super::budget::{self, Account};
use super::contest::{self, Move};
use super::family::Family;
use super::lane::{Lane, Scene};
use super::record::Record;
use super::samples::SPIKE;
use super::verdict::Finding;
use super::{Context, prior};
use crate::kernel::{ComputeKernel, DeviceKind, Fingerprint, Implementations, Problem};
use crate::message::{DeviceId, Sample, Sponsor, Standing};
use crate::profile::{Profile, Saved, ShapeEntry};
use crate::proof::Verdict;

/// After a trial that showed nothing, jobs serve this many times its cost before the next.
const REST: f64 = 400.0;

/// The serving candidate's time goes to the family when it has this many samples.
const TAUGHT_AT: [usize; 3] = [1, 4, 16];

/// What the lanes of one study are all about.
pub(super) struct Subject {
    pub problem: Problem,
    pub all: Arc<Implementations>,
    pub family: Arc<Family>,
}

impl Subject {
    pub fn scene<'a>(&'a self, context: &'a Context, device: DeviceId) -> Scene<'a> {
        Scene {
            context,
            problem: &self.problem,
            all: &self.all,
            family: &self.family,
            trust: context.trust(device, &self.all),
            device,
        }
    }

    fn saved<'a>(&self, context: &'a Context, device: DeviceId) -> Option<&'a ShapeEntry> {
        context.profile.device(&context.devices[device.0])?.shape(&self.family.name, &self.problem)
    }
}

pub(super) struct Study {
    pub subject: Subject,
    pub lanes: Vec<Lane>,
    pub account: Account,
    pub agenda: Agenda,
    /// The lane that served the latest job.
    pub active: Option<usize>,
    /// Its jobs that were timed, with those that near problems have lent it.
    pub samples: usize,
    /// Whether it has had a trial, or is known from an earlier process.
    pub is_learned: bool,
}

impl Study {
    pub fn new(problem: Problem, all: &Arc<Implementations>, context: &Context) -> Self {
        let subject = Subject { family: context.family(&problem), problem, all: all.clone() };
        let devices = || (0..context.devices.len()).map(DeviceId);
        let saved = Vec::from_iter(devices().map(|device| subject.saved(context, device)));
        let lane = |(device, saved): (_, &Option<&ShapeEntry>)| {
            Lane::new(subject.scene(context, device), saved.map_or(&[], |entry| &entry.candidates))
        };
        let latest = saved.iter().flatten().max_by_key(|entry| entry.updated);
        let carried = latest.map_or(0.0, |entry| entry.balance.min(context.max_trial()));
        Self {
            lanes: devices().zip(&saved).map(lane).collect(),
            account: Account { earned: carried, ..Account::default() },
            agenda: Agenda::default(),
            active: None,
            samples: 0,
            is_learned: latest.is_some(),
            subject,
        }
    }

    pub fn problem(&self) -> &Problem {
        &self.subject.problem
    }

    /// Goes on with other kernels. What it knows of a candidate holds while that is unchanged.
    pub fn revise(&mut self, all: &Arc<Implementations>, context: &Context) {
        let same_references =
            std::mem::replace(&mut self.subject.all, all.clone()).trust == all.trust;
        for lane in &mut self.lanes {
            let (scene, mut known) = (self.subject.scene(context, lane.device), lane.save());
            let saved = self
                .subject
                .saved(context, lane.device)
                .into_iter()
                .flat_map(|entry| &entry.candidates);
            known.extend(Vec::<Saved>::from_iter(
                saved.filter(|entry| lane.find(entry.identity).is_none()).cloned(),
            ));

            let mut earlier = std::mem::replace(lane, Lane::new(scene, &known));
            lane.baseline = earlier
                .baseline
                .and_then(|index| lane.find(earlier.records[index].identity))
                .or(lane.baseline);
            // A proven kernel that has been edited serves on until its new version beats it.
            let may_stay = |record: &Record| {
                let edited = all.kernels.get(record.kernel.template().name());
                let is_current = same_references
                    && record.standing == Standing::Proven
                    && lane.find(record.identity).is_none();
                is_current
                    && edited.is_some_and(|edited| {
                        edited.tolerates(&record.kernel, scene.info())
                            && scene.objection(edited, &record.kernel).is_none()
                    })
            };
            if let Some(incumbent) =
                earlier.serving.map(|index| earlier.records.swap_remove(index)).filter(may_stay)
            {
                lane.serving = Some(lane.push(incumbent));
            }
        }
        self.agenda.reopen();
    }

    /// Books a job, which may be a near problem's. Returns the time that it stands for, and the
    /// time that learning saved.
    pub fn sample(&mut self, sample: &Sample, context: &Context) -> Account {
        let seconds =
            self.as_if_own(sample.time.as_secs_f64(), sample.device, &sample.kernel, context);
        let lane = &mut self.lanes[sample.device.0];
        let served = |record: &Record| record.kernel.fingerprint == sample.kernel.fingerprint;
        let Some(index) = lane.records.iter().position(served).filter(|_| seconds > 0.0) else {
            return Account::default();
        };
        let record = &mut lane.records[index];
        lane.contest.has_spikes |= record.time().is_some_and(|time| seconds > SPIKE * time);
        record.add(seconds);
        (self.active, self.samples) = (Some(sample.device.0), self.samples + 1);

        let count = record.samples.len();
        if !context.is_frozen() {
            lane.follow_pace(context.max_trial());
            if TAUGHT_AT.contains(&count) {
                lane.teach(self.subject.scene(context, sample.device), index);
            }
        }
        if TAUGHT_AT.contains(&count) {
            self.temper_guesses(sample.device, context);
        }
        if self.agenda.is_tuning() {
            return Account::default();
        }
        let booked = self.value(sample.device, index, f64::from(sample.jobs), context);
        let lane = &self.lanes[sample.device.0];
        self.account += booked;
        self.agenda.earn(booked.serving, &lane.records[index].standing, context);
        booked
    }

    /// Lowers the guesses for other devices, if one has shown that the work is far less than it looks.
    fn temper_guesses(&mut self, timed: DeviceId, context: &Context) {
        let share = prior::share_of_work(self.lanes[timed.0].time() / self.lanes[timed.0].guess);
        for (lane, info) in self.lanes.iter_mut().zip(&context.devices).filter(|_| share < 1.0) {
            let guess = prior::guess_for_share(&self.subject.problem, info, share);
            let serving = lane.serving.map(|index| &mut lane.records[index]);
            if let Some(record) = serving.filter(|record| record.time().is_none()) {
                record.predicted = Some(record.predicted.map_or(guess, |time| time.min(guess)));
            }
        }
    }

    /// What some jobs that one record served are worth. It goes by the typical time and not by a
    /// sample, since one spike must not be multiplied by the untimed jobs.
    fn value(&self, device: DeviceId, index: usize, jobs: f64, context: &Context) -> Account {
        let served = &self.lanes[device.0].records[index];
        let baselines = self.lanes.iter().filter_map(|lane| {
            let record = &lane.records[lane.baseline?];
            Some((record.expected()?, record))
        });
        let baseline = baselines
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .filter(|_| self.lanes[device.0].baseline != Some(index));
        let time = served.time().unwrap_or(0.0);
        let saved = baseline.map_or(0.0, |(baseline, _)| baseline - time);
        let surely_saved = baseline.map_or(0.0, |(baseline, record)| {
            // A forecast past the limit is no measure of how far past it is.
            let is_forecast = record.time().is_none() && record.forecast.is_some();
            let baseline = if is_forecast { baseline.min(context.max_trial()) } else { baseline };
            (baseline * contest::discount(served, Some(record)) - time).max(saved.min(0.0))
        });
        let earned = budget::earnings(
            context.settings.budget,
            time * contest::discount(served, None),
            surely_saved,
        );
        Account { serving: time * jobs, saved: saved * jobs, earned: earned * jobs, learning: 0.0 }
    }

    /// Books a trial, if it is the one that this study waits for.
    pub fn conclude(&mut self, finding: &Finding, context: &Context) {
        let Some(Pending { next, is_partial, .. }) = self.agenda.conclude(finding) else { return };
        self.is_learned = true;
        self.account.learning +=
            if finding.sponsor == Sponsor::Budget { finding.cost } else { 0.0 };
        let times = Vec::from_iter(
            finding
                .times
                .iter()
                .map(|&time| self.as_if_own(time, finding.device, &finding.candidate, context)),
        );
        self.book_reference(finding, context);
        let (scene, index) = (self.subject.scene(context, finding.device), next.index());
        let lane = &mut self.lanes[finding.device.0];
        let (usual, was_serving) = (lane.time(), lane.serving);
        lane.contest.owed.take_if(|owed| Move::Time(*owed) == next);
        match (&mut lane.contest.compiled, next) {
            // A proof has shaders of its own to compile.
            (Some((latest, seconds)), Move::Prove(_)) if *latest == index => {
                *seconds = (*seconds + finding.cost).min(context.max_trial())
            }
            (Some((latest, _)), _) if *latest == index => {}
            (compiled, _) if scene.info().kind == DeviceKind::SoftwareGpu => {
                let is_first = lane.records[index].samples.len() == 0;
                *compiled = is_first.then_some((index, finding.cold_start));
            }
            _ => {}
        }
        let record = &mut lane.records[index];

        match (&finding.verdict, next) {
            (&Verdict::Forecast(seconds), _) => {
                let seconds = seconds.unwrap_or(usual);
                record.forecast = Some(seconds);
                if seconds > context.max_trial() {
                    record.predicted = record.forecast;
                }
                return;
            }
            (Verdict::Agreed(passed), _) => {
                scene.family.prove(lane.device, &record.kernel, scene.trust, passed);
                record.agreements += u32::from(passed.job.is_some());
                if scene.cover(record) && record.standing == Standing::Unproven {
                    record.standing = Standing::Proven;
                }
            }
            (Verdict::Wrong(why), _) => record.standing = Standing::Rejected(why.clone()),
            (Verdict::Failed(why), _) if record.standing != Standing::Reference => {
                record.fail(why.clone())
            }
            (Verdict::Unseedable, _) => scene.family.set_unseedable(),
            // A job of zeros is as much of an audit as that job can be.
            (_, Move::Audit(_)) => record.agreements += 1,
            _ => {}
        }
        let record = &lane.records[index];
        let is_unsettled = !record.is_rejected()
            && match next {
                Move::Prove(_) => !record.is_trusted(),
                _ => times.is_empty(),
            };
        let is_stuck = is_unsettled && is_partial && matches!(finding.verdict, Verdict::Agreed(_));
        if is_stuck {
            lane.contest.stuck.push(record.kernel.template().name().into());
            lane.contest.unprovable = true;
        } else if is_unsettled && finding.verdict != Verdict::Unseedable {
            lane.contest.rest_until = self.account.serving + finding.cost.max(lane.time()) * REST;
        }
        // An audit's runs come in a burst, unlike the jobs that the serving time is about.
        if !matches!(next, Move::Audit(_)) {
            lane.book_trial(index, &times);
        }
        if lane
            .contest
            .outdated
            .take_if(|due| *due == index && (is_stuck || !is_unsettled))
            .is_some()
            && lane.records[index].may_serve()
        {
            lane.serve_with(Some(index));
            lane.baseline = Some(index);
        }
        lane.replace_if_rejected();
        [Some(index), was_serving.filter(|&was| lane.serving != Some(was))]
            .into_iter()
            .flatten()
            .for_each(|index| lane.teach(scene, index));
    }

    /// Keeps the time of a reference that has run only in a comparison, for the next one's cost.
    fn book_reference(&mut self, finding: &Finding, context: &Context) {
        let Some((witness, _)) = self.witness(&self.lanes[finding.device.0]) else { return };
        let (device, index) = (witness.device, finding.witness.and_then(|it| witness.find(it)));
        if let Some((index, time)) = index.zip(finding.reference_time) {
            let time = self.as_if_own(time, device, &finding.candidate, context);
            let record = &mut self.lanes[device.0].records[index];
            if record.time().is_none() {
                record.add(time);
            }
        }
    }

    /// Takes a variant that was found wrong out of a lane. Returns whether it had it.
    pub fn bar(&mut self, device: DeviceId, identity: Fingerprint, why: &str) -> bool {
        let lane = &mut self.lanes[device.0];
        let Some(index) = lane.find(identity) else { return false };
        lane.records[index].standing = Standing::Rejected(why.into());
        lane.replace_if_rejected();
        true
    }

    /// Adds what this study knows to a profile. `now` is in seconds since 1970.
    pub fn save(&self, profile: &mut Profile, context: &Context, now: u64) {
        let Subject { problem, family, .. } = &self.subject;
        // What a job or a pin asked for is not the problem's winner.
        let is_free = problem.constraints().is_none() && !context.is_pinned(problem);
        for (lane, info) in self.lanes.iter().zip(&context.devices).filter(|_| is_free) {
            let (candidates, balance) = (lane.save(), self.account.balance());
            if !candidates.is_empty() {
                let entry = ShapeEntry {
                    extents: problem.extents(),
                    guess: lane.guess,
                    flops: problem.flops().min(f64::MAX),
                    bytes: problem.bytes(),
                    updated: now,
                    balance,
                    candidates,
                };
                profile
                    .device_mut(info)
                    .family_mut(&family.name, problem.operation().name())
                    .shapes
                    .insert(problem.to_string(), entry);
            }
        }
    }

    /// The seconds that a run on a near problem would have taken on this one.
    fn as_if_own(
        &self,
        seconds: f64,
        device: DeviceId,
        kernel: &ComputeKernel,
        context: &Context,
    ) -> f64 {
        if kernel.problem() == self.problem() {
            return seconds;
        }
        seconds * self.lanes[device.0].guess
            / prior::guess(kernel.problem(), &context.devices[device.0])
    }
}
