//! The queue in which events wait for the next thread that runs the scheduler.
//!
//! A device's actor that is busy with very short jobs runs the scheduler every few microseconds.
//! It then *polls* the inbox, and a submitting thread only pushes its job, so the scheduler's state
//! stays in one core's cache. When no actor polls, the submitting thread runs the scheduler itself.
//!
//! No event is stranded, because pushing and ending a poll take the same lock. Either the pusher
//! sees that nobody polls, or the poller sees the event as it stops.
//!
//! tests/wake_up.rs checks this under a model checker, for which it supplies its own `sync`.

use super::sync::{AtomicBool, Mutex, Ordering};

pub struct Inbox<T> {
    state: Mutex<State<T>>,
    /// Lets a poller check for items without taking the lock.
    has_items: AtomicBool,
}

struct State<T> {
    items: Vec<T>,
    /// This can briefly be negative: the supervisor may subtract an abandoned actor before that
    /// actor has added itself.
    pollers: isize,
}

impl<T> Inbox<T> {
    pub fn new() -> Self {
        Self {
            state: Mutex::new(State { items: Vec::new(), pollers: 0 }),
            has_items: AtomicBool::new(false),
        }
    }

    /// Returns `true` if nobody polls, in which case the caller must run the scheduler.
    #[must_use]
    pub fn push(&self, items: impl IntoIterator<Item = T>) -> bool {
        let mut state = self.state.lock();
        if state.items.is_empty() {
            self.has_items.store(true, Ordering::Release);
        }
        state.items.extend(items);
        state.pollers <= 0
    }

    /// Starts or stops polling. Returns `true` if the caller stops while items are waiting, in
    /// which case it must run the scheduler.
    #[must_use]
    pub fn set_polling(&self, is_polling: bool) -> bool {
        let mut state = self.state.lock();
        state.pollers = if is_polling { state.pollers + 1 } else { state.pollers - 1 };
        !is_polling && !state.items.is_empty()
    }

    /// A thread always sees its own pushes, and those of threads that it has synchronized with.
    pub fn has_items(&self) -> bool {
        self.has_items.load(Ordering::Acquire)
    }

    /// Swaps the items with an `empty` list. The caller must hold the scheduler's lock, so that the
    /// items reach the scheduler in order.
    pub fn take(&self, empty: &mut Vec<T>) {
        if self.has_items() {
            let mut state = self.state.lock();
            self.has_items.store(false, Ordering::Release);
            std::mem::swap(&mut state.items, empty);
        }
    }
}
