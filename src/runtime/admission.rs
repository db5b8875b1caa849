//! The limit on calls in flight.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};

use super::wait::block_on;
use crate::error::{Error, Result};

/// About this many of the shortest jobs end in a pause. A thread at the limit takes one if the calls
/// in flight will outlast it, and then submits a burst. Trading places one by one with the
/// scheduler's thread would slow that, and take a core.
const BURST: usize = 256;
const PAUSE: Duration = Duration::from_micros(250);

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
    /// Threads at the limit wait here, and only the first waits for a place. So they wake each
    /// other, and the thread that gives places back, which paces all the work, wakes one.
    ///
    /// Futures do not, since one that is no longer polled would hold up the rest.
    line: Mutex<()>,
}

impl Admission {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit as u32, places: Semaphore::new(limit), line: Mutex::new(()) }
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
        let _first = self.line.lock();
        if self.places.available_permits() < BURST && self.in_flight() >= 2 * BURST {
            std::thread::sleep(PAUSE);
        }
        block_on(self.admit_async())
    }

    pub async fn admit_async(&self) -> Result<Place> {
        match self.try_admit()? {
            Some(place) => Ok(place),
            None => self.places.acquire().await.map(Place::from).map_err(|_| Error::shut_down()),
        }
    }

    pub fn give_back(&self, places: usize) {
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
