//! One problem across all devices: which trial is worth running next.

use std::time::Duration;

use super::Context;
use super::budget::Account;
use super::lane::{Lane, Move, attention};
use super::proof::{self, Verdict};
use super::record::Record;
use crate::kernel::{
    DeviceInfo, DeviceKind, Fingerprint, Implementations, KernelDescriptor, Problem,
};
use crate::message::{DeviceId, Sample, Standing, Step, Trial};
use crate::profile::{Profile, Saved};

/// Jobs timed before the first trial, so that a problem which is met once costs nothing.
const SAMPLES_BEFORE_TRIALS: usize = 3;

/// Tuning seldom gains more than this, so a device that is further behind gets no trials.
const MOST_GAIN: u32 = 4;

/// A trial runs a short kernel several times, to fill about this long.
const TRIAL_LENGTH: Duration = Duration::from_millis(20);
const MOST_RUNS: u32 = 3;

/// After a review, or a trial that showed nothing, jobs serve this many times its cost before the
/// next. With the trials that follow a close call, that is still under 1%.
const REST: u32 = 400;

/// How fast a proof's data goes to a GPU and comes back.
const TRANSFER_BYTES_PER_SECOND: f64 = 2e9;

/// The trial that a study is waiting for.
#[derive(Clone, Copy)]
struct Pending {
    trial: u64,
    lane: usize,
    next: Move,
    review: bool,
}

pub(super) struct Study {
    pub problem: Problem,
    pub lanes: Vec<Lane>,
    pub account: Account,
    /// The lane that served the latest job.
    pub active: Option<usize>,
    /// Identifies the operation's references.
    references: Fingerprint,
    samples: usize,
    pending: Option<Pending>,
    /// The serving time until which there are no reviews.
    review_at: Duration,
}

impl Study {
    pub fn new(problem: Problem, all: &Implementations, context: &Context) -> Self {
        Self::among(all.kernels.values().collect(), problem, all.trust, context)
    }

    /// A study of only some of an operation's kernels.
    pub fn among(
        kernels: Vec<&KernelDescriptor>,
        problem: Problem,
        references: Fingerprint,
        context: &Context,
    ) -> Self {
        let lane = |(index, info): (usize, &DeviceInfo)| {
            let (mut lane, saved) =
                (Lane::new(DeviceId(index), info, &problem), context.profile.get(&problem, info));
            kernels.iter().for_each(|kernel| lane.add(kernel, &problem, info, saved, references));
            lane
        };
        Self {
            lanes: context.devices.iter().enumerate().map(lane).collect(),
            problem,
            account: Account::default(),
            active: None,
            references,
            samples: 0,
            pending: None,
            review_at: Duration::ZERO,
        }
    }

    /// Goes on with other kernels. What it knows of a candidate holds while that is unchanged.
    pub fn revise(&mut self, all: &Implementations, context: &Context) {
        for (lane, info) in self.lanes.iter_mut().zip(&context.devices) {
            let mut known = Vec::from_iter(lane.save(self.references));
            let is_new =
                |entry: &&Saved| known.iter().all(|own| own.fingerprint != entry.fingerprint);
            known.extend(Vec::from_iter(
                context.profile.get(&self.problem, info).iter().filter(is_new).cloned(),
            ));

            let earlier = std::mem::replace(lane, Lane::new(lane.device, info, &self.problem));
            all.kernels
                .values()
                .for_each(|kernel| lane.add(kernel, &self.problem, info, &known, all.trust));
            lane.succeed(earlier, |record| {
                let template = record.kernel.template();
                let is_current =
                    all.trust == self.references && record.standing == Standing::Proven;
                is_current
                    && all
                        .kernels
                        .get(template.name())
                        .is_some_and(|edited| edited.tolerates(&record.kernel, info))
            });
        }
        (self.references, self.pending) = (all.trust, None);
    }

    /// Books a served job. Returns the time that it stands for, and the time that learning saved.
    pub fn sample(&mut self, sample: &Sample) -> Account {
        let baselines = self.lanes.iter().filter_map(|lane| lane.records[lane.baseline?].time());
        let baseline = baselines.min().unwrap_or_default();
        let lane = &mut self.lanes[sample.device.0];
        let served = |record: &Record| record.kernel.fingerprint == sample.kernel.fingerprint;
        let Some(index) = lane.records.iter().position(served) else { return Account::default() };
        lane.records[index].add(sample.time);
        (self.active, self.samples) = (Some(sample.device.0), self.samples + 1);

        // The median and not the sample: one spike must not be multiplied by the untimed jobs.
        let time = lane.records[index].time().unwrap_or_default();
        let saved = if lane.baseline == Some(index) {
            Duration::ZERO
        } else {
            baseline.saturating_sub(time)
        };
        let booked = Account {
            serving: time * sample.jobs,
            saved: saved * sample.jobs,
            ..Account::default()
        };
        self.account += booked;
        booked
    }

    pub fn is_ready_for_trials(&self) -> bool {
        self.samples >= SAMPLES_BEFORE_TRIALS
    }

    /// Whether this is the trial that it asked for, since it was last revised.
    pub fn awaits(&self, trial: u64) -> bool {
        self.pending.is_some_and(|pending| pending.trial == trial)
    }

    /// The next trial, if one is due and this problem's own jobs have paid for the last.
    pub fn next_trial(
        &mut self,
        id: u64,
        context: &Context,
        random: &mut fastrand::Rng,
    ) -> Option<Trial> {
        let due = self.is_ready_for_trials() && self.pending.is_none();
        if !due || !self.account.is_solvent(context.budget) || self.problem.output_bytes() == 0 {
            return None;
        }
        let pending = self.next_move(id, context, random)?;
        let lane = &self.lanes[pending.lane];
        let steps = match pending.next {
            Move::Time(index) => {
                let record = &lane.records[index];
                let time = record.best_time().unwrap_or(lane.time());
                if time > context.max_trial {
                    return None;
                }
                let runs = TRIAL_LENGTH.min(context.max_trial).div_duration_f64(time) as u32;
                let (kernel, runs) = (record.kernel.clone(), runs.clamp(1, MOST_RUNS));
                vec![Step { device: lane.device, kernel, data: None, runs }]
            }
            Move::Prove(index) => {
                let (witness, reference) = self.witness(lane)?;
                let pair = [
                    (witness.device, &reference.kernel),
                    (lane.device, &lane.records[index].kernel),
                ];
                proof::steps(pair, &context.devices, random).ok()?
            }
        };
        let keep_outputs = matches!(self.pending.insert(pending).next, Move::Prove(_));
        Some(Trial { id, problem: self.problem.clone(), steps, keep_outputs })
    }

    /// Books the pending trial. Returns its lane if the choice there changed.
    pub fn conclude(
        &mut self,
        verdict: Verdict,
        times: &[Duration],
        cost: Duration,
    ) -> Option<&Lane> {
        let pending = self.pending.take()?;
        let Pending { lane, next: Move::Time(index) | Move::Prove(index), review, .. } = pending;

        self.account.learning += cost;
        let lane = &mut self.lanes[lane];
        let rested = self.account.serving + cost.max(lane.time()) * REST;
        if review {
            self.review_at = rested;
        }
        if verdict == Verdict::Inconclusive || (verdict == Verdict::Timed && times.is_empty()) {
            lane.rest_until = rested;
        }
        lane.retry = Some(pending.next).filter(|_| verdict == Verdict::Inconclusive && !review);
        let standing = match verdict {
            Verdict::Agreed => Some(Standing::Proven),
            Verdict::Rejected(why) => Some(Standing::Rejected(why)),
            Verdict::Timed | Verdict::Inconclusive => None,
        };
        lane.conclude(index, times, standing).then_some(lane)
    }

    /// Whether a proof on this lane should fit in `max_trial`. If not, no search there can pay.
    pub fn can_prove(&self, lane: &Lane, context: &Context) -> bool {
        self.witness(lane).is_some_and(|(witness, reference)| {
            let on_gpus = [lane, witness]
                .iter()
                .filter(|l| context.devices[l.device.0].kind != DeviceKind::Cpu)
                .count();
            let seeded =
                if proof::needs_full_size(&self.problem) { self.problem.bytes() } else { 0 };
            let bytes = on_gpus as u64 * (self.problem.output_bytes() as u64 + seeded);
            let candidate = lane.serving().and_then(Record::best_time).unwrap_or(lane.guess);
            let round = candidate + reference.best_time().unwrap_or(witness.time());
            let runs = round * if seeded > 0 { 2 } else { 1 };
            runs + Duration::from_secs_f64(bytes as f64 / TRANSFER_BYTES_PER_SECOND)
                <= context.max_trial
        })
    }

    /// Adds what this study knows to a profile.
    pub fn save(&self, profile: &mut Profile, context: &Context) {
        for (lane, info) in self.lanes.iter().zip(&context.devices) {
            lane.save(self.references).for_each(|saved| profile.put(&self.problem, info, saved));
        }
    }

    /// On each device open questions come before new variants. A look back at old ones is last.
    fn next_move(
        &mut self,
        trial: u64,
        context: &Context,
        random: &mut fastrand::Rng,
    ) -> Option<Pending> {
        let best = self.lanes.iter().filter(|lane| lane.serving.is_some()).map(Lane::time).min()?;
        let is_near = |index: usize, time: Duration| {
            // A software GPU runs on the CPU's own cores, so it gets no benefit of the doubt.
            let software = context.devices[index].kind == DeviceKind::SoftwareGpu;
            self.active == Some(index) || time <= best * if software { 1 } else { MOST_GAIN }
        };
        let rested = (0..self.lanes.len())
            .filter(|&index| self.account.serving >= self.lanes[index].rest_until);
        // A device that measured far worse than it looks may only have had a cold start.
        let reviewed: Vec<usize> = rested
            .filter(|&index| is_near(index, self.lanes[index].time().min(self.lanes[index].guess)))
            .collect();
        let mut lanes = reviewed.clone();
        lanes.retain(|&index| {
            is_near(index, self.lanes[index].time()) && self.can_prove(&self.lanes[index], context)
        });
        let attention = |lane: &Lane| attention(lane.records.len(), lane.time(), best);
        lanes.sort_by(|&a, &b| attention(&self.lanes[a]).total_cmp(&attention(&self.lanes[b])));

        for &index in &lanes {
            let (lane, device) = (&mut self.lanes[index], &context.devices[index]);
            let next =
                lane.unfinished_business().or_else(|| lane.explore(&self.problem, device, random));
            if let Some(next) = next {
                return Some(Pending { trial, lane: index, next, review: false });
            }
        }
        let lane = *random.choice(&reviewed).filter(|_| self.account.serving >= self.review_at)?;
        let next = self.lanes[lane].review(self.active != Some(lane))?;
        Some(Pending { trial, lane, next, review: true })
    }

    /// The reference that a lane's candidates are proven against: its own, or else another's.
    fn witness<'a>(&'a self, lane: &'a Lane) -> Option<(&'a Lane, &'a Record)> {
        [lane].into_iter().chain(&self.lanes).find_map(|lane| Some((lane, lane.reference()?)))
    }
}
