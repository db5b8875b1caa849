//! How far a device has got, for a supervisor that may have to abandon it.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::message::TaskId;

const ABANDONED: u64 = u64::MAX;

/// Kept only by a device that works on the host's own memory. An order that has begun there may have
/// changed its tensors, so it cannot simply be run again.
#[derive(Default)]
pub struct Progress {
    /// The number of orders up to the last one that has begun.
    begun: AtomicU64,
    /// Of the orders that run side by side, those that have not ended.
    pub running: Mutex<Vec<TaskId>>,
}

impl Progress {
    /// Records that the first `orders` orders may have begun. Fails if the device is abandoned.
    pub fn record_begun(&self, orders: u64) -> Result<()> {
        match self.begun.fetch_max(orders, Ordering::AcqRel) {
            ABANDONED => Err(Error::device("it was given up")),
            _ => Ok(()),
        }
    }

    /// Lets no more orders begin. Returns how many have begun, if the device counts them.
    pub fn abandon(&self) -> Option<u64> {
        match self.begun.swap(ABANDONED, Ordering::AcqRel) {
            0 => None,
            begun => Some(begun),
        }
    }
}
