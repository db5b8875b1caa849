//! The selector actor: feeds the learner, and carries out what it decides.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::saver::{Event, Saver};
use crate::error::{Error, Result, panic_message};
use crate::kernel::Problem;
use crate::mailbox::SelectorMessage;
use crate::message::{DeviceId, TrialFunding, TrialPurpose};
use crate::message::{Statistics, Trial, TrialOutcome};
use crate::profile::{NewsScope, ProfileData, Store};
use crate::proof::Verdict;
use crate::route::{Quarantine, Routes, VariantUsage};
use crate::telemetry::Metrics;
use crate::thread::background::ThreadPool;
use kernelyard_core::selector::{Context, Effect, Learner, TrialProgress, TrialResult, duration};

/// The selector's connections to the rest of the runtime.
pub(crate) struct Channels {
    pub routes: Arc<Routes>,
    /// Tells the scheduler that it may start one trial.
    pub allow_trial: Box<dyn Fn() + Send>,
    /// Tells the scheduler to stop compiling for trials, or to resume.
    pub hold_compiles: Box<dyn Fn(bool) + Send>,
    /// Asks the scheduler to run a stage of a trial.
    pub run_stage: Box<dyn Fn(Trial) + Send>,
    /// Answers once a device has finished the jobs that it holds at the time of the call.
    pub fence: Box<dyn Fn(DeviceId) -> oneshot::Receiver<()> + Send>,
    /// Samples in the mailbox. Their sender drops new ones while there are many.
    pub unread_samples: Arc<AtomicUsize>,
    /// Compares outputs. It has its own thread, so that a proof never queues behind a compile.
    pub judge: ThreadPool,
    pub metrics: Arc<Metrics>,
    /// The profile in use, if any.
    pub store: Option<Arc<dyn Store>>,
    /// Why nothing may be saved, if so.
    pub save_refusal: Option<Error>,
}

pub(crate) struct Actor {
    context: Arc<Context>,
    learner: Learner,
    links: Channels,
    /// Trials whose outputs are being compared, and how long that took.
    evaluations: JoinSet<(TrialProgress, Duration)>,
    /// Quarantines that wait for the last jobs of their variants to end.
    quarantine_reports: JoinSet<()>,
    /// Where the next stage goes, for each trial that the application runs.
    external_trials: HashMap<u64, oneshot::Sender<Trial>>,
    /// Callers that tune, and wait for a trial to end.
    trial_waiters: Vec<(Problem, oneshot::Sender<Result<()>>)>,
    saver: Option<Saver>,
    started: Instant,
    busy: Duration,
    /// What a second on another thread costs the jobs. It takes one core of many, but counts as two,
    /// since a job waits for its slowest thread.
    background_share: f64,
}

impl Actor {
    pub fn new(context: Arc<Context>, links: Channels) -> Self {
        let saver = links.store.clone().map(|store| Saver::new(store, links.metrics.clone()));
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            learner: Learner::new(context.clone()),
            context,
            links,
            evaluations: JoinSet::new(),
            quarantine_reports: JoinSet::new(),
            external_trials: HashMap::new(),
            trial_waiters: Vec::new(),
            saver,
            started: Instant::now(),
            busy: Duration::ZERO,
            background_share: (2.0 / cores as f64).min(1.0),
        }
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<SelectorMessage>) {
        self.update_time();
        loop {
            tokio::select! {
                biased;
                Some(Ok((progress, time))) = self.evaluations.join_next() => {
                    self.busy += time;
                    let comparing = time.mul_f64(self.background_share);
                    self.work_after(comparing, |actor| actor.receive(progress));
                }
                Some(_) = self.quarantine_reports.join_next() => {}
                Some(event) = async { Some(self.saver.as_mut()?.next_event().await) } => match event {
                    Event::Due { may_save, scope } => self.start_turn(may_save, scope),
                    Event::Ended(news) => self.take_in(&news),
                },
                message = mailbox.recv() => match message {
                    Some(SelectorMessage::Stop) | None => break,
                    Some(SelectorMessage::Save(reply)) => _ = reply.send(self.save_now().await),
                    Some(SelectorMessage::Refresh(reply)) => _ = reply.send(self.refresh().await),
                    Some(message @ SelectorMessage::NewProblem(_, Some(time))) => {
                        self.work_after(time, |actor| actor.handle(message))
                    }
                    Some(message) => self.work(|actor| actor.handle(message)),
                },
            }
        }
        // Only at shutdown is it certain that an operation will never be registered.
        for name in self.learner.unknown_operations() {
            tracing::warn!(
                "a pin or constraint had no effect, since there is no operation `{name}`"
            );
        }
        self.finish_trials(&mut mailbox).await;
        while self.quarantine_reports.join_next().await.is_some() {}
        // A failure has been logged.
        let _ = self.save_now().await;
    }

    fn statistics(&self) -> Statistics {
        let mut statistics = self.learner.statistics();
        statistics.selector_time = self.busy;
        statistics
    }

    async fn save_now(&mut self) -> Result<()> {
        if let Some(refusal) = &self.links.save_refusal {
            return Err(refusal.clone());
        }
        let _ = self.finish_turn().await;
        let changes = self.take_unsaved();
        if let Some(saver) = &mut self.saver {
            saver.start(Some(changes), None);
        }
        self.finish_turn().await
    }

    async fn refresh(&mut self) -> Result<()> {
        let _ = self.finish_turn().await;
        if let Some(saver) = &mut self.saver {
            saver.start(None, Some(NewsScope::All));
        }
        self.finish_turn().await
    }

    /// Waits for the trials under way, since one may end in a quarantine that must be saved.
    async fn finish_trials(&mut self, mailbox: &mut mpsc::UnboundedReceiver<SelectorMessage>) {
        self.work(|actor| actor.learner.stop());
        loop {
            while let Some(Ok((progress, _))) = self.evaluations.join_next().await {
                self.work(|actor| actor.receive(progress));
            }
            let message = if self.learner.has_staged_trials() {
                mailbox.recv().await
            } else {
                mailbox.try_recv().ok()
            };
            match message {
                Some(SelectorMessage::Trial(outcome)) => {
                    self.work(|actor| actor.evaluate(*outcome))
                }
                Some(_) => {}
                None => return,
            }
        }
    }

    /// Does some work and applies its effects. If that panics, the learner restarts.
    fn work(&mut self, work: impl FnOnce(&mut Self)) {
        self.work_after(Duration::ZERO, work);
    }

    /// The same, for work that another thread has spent this long to prepare.
    fn work_after(&mut self, preparation: Duration, work: impl FnOnce(&mut Self)) {
        let started = Instant::now();
        self.learner.uptime = started - self.started;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            work(self);
            self.apply_effects();
            self.wake_trial_waiters();
        }));
        if let Err(panic) = outcome {
            tracing::error!("the selector panicked, and starts over: {}", panic_message(&*panic));
            self.links.metrics.actor_restart("selector");
            self.learner.restart();
            self.external_trials.clear();
            self.links.routes.retain(|_, route| {
                route.is_retired.store(true, Ordering::Relaxed);
                false
            });
        }
        let time = started.elapsed();
        self.busy += time;
        self.learner.charge_calls(preparation + time);
    }

    fn handle(&mut self, message: SelectorMessage) {
        match message {
            SelectorMessage::Kernels(kernels, reply) => {
                self.learner.set_kernels(kernels);
                self.apply_effects();
                let _ = reply.send(());
            }
            SelectorMessage::Activate(device, reply) => {
                self.learner.activate(device);
                self.apply_effects();
                let _ = reply.send(Ok(()));
            }
            SelectorMessage::NewProblem(problem, prediction) => {
                self.learner.add_problem(problem, prediction.is_some())
            }
            SelectorMessage::Compiled(time) => {
                self.learner.charge_compile(time.mul_f64(self.background_share))
            }
            SelectorMessage::Sample(sample) => {
                self.links.unread_samples.fetch_sub(1, Ordering::Relaxed);
                let value = self.learner.record_sample(&sample);
                self.links.metrics.serving(&sample, value.serving, value.saved);
            }
            SelectorMessage::Trial(outcome) => self.evaluate(*outcome),
            SelectorMessage::ExternalTrial(outcome, next_stage) => {
                self.external_trials.insert(outcome.trial.id, next_stage);
                self.evaluate(*outcome)
            }
            SelectorMessage::Refuted(comparison, why) => {
                self.learner.quarantine_refuted(&comparison, &why)
            }
            SelectorMessage::Tuning(problem, begins) => {
                self.learner.count_tuning_call(problem, begins)
            }
            SelectorMessage::AwaitTrial(problem, reply) => {
                self.trial_waiters.push((problem, reply))
            }
            SelectorMessage::Explain(problem, reply) => {
                _ = reply.send(self.learner.explain(&problem))
            }
            SelectorMessage::Statistics(reply) => _ = reply.send(Ok(self.statistics())),
            SelectorMessage::Reject(device, kernel, why) => {
                self.learner.reject(device, &kernel, &why.to_string())
            }
            #[cfg(test)]
            SelectorMessage::Panic => panic!("as asked"),
            SelectorMessage::Wake(pause, reply) => {
                tokio::spawn(async move {
                    tokio::time::sleep(pause).await;
                    let _ = reply.send(Ok(()));
                });
            }
            SelectorMessage::Save(_) | SelectorMessage::Refresh(_) | SelectorMessage::Stop => {}
        }
    }

    /// Starts the saver's regular turn. New times alone wait for a save that has more to add.
    fn start_turn(&mut self, may_save: bool, scope: NewsScope) {
        let changes = match (may_save && self.links.save_refusal.is_none(), self.learner.needs_save)
        {
            (true, true) => Some(self.take_unsaved()),
            (true, false) => Some(ProfileData::default()),
            (false, _) => None,
        };
        if let Some(saver) = &mut self.saver {
            saver.start(changes, Some(scope));
        }
    }

    async fn finish_turn(&mut self) -> Result<()> {
        let Some(saver) = &mut self.saver else { return Ok(()) };
        let (outcome, news) = saver.finish().await;
        self.take_in(&news);
        outcome
    }

    fn take_unsaved(&mut self) -> ProfileData {
        let mut unsaved = ProfileData::default();
        self.update_time();
        self.work(|actor| unsaved = actor.learner.take_unsaved());
        unsaved
    }

    fn take_in(&mut self, news: &ProfileData) {
        let started = Instant::now();
        self.work(|actor| actor.learner.take_in(news));
        if let Some(saver) = &mut self.saver {
            saver.count_news_time(started.elapsed());
            let saving = std::mem::take(&mut saver.uncharged);
            self.learner.charge_background(saving.mul_f64(self.background_share));
        }
    }

    fn update_time(&mut self) {
        self.learner.unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    }

    fn apply_effects(&mut self) {
        for effect in self.learner.take_effects() {
            match effect.apply(&self.links.routes) {
                Some(Effect::AllowTrial) => (self.links.allow_trial)(),
                Some(Effect::HoldCompiles(are_held)) => (self.links.hold_compiles)(are_held),
                Some(Effect::Switched(problem, device)) => {
                    self.links.metrics.switch(&problem, device)
                }
                Some(Effect::Drifted(device, drift)) => self.links.metrics.drift(device, drift),
                Some(Effect::RunStage(stage)) => self.run_stage(stage),
                Some(Effect::TrialEnded(result)) => {
                    self.external_trials.remove(&result.trial);
                    self.count_trial(&result)
                }
                Some(Effect::Warn(text)) => tracing::warn!("{text}"),
                Some(Effect::Quarantined(device, variant_usage)) => {
                    self.report_quarantine(device, variant_usage)
                }
                _ => {}
            }
        }
    }

    /// A trial is under way from when a job takes it off its route until the learner has its result.
    fn wake_trial_waiters(&mut self) {
        let is_under_way = |problem: &Problem| {
            self.learner.awaits_trial(problem)
                && self.links.routes.get(problem).is_some_and(|route| !route.has_trial())
        };
        for (_, reply) in self.trial_waiters.extract_if(.., |(problem, _)| !is_under_way(problem)) {
            let _ = reply.send(Ok(()));
        }
    }

    fn run_stage(&mut self, stage: Trial) {
        let Some(application) = self.external_trials.remove(&stage.id) else {
            return (self.links.run_stage)(stage);
        };
        if let Err(stage) = application.send(stage) {
            self.evaluate(TrialOutcome {
                failure: Some(Error::cancelled()),
                ..TrialOutcome::empty(stage)
            });
        }
    }

    fn evaluate(&mut self, mut outcome: TrialOutcome) {
        self.learner.skip_passed_rounds(&mut outcome.trial);
        let staged = self.learner.take_staged(&outcome.trial);
        let so_far =
            staged.as_ref().map_or_else(|| TrialResult::new(&outcome), |it| it.result.clone());
        match outcome.trial.purpose {
            TrialPurpose::Timing => return self.receive(TrialProgress::Finished(so_far)),
            // The trial that it belongs to was lost when the selector restarted.
            TrialPurpose::Stage(_) if staged.is_none() => {
                return drop(self.external_trials.remove(&outcome.trial.id));
            }
            _ => {}
        }
        // Comparing large outputs is slow, and this thread must keep reading samples.
        let (context, (reply, evaluated)) = (self.context.clone(), oneshot::channel());
        self.links.judge.run(move || {
            let started = Instant::now();
            let _ = reply.send((context.evaluate(staged, outcome), started.elapsed()));
        });
        self.evaluations.spawn(async move {
            evaluated
                .await
                .unwrap_or_else(|_| (TrialProgress::Finished(so_far.abandoned()), Duration::ZERO))
        });
    }

    fn receive(&mut self, progress: TrialProgress) {
        self.update_time();
        self.learner.record_progress(progress);
    }

    fn count_trial(&self, result: &TrialResult) {
        let outcome = match &result.verdict {
            Verdict::Timed | Verdict::Forecast(_) => "timed",
            Verdict::Agreed(_) => "proven",
            Verdict::Wrong(_) | Verdict::ReferenceWrong(..) => "rejected",
            Verdict::Failed(why) => {
                tracing::info!("{} is rejected for {}: {why}", result.candidate, result.problem);
                "rejected"
            }
            Verdict::Unseedable | Verdict::Inconclusive(_) => "inconclusive",
        };
        let (TrialResult { problem, device, is_audit, cost, .. }, metrics) =
            (result, &self.links.metrics);
        metrics.trial(problem, *device, *is_audit, outcome, duration(*cost));
        if result.funding == TrialFunding::Budget {
            metrics.learning(problem, *device, *cost);
        }
    }

    /// Saves a quarantine at once, and reports it when its variant's last jobs have been counted.
    fn report_quarantine(&mut self, device: DeviceId, variant_usage: Arc<VariantUsage>) {
        if let Some(saver) = &mut self.saver {
            saver.hurry();
        }
        let (name, metrics) =
            (self.context.devices[device.0].name.clone(), self.links.metrics.clone());
        let fence = (self.links.fence)(device);
        self.quarantine_reports.spawn(async move {
            let _ = fence.await;
            let evidence = variant_usage.evidence.lock().clone();
            if let Some(quarantine) =
                evidence.map(|evidence| variant_usage.quarantine(&name, &evidence))
            {
                metrics.quarantine(&name, quarantine.jobs > 0);
                log(&quarantine);
            }
        });
    }
}

/// Logs an error if the candidate has served jobs, since their results may be wrong.
fn log(Quarantine { candidate, device, evidence, jobs, job_ids, .. }: &Quarantine) {
    /// The ranges of job ids that fit on a line.
    const MAX_LISTED: usize = 8;

    if *jobs == 0 {
        return tracing::info!("{candidate} is rejected on {device}: {evidence}");
    }
    let runs = job_ids.iter().take(MAX_LISTED).map(|run| format!("{}-{}", run.start(), run.end()));
    let mut runs = Vec::from_iter(runs).join(", ");
    if job_ids.len() > MAX_LISTED {
        runs += ", ...";
    }
    tracing::error!(
        target: "kernelyard::quarantine",
        "{candidate} is quarantined on {device}: {evidence}. It has served {jobs} jobs ({runs}), whose results may be wrong"
    );
}
