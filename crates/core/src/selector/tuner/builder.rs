//! Works out a trial's runs, and what they should cost.

use super::device::DeviceTuner;
use super::problem::ProblemTuner;
use crate::device::link::{isolation_seconds, trial_transfer_seconds};
use crate::kernel::{DeviceInfo, DeviceKind};
use crate::message::{ComparisonSpec, DeviceId, KernelOnDevice, ProofScope};
use crate::message::{Standing, Step, TrialPurpose};
use crate::selector::budgeting::TrialCost;
use crate::selector::context::Context;
use crate::selector::measuring::CandidateRecord;
use crate::selector::trial_kind::TrialKind;

/// A shorter run costs less than the trial around it, so a trial has several.
const SHORT_RUN: f64 = 250e-6;

/// Builds the trials of one problem on one device.
#[derive(Clone, Copy)]
pub(super) struct TrialBuilder<'a> {
    tuner: &'a ProblemTuner,
    device: &'a DeviceTuner,
    context: &'a Context,
}

impl<'a> TrialBuilder<'a> {
    pub fn new(tuner: &'a ProblemTuner, device: DeviceId, context: &'a Context) -> Self {
        Self { tuner, device: &tuner.devices[device.0], context }
    }

    /// What a trial's runs on the job cost. `None` if it cannot run within `max_trial`.
    pub fn cost(self, kind: TrialKind) -> Option<TrialCost> {
        let (record, runs) = (&self.device.candidates[kind.candidate()], self.runs(kind));
        let max_trial = self.context.max_trial();
        let isolation = isolation_seconds(&record.kernel);
        match kind {
            TrialKind::Time(_) | TrialKind::Forecast(_)
                if isolation <= max_trial && record.may_fit(max_trial - isolation) =>
            {
                let time = run_time(self.device, record) + isolation;
                Some(TrialCost { total: time * runs as f64, longest_run: time })
            }
            TrialKind::Time(_) | TrialKind::Forecast(_) => None,
            TrialKind::Audit(_) => self.comparison_cost(record, runs, max_trial),
            TrialKind::Prove(_) if self.reference().is_none() => None,
            // With no round on the job, a proof has only small shapes, which are paid for by stage.
            TrialKind::Prove(_) => Some(self.proof_round_cost(record, runs).unwrap_or_default()),
        }
    }

    /// The seconds that one run of a trial may take.
    pub fn max_run(self, kind: TrialKind) -> f64 {
        match kind {
            TrialKind::Prove(_) => self.max_proof_run(),
            _ => self.context.max_trial(),
        }
    }

    /// A forecast that must come before a trial, because one of its kernels might run too long.
    pub fn forecast_needed(self, kind: TrialKind) -> Option<(DeviceId, TrialKind)> {
        let candidate = (self.device, &self.device.candidates[kind.candidate()]);
        let reference = if matches!(kind, TrialKind::Time(_)) { None } else { self.reference() };
        let (device, record) =
            [candidate].into_iter().chain(reference).find(|(device, record)| {
                record.needs_forecast(self.info(device), self.context.max_trial())
            })?;
        Some((device.id, TrialKind::Forecast(device.candidates.find(record.identity)?)))
    }

    /// A trial's runs on the job, and their purpose.
    pub fn steps(self, kind: TrialKind, max_run: f64) -> Option<(Vec<Step>, TrialPurpose)> {
        let (record, runs) = (&self.device.candidates[kind.candidate()], self.runs(kind));
        let step = |runner: &KernelOnDevice, runs: usize, is_compared: bool| Step {
            device: runner.device,
            kernel: runner.kernel.clone(),
            data: None,
            runs: runs as u32,
            is_poisoned: is_compared,
            is_kept: is_compared,
        };
        let steps_of = |comparison: &ComparisonSpec| {
            let repeats = (0..runs).map(|_| step(&comparison.candidate, 1, true));
            Vec::from_iter([step(&comparison.reference, 1, true)].into_iter().chain(repeats))
        };
        Some(match kind {
            TrialKind::Forecast(_) => (Vec::new(), TrialPurpose::Forecast(max_run)),
            TrialKind::Time(_) => {
                let timed = self.control(kind.candidate()).into_iter().chain([record]);
                let steps = timed.map(|record| step(&runner(self.device, record), runs, false));
                (steps.collect(), TrialPurpose::Timing)
            }
            TrialKind::Audit(_) => {
                let comparison = self.comparison(record, max_run)?;
                (steps_of(&comparison), TrialPurpose::Audit(comparison.into()))
            }
            TrialKind::Prove(_) => {
                let comparison = self.comparison(record, max_run)?;
                let fits = self.proof_round_cost(record, runs).is_some();
                let steps = if fits { steps_of(&comparison) } else { Vec::new() };
                // A shape that is served only once is not worth a proof at full size.
                let scope = self.scope(record, fits && !self.tuner.trials.is_roaming);
                (steps, TrialPurpose::Proof(comparison.into(), scope))
            }
        })
    }

    /// The serving candidate, if it is to be timed beside this rival. An application times its jobs
    /// and its trials in ways of its own, and for a short kernel those differ more than variants do.
    fn control(self, rival: usize) -> Option<&'a CandidateRecord> {
        let serving = self.device.candidates.serving()?;
        let is_wanted = self.tuner.problem().external_device().is_some()
            && self.device.candidates.serving != Some(rival)
            && serving.standing == Standing::Proven
            && serving.time().is_some_and(|time| time < SHORT_RUN);
        is_wanted.then_some(serving)
    }

    /// Whether a proof at full size should fit in a trial, for a candidate like the serving one.
    pub fn can_prove_in_full(self) -> bool {
        let similar = self.device.candidates.serving().or(self.reference().map(|(_, it)| it));
        similar.is_some_and(|it| self.comparison_cost(it, 1, self.max_proof_run()).is_some())
    }

    /// Whether a candidate may skip a comparison on the job that would cost this much. Only a
    /// built-in kernel may, since the project's tests run those at large shapes.
    pub fn may_skip_comparison(self, record: &CandidateRecord, cost: TrialCost) -> bool {
        /// A shorter comparison delays a job too little to be worth skipping.
        const MIN_SKIPPED_SECONDS: f64 = 5e-3;

        record.kernel.template().is_built_in
            && !self.context.settings.is_strict()
            && cost.total > MIN_SKIPPED_SECONDS
    }

    /// The kernels in a comparison of this candidate. `None` if there is no reference.
    pub fn comparison(self, record: &CandidateRecord, max_run: f64) -> Option<ComparisonSpec> {
        let (reference_device, reference) = self.reference()?;
        // A second reference is of use only if the first is this device's own.
        let second = if self.device.candidates.reference().is_some() {
            let others = self.tuner.devices.iter();
            let mut references = others.filter_map(|it| Some((it, it.candidates.reference()?)));
            let second = references.find(|(_, other)| other.identity != reference.identity);
            second.map(|(device, record)| runner(device, record))
        } else {
            None
        };
        Some(ComparisonSpec {
            reference: runner(reference_device, reference),
            candidate: runner(self.device, record),
            second,
            limit: max_run,
        })
    }

    pub fn scope(self, record: &CandidateRecord, may_run_in_full: bool) -> ProofScope {
        let is_any_shape =
            record.kernel.template().any_shape() && !self.context.settings.is_strict();
        ProofScope { needs_small: !record.has_passed_small, is_any_shape, may_run_in_full }
    }

    /// The cost of a proof's round on the job. `None` if the proof does without that round.
    fn proof_round_cost(self, record: &CandidateRecord, runs: usize) -> Option<TrialCost> {
        let mut cost = self.comparison_cost(record, runs, self.max_proof_run())?;
        // The application downloads the outputs beside its jobs, so only the runs delay those.
        if self.tuner.problem().external_device().is_some() {
            let reference_time = self.reference().map_or(0.0, |(device, it)| run_time(device, it));
            cost.total = reference_time + run_time(self.device, record) * runs as f64;
        }
        let is_required = self.device.candidates.needs_full_proof(record.kernel_name());
        if is_required || !self.may_skip_comparison(record, cost) { Some(cost) } else { None }
    }

    /// No job waits during `tune`, so a proof's runs may be longer then, unless the system might
    /// reset a GPU that seems stuck.
    fn max_proof_run(self) -> f64 {
        let mut devices = [self.device].into_iter().chain(self.reference().map(|(it, _)| it));
        if self.tuner.trials.is_tuning() && !devices.any(|it| self.info(it).has_reset_timer) {
            self.context.max_trial().max(self.context.max_tuning_run)
        } else {
            self.context.max_trial()
        }
    }

    /// The cost of a comparison on the job. `None` if it would take longer than `limit`.
    fn comparison_cost(
        self,
        record: &CandidateRecord,
        runs: usize,
        limit: f64,
    ) -> Option<TrialCost> {
        let (reference_device, reference) = self.reference()?;
        let [time, reference_time] = [(self.device, record), (reference_device, reference)]
            .map(|(device, it)| run_time(device, it) + isolation_seconds(&it.kernel));
        let [is_on_gpu, is_reference_on_gpu] =
            [self.device, reference_device].map(|it| self.info(it).kind != DeviceKind::Cpu);
        let problem = self.tuner.problem();
        let output_bytes = problem.output_bytes() as u64;

        let downloads = if is_on_gpu { runs } else { 0 } + usize::from(is_reference_on_gpu);
        let download_time = downloads as f64 * trial_transfer_seconds(output_bytes);
        let total = reference_time + time * runs as f64 + download_time;
        // Inputs that the host lacks are downloaded too. Large inputs are usually weights, which it
        // has, so they count against the limit but not in the expected cost.
        let input_time = if is_on_gpu || is_reference_on_gpu {
            trial_transfer_seconds(problem.bytes() - output_bytes)
        } else {
            0.0
        };
        if reference.may_fit(limit) && record.may_fit(limit) && total + input_time <= limit {
            Some(TrialCost { total, longest_run: reference_time.max(time) })
        } else {
            None
        }
    }

    /// How many times the candidate runs on the job.
    fn runs(self, kind: TrialKind) -> usize {
        /// Enough for one trial to give the fresh samples that a win takes.
        const SHORT_RUN_REPEATS: usize = 4;
        /// A race may not show in one run.
        const PROOF_REPEATS: usize = 2;
        /// An audit repeats the candidate for about as long as the reference runs, up to this.
        const MAX_AUDIT_REPEATS: usize = 8;
        /// Every repeat's outputs are kept for the comparison, so this bounds their memory.
        const MAX_KEPT_BYTES: usize = 32 << 20;

        let record = &self.device.candidates[kind.candidate()];
        let time = run_time(self.device, record);
        let max_kept = (MAX_KEPT_BYTES / self.tuner.problem().output_bytes().max(1)).max(1);
        // A software driver compiles again at the first dispatch, and a library loads its code then.
        // So that run says little.
        let starts_cold =
            self.info(self.device).kind == DeviceKind::SoftwareGpu || record.calls_library();
        let wanted = match kind {
            TrialKind::Time(_) if record.time().is_none() => {
                1 + usize::from(time < SHORT_RUN || starts_cold)
            }
            TrialKind::Time(_) if time < SHORT_RUN => SHORT_RUN_REPEATS,
            TrialKind::Time(_) | TrialKind::Forecast(_) => 1,
            TrialKind::Prove(_) => PROOF_REPEATS.min(max_kept),
            TrialKind::Audit(_) => {
                let reference_time = self.reference().and_then(|(_, it)| it.best_time());
                let repeats = reference_time.unwrap_or(time).max(SHORT_RUN) / time;
                (repeats as usize).clamp(1, MAX_AUDIT_REPEATS.min(max_kept))
            }
        };
        // The repeats may fill half of `max_trial`.
        let each = record.time_bound().unwrap_or(time) + isolation_seconds(&record.kernel);
        let fitting = self.context.max_trial() / each / 2.0;
        wanted.min(fitting as usize).max(1)
    }

    fn reference(self) -> Option<(&'a DeviceTuner, &'a CandidateRecord)> {
        self.tuner.reference_for(self.device)
    }

    fn info(self, device: &DeviceTuner) -> &'a DeviceInfo {
        &self.context.devices[device.id.0]
    }
}

pub(super) fn runner(device: &DeviceTuner, record: &CandidateRecord) -> KernelOnDevice {
    KernelOnDevice {
        device: device.id,
        kernel: record.kernel.clone(),
        seconds: record.time_bound(),
    }
}

/// The time by which one run of a candidate is priced.
fn run_time(device: &DeviceTuner, record: &CandidateRecord) -> f64 {
    let likely = record.best_time().unwrap_or(device.time());
    record.time_bound().map_or(likely, |bound| likely.min(bound))
}
