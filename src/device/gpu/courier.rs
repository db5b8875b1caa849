//! A thread that submits a long batch while the actor fills the next.
//!
//! wgpu validates and translates a pass only once it is finished, which takes about as long as all
//! else that the actor does for its jobs.

use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender};

use super::batch::{Batch, Submitted};
use crate::error::{Error, Result};
use crate::thread::spawn;

pub(super) struct Courier {
    batches: Sender<Batch>,
    submitted: Receiver<Submitted>,
    thread: JoinHandle<()>,
    /// It has one batch at most.
    pub is_busy: bool,
}

impl Courier {
    pub fn start(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let (batches, inbox) = crossbeam_channel::bounded::<Batch>(1);
        let (outbox, submitted) = crossbeam_channel::bounded(1);
        let thread = spawn("kernelyard-submit", move || {
            inbox.iter().for_each(|batch| drop(outbox.send(batch.submit(&device, &queue))));
        })?;
        Ok(Self { batches, submitted, thread, is_busy: false })
    }

    pub fn send(&mut self, batch: Batch) {
        self.is_busy = true;
        let _ = self.batches.send(batch);
    }

    /// Its batch, once that is submitted. Only if it `must` does it wait for that.
    pub fn receive(&mut self, must: bool) -> Result<Option<Submitted>> {
        let has_ended = || !self.submitted.is_empty() || self.thread.is_finished();
        if !(self.is_busy && (must || has_ended())) {
            return Ok(None);
        }
        self.is_busy = false;
        self.submitted.recv().map(Some).map_err(|_| Error::device("a submit panicked"))
    }

    pub fn stop(self) {
        drop(self.batches);
        let _ = self.thread.join();
    }
}
