//! A submitted job: waiting for it, and giving up on it.

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

use super::wait::{block_for, block_on};
use crate::error::{Error, Result};
use crate::message::{Chosen, KernelSelection, Route};

const QUEUED: u8 = 0;
const COMMITTED: u8 = 1;
const CANCELLED: u8 = 2;

/// What a job's handles share with the scheduler.
#[derive(Debug)]
pub(super) struct Ticket {
    pub id: u64,
    /// It leaves `QUEUED` once.
    state: AtomicU8,
    outcome: SetOnce<Result<JobReport>>,
    /// Only a sample of short jobs has one, since reading the time would slow them.
    clock: Option<Box<Clock>>,
}

#[derive(Debug)]
struct Clock {
    submitted: Instant,
    dispatched: OnceLock<Instant>,
}

impl Ticket {
    pub fn new(id: u64, route: &Route) -> Arc<Self> {
        let clock = route
            .is_clocked(id)
            .then(|| Box::new(Clock { submitted: Instant::now(), dispatched: OnceLock::new() }));
        Arc::new(Self { id, state: AtomicU8::new(QUEUED), outcome: SetOnce::new(), clock })
    }

    /// The time from its submit to its dispatch, and to now.
    pub fn latency(&self) -> Option<(Duration, Duration)> {
        let Clock { submitted, dispatched } = self.clock.as_deref()?;
        Some((*dispatched.get()? - *submitted, submitted.elapsed()))
    }

    pub fn is_cancelled(&self) -> bool {
        self.state.load(Ordering::Relaxed) == CANCELLED
    }

    pub fn commit(&self) -> bool {
        self.clock.iter().for_each(|clock| _ = clock.dispatched.get_or_init(Instant::now));
        self.leave_queue(COMMITTED)
    }

    pub fn end(&self, outcome: Result<JobReport>) {
        // One that could not be placed ends without having been dispatched.
        if self.commit() {
            let _ = self.outcome.set(outcome);
        }
    }

    /// Returns whether it is now in this state.
    fn leave_queue(&self, state: u8) -> bool {
        let left = self.state.compare_exchange(QUEUED, state, Ordering::Relaxed, Ordering::Relaxed);
        left.is_ok() || left == Err(state)
    }
}

/// A submitted job. It runs whether or not this is kept.
#[derive(Debug, Clone)]
pub struct Job(pub(super) Arc<Ticket>);

impl Job {
    /// Its number. A runtime counts its jobs from 1, and a [`Quarantine`](crate::Quarantine) lists them.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Waits for the job to end. If one that it depended on failed, that error is returned.
    pub fn wait(&self) -> Result<JobReport> {
        block_on(self.wait_async())
    }

    /// [`Self::wait`], which gives `None` if the job has not ended in this time. The job goes on.
    ///
    /// In async code, put the executor's own timeout around [`Self::wait_async`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<JobReport>> {
        block_for(timeout, self.wait_async())
    }

    /// [`Self::wait`], without blocking.
    pub async fn wait_async(&self) -> Result<JobReport> {
        self.0.outcome.wait().await.clone()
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

/// How a job was served.
#[derive(Clone)]
pub struct JobReport(pub(super) Chosen);

impl JobReport {
    /// Which candidate ran and why, as things stood when the job was dispatched.
    pub fn selection(&self) -> &KernelSelection {
        &self.0.selection
    }

    /// Whether that candidate has since been found to disagree with a reference, on any job.
    pub fn is_suspect(&self) -> bool {
        self.0.ledger.is_suspect()
    }
}

impl fmt::Debug for JobReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JobReport").field(self.selection()).finish()
    }
}
