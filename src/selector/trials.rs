//! From a study's next move to a trial: its runs, and what they should cost.

use super::Context;
use super::contest::Move;
use super::lane::Lane;
use super::record::Record;
use super::study::Study;
use crate::kernel::DeviceKind;
use crate::message::{Brief, Purpose, Runner, Scope, Step};
use crate::proof::TRANSFER_BYTES_PER_SECOND;

/// A run shorter than this costs less than the trial around it, so a trial has several.
const SHORT: f64 = 250e-6;

/// A candidate's runs on the job: in a proof, and at most in an audit, where they take about as
/// long as the reference's one. Their outputs are all kept, up to this many bytes.
const PROOF_REPEATS: usize = 2;
const MOST_AUDIT_REPEATS: usize = 8;
const MOST_KEPT_BYTES: usize = 32 << 20;

/// A built-in kernel is compared on a job that takes longer than this only as upkeep pays for it.
const LARGE_ROUND: f64 = 5e-3;

/// Proofs that a first job may wait for.
const FIRST_PROOFS: usize = 4;

/// The seconds that a trial's runs on a job should take in all, and in the longest of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    pub all: f64,
    pub longest: f64,
}

impl Study {
    /// See [`Context::first_proofs`].
    pub fn first_proofs(&self, context: &Context) -> Vec<(Brief, Scope)> {
        let mut lanes = Vec::from_iter(&self.lanes);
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
        // The job has nothing else to be served by, so no run is too long.
        let prove = |(lane, record): (&Lane, Record)| {
            let brief = self.brief(lane, &record, f64::INFINITY, context)?;
            Some((Brief { second: None, ..brief }, record.scope(true, context)))
        };
        candidates.filter_map(prove).take(FIRST_PROOFS).collect()
    }

    /// What a move costs, unless one of its runs is known to be too long.
    pub fn cost(&self, lane: &Lane, next: Move, context: &Context) -> Option<Cost> {
        let (record, runs) = (&lane.records[next.index()], self.runs(lane, next, context));
        let time = lane.seconds(record);
        match next {
            Move::Time(_) | Move::Forecast(_) => record
                .may_fit(context.max_trial())
                .then_some(Cost { all: time * runs as f64, longest: time }),
            Move::Audit(_) => self.comparison(lane, record, runs, context.max_trial(), context),
            // Without a round on the job, it is all small shapes.
            Move::Prove(_) => self
                .witness(lane)
                .map(|_| self.round_in_proof(lane, record, runs, context).unwrap_or_default()),
        }
    }

    /// The cost of a proof's round on the job, if it has one.
    fn round_in_proof(
        &self,
        lane: &Lane,
        record: &Record,
        runs: usize,
        context: &Context,
    ) -> Option<Cost> {
        let needs_full_size =
            lane.contest.stuck.iter().any(|it| it == record.kernel.template().name());
        self.comparison(lane, record, runs, self.proof_limit(lane, context), context)
            .filter(|&cost| needs_full_size || !record.is_spared(cost, context))
    }

    /// Whether a round at full size should fit in a trial, with a candidate like the serving one.
    pub fn can_prove(&self, lane: &Lane, context: &Context) -> bool {
        let like = lane.serving().or(self.witness(lane).map(|(_, reference)| reference));
        let limit = self.proof_limit(lane, context);
        like.is_some_and(|record| self.comparison(lane, record, 1, limit, context).is_some())
    }

    /// A kernel that a move would run at full size, and whose time must be foreseen first.
    pub fn unforeseen(&self, lane: &Lane, next: Move, context: &Context) -> Option<(usize, Move)> {
        let own = Some((lane, &lane.records[next.index()]));
        let witness = self.witness(lane).filter(|_| !matches!(next, Move::Time(_)));
        let (lane, record) = own.into_iter().chain(witness).find(|(lane, record)| {
            record.needs_forecast(&context.devices[lane.device.0], context.max_trial())
        })?;
        Some((lane.device.0, Move::Forecast(lane.find(record.identity)?)))
    }

    /// A move's runs on the job, and what they are for. `limit` is the longest that a forecast's
    /// kernel may take.
    pub fn plan(
        &self,
        lane: &Lane,
        next: Move,
        limit: f64,
        context: &Context,
    ) -> Option<(Vec<Step>, Purpose)> {
        let (record, runs) = (&lane.records[next.index()], self.runs(lane, next, context));
        let step = |runner: &Runner, runs: usize, is_kept: bool| Step {
            device: runner.device,
            kernel: runner.kernel.clone(),
            data: None,
            runs: runs as u32,
            is_poisoned: is_kept,
            is_kept,
        };
        // The candidate runs more than once, since a race may hide.
        let round = |brief: &Brief| {
            let repeats = (0..runs).map(|_| step(&brief.candidate, 1, true));
            Vec::from_iter([step(&brief.reference, 1, true)].into_iter().chain(repeats))
        };
        Some(match next {
            Move::Forecast(_) => (Vec::new(), Purpose::Forecast(limit)),
            Move::Time(_) => (vec![step(&lane.runner(record), runs, false)], Purpose::Timing),
            Move::Audit(_) => {
                let brief = self.brief(lane, record, limit, context)?;
                (round(&brief), Purpose::Audit(brief.into()))
            }
            Move::Prove(_) => {
                let brief = self.brief(lane, record, limit, context)?;
                let fits = self.round_in_proof(lane, record, runs, context).is_some();
                let steps = if fits { round(&brief) } else { Vec::new() };
                // A shape that is met only once is not worth a proof of its own.
                let scope = record.scope(fits && !self.agenda.roams, context);
                (steps, Purpose::Proof(brief.into(), scope))
            }
        })
    }

    /// The seconds that one run of a move may take.
    pub fn limit(&self, lane: &Lane, next: Move, context: &Context) -> f64 {
        match next {
            Move::Prove(_) => self.proof_limit(lane, context),
            _ => context.max_trial(),
        }
    }

    /// No job waits while a caller tunes, but a system may reset a GPU that seems stuck.
    fn proof_limit(&self, lane: &Lane, context: &Context) -> f64 {
        let mut lanes = [lane].into_iter().chain(self.witness(lane).map(|(lane, _)| lane));
        match self.agenda.is_tuning()
            && !lanes.any(|it| context.devices[it.device.0].has_reset_timer)
        {
            true => context.max_trial().max(context.max_tuning_run),
            false => context.max_trial(),
        }
    }

    fn brief(&self, lane: &Lane, record: &Record, limit: f64, context: &Context) -> Option<Brief> {
        let target = |lane: &Lane| context.devices[lane.device.0].target;
        let mut others = self
            .lanes
            .iter()
            .filter(|other| target(other) != target(lane) && lane.reference().is_some());
        let (witness, reference) = self.witness(lane)?;
        Some(Brief {
            reference: witness.runner(reference),
            candidate: lane.runner(record),
            second: others.find_map(|other| Some(other.runner(other.reference()?))),
            limit,
        })
    }

    /// The cost of a round on the job, unless it would pass `limit`.
    fn comparison(
        &self,
        lane: &Lane,
        record: &Record,
        runs: usize,
        limit: f64,
        context: &Context,
    ) -> Option<Cost> {
        let (witness, reference) = self.witness(lane)?;
        let (time, reference_time) = (lane.seconds(record), witness.seconds(reference));
        let on_gpu =
            |lane: &Lane| f64::from(context.devices[lane.device.0].kind != DeviceKind::Cpu);
        let moving = |bytes: f64| bytes / TRANSFER_BYTES_PER_SECOND;
        let fetched =
            (runs as f64 * on_gpu(lane) + on_gpu(witness)) * self.problem().output_bytes() as f64;
        let all = reference_time + time * runs as f64 + moving(fetched);
        // Inputs that the host lacks are fetched too. Most that are large are weights, which it has.
        let inputs = self.problem().bytes() as f64 - self.problem().output_bytes() as f64;
        let fits = reference.may_fit(limit)
            && record.may_fit(limit)
            && all + moving(inputs * on_gpu(lane).max(on_gpu(witness))) <= limit;
        fits.then_some(Cost { all, longest: reference_time.max(time) })
    }

    /// How often the candidate runs on the job.
    fn runs(&self, lane: &Lane, next: Move, context: &Context) -> usize {
        let record = &lane.records[next.index()];
        let time = lane.seconds(record);
        let kept = (MOST_KEPT_BYTES / self.problem().output_bytes().max(1)).max(1);
        let is_software = context.devices[lane.device.0].kind == DeviceKind::SoftwareGpu;
        let runs = match next {
            // A software driver compiles again at the first dispatch.
            Move::Time(_) if record.time().is_none() => {
                1 + usize::from(time < SHORT || is_software)
            }
            Move::Time(_) if time < SHORT => 4,
            Move::Time(_) | Move::Forecast(_) => 1,
            Move::Prove(_) => PROOF_REPEATS.min(kept),
            Move::Audit(_) => {
                let reference = self
                    .witness(lane)
                    .and_then(|(_, reference)| reference.best_time())
                    .unwrap_or(time);
                ((reference.max(SHORT) / time) as usize).clamp(1, MOST_AUDIT_REPEATS.min(kept))
            }
        };
        let longest = record.longest_time().unwrap_or(time);
        runs.min((context.max_trial() / longest / 2.0) as usize).max(1)
    }

    /// The reference that a lane's candidates are proven against: its own, or else another's.
    pub fn witness<'a>(&'a self, lane: &'a Lane) -> Option<(&'a Lane, &'a Record)> {
        [lane].into_iter().chain(&self.lanes).find_map(|lane| Some((lane, lane.reference()?)))
    }
}

impl Lane {
    /// The seconds that a run of a record should take, for the budget.
    fn seconds(&self, record: &Record) -> f64 {
        let likely = record.best_time().unwrap_or(self.time());
        record.longest_time().map_or(likely, |most| likely.min(most))
    }

    pub fn runner(&self, record: &Record) -> Runner {
        Runner {
            device: self.device,
            kernel: record.kernel.clone(),
            seconds: record.longest_time(),
        }
    }
}

impl Record {
    /// Whether it does without a round on the job of this cost. Our own tests try large shapes.
    pub(super) fn is_spared(&self, round: Cost, context: &Context) -> bool {
        let template = self.kernel.template();
        template.is_built_in && !context.settings.is_strict() && round.all > LARGE_ROUND
    }

    fn scope(&self, may_run_in_full: bool, context: &Context) -> Scope {
        let is_any_shape = self.kernel.template().any_shape() && !context.settings.is_strict();
        Scope { needs_small: !self.has_passed_small, is_any_shape, may_run_in_full }
    }
}
