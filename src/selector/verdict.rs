//! What a finished trial says of its candidate.

use std::sync::Arc;

use super::proof::LEAST_BATTERY;
use crate::error::Result;
use crate::kernel::data::Outputs;
use crate::kernel::{ComputeKernel, Problem};
use crate::message::{DeviceId, Step, TrialFailure, TrialOutcome};

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Verdict {
    /// It ran, and nothing was compared.
    Timed,
    /// It agreed in every round, of which one that told something was `at` full size.
    Agreed { battery: bool, at: Problem },
    /// It disagreed with the witness.
    Wrong(String),
    /// It did not compile, or failed as it ran.
    Failed(String),
    /// It agreed with another target's reference, and its own device's reference did not.
    ReferenceWrong(String),
    /// The reference cannot take generated data.
    Unseedable,
    /// The trial showed nothing, through no fault of the candidate.
    Inconclusive,
}

/// How a trial ended.
#[derive(Clone)]
pub(super) struct Finding {
    pub trial: u64,
    /// The problem whose study asked for it.
    pub problem: Problem,
    pub device: DeviceId,
    /// Sized for the job that it rode with.
    pub candidate: Arc<ComputeKernel>,
    pub witness: Arc<ComputeKernel>,
    pub verdict: Verdict,
    /// The candidate's seconds on that job.
    pub times: Vec<f64>,
    pub cost: f64,
    pub unbudgeted: bool,
}

impl Finding {
    pub fn new(outcome: &TrialOutcome, verdict: Verdict) -> Self {
        let (trial, candidate) = (&outcome.trial, outcome.trial.candidate());
        let own = trial
            .steps
            .iter()
            .zip(&outcome.steps)
            .filter(|(step, _)| step.data.is_none() && is_same(step, candidate));
        Self {
            trial: trial.id,
            problem: trial.problem.clone(),
            device: candidate.device,
            candidate: candidate.kernel.clone(),
            witness: trial.steps[0].kernel.clone(),
            verdict,
            times: own
                .flat_map(|(_, step)| &step.times)
                .map(|time| time.as_secs_f64())
                .filter(|&time| time > 0.0)
                .collect(),
            cost: outcome.cost.as_secs_f64(),
            unbudgeted: trial.unbudgeted,
        }
    }
}

/// This reads every output that was kept.
pub(super) fn judge(outcome: &TrialOutcome) -> Verdict {
    let trial = &outcome.trial;
    match &outcome.failure {
        Some(TrialFailure { step: Some(step), error })
            if is_same(&trial.steps[*step], trial.candidate()) =>
        {
            Verdict::Failed(error.to_string())
        }
        Some(TrialFailure { step: Some(step), .. }) if trial.steps[*step].data.is_some() => {
            Verdict::Unseedable
        }
        Some(_) => Verdict::Inconclusive,
        None if trial.keep_outputs => compare(outcome).unwrap_or(Verdict::Inconclusive),
        None => Verdict::Timed,
    }
}

fn compare(outcome: &TrialOutcome) -> Result<Verdict> {
    let (trial, mut wanted) = (&outcome.trial, None);
    let (mut battery, mut at, mut reference_wrong) = (0, None, None);
    for (step, result) in trial.steps.iter().zip(&outcome.steps) {
        let problem = step.kernel.problem();
        let outputs = Outputs::load(problem, &result.outputs)?;
        if step.witness {
            let is_full_size = step.data.is_none() || *problem == trial.problem;
            match outputs.are_telling() {
                true if is_full_size => at = Some(problem.clone()),
                telling => battery += usize::from(telling),
            }
            wanted = Some(outputs);
        } else if let Some(difference) =
            wanted.as_ref().map(|wanted| outputs.difference(wanted)).transpose()?.flatten()
        {
            let data = if step.data.is_some() { "seeded data" } else { "a job's data" };
            let why = format!("on {data} for {problem}, {difference}");
            if is_same(step, trial.candidate()) {
                return Ok(Verdict::Wrong(why));
            }
            reference_wrong.get_or_insert(why);
        }
    }
    let agreed = at.map(|at| Verdict::Agreed { battery: battery >= LEAST_BATTERY, at });
    Ok(reference_wrong.map(Verdict::ReferenceWrong).or(agreed).unwrap_or(Verdict::Inconclusive))
}

fn is_same(a: &Step, b: &Step) -> bool {
    (a.device, a.kernel.fingerprint) == (b.device, b.kernel.fingerprint)
}
