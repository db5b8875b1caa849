//! The selector actor: feeds the learner, and carries out what it decides.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::Context;
use super::explain::duration;
use super::learner::{Effect, Learner};
use super::saving::Saver;
use super::verdict::{self, Finding, Verdict};
use crate::background::Background;
use crate::error::panic_message;
use crate::kernel::Problem;
use crate::message::{Quarantine, Routes, SelectorMessage, Statistics, TrialOutcome};
use crate::profile::Profile;
use crate::telemetry::Metrics;

/// The selector's ways to the rest of the runtime.
pub(crate) struct Links {
    pub routes: Arc<Routes>,
    /// Tells the scheduler that it may start one trial.
    pub allow_trial: Box<dyn Fn() + Send>,
    /// Samples in the mailbox. Their sender drops new ones while there are many.
    pub unread_samples: Arc<AtomicUsize>,
    pub background: Background,
    pub metrics: Arc<Metrics>,
    /// Where to save, if anywhere.
    pub profile: Option<PathBuf>,
}

pub(crate) struct Actor {
    learner: Learner,
    links: Links,
    /// Trials whose outputs are being compared, and how long that took.
    judging: JoinSet<(Finding, Duration)>,
    saver: Option<Saver>,
    busy: Duration,
}

impl Actor {
    pub fn new(context: Arc<Context>, links: Links) -> Self {
        let saver = links.profile.clone().map(|path| Saver::new(path, links.metrics.clone()));
        Self {
            learner: Learner::new(context),
            links,
            judging: JoinSet::new(),
            saver,
            busy: Duration::ZERO,
        }
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<SelectorMessage>) {
        self.tell_time();
        loop {
            let has_work = |saver: &&Saver| self.learner.has_news || !saver.is_settled();
            let due = self.saver.as_ref().filter(has_work).map(|saver| saver.due);
            tokio::select! {
                biased;
                Some(Ok((finding, time))) = self.judging.join_next() => {
                    self.busy += time;
                    self.work(|actor| actor.conclude(&finding));
                }
                () = async { tokio::time::sleep_until(due.unwrap_or_else(tokio::time::Instant::now)).await }, if due.is_some() => {
                    if self.saver.as_mut().is_some_and(Saver::is_free) {
                        self.save().await;
                    }
                }
                message = mailbox.recv() => match message {
                    Some(SelectorMessage::Stop) | None => break,
                    Some(message) => self.work(|actor| actor.handle(message)),
                },
            }
        }
        // Until now, it might still have been registered.
        for name in self.learner.unknown_operations() {
            tracing::warn!(
                "a pin or constraint had no effect, since there is no operation `{name}`"
            );
        }
        // A verdict that is on its way may be a quarantine, which must not be lost.
        while let Some(Ok((finding, _))) = self.judging.join_next().await {
            self.work(|actor| actor.conclude(&finding));
        }
        self.save().await;
        if let Some(saver) = &mut self.saver {
            saver.finish().await;
        }
    }

    fn work(&mut self, work: impl FnOnce(&mut Self)) {
        let started = Instant::now();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            work(self);
            self.apply_effects();
        }));
        if let Err(panic) = outcome {
            tracing::error!("the selector panicked, and starts over: {}", panic_message(&*panic));
            self.links.metrics.actor_restart("selector");
            self.learner.start_over();
            self.links.routes.retain(|_, route| {
                route.is_retired.store(true, Ordering::Relaxed);
                false
            });
        }
        self.busy += started.elapsed();
    }

    fn handle(&mut self, message: SelectorMessage) {
        match message {
            SelectorMessage::Kernels(kernels, reply) => {
                self.learner.set_kernels(kernels);
                self.apply_effects();
                let _ = reply.send(());
            }
            SelectorMessage::Met(problem) => self.learner.hear_of(problem),
            SelectorMessage::Sample(sample) => {
                self.links.unread_samples.fetch_sub(1, Ordering::Relaxed);
                let booked = self.learner.sample(&sample);
                self.links.metrics.serving(&sample, booked.serving, booked.saved);
            }
            SelectorMessage::Trial(outcome) => self.judge(outcome),
            SelectorMessage::Tuning(problem, begins) => self.learner.count_tuner(problem, begins),
            SelectorMessage::Explain(problem, reply) => {
                _ = reply.send(self.learner.explain(&problem))
            }
            SelectorMessage::Statistics(reply) => {
                _ = reply
                    .send(Ok(Statistics { selector_time: self.busy, ..self.learner.statistics() }))
            }
            SelectorMessage::Hung(device, kernel, why) => {
                self.learner.hung(device, &kernel, &why.to_string())
            }
            #[cfg(test)]
            SelectorMessage::Panic => panic!("as asked"),
            SelectorMessage::Stop => {}
        }
    }

    async fn save(&mut self) {
        let mut news = Profile::default();
        if self.saver.is_some() {
            self.tell_time();
            self.work(|actor| news = actor.learner.take_news());
        }
        if let Some(saver) = &mut self.saver {
            saver.start(news).await;
        }
    }

    fn tell_time(&mut self) {
        self.learner.now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    }

    fn apply_effects(&mut self) {
        for effect in self.learner.take_effects() {
            match effect.apply(&self.links.routes) {
                Some(Effect::AllowTrial) => (self.links.allow_trial)(),
                Some(Effect::Switched(problem, device)) => {
                    self.links.metrics.switch(&problem, device)
                }
                Some(Effect::Drifted(device, drift)) => self.links.metrics.drift(device, drift),
                Some(Effect::Quarantined(quarantine)) => {
                    self.links.metrics.quarantine(&quarantine.device, quarantine.jobs > 0);
                    report(&quarantine);
                    self.saver.iter_mut().for_each(|saver| saver.due = tokio::time::Instant::now());
                }
                _ => {}
            }
        }
    }

    fn judge(&mut self, outcome: TrialOutcome) {
        if !outcome.trial.keep_outputs {
            return self.conclude(&Finding::new(&outcome, verdict::judge(&outcome)));
        }
        // Outputs can be large, and samples keep coming meanwhile.
        let (unjudged, (reply, judged)) =
            (Finding::new(&outcome, Verdict::Inconclusive), oneshot::channel());
        self.links.background.run(move || {
            let started = Instant::now();
            let _ = reply.send((verdict::judge(&outcome), started.elapsed()));
        });
        self.judging.spawn(async move {
            let (verdict, time) = judged.await.unwrap_or((Verdict::Inconclusive, Duration::ZERO));
            (Finding { verdict, ..unjudged }, time)
        });
    }

    fn conclude(&mut self, finding: &Finding) {
        let outcome = match &finding.verdict {
            Verdict::Timed => "timed",
            Verdict::Agreed { .. } => "proven",
            Verdict::Wrong(_) | Verdict::ReferenceWrong(_) => "rejected",
            Verdict::Failed(why) => {
                tracing::info!("{} is rejected for {}: {why}", finding.candidate, finding.problem);
                "rejected"
            }
            Verdict::Unseedable | Verdict::Inconclusive => "inconclusive",
        };
        self.tell_time();
        let (is_audit, metrics) = (self.learner.conclude(finding), &self.links.metrics);
        metrics.trial(&finding.problem, finding.device, is_audit, outcome, duration(finding.cost));
        if !finding.unbudgeted {
            metrics.learning(&finding.problem, finding.device, finding.cost);
        }
    }
}

impl Effect {
    /// Carries out an effect on the routes. Any other is handed back.
    pub(super) fn apply(self, routes: &Routes) -> Option<Self> {
        let offer = |problem: &Problem, trial| {
            routes.get(problem).map(|route| std::mem::replace(&mut *route.trial(), trial))
        };
        match self {
            // Jobs still in flight can bring back a problem whose route was forgotten.
            Self::Publish(route) => {
                let plan = route.plan();
                routes.entry(route.problem.clone()).or_insert(route).publish(plan);
            }
            Self::Try(trial) => _ = offer(&trial.problem.clone(), Some(trial)),
            Self::Withdraw(problem) => _ = offer(&problem, None),
            Self::TimeNext(problem, jobs) => {
                routes.get(&problem).into_iter().for_each(|route| route.time_next(jobs))
            }
            Self::Forget(problem) => {
                if let Some((_, route)) = routes.remove(&problem) {
                    route.is_retired.store(true, Ordering::Relaxed);
                }
            }
            other => return Some(other),
        }
        None
    }
}

/// It is loud if the candidate has served, since results may then be wrong.
fn report(Quarantine { candidate, device, evidence, jobs, job_ids }: &Quarantine) {
    const LISTED: usize = 8;

    if *jobs == 0 {
        return tracing::info!("{candidate} is rejected on {device}: {evidence}");
    }
    let runs = job_ids.iter().take(LISTED).map(|run| format!("{}-{}", run.start(), run.end()));
    let runs =
        Vec::from_iter(runs.chain((job_ids.len() > LISTED).then(|| "...".into()))).join(", ");
    tracing::error!(
        "{candidate} is quarantined on {device}: {evidence}. It has served {jobs} jobs ({runs}), whose results may be wrong"
    );
}
