//! A submitted job: waiting for it, and cancelling it.

use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::wait::{block_for, block_on};
use crate::error::{Error, Result};
use crate::message::KernelSelection;
use crate::route::{Chosen, Route};
use crate::shared::Handover;

/// How long a wait for a handover spins first. Most come within a few microseconds.
const HANDOVER_SPIN: Duration = Duration::from_micros(40);

const QUEUED: u8 = 0;
const COMMITTED: u8 = 1;
const CANCELLED: u8 = 2;

/// What a job's handles share with the scheduler.
#[derive(Debug)]
pub(super) struct JobState {
    pub id: u64,
    /// It changes once, from `QUEUED`. That decides a race between dispatching and cancelling.
    status: AtomicU8,
    outcome: SetOnce<Result<JobReport>>,
    /// Of short jobs, only a sample has these, since reading the clock would slow them.
    timestamps: Option<Box<Timestamps>>,
    /// Set if it uses shared memory.
    pub handover: Option<Arc<Handover>>,
}

#[derive(Debug)]
struct Timestamps {
    submitted: Instant,
    dispatched: OnceLock<Instant>,
}

impl JobState {
    /// A replay has no one route, and its latency is not measured.
    pub fn new(id: u64, route: Option<&Route>, handover: Option<Arc<Handover>>) -> Arc<Self> {
        let timestamps = if route.is_some_and(|route| route.samples_latency(id)) {
            Some(Box::new(Timestamps { submitted: Instant::now(), dispatched: OnceLock::new() }))
        } else {
            None
        };
        let (status, outcome) = (AtomicU8::new(QUEUED), SetOnce::new());
        Arc::new(Self { id, status, outcome, timestamps, handover })
    }

    /// The time from submit to dispatch, and the time from submit until now.
    pub fn latency(&self) -> Option<(Duration, Duration)> {
        let Timestamps { submitted, dispatched } = self.timestamps.as_deref()?;
        Some((*dispatched.get()? - *submitted, submitted.elapsed()))
    }

    pub fn is_cancelled(&self) -> bool {
        self.status.load(Ordering::Relaxed) == CANCELLED
    }

    /// Marks the job as dispatched, after which it cannot be cancelled. Returns `false` if it was
    /// cancelled first.
    pub fn commit(&self) -> bool {
        if let Some(timestamps) = &self.timestamps {
            timestamps.dispatched.get_or_init(Instant::now);
        }
        self.leave_queue(COMMITTED)
    }

    /// Passes the outcome to those who wait, unless the job was cancelled.
    pub fn end(&self, outcome: Result<JobReport>) {
        // A job that could not be placed was never dispatched, so it may not be committed yet.
        if self.commit() {
            let _ = self.outcome.set(outcome);
        }
    }

    /// Moves a queued job to `status`. Returns whether the job has that status afterwards.
    fn leave_queue(&self, status: u8) -> bool {
        match self.status.compare_exchange(QUEUED, status, Ordering::Relaxed, Ordering::Relaxed) {
            Ok(_) => true,
            Err(current) => current == status,
        }
    }
}

/// What the jobs of a staged call or of a replay share. The last of them to finish ends the call.
pub(super) struct Steps {
    pub job_state: Arc<JobState>,
    /// Its share of a permit.
    pub share: Arc<()>,
    /// What served the call's own jobs, and their error or else a copy's.
    pub outcome: Mutex<(Vec<Chosen>, Result<()>)>,
}

impl Steps {
    pub fn new(job_state: Arc<JobState>, share: Arc<()>) -> Self {
        Self { job_state, share, outcome: Mutex::new((Vec::new(), Ok(()))) }
    }

    pub fn record(
        &self,
        is_own: bool,
        chosen: impl IntoIterator<Item = Chosen>,
        result: Result<()>,
    ) {
        let outcome = &mut *self.outcome.lock();
        if result.is_err() && (is_own || outcome.1.is_ok()) {
            outcome.1 = result;
        }
        if is_own {
            outcome.0.extend(chosen);
        }
    }
}

/// A submitted job. Dropping this handle does not cancel it.
#[derive(Debug, Clone)]
pub struct Job(pub(super) Arc<JobState>);

impl Job {
    /// What a submit gives while a graph is recorded.
    pub(super) fn recorded() -> Self {
        let state = JobState::new(0, None, None);
        state.end(Err(Error::call(
            "a job that is recorded does not run, so it cannot be waited for",
        )));
        Self(state)
    }

    /// Its number. A runtime counts its jobs from 1, and a [`Quarantine`](crate::Quarantine) lists them.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Waits for the job to end. If one that it depended on failed, that error is returned.
    pub fn wait(&self) -> Result<JobReport> {
        block_on(self.wait_async())
    }

    /// [`Self::wait`], but returns `None` if the job has not ended in time. The job keeps running.
    ///
    /// In async code, put the executor's own timeout around [`Self::wait_async`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<JobReport>> {
        block_for(timeout, self.wait_async())
    }

    /// [`Self::wait`], without blocking.
    pub async fn wait_async(&self) -> Result<JobReport> {
        let outcome = self.0.outcome.wait().await.clone();
        if let Some(handover) = &self.0.handover {
            handover.is_reported.store(true, Ordering::Relaxed);
        }
        outcome
    }

    /// Waits until the application may use the job's [shared memory](crate::Runtime::import) again.
    /// On a GPU that is once the job is on the application's stream or queue, so that what is put there
    /// next sees its result. On the host it is once the job has ended. With no shared memory, it returns
    /// at once.
    ///
    /// It returns any failure up to then. After a later one on CUDA, such as an index out of range, the
    /// job's contiguous outputs of floats hold NaN. Unless [`Self::wait`] has returned such an error, the
    /// next call on shared memory returns it, and submits nothing.
    pub fn enqueued(&self) -> Result<()> {
        block_on(self.enqueued_async())
    }

    /// [`Self::enqueued`], without blocking. It may spin for some microseconds.
    pub async fn enqueued_async(&self) -> Result<()> {
        match &self.0.handover {
            Some(handover) => handed_over(handover).await,
            None => Ok(()),
        }
    }

    /// Drops `owner` once the job has ended, on any thread. It stands in for the
    /// [owners](crate::SharedMemory::owner) of imports that outlive their memory.
    #[doc(hidden)]
    pub fn keep_alive(&self, owner: Box<dyn Send>) {
        if let Some(handover) = &self.0.handover {
            handover.keep_alive(owner);
        }
    }

    /// Stops the job from running, unless its device already has it. Returns whether it is stopped.
    ///
    /// It then fails with [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), and poisons its
    /// outputs as any failure does.
    pub fn cancel(&self) -> bool {
        let is_cancelled = self.0.leave_queue(CANCELLED);
        if is_cancelled {
            let _ = self.0.outcome.set(Err(Error::cancelled()));
        }
        is_cancelled
    }
}

pub(super) async fn handed_over(handover: &Handover) -> Result<()> {
    let mut started = None;
    while !handover.is_settled()
        && started.get_or_insert_with(Instant::now).elapsed() < HANDOVER_SPIN
    {
        // The device's actor may be waiting for this very core.
        std::thread::yield_now();
    }
    poll_fn(|context| handover.poll(context)).await
}

/// How a job was served.
#[derive(Clone)]
pub struct JobReport(Chosen, Option<Arc<Vec<Chosen>>>);

impl JobReport {
    pub(super) fn new(chosen: Chosen) -> Self {
        Self(chosen, None)
    }

    /// The report of a call that ran these, if it ran any.
    pub(super) fn of_all(all: Vec<Chosen>) -> Option<Self> {
        let longest = all.iter().max_by_key(|chosen| chosen.predicted)?.clone();
        Some(Self(longest, Some(all.into())))
    }

    pub(super) fn chosen(&self) -> &Chosen {
        &self.0
    }

    /// Which candidate ran and why, as things stood when the job was dispatched. For a graph's
    /// replay, that of its longest job.
    pub fn selection(&self) -> &KernelSelection {
        &self.0.selection
    }

    /// Whether that candidate has since been found to disagree with a reference, on any job. For a
    /// replay, whether any of its candidates has.
    pub fn is_suspect(&self) -> bool {
        let mut all = self.1.iter().flat_map(|all| all.iter()).chain([&self.0]);
        all.any(|chosen| chosen.variant_usage.is_suspect())
    }
}

impl fmt::Debug for JobReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobReport").field(self.selection()).finish()
    }
}
