//! The shared memory that a call uses, and the failures that its caller has missed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::runtime::{Runtime, Tensor};
use crate::shared::{Handover, Home, Stream};

/// Gives the calling thread's stream on a card.
pub(in crate::runtime) type CurrentStream = Box<dyn Fn(usize) -> Result<usize> + Send + Sync>;

#[derive(Clone, Copy, Default)]
pub(in crate::runtime) struct Usage {
    stream: Option<Stream>,
    pub uses_host: bool,
}

impl Usage {
    /// The handover of a call of this many jobs. A replay counts as one.
    pub fn handover(self, steps: usize) -> Arc<Handover> {
        Arc::new(Handover::new(self.stream, self.uses_host, steps))
    }
}

impl Runtime {
    /// From now on, each job on CUDA's shared memory goes on the stream that `current` gives for its
    /// card, and not on its tensors' own. That is for a framework in which each thread has a current
    /// stream: `current` is called by the thread that submits. It can be set only once.
    ///
    /// Jobs on two streams are then ordered only by the tensors that they have in common. If two imports
    /// overlap, wait until the first job is enqueued.
    ///
    /// # Safety
    ///
    /// Each stream must be of its card's primary context, and must live until the job's
    /// [`enqueued`](crate::Job::enqueued) returns.
    pub unsafe fn follow_streams(
        &self,
        current: impl Fn(usize) -> Result<usize> + Send + Sync + 'static,
    ) -> Result<()> {
        let was_set = self.core.current_stream.set(Box::new(current));
        was_set.map_err(|_| Error::call("the runtime already follows the caller's streams"))
    }

    /// `None` if none of a call's tensors is shared. Otherwise this also returns any late failure.
    pub(in crate::runtime) fn usage<'a>(
        &self,
        tensors: impl Iterator<Item = &'a Tensor>,
    ) -> Result<Option<Usage>> {
        let (mut found, current) = (None::<Usage>, self.core.current_stream.get());
        for sharing in tensors.filter_map(Tensor::sharing) {
            let usage = found.get_or_insert_default();
            let Some(device) = sharing.shared.home.gpu() else {
                usage.uses_host = true;
                continue;
            };
            let handle = if current.is_some() { 0 } else { sharing.stream.load(Ordering::Relaxed) };
            let first = *usage.stream.get_or_insert(Stream {
                device,
                handle,
                is_followed: current.is_some(),
            });
            if first.device != device {
                let [first, other] =
                    [first.device, device].map(|it| &self.all_devices()[it.0].name);
                return Err(Error::call(format!("it has shared memory on {first} and on {other}")));
            }
            if first.handle != handle {
                return Err(Error::call(format!(
                    "its tensors are shared on two streams, {:#x} and {handle:#x}",
                    first.handle
                )));
            }
        }
        let Some(mut usage) = found else { return Ok(None) };
        if let (Some(stream), Some(current)) = (&mut usage.stream, current)
            && let Some(card) = self.card_of(Home::Gpu(stream.device))
        {
            stream.handle = current(card)?;
        }
        self.core.driver.late_failures.take()?;
        Ok(Some(usage))
    }
}

/// The calls that have failed since they were handed over.
#[derive(Default)]
pub(in crate::runtime) struct LateFailures {
    has_any: AtomicBool,
    all: Mutex<Vec<(Arc<Handover>, Error)>>,
}

impl LateFailures {
    /// Settles the handover of a call that has ended, or else keeps its error for the next call.
    pub fn settle(&self, handover: &Arc<Handover>, result: &Result<()>) {
        if !handover.settle(result.clone())
            && let Err(error) = result
        {
            let error = error.clone().at("an earlier call on shared memory has failed");
            tracing::warn!("{error}");
            self.all.lock().push((handover.clone(), error));
            self.has_any.store(true, Ordering::Release);
        }
    }

    /// Forgets them all, and returns the first that no caller has waited for.
    pub fn take(&self) -> Result<()> {
        if !self.has_any.load(Ordering::Acquire) {
            return Ok(());
        }
        self.has_any.store(false, Ordering::Release);
        let all = std::mem::take(&mut *self.all.lock());
        let missed = all.into_iter().find(|(it, _)| !it.is_reported.load(Ordering::Relaxed));
        missed.map_or(Ok(()), |(_, error)| Err(error))
    }
}
