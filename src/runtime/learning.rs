//! The methods that control learning, and that report on it.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::handle::Runtime;
use super::wait::block_on;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Problem;
use crate::mailbox::SelectorMessage;
use crate::message::{KernelSelection, Statistics};
use crate::route::Quarantine;
use crate::scheduler::Event;

/// How often `tune` reports its progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(20);

/// `tune` reports no progress until two jobs have run, or this long has passed.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(2);

/// Each stage of a proof or a forecast would queue behind one of `tune`'s jobs. So if those take this
/// long, the next one waits for the trial to end.
const SLOW_JOB: Duration = Duration::from_millis(2);

/// `tune` gives up if this many jobs produce no timing.
const MAX_UNTIMED_JOBS: u32 = 1000;

impl Runtime {
    /// Which candidate serves a problem now, why, and what else was considered.
    ///
    /// If constraints allow no proven candidate, this waits for a proof, as a first job would.
    pub fn explain(&self, problem: &Problem) -> Result<KernelSelection> {
        block_on(self.explain_async(problem))
    }

    /// [`Self::explain`], without blocking.
    pub async fn explain_async(&self, problem: &Problem) -> Result<KernelSelection> {
        if let Some(kernels) = self.core.index.find(problem.operation().name())
            && let Some(bucket) = self.core.context.bucket(problem, None, &kernels)
            && !self.core.routes.get(&bucket).is_some_and(|route| route.is_closed())
            && let Ok(selection) = self.explain_exactly(&bucket).await
        {
            return Ok(selection);
        }
        self.explain_exactly(problem).await
    }

    async fn explain_exactly(&self, problem: &Problem) -> Result<KernelSelection> {
        let explain = || {
            self.request(|reply| {
                self.send_to_selector(SelectorMessage::Explain(problem.clone(), reply))
            })
        };
        match explain().await {
            Err(refusal) if refusal.kind() == ErrorKind::Kernel => {
                let kernels = self.core.index.get(problem.operation().name())?;
                Box::pin(self.prove_one(problem, &kernels, refusal)).await?;
                explain().await
            }
            answer => answer,
        }
    }

    /// Learns a problem ahead of time, on generated data and with no budget.
    ///
    /// Every 20 ms, it calls `keep_going` with the current choice. It returns when the search ends
    /// or `keep_going` returns `false`. A later call resumes the search, in any process that has
    /// the profile.
    pub fn tune(
        &self,
        problem: &Problem,
        keep_going: impl FnMut(&KernelSelection) -> bool,
    ) -> Result<KernelSelection> {
        block_on(self.tune_async(problem, keep_going))
    }

    /// [`Self::tune`], without blocking.
    pub async fn tune_async(
        &self,
        problem: &Problem,
        mut keep_going: impl FnMut(&KernelSelection) -> bool,
    ) -> Result<KernelSelection> {
        self.refuse_while_recording("a problem cannot be tuned")?;
        self.refuse_tuning_if_frozen()?;
        // A problem that no kernel can run is refused before its data is made.
        self.explain_async(problem).await?;
        let data = self.seeded_job(problem, self.core.context.settings.seed)?;
        let (job, jobs) = (data.job().prepare_async().await?, AtomicU32::new(0));
        let serve = async {
            let mut tuning: Option<TuningGuard> = None;
            loop {
                let started = Instant::now();
                job.submit_async().await?.wait_async().await?;
                let (is_slow, tuned) = (started.elapsed() > SLOW_JOB, job.tuned_problem().await?);
                if tuning.as_ref().is_none_or(|guard| guard.1 != tuned) {
                    tuning = Some(TuningGuard::begin(self, tuned.clone()));
                }
                jobs.fetch_add(1, Ordering::Relaxed);
                if is_slow {
                    self.request(|reply| {
                        self.send_to_selector(SelectorMessage::AwaitTrial(tuned, reply))
                    })
                    .await?;
                }
            }
        };
        // Progress is reported from a separate future, since a job may be stuck in a driver's
        // compiler.
        let watch = async {
            let (started, mut seen) = (Instant::now(), 0);
            loop {
                self.request(|reply| {
                    self.send_to_selector(SelectorMessage::Wake(PROGRESS_INTERVAL, reply))
                })
                .await?;
                let before = std::mem::replace(&mut seen, jobs.load(Ordering::Relaxed));
                if seen < 2 && started.elapsed() < WARM_UP_TIMEOUT {
                    continue;
                }
                let selection = self.explain_exactly(&job.tuned_problem().await?).await?;
                let is_stuck = selection.chosen.samples == 0 && seen > MAX_UNTIMED_JOBS;
                let has_ended = seen > before.max(1) && (!selection.searching || is_stuck);
                if has_ended || !keep_going(&selection) {
                    return Ok(selection);
                }
            }
        };
        tokio::select! {
            biased;
            outcome = watch => outcome,
            failure = serve => failure,
        }
    }

    /// Saves what has been learned so far, and fails if it cannot.
    pub fn save_profile(&self) -> Result<()> {
        block_on(self.save_profile_async())
    }

    /// [`Self::save_profile`], without blocking.
    pub async fn save_profile_async(&self) -> Result<()> {
        self.request(|reply| self.send_to_selector(SelectorMessage::Save(reply))).await
    }

    /// Takes in at once what other processes have saved to the profile. A runtime does that by
    /// itself about once a second.
    pub fn refresh_profile(&self) -> Result<()> {
        block_on(self.refresh_profile_async())
    }

    /// [`Self::refresh_profile`], without blocking.
    pub async fn refresh_profile_async(&self) -> Result<()> {
        self.request(|reply| self.send_to_selector(SelectorMessage::Refresh(reply))).await
    }

    /// Starts no more trials or audits until [`Self::resume_learning`]. One that is running
    /// finishes.
    pub fn pause_learning(&self) {
        self.set_paused(true);
    }

    /// Undoes [`Self::pause_learning`].
    pub fn resume_learning(&self) {
        self.set_paused(false);
    }

    /// How often each candidate served, how good the predictions were, and what learning has cost
    /// and saved.
    pub fn statistics(&self) -> Result<Statistics> {
        block_on(self.statistics_async())
    }

    /// [`Self::statistics`], without blocking.
    pub async fn statistics_async(&self) -> Result<Statistics> {
        self.request(|reply| self.send_to_selector(SelectorMessage::Statistics(reply))).await
    }

    /// Each variant that has disagreed with a reference, with the jobs that it served.
    pub fn quarantines(&self) -> Vec<Quarantine> {
        self.core.context.quarantines(|operation| self.core.index.find(operation))
    }

    /// Says that the application begins a frame. Until the next, at most one trial starts, which
    /// [`frame_slack`](crate::RuntimeBuilder::frame_slack) limits. A proof is spread over many frames.
    ///
    /// After a second with no frame, trials no longer wait for one.
    pub fn begin_frame(&self) {
        self.core.driver.send([Event::Frame]);
    }

    /// The setting `selector.budget`.
    #[doc(hidden)]
    pub fn budget(&self) -> f64 {
        self.core.context.settings.budget
    }

    /// The setting `selector.max_trial`.
    #[doc(hidden)]
    pub fn max_trial(&self) -> Duration {
        self.core.context.settings.max_trial
    }

    /// The profile's file, unless profiles are off.
    pub fn profile_path(&self) -> Option<&Path> {
        self.core.profile_path.as_deref()
    }

    pub(super) fn refuse_tuning_if_frozen(&self) -> Result<()> {
        if self.core.context.is_frozen() {
            return Err(Error::call("a runtime in `frozen` mode cannot tune"));
        }
        Ok(())
    }

    fn set_paused(&self, paused: bool) {
        self.core.context.paused.store(paused, Ordering::Relaxed);
        self.core.driver.send([Event::Pause(paused)]);
    }
}

/// Exempts a problem's trials from the budget, until it is dropped.
pub(super) struct TuningGuard(Runtime, Problem);

impl TuningGuard {
    pub fn begin(runtime: &Runtime, problem: Problem) -> Self {
        runtime.send_to_selector(SelectorMessage::Tuning(problem.clone(), true));
        Self(runtime.clone(), problem)
    }
}

impl Drop for TuningGuard {
    fn drop(&mut self) {
        self.0.send_to_selector(SelectorMessage::Tuning(self.1.clone(), false));
    }
}
