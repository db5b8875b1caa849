//! The limit on calls in flight.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};

use super::wait::block_on;
use crate::error::{Error, Result};

/// A thread at the limit pauses, and then submits a burst. Trading places one by one with the
/// scheduler's thread would slow that, and take a core.
const PAUSE: Duration = Duration::from_micros(250);

/// About this many of the shortest jobs end in a pause.
const BURST: usize = 256;

/// So that a line of threads with one job each is not held to one for each pause.
const FEWEST_BETWEEN_PAUSES: usize = 32;

/// A place under the limit. It must be used: the end of the call that has it is what gives it back.
#[must_use]
pub(super) struct Place(());

impl From<SemaphorePermit<'_>> for Place {
    fn from(permit: SemaphorePermit<'_>) -> Self {
        permit.forget();
        Self(())
    }
}

pub(super) struct Admission {
    limit: u32,
    places: Semaphore,
    given_back: AtomicUsize,
    /// Threads that submit at the limit wait here, and only the first waits for a place. So they
    /// wake each other, and the thread that gives places back, which paces all the work, wakes one.
    ///
    /// Futures do not, since one that is no longer polled would hold up the rest.
    line: Mutex<Line>,
}

#[derive(Default)]
struct Line {
    admitted_at_pause: usize,
}

impl Admission {
    pub fn new(limit: usize) -> Self {
        Self {
            limit: limit as u32,
            places: Semaphore::new(limit),
            given_back: AtomicUsize::new(0),
            line: Mutex::default(),
        }
    }

    /// A place, if one is free now.
    pub fn try_admit(&self) -> Result<Option<Place>> {
        match self.places.try_acquire() {
            Ok(permit) => Ok(Some(Place::from(permit))),
            Err(TryAcquireError::NoPermits) => Ok(None),
            Err(TryAcquireError::Closed) => Err(Error::shut_down()),
        }
    }

    /// Not for the runtime's own threads, which [`block_on`] turns away.
    pub fn admit(&self) -> Result<Place> {
        if let Some(place) = self.try_admit()? {
            return Ok(place);
        }
        let mut line = self.line.lock();
        if self.is_pause_due(&mut line) {
            std::thread::sleep(PAUSE);
        }
        block_on(self.admit_async())
    }

    /// There is none unless the calls in flight will outlast it.
    fn is_pause_due(&self, line: &mut Line) -> bool {
        let admitted = self.given_back.load(Ordering::Relaxed).wrapping_add(self.in_flight());
        let is_due = self.places.available_permits() < BURST
            && self.in_flight() >= 2 * BURST
            && admitted.abs_diff(line.admitted_at_pause) >= FEWEST_BETWEEN_PAUSES;
        if is_due {
            line.admitted_at_pause = admitted;
        }
        is_due
    }

    pub async fn admit_async(&self) -> Result<Place> {
        match self.try_admit()? {
            Some(place) => Ok(place),
            None => self.places.acquire().await.map(Place::from).map_err(|_| Error::shut_down()),
        }
    }

    pub fn give_back(&self, places: usize) {
        self.given_back.fetch_add(places, Ordering::Relaxed);
        self.places.add_permits(places);
    }

    pub fn in_flight(&self) -> usize {
        (self.limit as usize).saturating_sub(self.places.available_permits())
    }

    /// Waits for everything that was admitted, and admits nothing more.
    pub async fn drain(&self) {
        let _every_place = self.places.acquire_many(self.limit).await;
        self.places.close();
    }

    pub fn is_closed(&self) -> bool {
        self.places.is_closed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses of 320 threads in line, if so many places are free and each then takes so many.
    fn pauses(limit: usize, free: usize, each: usize) -> usize {
        let (admission, mut line) = (Admission::new(limit), Line::default());
        let take = |places| (0..places).for_each(|_| _ = admission.try_admit().unwrap().unwrap());
        take(limit - free);
        let pauses = (0..320).filter(|_| {
            let is_due = admission.is_pause_due(&mut line);
            admission.give_back(each);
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
