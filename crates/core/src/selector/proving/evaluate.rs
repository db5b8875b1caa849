//! Takes a trial from its first runs to its verdict.
//!
//! A timing ends with its first runs. A proof, an audit or a forecast may ask for further stages.

use super::result::TrialResult;
use crate::error::Result;
use crate::kernel::DeviceInfo;
use crate::message::{KernelOnDevice, Trial, TrialOutcome, TrialPurpose};
use crate::proof::{Procedure, Progress, Verdict, Verifier};

pub enum TrialProgress {
    /// The trial can go on once this stage has been run.
    NeedsStage(Box<StagedTrial>, Trial),
    Finished(TrialResult),
}

/// A trial that is waiting for the outcome of a stage.
pub struct StagedTrial {
    /// Its result so far, which lacks the verdict.
    pub result: TrialResult,
    candidate: KernelOnDevice,
    procedure: Procedure<Verdict>,
}

impl StagedTrial {
    /// Evaluates a trial's first runs. `prepare` tells a verifier what is known of the family.
    pub fn start(
        mut outcome: TrialOutcome,
        devices: &[DeviceInfo],
        seed: u64,
        prepare: impl FnOnce(&mut Verifier),
    ) -> TrialProgress {
        let (mut result, candidate) = (TrialResult::new(&outcome), outcome.trial.candidate.clone());
        if result.verdict != Verdict::Timed {
            return TrialProgress::Finished(result);
        }
        let limit = match &outcome.trial.purpose {
            TrialPurpose::Timing | TrialPurpose::Stage(_) => {
                return TrialProgress::Finished(result);
            }
            TrialPurpose::Forecast(limit) => *limit,
            TrialPurpose::Audit(comparison) | TrialPurpose::Proof(comparison, _) => {
                comparison.limit
            }
        };
        if let Err(error) = gather_views(&mut outcome) {
            return TrialProgress::Finished(TrialResult { verdict: error.into(), ..result });
        }
        // A built-in kernel is right on any data.
        if let Some(job) = &outcome.job
            && !candidate.kernel.template().is_built_in
        {
            result.signature_violations =
                job.signature_violations(result.candidate.problem()).unwrap_or_default();
        }
        let body = move |mut verifier: Verifier| async move {
            let job = if outcome.steps.is_empty() { None } else { Some(&outcome) };
            match &outcome.trial.purpose {
                TrialPurpose::Audit(comparison) => verifier.audit(comparison, &outcome).await,
                TrialPurpose::Proof(comparison, scope) => {
                    verifier.prove(comparison, *scope, job).await
                }
                _ if verifier.is_unseedable => Ok(Verdict::Forecast(None)),
                _ => verifier.forecast(&outcome.trial.candidate).await.map(Verdict::Forecast),
            }
        };
        let seed = seed.wrapping_add(result.trial);
        let procedure = Procedure::new(devices, &candidate, limit, seed, |mut verifier| {
            prepare(&mut verifier);
            body(verifier)
        });
        Self { result, candidate, procedure }.advance(None)
    }

    /// Evaluates the stage that it was waiting for.
    pub fn resume(mut self, outcome: TrialOutcome) -> TrialProgress {
        self.result.add_stage(&outcome);
        self.advance(Some(outcome))
    }

    fn advance(mut self, outcome: Option<TrialOutcome>) -> TrialProgress {
        match self.procedure.resume(outcome) {
            Progress::Ended(Ok(verdict) | Err(verdict)) => {
                TrialProgress::Finished(TrialResult { verdict, ..self.result })
            }
            Progress::Stage(steps, seconds) => {
                let TrialResult { trial: id, funding, .. } = self.result;
                let stage = Trial::stage(id, self.candidate.clone(), steps, seconds, funding);
                TrialProgress::NeedsStage(self.into(), stage)
            }
        }
    }
}

/// Puts the strided tensors of a trial's job, and of the runs on that job's data, in row-major order.
fn gather_views(TrialOutcome { trial, steps, job, .. }: &mut TrialOutcome) -> Result<()> {
    let (Some(job), Some(first)) = (job, trial.steps.first()) else { return Ok(()) };
    let problem = first.kernel.problem();
    job.gather_inputs(problem)?;
    steps.iter_mut().try_for_each(|step| job.gather_outputs(problem, &mut step.outputs))
}
