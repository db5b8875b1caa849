//! What a device's actor lets other threads read.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Vitals {
    /// The spells of work that have ended, and the start of one that has not.
    busy: Mutex<(Duration, Option<Instant>)>,
    pub pooled_bytes: AtomicU64,
}

impl Vitals {
    pub fn busy_time(&self) -> Duration {
        let (ended, since) = *self.busy.lock();
        ended + since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(super) fn set_busy(&self, is_busy: bool) {
        let ((ended, since), now) = (&mut *self.busy.lock(), Instant::now());
        *ended += since.map_or(Duration::ZERO, |since| now - since);
        *since = is_busy.then_some(now);
    }
}
