//! The runtime's own threads.

pub(crate) mod background;
pub(crate) mod copy;
pub(crate) mod pieces;

use std::cell::Cell;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// The stack of an actor's thread. Only the part in use takes memory, but all of it takes address
/// space.
pub(crate) const STACK_BYTES: usize = 8 << 20;

thread_local! {
    static IS_OWN_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is one of a runtime's threads. Waiting for the runtime on one would deadlock.
pub(crate) fn is_own_thread() -> bool {
    IS_OWN_THREAD.get()
}

pub(crate) fn mark_own_thread() {
    IS_OWN_THREAD.set(true);
}

/// Starts a named thread.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    spawn_with(STACK_BYTES, name, body)
}

fn spawn_with(
    stack_bytes: usize,
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let thread =
        std::thread::Builder::new().name(name.into()).stack_size(stack_bytes).spawn(|| {
            mark_own_thread();
            body();
        });
    thread.map_err(|error| {
        Error::device(format!("cannot start the thread {name}: {error}")).with_source(error)
    })
}

/// Starts a named thread that runs an actor on a small tokio runtime of its own.
pub(crate) fn spawn_async(
    name: &str,
    stack_bytes: usize,
    actor: impl Future<Output = ()> + Send + 'static,
) -> Result<JoinHandle<()>> {
    // The tokio runtime is made and dropped on the new thread, since the caller may be inside an
    // async task.
    let (report, started) = std::sync::mpsc::channel();
    let thread = spawn_with(stack_bytes, name, move || {
        let built = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("kernelyard-save")
            .build();
        match built {
            Ok(runtime) => {
                let _ = report.send(None);
                runtime.block_on(actor);
            }
            Err(error) => _ = report.send(Some(error)),
        }
    })?;
    match started.recv() {
        Ok(Some(error)) => {
            Err(Error::device(format!("cannot start the thread {name}: {error}"))
                .with_source(error))
        }
        _ => Ok(thread),
    }
}

/// Waits for threads to end, and detaches any that are still running after `limit`.
pub(crate) fn join_within(threads: impl IntoIterator<Item = JoinHandle<()>>, limit: Duration) {
    let started = Instant::now();
    for thread in threads {
        while !thread.is_finished() && started.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(200));
        }
        if thread.is_finished() {
            let _ = thread.join();
        }
    }
}
