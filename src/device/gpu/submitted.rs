//! A batch that the GPU has been given, until its orders are reported.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::alarm;
use super::receipt::{Receipt, Receipts};
use super::staging::Staging;
use super::stopwatch::{Clock, Stopwatch};
use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::ComputeKernel;
use crate::message::Done;

/// One order.
pub(super) struct Entry {
    pub done: Done,
    pub lap: Option<u32>,
    /// Its slot in the receipt, and its kernel.
    pub alarm: Option<(usize, Arc<ComputeKernel>)>,
    pub download: Option<Box<(wgpu::Buffer, Range<usize>, HostBuffer)>>,
}

#[derive(Default)]
pub(super) struct Progress {
    /// Callbacks that have yet to run.
    awaited: AtomicUsize,
    /// Whether a buffer could not be mapped, so that none of the batch's is used again.
    has_failed: AtomicBool,
}

pub(super) struct Submitted {
    pub index: Result<Option<wgpu::SubmissionIndex>>,
    pub trial: bool,
    pub is_heavy: bool,
    pub entries: Vec<Entry>,
    pub stopwatch: Option<Stopwatch>,
    pub receipt: Receipt,
    pub uploads: Vec<wgpu::Buffer>,
    pub progress: Arc<Progress>,
}

impl Submitted {
    /// Asks for its buffers, which are mapped only once it has ended.
    pub fn awaited(self) -> Self {
        let downloads = self.entries.iter().filter_map(|entry| Some(&entry.download.as_ref()?.0));
        let read = downloads
            .chain(self.stopwatch.as_ref().map(|watch| &watch.readback))
            .chain([&self.receipt.buffer])
            .map(|buffer| (buffer, wgpu::MapMode::Read));
        for (buffer, mode) in read.chain(self.uploads.iter().map(|it| (it, wgpu::MapMode::Write))) {
            let progress = self.progress.clone();
            progress.awaited.fetch_add(1, Ordering::Relaxed);
            buffer.map_async(mode, .., move |result| {
                progress.has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
                progress.awaited.fetch_sub(1, Ordering::Release);
            });
        }
        self
    }

    /// Whether its orders can be reported. An `Err` says why nothing on the device can be trusted.
    pub fn is_ready(&self) -> Result<bool> {
        let has_ended = self.has_ended();
        match &self.index {
            // A trial that wgpu refused has touched nothing, and its failure is its own.
            Err(error) if !self.trial => Err(error.clone()),
            Ok(_) if has_ended && !self.receipt.is_signed() => {
                Err(Error::device("the driver signalled a submit that it had not run"))
            }
            _ => Ok(has_ended),
        }
    }

    /// Gives the batch's last order a time from the host's clock.
    pub fn set_time(&mut self, time: Duration) {
        self.entries.last_mut().into_iter().for_each(|entry| entry.done.device_time = Some(time));
    }

    /// Gives back the staging of its uploads, if they have ended.
    pub fn reclaim(&mut self, staging: &mut Staging) {
        if self.has_ended() && self.is_reusable() {
            self.uploads.drain(..).for_each(|buffer| staging.give_back(buffer));
        }
    }

    /// Reads the times, the alarms and the downloads into `finished`, and gives back what it has.
    pub fn finish(
        mut self,
        clock: &mut Clock,
        staging: &mut Staging,
        receipts: &mut Receipts,
        finished: &mut Vec<Done>,
    ) {
        self.reclaim(staging);
        let is_reusable = self.is_reusable();
        let laps = self
            .stopwatch
            .filter(|_| is_reusable)
            .map(|watch| clock.read(watch))
            .unwrap_or_default();
        for Entry { mut done, lap, alarm, download } in self.entries {
            if let Some(lap) = lap {
                done.device_time = laps.get(lap as usize).copied().flatten();
            }
            if let Some((slot, kernel)) = alarm {
                let words = self.receipt.slot(slot).unwrap_or_default();
                done.result = done.result.and_then(|()| alarm::verdict(words, &kernel));
            }
            if let Some((buffer, wanted, host)) = download.map(|download| *download) {
                let started = Instant::now();
                done.result = done.result.and_then(|()| {
                    let mapped = buffer.get_mapped_range(..).map_err(Error::device)?;
                    Bytes::copied(&mapped[wanted]).map(|bytes| host.store(bytes))
                });
                if is_reusable {
                    staging.give_back(buffer);
                }
                done.host_time += started.elapsed();
            }
            finished.push(done);
        }
        if is_reusable {
            receipts.give_back(self.receipt);
        }
    }

    fn has_ended(&self) -> bool {
        self.progress.awaited.load(Ordering::Acquire) == 0
    }

    fn is_reusable(&self) -> bool {
        self.index.is_ok() && !self.progress.has_failed.load(Ordering::Relaxed)
    }
}
