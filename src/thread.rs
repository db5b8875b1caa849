//! The runtime's own threads.

use std::cell::Cell;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Error, Result, panic_message};

/// An actor's. Only the part of a stack that is used takes memory, but all of it takes addresses.
pub(crate) const STACK_BYTES: usize = 8 << 20;

/// Compilers recurse as deep as their input nests, which one that is short cannot do far.
const STACK_BYTES_PER_BYTE: usize = 8 << 10;
pub(crate) const LARGE_STACK_BYTES: usize = 256 << 20;

thread_local! {
    static OWN: Cell<bool> = const { Cell::new(false) };
}

/// Whether this is one of a runtime's threads, on which waiting for the runtime could never end.
pub(crate) fn is_own_thread() -> bool {
    OWN.get()
}

pub(crate) fn mark_own_thread() {
    OWN.set(true);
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
    thread.map_err(|error| Error::device(format!("cannot start the thread {name}: {error}")))
}

/// Starts a named thread that runs an actor on a small tokio runtime of its own.
pub(crate) fn spawn_async(
    name: &str,
    stack_bytes: usize,
    actor: impl Future<Output = ()> + Send + 'static,
) -> Result<JoinHandle<()>> {
    // The runtime is made and dropped there, since the caller may be inside an async task.
    let (report, started) = std::sync::mpsc::channel();
    let thread = spawn_with(stack_bytes, name, move || {
        let built = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("kernelyard-save")
            .build();
        let _ = report.send(built.as_ref().err().map(ToString::to_string));
        if let Ok(runtime) = built {
            runtime.block_on(actor);
        }
    })?;
    match started.recv() {
        Ok(Some(error)) => Err(Error::device(format!("cannot start the thread {name}: {error}"))),
        _ => Ok(thread),
    }
}

/// Waits for threads to end, and leaves behind those that have not after this long.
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

/// Compiles an input of this many bytes on a stack that is large enough, whatever the caller's is.
pub(crate) fn with_stack_for<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> Result<T> {
    let size = bytes.saturating_mul(STACK_BYTES_PER_BYTE).saturating_add(2 * STACK_BYTES);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(size.min(LARGE_STACK_BYTES))
            .spawn_scoped(scope, work);
        let thread =
            thread.map_err(|error| Error::device(format!("cannot start a thread: {error}")))?;
        thread.join().map_err(|panic| {
            Error::kernel(format!("the shader compiler panicked: {}", panic_message(&*panic)))
        })
    })
}
