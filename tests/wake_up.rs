//! The inbox's protocol under every interleaving of up to four preemptions:
//! no job is left behind, and none is overtaken.

use loom::sync::Arc;
use loom::thread;

#[path = "../src/runtime/inbox.rs"]
mod inbox;

mod sync {
    pub use loom::sync::atomic::{AtomicBool, Ordering};

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

/// The driver, with a list of the events received in place of the scheduler.
struct Driver {
    inbox: inbox::Inbox<u32>,
    world: sync::Mutex<Vec<u32>>,
}

impl Driver {
    fn send(&self, event: Option<u32>) {
        let (mut world, mut submitted) = (self.world.lock(), Vec::new());
        self.inbox.take(&mut submitted);
        world.extend(submitted.into_iter().chain(event));
    }

    fn submit(&self, job: u32) {
        if self.inbox.push([job]) {
            self.send(None);
        }
    }

    fn set_polling(&self, is_polling: bool) {
        if self.inbox.set_polling(is_polling) {
            self.send(None);
        }
    }

    /// A device's actor wakes, polls once, and parks forever.
    fn wake_briefly(&self) {
        self.set_polling(true);
        if self.inbox.has_items() {
            self.send(None);
        }
        self.set_polling(false);
    }
}

/// Runs the callers beside a device's actor, and checks what the scheduler received.
fn check(callers: [fn(&Driver); 2], is_right: fn(&[u32]) -> bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(4);
    model.check(move || {
        let driver =
            Arc::new(Driver { inbox: inbox::Inbox::new(), world: sync::Mutex::new(Vec::new()) });
        let threads = callers.map(|caller| {
            let driver = driver.clone();
            thread::spawn(move || caller(&driver))
        });
        driver.wake_briefly();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        let received = driver.world.lock();
        assert!(is_right(&received), "{received:?}");
    });
}

#[test]
fn no_job_is_left_in_the_inbox_when_the_poller_parks() {
    check([|driver| driver.submit(1), |driver| driver.submit(2)], |received| {
        matches!(received, [1, 2] | [2, 1])
    });
}

#[test]
fn a_read_never_overtakes_the_job_before_it() {
    let submit_and_read = |driver: &Driver| {
        driver.submit(1);
        driver.send(Some(2));
    };
    check([submit_and_read, |driver| driver.submit(3)], |received| {
        matches!(received, [1, 2, 3] | [1, 3, 2] | [3, 1, 2])
    });
}
