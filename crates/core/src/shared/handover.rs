//! When a call gives its shared memory back to the application.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::error::Result;
use crate::message::DeviceId;

/// One of the application's streams on a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub device: DeviceId,
    pub handle: usize,
    /// Whether each thread has its own current stream. The application then orders its streams itself.
    pub is_followed: bool,
}

type Owners = SmallVec<[Box<dyn Send>; 1]>;

/// It is settled once all of a call's work is on the application's stream, or else at the call's end.
/// Until then the stream is known to exist.
pub struct Handover {
    /// Set if the call uses shared memory on a GPU.
    pub stream: Option<Stream>,
    /// Whether it uses shared memory on the host.
    pub uses_host: bool,
    /// Whether a caller has been given the call's error.
    pub is_reported: AtomicBool,
    /// The call's steps that are not on the stream yet.
    steps: AtomicUsize,
    outcome: OnceLock<Result<()>>,
    wakers: Mutex<Vec<Waker>>,
    /// What must live until the call has ended. It is `None` from then on.
    owners: Mutex<Option<Owners>>,
}

impl Handover {
    pub fn new(stream: Option<Stream>, uses_host: bool, steps: usize) -> Self {
        let (is_reported, outcome, wakers) = Default::default();
        let owners = Mutex::new(Some(SmallVec::new()));
        Self { stream, uses_host, is_reported, steps: steps.into(), outcome, wakers, owners }
    }

    pub fn keep_alive(&self, owner: Box<dyn Send>) {
        if let Some(owners) = &mut *self.owners.lock() {
            owners.push(owner);
        }
    }

    /// Records that the call has ended, and drops what it kept alive.
    pub fn end(&self) {
        let _owners = self.owners.lock().take();
    }

    pub fn record_enqueued_step(&self) {
        if self.steps.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.settle(Ok(()));
        }
    }

    /// Leaves it to the call's end, because a step has failed or the host's memory is to be written.
    pub fn defer(&self) {
        self.steps.store(usize::MAX, Ordering::Release);
    }

    /// Returns `false` if it was settled before.
    pub fn settle(&self, outcome: Result<()>) -> bool {
        let is_first = self.outcome.set(outcome).is_ok();
        if is_first {
            let wakers = std::mem::take(&mut *self.wakers.lock());
            wakers.into_iter().for_each(Waker::wake);
        }
        is_first
    }

    pub fn is_settled(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        if !self.is_settled() {
            let mut wakers = self.wakers.lock();
            if !wakers.iter().any(|known| known.will_wake(context.waker())) {
                wakers.push(context.waker().clone());
            }
        }
        // Read after the waker is in, so that a wake-up in between is not lost.
        self.outcome.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handover").field("outcome", &self.outcome).finish_non_exhaustive()
    }
}
