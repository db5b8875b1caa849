//! The selector actor: feeds the learner, and carries out what it decides.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::Context;
use super::learner::{Effect, Finding, Learner};
use super::proof::{self, Verdict};
use crate::background::Background;
use crate::kernel::Problem;
use crate::message::{Route, SelectorMessage, Trial, TrialOutcome};
use crate::telemetry::Metrics;

/// The selector's published view: a route for each problem in use.
pub(crate) type Routes = DashMap<Problem, Arc<Route>>;

/// The selector's ways to the rest of the runtime.
pub(crate) struct Links {
    pub routes: Arc<Routes>,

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
    /// Trials whose outputs are being compared.
    judging: JoinSet<Finding>,
}

impl Actor {
    pub fn new(context: Arc<Context>, links: Links) -> Self {
        Self { learner: Learner::new(context), links, judging: JoinSet::new() }
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<SelectorMessage>) {
        loop {
            tokio::select! {
                biased;
                Some(Ok(finding)) = self.judging.join_next() => self.conclude(finding),
                message = mailbox.recv() => match message {
                    Some(SelectorMessage::Kernels(kernels, reply)) => {
                        self.learner.set_kernels(kernels);
                        self.apply_effects();
                        let _ = reply.send(());
                    }
                    Some(SelectorMessage::Met(problem)) => self.learner.hear_of(problem),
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
            self.apply_effects();
        }
        if let Some(Err(error)) =
            self.links.profile.map(|path| self.learner.learned().merge_into(&path))
        {
            tracing::warn!("what was learned is not saved: {error}");
        }
    }

    fn apply_effects(&mut self) {
        self.learner.take_effects().into_iter().for_each(|effect| self.apply(effect));
    }

    fn apply(&mut self, effect: Effect) {
        match effect {
            Effect::Publish(problem, plan) => {
                // Jobs still in flight can bring back a problem whose route was forgotten.
                let route = self.links.routes.entry(problem.clone());
                route.or_insert_with(|| Arc::new(Route::new(problem, plan.clone()))).publish(plan);
            }
            Effect::Try(trial) => self.offer(&trial.problem.clone(), Some(trial)),
            Effect::Withdraw(problem) => self.offer(&problem, None),
            Effect::AllowTrial => (self.links.allow_trial)(),
            Effect::Switched(problem, device) => self.links.metrics.switch(&problem, device),
            Effect::Forget(problem) => _ = self.links.routes.remove(&problem),
        }
    }

    fn offer(&self, problem: &Problem, trial: Option<Trial>) {
        if let Some(route) = self.links.routes.get(problem) {
            // Freed after the lock is released.
            let _replaced = std::mem::replace(&mut *route.trial(), trial);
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
            cost: outcome.cost,
            candidate: outcome.trial.candidate().kernel.clone(),
            device: outcome.trial.candidate().device,
            trial: outcome.trial.id,
            verdict: Verdict::Inconclusive,
        };
        if !outcome.trial.keep_outputs {
            return self.conclude(Finding { verdict: proof::judge(&outcome), ..unjudged });
        }
        // Outputs can be large, and samples keep coming meanwhile.
        let (reply, verdict) = oneshot::channel();
        self.links.background.run(move || _ = reply.send(proof::judge(&outcome)));
        self.judging.spawn(async move {
            Finding { verdict: verdict.await.unwrap_or(Verdict::Inconclusive), ..unjudged }
        });
    }

    fn conclude(&mut self, finding: Finding) {
        let problem = finding.candidate.problem();
        let outcome = match &finding.verdict {
            Verdict::Timed => "timed",
            Verdict::Agreed => "proven",
            Verdict::Inconclusive => "inconclusive",
            Verdict::Rejected(why) => {
                tracing::info!("{} is rejected for {problem}: {why}", finding.candidate);
                "rejected"
            }
        };
        self.links.metrics.trial(problem, finding.device, outcome, finding.cost);
        self.learner.conclude(finding);
    }
}
