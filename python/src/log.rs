//! The runtime's log, kept until Python takes it. The threads that log never wait for the GIL.

use std::fmt::Debug;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// While this many records are unread, further ones below `WARN` are dropped.
const MAX_UNREAD: usize = 4096;

/// A level of Python's `logging`, whether the record reports a quarantine, and its text.
type Record = (u8, bool, String);

struct Log {
    unread: Vec<Record>,
    is_closed: bool,
}

static LOG: Mutex<Log> = Mutex::new(Log { unread: Vec::new(), is_closed: false });
static CHANGED: Condvar = Condvar::new();

fn log() -> MutexGuard<'static, Log> {
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Collector;

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| text += &format!("{value:?}"));
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        let mut log = log();
        if level >= 30 || log.unread.len() < MAX_UNREAD {
            log.unread.push((level, event.metadata().target() == "kernelyard::quarantine", text));
            CHANGED.notify_all();
        }
    }
}

pub fn collect() {
    let ours = Targets::new().with_target("kernelyard", Level::INFO);
    let _ = tracing_subscriber::registry().with(Collector.with_filter(ours)).try_init();
}

#[pyfunction]
pub fn take_log() -> Vec<Record> {
    // In a forked child, the lock may be held by a thread that no longer exists.
    if crate::process::is_forked() { Vec::new() } else { std::mem::take(&mut log().unread) }
}

/// Waits until there is something to take. Returns `false` once the log is closed.
#[pyfunction]
pub fn wait_for_log(py: Python) -> bool {
    py.detach(|| {
        let log = CHANGED.wait_while(log(), |log| log.unread.is_empty() && !log.is_closed);
        log.is_ok_and(|log| !log.is_closed)
    })
}

#[pyfunction]
pub fn close_log() {
    if !crate::process::is_forked() {
        log().is_closed = true;
        CHANGED.notify_all();
    }
}
