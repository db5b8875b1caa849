//! Admission control: limits the number of calls in flight.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};

use super::wait::block_on;
use crate::error::{Error, Result};

/// A thread that hits the limit sleeps this long, and then submits a burst. Waking it for each
/// released permit would slow the thread that runs the scheduler, and would occupy a core.
const PAUSE: Duration = Duration::from_micros(250);

/// About this many of the shortest jobs finish during one pause.
const BURST: usize = 256;

/// Without this minimum, blocked threads that submit one job each would be admitted at a rate of
/// one per pause.
const MIN_ADMISSIONS_BETWEEN_PAUSES: usize = 32;

/// The right to have one call in flight. Dropping it releases nothing: the driver releases it when
/// that call ends.
#[must_use]
pub(super) struct Permit(());

impl From<SemaphorePermit<'_>> for Permit {
    fn from(permit: SemaphorePermit<'_>) -> Self {
        permit.forget();
        Self(())
    }
}

pub(super) struct AdmissionControl {
    limit: u32,
    permits: Semaphore,
    released: AtomicUsize,
    /// Blocked threads queue on this lock, and only its holder waits for a permit. So the thread
    /// that releases permits, which is the bottleneck, wakes one thread, and each wakes the next.
    ///
    /// Futures skip this queue, since one that is no longer polled would block all the others.
    queue: Mutex<WaitQueue>,
}

#[derive(Default)]
struct WaitQueue {
    admitted_at_pause: usize,
}

impl AdmissionControl {
    pub fn new(limit: usize) -> Self {
        Self {
            limit: limit as u32,
            permits: Semaphore::new(limit),
            released: AtomicUsize::new(0),
            queue: Mutex::default(),
        }
    }

    /// Returns `None` at the limit, without waiting.
    pub fn try_admit(&self) -> Result<Option<Permit>> {
        match self.permits.try_acquire() {
            Ok(permit) => Ok(Some(Permit::from(permit))),
            Err(TryAcquireError::NoPermits) => Ok(None),
            Err(TryAcquireError::Closed) => Err(Error::shut_down()),
        }
    }

    /// Blocks at the limit. It then fails on the runtime's own threads, as [`block_on`] does.
    pub fn admit(&self) -> Result<Permit> {
        if let Some(permit) = self.try_admit()? {
            return Ok(permit);
        }
        let mut queue = self.queue.lock();
        if self.should_pause(&mut queue) {
            std::thread::sleep(PAUSE);
        }
        block_on(self.admit_async())
    }

    /// A thread pauses only if the calls in flight will keep the devices busy until it wakes.
    fn should_pause(&self, queue: &mut WaitQueue) -> bool {
        let admitted = self.released.load(Ordering::Relaxed).wrapping_add(self.in_flight());
        let is_due = self.permits.available_permits() < BURST
            && self.in_flight() >= 2 * BURST
            && admitted.abs_diff(queue.admitted_at_pause) >= MIN_ADMISSIONS_BETWEEN_PAUSES;
        if is_due {
            queue.admitted_at_pause = admitted;
        }
        is_due
    }

    pub async fn admit_async(&self) -> Result<Permit> {
        match self.try_admit()? {
            Some(permit) => Ok(permit),
            None => self.permits.acquire().await.map(Permit::from).map_err(|_| Error::shut_down()),
        }
    }

    pub fn release(&self, permits: usize) {
        self.released.fetch_add(permits, Ordering::Relaxed);
        self.permits.add_permits(permits);
    }

    pub fn in_flight(&self) -> usize {
        (self.limit as usize).saturating_sub(self.permits.available_permits())
    }

    /// Waits for every admitted call to end, and then refuses new ones.
    pub async fn drain(&self) {
        let _all_permits = self.permits.acquire_many(self.limit).await;
        self.permits.close();
    }

    pub fn is_closed(&self) -> bool {
        self.permits.is_closed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the pauses of 320 queued threads. At first `free` permits are available, and then
    /// each thread takes `each`.
    fn pauses(limit: usize, free: usize, each: usize) -> usize {
        let (admission, mut queue) = (AdmissionControl::new(limit), WaitQueue::default());
        let take = |permits| (0..permits).for_each(|_| _ = admission.try_admit().unwrap().unwrap());
        take(limit - free);
        let pauses = (0..320).filter(|_| {
            let is_due = admission.should_pause(&mut queue);
            admission.release(each);
            take(each);
            is_due
        });
        pauses.count()
    }

    #[test]
    fn threads_pause_between_bursts_and_only_behind_a_long_queue() {
        assert_eq!(pauses(1024, 0, 200), 320);
        assert_eq!(pauses(1024, 220, 1), 10);
        assert_eq!(pauses(1024, 300, 200), 0);
        assert_eq!(pauses(500, 0, 200), 0);
    }
}
