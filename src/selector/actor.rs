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
use super::verdict::{self, Finding, Judgement};
use crate::background::Background;
use crate::error::{Error, Result, panic_message};
use crate::kernel::Problem;
use crate::message::{DeviceId, Ledger, Purpose, Quarantine, Routes, SelectorMessage, Sponsor};
use crate::message::{Statistics, Trial, TrialOutcome};
use crate::profile::Profile;
use crate::proof::Verdict;
use crate::telemetry::Metrics;

/// The selector's ways to the rest of the runtime.
pub(crate) struct Links {
    pub routes: Arc<Routes>,
    /// Tells the scheduler that it may start one trial.
    pub allow_trial: Box<dyn Fn() + Send>,
    /// Has it run a stage of a trial.
    pub run_stage: Box<dyn Fn(Trial) + Send>,
    /// Answers once a device has ended the jobs that it has now.
    pub fence: Box<dyn Fn(DeviceId) -> oneshot::Receiver<()> + Send>,
    /// Samples in the mailbox. Their sender drops new ones while there are many.
    pub unread_samples: Arc<AtomicUsize>,
    /// A thread of its own, so that no stage of a proof waits for a compile.
    pub judge: Background,
    pub metrics: Arc<Metrics>,
    /// Where to save, if anywhere.
    pub profile: Option<PathBuf>,
}

pub(crate) struct Actor {
    context: Arc<Context>,
    learner: Learner,
    links: Links,
    /// Trials whose outputs are being compared, and how long that took.
    judging: JoinSet<(Judgement, Duration)>,
    /// Quarantines that wait for the last jobs of their variants to end.
    reporting: JoinSet<()>,
    saver: Option<Saver>,
    busy: Duration,
}

impl Actor {
    pub fn new(context: Arc<Context>, links: Links) -> Self {
        let saver = links
            .profile
            .clone()
            .map(|path| Saver::new(path, context.clone(), links.metrics.clone()));
        Self {
            learner: Learner::new(context.clone()),
            context,
            links,
            judging: JoinSet::new(),
            reporting: JoinSet::new(),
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
                Some(Ok((judgement, time))) = self.judging.join_next() => {
                    self.busy += time;
                    self.work(|actor| actor.receive(judgement));
                }
                Some(_) = self.reporting.join_next() => {}
                () = async { tokio::time::sleep_until(due.unwrap_or_else(tokio::time::Instant::now)).await }, if due.is_some() => {
                    if self.saver.as_mut().is_some_and(Saver::is_free) {
                        self.save().await;
                    }
                }
                message = mailbox.recv() => match message {
                    Some(SelectorMessage::Stop) | None => break,
                    Some(SelectorMessage::Save(reply)) => _ = reply.send(self.save_now().await),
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
        self.finish_trials(&mut mailbox).await;
        while self.reporting.join_next().await.is_some() {}
        // A failure has been logged.
        let _ = self.save_now().await;
    }

    async fn save_now(&mut self) -> Result<()> {
        self.save().await;
        let unkept = || Error::config("there is no profile that can be written");
        self.saver.as_mut().ok_or_else(unkept)?.finish().await
    }

    /// A verdict that is on its way may be a quarantine, which must not be lost.
    async fn finish_trials(&mut self, mailbox: &mut mpsc::UnboundedReceiver<SelectorMessage>) {
        self.work(|actor| actor.learner.stop());
        loop {
            while let Some(Ok((judgement, _))) = self.judging.join_next().await {
                self.work(|actor| actor.receive(judgement));
            }
            let message = match self.learner.has_inquiries() {
                true => mailbox.recv().await,
                false => mailbox.try_recv().ok(),
            };
            match message {
                Some(SelectorMessage::Trial(outcome)) => self.work(|actor| actor.judge(*outcome)),
                Some(_) => {}
                None => return,
            }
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
            SelectorMessage::Trial(outcome) => self.judge(*outcome),
            SelectorMessage::Refuted(brief, why) => self.learner.refute(&brief, &why),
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
            SelectorMessage::Wake(pause, reply) => {
                tokio::spawn(async move {
                    tokio::time::sleep(pause).await;
                    let _ = reply.send(Ok(()));
                });
            }
            SelectorMessage::Save(_) | SelectorMessage::Stop => {}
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
                Some(Effect::Run(stage)) => (self.links.run_stage)(stage),
                Some(Effect::Concluded(finding)) => self.count(&finding),
                Some(Effect::Warn(text)) => tracing::warn!("{text}"),
                Some(Effect::Quarantined(device, ledger)) => self.report(device, ledger),
                _ => {}
            }
        }
    }

    fn judge(&mut self, mut outcome: TrialOutcome) {
        self.learner.narrow(&mut outcome.trial);
        let inquiry = self.learner.take_inquiry(&outcome.trial);
        let unjudged =
            inquiry.as_ref().map_or_else(|| Finding::new(&outcome), |it| it.finding.clone());
        match outcome.trial.purpose {
            Purpose::Timing => return self.receive(Judgement::Closed(unjudged)),
            // Its inquiry was lost when the selector started over.
            Purpose::Stage(_) if inquiry.is_none() => return,
            _ => {}
        }
        // Outputs can be large, and samples keep coming meanwhile.
        let (context, (reply, judged)) = (self.context.clone(), oneshot::channel());
        self.links.judge.run(move || {
            let started = Instant::now();
            let _ = reply.send((verdict::judge(inquiry, outcome, &context), started.elapsed()));
        });
        self.judging.spawn(async move {
            judged
                .await
                .unwrap_or_else(|_| (Judgement::Closed(unjudged.abandoned()), Duration::ZERO))
        });
    }

    fn receive(&mut self, judgement: Judgement) {
        self.tell_time();
        self.learner.receive(judgement);
    }

    fn count(&self, finding: &Finding) {
        let outcome = match &finding.verdict {
            Verdict::Timed | Verdict::Forecast(_) => "timed",
            Verdict::Agreed(_) => "proven",
            Verdict::Wrong(_) | Verdict::ReferenceWrong(..) => "rejected",
            Verdict::Failed(why) => {
                tracing::info!("{} is rejected for {}: {why}", finding.candidate, finding.problem);
                "rejected"
            }
            Verdict::Unseedable | Verdict::Inconclusive(_) => "inconclusive",
        };
        let (Finding { problem, device, is_audit, cost, .. }, metrics) =
            (finding, &self.links.metrics);
        metrics.trial(problem, *device, *is_audit, outcome, duration(*cost));
        if finding.sponsor == Sponsor::Budget {
            metrics.learning(problem, *device, *cost);
        }
    }

    /// Tells of a quarantine, once the jobs that its variant still has are counted too.
    fn report(&mut self, device: DeviceId, ledger: Arc<Ledger>) {
        self.saver.iter_mut().for_each(|saver| saver.due = tokio::time::Instant::now());
        let (name, metrics) =
            (self.context.devices[device.0].name.clone(), self.links.metrics.clone());
        let fence = (self.links.fence)(device);
        self.reporting.spawn(async move {
            let _ = fence.await;
            let evidence = ledger.evidence.lock().clone();
            if let Some(quarantine) = evidence.map(|evidence| ledger.quarantine(&name, &evidence)) {
                metrics.quarantine(&name, quarantine.jobs > 0);
                log(&quarantine);
            }
        });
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
fn log(Quarantine { candidate, device, evidence, jobs, job_ids }: &Quarantine) {
    const LISTED: usize = 8;

    if *jobs == 0 {
        return tracing::info!("{candidate} is rejected on {device}: {evidence}");
    }
    let runs = job_ids.iter().take(LISTED).map(|run| format!("{}-{}", run.start(), run.end()));
    let runs =
        Vec::from_iter(runs.chain((job_ids.len() > LISTED).then(|| "...".into()))).join(", ");
    tracing::error!(
        target: "kernelyard::quarantine",
        "{candidate} is quarantined on {device}: {evidence}. It has served {jobs} jobs ({runs}), whose results may be wrong"
    );
}
