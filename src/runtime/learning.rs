//! The calls that steer what a runtime learns, and that ask about it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Runtime;
use super::driver::Waiter;
use super::wait::block_on;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{Implementations, Problem};
use crate::message::{
    Brief, KernelSelection, Quarantine, SelectorMessage, Sponsor, Statistics, Trial,
};
use crate::proof::{Lab, Procedure, Progress, Verdict};
use crate::scheduler::Event;

/// How often a caller that tunes hears how it goes.
const PROGRESS: Duration = Duration::from_millis(20);

/// How long it waits for its first jobs before that.
const FIRST_WAIT: Duration = Duration::from_secs(2);

/// After this many jobs with no time from the device's clock, tuning gives up.
const UNTIMED_JOBS: u32 = 1000;

impl Runtime {
    /// Which candidate serves a problem now, why, and what else was considered.
    ///
    /// Where constraints leave nothing that is proven, it waits for a proof as a first job would.
    pub fn explain(&self, problem: &Problem) -> Result<KernelSelection> {
        block_on(self.explain_async(problem))
    }

    /// [`Self::explain`], without blocking.
    pub async fn explain_async(&self, problem: &Problem) -> Result<KernelSelection> {
        let explain = || {
            self.ask(|reply| self.tell_selector(SelectorMessage::Explain(problem.clone(), reply)))
        };
        match explain().await {
            Err(refusal) if refusal.kind() == ErrorKind::Kernel => {
                let all = self.core.index.get(problem.operation().name())?;
                Box::pin(self.prove_one(problem, &all, refusal)).await?;
                explain().await
            }
            answer => answer,
        }
    }

    /// Learns a problem ahead of time, on generated data and with no budget.
    ///
    /// It ends when the search does, or when `go_on`, which hears of the choice every 20 ms, says
    /// `false`. A later call, in any process that has the profile, goes on from there.
    pub fn tune(
        &self,
        problem: &Problem,
        go_on: impl FnMut(&KernelSelection) -> bool,
    ) -> Result<KernelSelection> {
        block_on(self.tune_async(problem, go_on))
    }

    /// [`Self::tune`], without blocking.
    pub async fn tune_async(
        &self,
        problem: &Problem,
        mut go_on: impl FnMut(&KernelSelection) -> bool,
    ) -> Result<KernelSelection> {
        if self.core.context.is_frozen() {
            return Err(Error::call("a runtime in `frozen` mode cannot tune"));
        }
        // A problem that no kernel can run is refused before its data is made.
        self.explain_async(problem).await?;
        let data = self.seeded_job(problem, self.core.context.settings.seed)?;
        let (job, jobs) = (data.job().prepare_async().await?, AtomicU32::new(0));
        let serve = async {
            let mut tuning = None;
            loop {
                job.submit_async().await?.wait_async().await?;
                tuning.get_or_insert_with(|| Tuning::begin(self, problem));
                jobs.fetch_add(1, Ordering::Relaxed);
            }
        };
        // Apart from the jobs, one of which may be held up by a driver's compiler.
        let watch = async {
            let (started, mut seen) = (Instant::now(), 0);
            loop {
                self.ask(|reply| self.tell_selector(SelectorMessage::Wake(PROGRESS, reply)))
                    .await?;
                let before = std::mem::replace(&mut seen, jobs.load(Ordering::Relaxed));
                if seen < 2 && started.elapsed() < FIRST_WAIT {
                    continue;
                }
                let selection = self.explain_async(problem).await?;
                let is_stuck = selection.chosen.samples == 0 && seen > UNTIMED_JOBS;
                let has_ended = seen > before.max(1) && (!selection.searching || is_stuck);
                if has_ended || !go_on(&selection) {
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
        self.ask(|reply| self.tell_selector(SelectorMessage::Save(reply))).await
    }

    /// Starts no more trials or audits until [`Self::resume_learning`]. One under way ends first.
    pub fn pause_learning(&self) {
        self.pause(true);
    }

    /// Ends a pause.
    pub fn resume_learning(&self) {
        self.pause(false);
    }

    /// How often each candidate served, how good the predictions were, and what learning has cost
    /// and saved.
    pub fn statistics(&self) -> Result<Statistics> {
        block_on(self.statistics_async())
    }

    /// [`Self::statistics`], without blocking.
    pub async fn statistics_async(&self) -> Result<Statistics> {
        self.ask(|reply| self.tell_selector(SelectorMessage::Statistics(reply))).await
    }

    /// Each variant that has disagreed with a reference, with the jobs that it served.
    pub fn quarantines(&self) -> Vec<Quarantine> {
        self.core.context.quarantines(|operation| self.core.index.find(operation))
    }

    /// The profile's file, unless profiles are off.
    pub fn profile_path(&self) -> Option<&Path> {
        self.core.profile_path.as_deref()
    }

    /// Proves a candidate that a problem's constraints allow. With none to try, gives `refusal`.
    pub(super) async fn prove_one(
        &self,
        problem: &Problem,
        all: &Arc<Implementations>,
        mut refusal: Error,
    ) -> Result<()> {
        for (brief, scope) in self.core.context.first_proofs(problem, all) {
            let own = brief.clone();
            let proof = self
                .conduct(&brief, move |mut lab| async move { lab.prove(&own, scope, None).await });
            let (Ok(verdict) | Err(verdict)) = proof.await?;
            match self.core.context.accept(&brief, scope, &verdict, all) {
                Ok(()) => return Ok(()),
                Err(error) => refusal = error,
            }
            // So that a wrong candidate is quarantined, at the shapes that it serves too.
            if let Verdict::Wrong(why) = verdict {
                self.tell_selector(SelectorMessage::Refuted(brief.into(), why));
            }
        }
        Err(refusal)
    }

    /// Has a comparison's runs made, while the caller waits.
    pub(super) async fn conduct<T, F: Future<Output = Result<T, Verdict>> + Send + 'static>(
        &self,
        brief: &Brief,
        body: impl FnOnce(Lab) -> F,
    ) -> Result<Result<T, Verdict>> {
        let (driver, seed) = (&self.core.driver, self.core.context.settings.seed);
        let mut procedure =
            Procedure::new(self.devices(), &brief.candidate, brief.limit, seed, body);
        let mut outcome = None;
        loop {
            let stage = match procedure.resume(outcome) {
                Progress::Ended(end) => return Ok(end),
                Progress::Stage(steps, seconds) => {
                    Trial::stage(0, brief.candidate.clone(), steps, seconds, Sponsor::Caller)
                }
            };
            let (place, (reply, ended)) =
                (driver.admission.admit_async().await?, oneshot::channel());
            driver.ask(place, Event::Stage(stage.into(), Some(Waiter::Trial(reply))));
            outcome = Some(ended.await.map_err(|_| Error::shut_down())?);
        }
    }

    fn pause(&self, paused: bool) {
        self.core.context.paused.store(paused, Ordering::Relaxed);
        self.core.driver.tell([Event::Pause(paused)]);
    }

    fn tell_selector(&self, message: SelectorMessage) {
        let _ = self.core.driver.selector.send(message);
    }
}

/// While it lives, a problem's trials have no budget.
struct Tuning<'a>(&'a Runtime, &'a Problem);

impl<'a> Tuning<'a> {
    fn begin(runtime: &'a Runtime, problem: &'a Problem) -> Self {
        runtime.tell_selector(SelectorMessage::Tuning(problem.clone(), true));
        Self(runtime, problem)
    }
}

impl Drop for Tuning<'_> {
    fn drop(&mut self) {
        self.0.tell_selector(SelectorMessage::Tuning(self.1.clone(), false));
    }
}
