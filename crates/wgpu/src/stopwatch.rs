//! Timing orders by the host's clock, on a thread that waits for the GPU so that no caller has to.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use kernelyard_core::error::{Error, Result};
use wgpu::SubmissionIndex;

use super::submitted::{Hold, SubmittedBatch};

/// wgpu holds a lock during a wait, which the application needs in order to destroy a buffer.
const MAX_WAIT: Duration = Duration::from_micros(250);

enum Mark {
    /// The submit that is just ahead of an order, unless the queue is idle.
    Start(Option<SubmissionIndex>),
    /// The order's own submit, and when that was made.
    Stop(SubmissionIndex, Instant, Hold),
}

pub(super) struct Stopwatch {
    marks: Sender<Mark>,
    is_dropped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Stopwatch {
    pub fn new(device: wgpu::Device) -> Result<Self> {
        let ((marks, received), is_dropped) = (channel(), Arc::<AtomicBool>::default());
        let watcher = Watcher { device, is_dropped: is_dropped.clone() };
        let builder = std::thread::Builder::new().name("kernelyard-stopwatch".into());
        let thread = builder.spawn(move || watcher.run(&received)).map_err(Error::device)?;
        Ok(Self { marks, is_dropped, thread: Some(thread) })
    }

    pub fn start(&self, ahead: Option<SubmissionIndex>) {
        let _ = self.marks.send(Mark::Start(ahead));
    }

    /// Times the batch that `submit` sends, which is reported only once that is done.
    pub fn stop<'a>(&self, submit: impl FnOnce() -> Option<&'a SubmittedBatch>) {
        let submitted = Instant::now();
        if let Some(batch @ SubmittedBatch { index: Ok(Some(index)), .. }) = submit() {
            let _ = self.marks.send(Mark::Stop(index.clone(), submitted, batch.hold()));
        }
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
        self.marks = channel().0;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Watcher {
    device: wgpu::Device,
    is_dropped: Arc<AtomicBool>,
}

impl Watcher {
    fn run(&self, marks: &Receiver<Mark>) {
        let mut cleared = None;
        for mark in marks {
            match mark {
                Mark::Start(ahead) => cleared = ahead.and_then(|index| self.end_of(&index)),
                Mark::Stop(index, submitted, hold) => {
                    let start = cleared.map_or(submitted, |cleared| submitted.max(cleared));
                    // If it has both begun and ended unseen, its time is unknown.
                    let is_missed =
                        start > submitted && self.has_ended(&index, Duration::ZERO) == Some(true);
                    if !is_missed && let Some(end) = self.end_of(&index) {
                        hold.set_time(end - start);
                    }
                }
            }
        }
    }

    fn end_of(&self, index: &SubmissionIndex) -> Option<Instant> {
        while !self.is_dropped.load(Ordering::Relaxed) {
            if self.has_ended(index, MAX_WAIT)? {
                return Some(Instant::now());
            }
        }
        None
    }

    /// `None` if the device is lost.
    fn has_ended(&self, index: &SubmissionIndex, timeout: Duration) -> Option<bool> {
        let wait =
            wgpu::PollType::Wait { submission_index: Some(index.clone()), timeout: Some(timeout) };
        match catch_unwind(AssertUnwindSafe(|| self.device.poll(wait))).ok()? {
            Ok(_) => Some(true),
            Err(wgpu::PollError::Timeout) => Some(false),
            Err(_) => None,
        }
    }
}
