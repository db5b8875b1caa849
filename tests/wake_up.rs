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

/// The driver, with a list of what it was told in the scheduler's place.
struct Driver {
    inbox: inbox::Inbox<u32>,
    world: sync::Mutex<Vec<u32>>,
}

impl Driver {
    fn tell(&self, event: Option<u32>) {
        let (mut world, mut submitted) = (self.world.lock(), Vec::new());
        self.inbox.take(&mut submitted);
        world.extend(submitted.into_iter().chain(event));
    }

    fn submit(&self, job: u32) {
        if self.inbox.post([job]) {
            self.tell(None);
        }
    }

    fn listen(&self, is_listening: bool) {
        if self.inbox.listen(is_listening) {
            self.tell(None);
        }
    }

    /// A device's thread wakes, looks once, and parks for good.
    fn wake_briefly(&self) {
        self.listen(true);
        if self.inbox.has_items() {
            self.tell(None);
        }
        self.listen(false);
    }
}

/// Runs these beside a device's thread, and checks what the scheduler has heard once all are idle.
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
        let heard = driver.world.lock();
        assert!(is_right(&heard), "{heard:?}");
    });
}

#[test]
fn no_job_is_left_in_the_inbox_when_the_listener_parks() {
    check([|driver| driver.submit(1), |driver| driver.submit(2)], |heard| {
        matches!(heard, [1, 2] | [2, 1])
    });
}

#[test]
fn a_read_never_overtakes_the_job_before_it() {
    let submit_and_read = |driver: &Driver| {
        driver.submit(1);
        driver.tell(Some(2));
    };
    check([submit_and_read, |driver| driver.submit(3)], |heard| {
        matches!(heard, [1, 2, 3] | [1, 3, 2] | [3, 1, 2])
    });
}
