//! What one actor of a device shares with those who watch it.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::message::TaskId;

const DEAF: u8 = 0;
const LISTENING: u8 = 1;
const DEAF_FOR_GOOD: u8 = 2;
const ABANDONED: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct Vitals {
    /// The spells of work that have ended, and the start of one that has not.
    busy: Mutex<(Duration, Option<Instant>)>,
    pub pooled_bytes: AtomicU64,
    hearing: AtomicU8,
    /// The orders up to the last that has begun, on a device that counts them.
    begun: AtomicU64,
    /// Of orders that were begun side by side, those that have not ended.
    pub running: Mutex<Vec<TaskId>>,
}

impl Vitals {
    pub fn busy_time(&self) -> Duration {
        let (ended, since) = *self.busy.lock();
        ended + since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Ends its listening for good, and returns whether it was listening.
    pub fn deafen(&self) -> bool {
        self.hearing.swap(DEAF_FOR_GOOD, Ordering::AcqRel) == LISTENING
    }

    /// Lets no more orders begin. Returns how many have, if the device counts them.
    pub fn abandon(&self) -> Option<u64> {
        Some(self.begun.swap(ABANDONED, Ordering::AcqRel)).filter(|&begun| begun > 0)
    }

    /// Asks leave to begin any of the first `orders` orders.
    pub(super) fn begin(&self, orders: u64) -> Result<()> {
        match self.begun.fetch_max(orders, Ordering::AcqRel) {
            ABANDONED => Err(Error::device("it was given up")),
            _ => Ok(()),
        }
    }

    /// Returns whether that is a change.
    pub(super) fn listen(&self, is_listening: bool) -> bool {
        let (from, to) = if is_listening { (DEAF, LISTENING) } else { (LISTENING, DEAF) };
        self.hearing.compare_exchange(from, to, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    pub(super) fn set_busy(&self, is_busy: bool) {
        let ((ended, since), now) = (&mut *self.busy.lock(), Instant::now());
        *ended += since.map_or(Duration::ZERO, |since| now - since);
        *since = is_busy.then_some(now);
    }
}
