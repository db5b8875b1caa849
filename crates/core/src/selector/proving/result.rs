//! How a trial ended.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::kernel::{ComputeKernel, Fingerprint, Problem};
use crate::message::{DeviceId, TrialFunding, TrialOutcome, TrialPurpose};
use crate::proof::Verdict;
use crate::selector::measuring::Samples;

#[derive(Clone)]
pub struct TrialResult {
    pub trial: u64,
    /// The problem whose tuner asked for it.
    pub problem: Problem,
    pub device: DeviceId,
    /// Sized for the job that the trial ran with, which may be a nearby problem's.
    pub candidate: Arc<ComputeKernel>,
    /// The identity of the reference that it was compared with, if any.
    pub reference: Option<Fingerprint>,
    pub verdict: Verdict,
    /// The candidate's times on that job's data.
    pub times: Vec<f64>,
    pub reference_time: Option<f64>,
    /// In a timing, the identity and the typical time of the serving candidate, if that ran too.
    pub control: Option<(Fingerprint, f64)>,
    /// Each argument of that job whose values are not as the signature declares, and how.
    pub signature_violations: Vec<(String, String)>,
    pub cost: f64,
    /// The part of the cost by which first runs were slower than their repeats.
    pub cold_start: f64,
    pub funding: TrialFunding,
    pub is_audit: bool,
}

impl TrialResult {
    /// Reads a trial's first runs. No outputs are compared, so the verdict is at best `Timed`.
    pub fn new(outcome: &TrialOutcome) -> Self {
        let trial = &outcome.trial;
        let (mut times, mut reference_time, mut error) = (Vec::new(), None, None);
        for (step, ran) in trial.steps.iter().zip(&outcome.steps) {
            let mut seconds = ran.times.iter().map(Duration::as_secs_f64).filter(|&it| it > 0.0);
            if step.device == trial.candidate.device
                && step.kernel.fingerprint == trial.candidate.kernel.fingerprint
            {
                times.extend(seconds);
                error = error.or(ran.error.as_ref());
            } else {
                reference_time = reference_time.or(seconds.next());
            }
        }
        let candidate = trial.steps.last().map_or(&trial.candidate.kernel, |step| &step.kernel);
        let reference = match &trial.purpose {
            TrialPurpose::Audit(comparison) | TrialPurpose::Proof(comparison, _) => {
                Some(comparison.reference.kernel.identity())
            }
            _ => None,
        };
        Self {
            trial: trial.id,
            problem: trial.problem.clone(),
            device: trial.candidate.device,
            candidate: candidate.clone(),
            reference,
            verdict: match (error, &outcome.failure) {
                (Some(error), _) if reference.is_some() => Verdict::of_failure(error),
                (Some(error), _) => Verdict::Failed(error.to_string()),
                (None, Some(error)) => Verdict::Inconclusive(error.clone()),
                (None, None) => Verdict::Timed,
            },
            times,
            reference_time,
            control: control(outcome),
            signature_violations: Vec::new(),
            cost: outcome.cost.as_secs_f64(),
            cold_start: cold_start(outcome),
            funding: trial.funding,
            is_audit: matches!(trial.purpose, TrialPurpose::Audit(_)),
        }
    }

    pub(super) fn add_stage(&mut self, outcome: &TrialOutcome) {
        self.cost += outcome.cost.as_secs_f64();
        self.cold_start += cold_start(outcome);
    }

    /// The result of a trial that was stopped before it had a verdict.
    pub fn abandoned(self) -> Self {
        Self { verdict: Error::kernel("it was given up").into(), ..self }
    }
}

fn control(outcome: &TrialOutcome) -> Option<(Fingerprint, f64)> {
    let (TrialPurpose::Timing, [step, _]) = (&outcome.trial.purpose, &outcome.trial.steps[..])
    else {
        return None;
    };
    let mut samples = Samples::default();
    let times = outcome.steps.first()?.times.iter().filter(|time| !time.is_zero());
    times.for_each(|time| samples.add(time.as_secs_f64()));
    Some((step.kernel.identity(), samples.typical()?))
}

fn cold_start(outcome: &TrialOutcome) -> f64 {
    let extra = |times: &[Duration]| Some(*times.first()? - *times.iter().min()?);
    outcome.steps.iter().filter_map(|step| extra(&step.times)).sum::<Duration>().as_secs_f64()
}
