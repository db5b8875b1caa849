//! Where jobs, reads and writes wait for whoever runs the scheduler next.
//!
//! While a device's thread works through very short jobs, or awaits them, it runs the scheduler
//! anyway. It then *listens*, and a thread that submits only leaves its job here, so that the
//! scheduler's state stays in one core's cache. Otherwise that thread runs the scheduler itself.
//!
//! tests/wake_up.rs checks this file with a model checker, with its own `sync`.

use super::sync::{AtomicBool, Mutex, Ordering};

pub struct Inbox<T> {
    state: Mutex<State<T>>,
    /// Lets a listener look without taking the lock.
    has_items: AtomicBool,
}

struct State<T> {
    items: Vec<T>,
    /// It can dip below 0 for a moment, when one that is given up is counted out before it is in.
    listeners: isize,
}

impl<T> Inbox<T> {
    pub fn new() -> Self {
        Self {
            state: Mutex::new(State { items: Vec::new(), listeners: 0 }),
            has_items: AtomicBool::new(false),
        }
    }

    /// Returns whether the caller must see to it that they are taken.
    #[must_use]
    pub fn post(&self, items: impl IntoIterator<Item = T>) -> bool {
        let mut state = self.state.lock();
        if state.items.is_empty() {
            self.has_items.store(true, Ordering::Release);
        }
        state.items.extend(items);
        state.listeners <= 0
    }

    /// Begins or ends listening. Returns whether the caller must see to it that items are taken.
    #[must_use]
    pub fn listen(&self, is_listening: bool) -> bool {
        let mut state = self.state.lock();
        state.listeners = if is_listening { state.listeners + 1 } else { state.listeners - 1 };
        !is_listening && !state.items.is_empty()
    }

    /// It is true for a thread that has posted, or has heard from one, until those items are taken.
    pub fn has_items(&self) -> bool {
        self.has_items.load(Ordering::Acquire)
    }

    /// Swaps the items for an `empty` list. The caller holds the scheduler's lock, so that they
    /// reach the scheduler in order.
    pub fn take(&self, empty: &mut Vec<T>) {
        if self.has_items() {
            let mut state = self.state.lock();
            self.has_items.store(false, Ordering::Release);
            std::mem::swap(&mut state.items, empty);
        }
    }
}
