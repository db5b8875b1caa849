//! Waiting without the GIL, with regular checks for Ctrl-C.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use kernelyard::{Result, poll_for};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::error::{CallError, raise};

/// The longest time between two checks for signals.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// Set while this thread runs a Python kernel. A job that it waited for could be queued behind it.
    pub static IS_IN_KERNEL: Cell<bool> = const { Cell::new(false) };
}

pub fn wait<T: Send>(py: Python, future: impl Future<Output = Result<T>> + Send) -> PyResult<T> {
    wait_for(py, Duration::MAX, future)
}

/// [`wait`], for a future that is usually ready at once. If it is, the GIL is never released,
/// since getting it back from a busy thread takes milliseconds.
pub fn wait_if_needed<T: Send>(
    py: Python,
    future: impl Future<Output = Result<T>> + Send,
) -> PyResult<T> {
    let mut future = pin!(future);
    poll_once(future.as_mut()).map_or_else(|| wait(py, future), |result| result.map_err(raise))
}

pub fn wait_for<T: Send>(
    py: Python,
    timeout: Duration,
    future: impl Future<Output = Result<T>> + Send,
) -> PyResult<T> {
    if IS_IN_KERNEL.get() {
        return Err(CallError::new_err("a CPU kernel cannot make a blocking call to the runtime"));
    }
    let (mut future, started) = (pin!(future), Instant::now());
    loop {
        let slice = timeout.saturating_sub(started.elapsed()).min(SIGNAL_INTERVAL);
        if let Some(result) = py.detach(|| poll_for(slice, future.as_mut())) {
            return result.map_err(raise);
        }
        py.check_signals()?;
        if started.elapsed() >= timeout {
            return Err(PyTimeoutError::new_err(format!("it has not ended after {timeout:?}")));
        }
    }
}

pub fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
