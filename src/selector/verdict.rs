//! What a trial says of its candidate. A timing says it at once. Any other begins an inquiry, which
//! may ask for more stages of runs first.

use std::sync::Arc;
use std::time::Duration;

use super::Context;
use crate::error::Error;
use crate::kernel::{ComputeKernel, Fingerprint, Problem};
use crate::message::{DeviceId, Purpose, Runner, Sponsor, Step, Trial, TrialOutcome};
use crate::proof::{Lab, Procedure, Progress, Verdict};

/// How a trial ended.
#[derive(Clone)]
pub(super) struct Finding {
    pub trial: u64,
    /// The problem whose study asked for it.
    pub problem: Problem,
    pub device: DeviceId,
    /// Sized for the job that it rode with.
    pub candidate: Arc<ComputeKernel>,
    /// The identity of the reference, if it was compared with one.
    pub witness: Option<Fingerprint>,
    pub verdict: Verdict,
    /// The candidate's seconds on that job, and the reference's.
    pub times: Vec<f64>,
    pub reference_time: Option<f64>,
    /// Each argument of that job which is not as the signature says, and how.
    pub broken_promises: Vec<(String, String)>,
    pub cost: f64,
    /// How much of that went to a first run that was slower than the next.
    pub cold_start: f64,
    pub sponsor: Sponsor,
    pub is_audit: bool,
}

/// A trial that is not over.
pub(super) struct Inquiry {
    /// All but its verdict.
    pub finding: Finding,
    candidate: Runner,
    procedure: Procedure<Verdict>,
}

pub(super) enum Judgement {
    /// The inquiry needs this stage run.
    Open(Box<Inquiry>, Trial),
    Closed(Finding),
}

impl Finding {
    /// What a trial's first runs have shown, with the verdict of a timing.
    pub fn new(outcome: &TrialOutcome) -> Self {
        let trial = &outcome.trial;
        let is_candidate = |step: &Step| {
            step.device == trial.candidate.device
                && step.kernel.fingerprint == trial.candidate.kernel.fingerprint
        };
        let steps = || trial.steps.iter().zip(&outcome.steps);
        let times = |of_candidate: bool| {
            let own = steps().filter(move |(step, _)| is_candidate(step) == of_candidate);
            let seconds = own.flat_map(|(_, result)| &result.times).map(|time| time.as_secs_f64());
            seconds.filter(|&time| time > 0.0)
        };
        let error =
            steps().filter(|(step, _)| is_candidate(step)).find_map(|(_, it)| it.error.as_ref());
        let last = trial.steps.last().map_or(&trial.candidate.kernel, |step| &step.kernel);
        Self {
            trial: trial.id,
            problem: trial.problem.clone(),
            device: trial.candidate.device,
            candidate: last.clone(),
            witness: match &trial.purpose {
                Purpose::Audit(brief) | Purpose::Proof(brief, _) => {
                    Some(brief.reference.kernel.identity())
                }
                _ => None,
            },
            verdict: match (error, &outcome.failure) {
                (Some(error), _) => Verdict::Failed(error.to_string()),
                (None, Some(error)) => Verdict::Inconclusive(error.clone()),
                (None, None) => Verdict::Timed,
            },
            times: times(true).collect(),
            reference_time: times(false).next(),
            broken_promises: Vec::new(),
            cost: outcome.cost.as_secs_f64(),
            cold_start: cold_start(outcome),
            sponsor: trial.sponsor,
            is_audit: matches!(trial.purpose, Purpose::Audit(_)),
        }
    }

    /// The same, for an inquiry that cannot go on.
    pub fn abandoned(self) -> Self {
        Self { verdict: Error::kernel("it was given up").into(), ..self }
    }
}

fn cold_start(outcome: &TrialOutcome) -> f64 {
    let excess = |times: &[Duration]| Some(*times.first()? - *times.iter().min()?);
    outcome.steps.iter().filter_map(|step| excess(&step.times)).sum::<Duration>().as_secs_f64()
}

/// Takes the outcome of an inquiry's stage, or with none, of a trial's first runs. This may read
/// every output, and make large inputs.
pub(super) fn judge(
    inquiry: Option<Inquiry>,
    outcome: TrialOutcome,
    context: &Context,
) -> Judgement {
    if let Some(mut inquiry) = inquiry {
        inquiry.finding.cost += outcome.cost.as_secs_f64();
        inquiry.finding.cold_start += cold_start(&outcome);
        return inquiry.resume(Some(outcome));
    }
    let (mut finding, candidate) = (Finding::new(&outcome), outcome.trial.candidate.clone());
    let limit = match &outcome.trial.purpose {
        _ if finding.verdict != Verdict::Timed => return Judgement::Closed(finding),
        Purpose::Timing | Purpose::Stage(_) => return Judgement::Closed(finding),
        Purpose::Forecast(limit) => *limit,
        Purpose::Audit(brief) | Purpose::Proof(brief, _) => brief.limit,
    };
    // A built-in kernel is right on any data.
    if let Some(job) = outcome.job.as_ref().filter(|_| !candidate.kernel.template().is_built_in) {
        finding.broken_promises =
            job.broken_promises(finding.candidate.problem()).unwrap_or_default();
    }
    let seed = context.settings.seed.wrapping_add(finding.trial);
    let is_unseedable = context.family(&finding.problem).is_unseedable();
    let inquire = move |mut lab: Lab| async move {
        lab.is_unseedable = is_unseedable;
        let job = Some(&outcome).filter(|outcome| !outcome.steps.is_empty());
        match &outcome.trial.purpose {
            Purpose::Audit(brief) => lab.audit(brief, &outcome).await,
            Purpose::Proof(brief, scope) => lab.prove(brief, *scope, job).await,
            _ if is_unseedable => Ok(Verdict::Forecast(None)),
            _ => lab.forecast(&outcome.trial.candidate).await.map(Verdict::Forecast),
        }
    };
    let procedure = Procedure::new(&context.devices, &candidate, limit, seed, inquire);
    Inquiry { finding, candidate, procedure }.resume(None)
}

impl Inquiry {
    fn resume(mut self, outcome: Option<TrialOutcome>) -> Judgement {
        match self.procedure.resume(outcome) {
            Progress::Ended(Ok(verdict) | Err(verdict)) => {
                Judgement::Closed(Finding { verdict, ..self.finding })
            }
            Progress::Stage(steps, seconds) => {
                let Finding { trial: id, sponsor, .. } = self.finding;
                let stage = Trial::stage(id, self.candidate.clone(), steps, seconds, sponsor);
                Judgement::Open(self.into(), stage)
            }
        }
    }
}
