//! Keeping runtimes safe through a fork, garbage collection and the interpreter's exit.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, process};

use kernelyard::Runtime;
use pyo3::prelude::*;

use crate::error::{Error, raise};
use crate::wait::{poll_once, wait};

/// The process that has started runtimes, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// A handle to each runtime that may still have threads. Dropping the last one waits for its jobs,
/// deaf to Ctrl-C, so the last is never Python's.
static RUNTIMES: Mutex<Vec<Arc<Runtime>>> = Mutex::new(Vec::new());

fn runtimes() -> MutexGuard<'static, Vec<Arc<Runtime>>> {
    RUNTIMES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_forked() -> bool {
    let owner = OWNER.load(Ordering::Relaxed);
    owner != 0 && owner != process::id()
}

/// A child has none of its parent's threads, and any lock that they held stays held, in the GPU's
/// driver too. So not even a new runtime is safe there.
pub fn refuse_if_forked() -> PyResult<()> {
    if is_forked() {
        return Err(Error::new_err(
            "kernelyard cannot be used after a fork of a process that has started a runtime; \
             use multiprocessing's `spawn` start method, or fork first",
        ));
    }
    Ok(())
}

pub fn start(py: Python, builder: kernelyard::RuntimeBuilder) -> PyResult<Arc<Runtime>> {
    refuse_if_forked()?;
    OWNER.store(process::id(), Ordering::Relaxed);
    let runtime = Arc::new(py.detach(|| builder.build()).map_err(raise)?);
    let mut all = runtimes();
    // Those that Python has dropped go once they have stopped.
    all.retain(|other| Arc::strong_count(other) > 1 || poll_once(other.shutdown_async()).is_none());
    all.push(runtime.clone());
    Ok(runtime)
}

/// Drivers crash if the process exits under a live device thread.
#[pyfunction]
pub fn close_all(py: Python) -> PyResult<()> {
    let all = if is_forked() { Vec::new() } else { runtimes().clone() };
    all.iter().try_for_each(|runtime| wait(py, runtime.shutdown_async()))
}

/// A value that a forked child can neither use nor drop.
pub struct Local<T>(Option<T>);

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn get(&self) -> PyResult<&T> {
        refuse_if_forked()?;
        Ok(self.0.as_ref().expect("only `drop` takes it"))
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if is_forked() {
            mem::forget(self.0.take());
        }
    }
}
