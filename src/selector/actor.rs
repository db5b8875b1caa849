//! The selector actor: feeds the learner, and carries out what it decides.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_channel::Sender;
use dashmap::DashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::Context;
use super::learner::{Effect, Finding, Learner};
use super::proof::{self, Verdict};
use crate::background::Background;

use crate::kernel::Problem;
use crate::message::{DeviceMessage, Route, SelectorMessage, Trial, TrialOutcome};
use crate::telemetry::Metrics;

/// The selector's published view: a route for each problem in use.
pub(crate) type Routes = DashMap<Problem, Arc<Route>>;

/// The selector's ways to the rest of the runtime.
pub(crate) struct Links {
    pub routes: Arc<Routes>,
    pub devices: Vec<Sender<DeviceMessage>>,
    /// Tells the scheduler that it may start one trial.
    pub allow_trial: Box<dyn Fn() + Send>,
    /// Samples in the mailbox. Their sender drops new ones while there are many.
    pub unread_samples: Arc<AtomicUsize>,
    pub background: Background,
    pub metrics: Arc<Metrics>,
    pub profile: Option<PathBuf>,
}

pub(crate) struct Actor {
    learner: Learner,
    links: Links,
    /// Trials that are being compiled or judged. Those that end there give a finding.
    errands: JoinSet<Option<Finding>>,
}

impl Actor {
    pub fn new(context: Arc<Context>, links: Links) -> Self {
        Self { learner: Learner::new(context), links, errands: JoinSet::new() }
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<SelectorMessage>) {
        loop {
            tokio::select! {
                biased;
                Some(errand) = self.errands.join_next() => {
                    if let Ok(Some(finding)) = errand {
                        self.conclude(finding);
                    }
                }
                message = mailbox.recv() => match message {
                    Some(SelectorMessage::Kernels(kernels)) => self.learner.add_kernels(kernels),
                    Some(SelectorMessage::Met(problem)) => _ = self.learner.meet(&problem),
                    Some(SelectorMessage::Sample(sample)) => {
                        self.links.unread_samples.fetch_sub(1, Ordering::Relaxed);
                        self.learner.sample(&sample);
                    }
                    Some(SelectorMessage::Trial(outcome)) => self.judge(outcome),
                    Some(SelectorMessage::Explain(problem, reply)) => {
                        let _ = reply.send(self.learner.explain(&problem));
                    }
                    Some(SelectorMessage::Stop) | None => break,
                },
            }
            self.learner.take_effects().into_iter().for_each(|effect| self.apply(effect));
        }
        if let Some(Err(error)) =
            self.links.profile.map(|path| self.learner.learned().merge_into(&path))
        {
            tracing::warn!("what was learned is not saved: {error}");
        }
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Publish(problem, plan) => {
                // Jobs still in flight can bring back a problem whose route was forgotten.
                let route = self.links.routes.entry(problem.clone());
                route.or_insert_with(|| Arc::new(Route::new(problem, plan.clone()))).publish(plan);
            }
            Effect::Try(trial) => {
                self.errands.spawn(offer(
                    trial,
                    self.links.devices.clone(),
                    self.links.routes.clone(),
                ));
            }
            Effect::AllowTrial => (self.links.allow_trial)(),
            Effect::Switched(problem, device) => self.links.metrics.switch(&problem, device),
            Effect::Forget(problem) => _ = self.links.routes.remove(&problem),
        }
    }

    fn judge(&mut self, mut outcome: TrialOutcome) {
        let times = outcome
            .steps
            .last_mut()
            .map(|step| std::mem::take(&mut step.times))
            .unwrap_or_default();
        let unjudged = Finding {
            times,
            cost: Some(outcome.cost),
            ..finding(&outcome.trial, Verdict::Inconclusive)
        };
        if !outcome.trial.keep_outputs {
            return self.conclude(Finding { verdict: proof::judge(&outcome), ..unjudged });
        }
        // Outputs can be large, and samples keep coming meanwhile.
        let (reply, verdict) = oneshot::channel();
        self.links.background.run(move || _ = reply.send(proof::judge(&outcome)));
        self.errands.spawn(async move {
            Some(Finding { verdict: verdict.await.unwrap_or(Verdict::Inconclusive), ..unjudged })
        });
    }

    fn conclude(&mut self, finding: Finding) {
        let outcome = match &finding.verdict {
            Verdict::Timed => "timed",
            Verdict::Agreed => "proven",
            Verdict::Inconclusive => "inconclusive",
            Verdict::Rejected(why) => {
                tracing::info!("a candidate for {} is rejected: {why}", finding.problem);
                "rejected"
            }
        };
        self.links.metrics.trial(
            &finding.problem,
            finding.device,
            outcome,
            finding.cost.unwrap_or_default(),
        );
        self.learner.conclude(finding);
    }
}

/// Compiles a trial's kernels, and only then offers it, so that no job waits for those compiles.
async fn offer(
    trial: Trial,
    devices: Vec<Sender<DeviceMessage>>,
    routes: Arc<Routes>,
) -> Option<Finding> {
    for (index, step) in trial.steps.iter().enumerate() {
        let (reply, compiled) = oneshot::channel();
        let _ = devices[step.device.0].send(DeviceMessage::Compile(step.kernel.clone(), reply));
        match compiled.await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => {
                return Some(finding(&trial, proof::blame(&trial, Some(index), &error)));
            }
            Err(_) => return Some(finding(&trial, Verdict::Inconclusive)),
        }
    }
    routes.get(&trial.problem)?.offer(trial);
    None
}

fn finding(trial: &Trial, verdict: Verdict) -> Finding {
    Finding {
        problem: trial.problem.clone(),
        device: trial.candidate().device,
        candidate: trial.candidate().kernel.fingerprint,
        proof: trial.keep_outputs,
        verdict,
        times: Vec::new(),
        cost: None,
    }
}
