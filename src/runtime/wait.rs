//! Runs a future on the calling thread. Each blocking method uses this to call its async version.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::thread::is_own_thread;

/// How long a caller spins before it parks. Waking a parked thread takes about as long.
const SPIN: Duration = Duration::from_micros(100);

struct ThreadWaker {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

pub(super) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_for(Duration::MAX, future)?.ok_or_else(Error::shut_down)
}

/// Returns `None` if the future is not ready in time.
pub(super) fn block_for<T>(
    timeout: Duration,
    future: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    if is_own_thread() {
        return Err(Error::call("a CPU kernel cannot make a blocking call to the runtime"));
    }
    // Inside a tokio task, tokio's channels stop making progress once the task's budget is spent,
    // and a task that blocks never yields to get more.
    poll_for(timeout, pin!(tokio::task::coop::unconstrained(future))).transpose()
}

/// Polls a future on this thread until it is ready, or the time is up.
pub fn poll_for<T>(timeout: Duration, mut future: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return Some(output);
    }
    let signal =
        Arc::new(ThreadWaker { thread: thread::current(), is_woken: AtomicBool::new(false) });
    let (waker, started) = (Waker::from(signal.clone()), Instant::now());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        // Checked after every poll, since a future may be woken again and again without ending.
        if started.elapsed() >= timeout {
            return None;
        }
        while !signal.is_woken.swap(false, Ordering::Acquire) {
            match started.elapsed() {
                waited if waited >= timeout => break,
                waited if waited < SPIN => thread::yield_now(),
                waited => thread::park_timeout(timeout - waited),
            }
        }
    }
}
