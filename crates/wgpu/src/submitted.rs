//! A batch that the GPU has been given, until its orders are reported.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::staging::Staging;
use super::status::{StatusBuffer, StatusPool};
use super::timestamps::{GpuTimer, TimestampQueries};
use kernelyard_core::error::{Error, Result};
use kernelyard_core::host::{Bytes, HostBuffer};
use kernelyard_core::kernel::ComputeKernel;
use kernelyard_core::message::Done;
use kernelyard_shader::check_flags;

/// One order.
pub(super) struct Entry {
    pub done: Done,
    pub interval: Option<u32>,
    /// The slot of the status buffer that holds its error flags, and its kernel.
    pub flags_slot: Option<(usize, Arc<ComputeKernel>)>,
    pub download: Option<Box<(wgpu::Buffer, Range<usize>, HostBuffer)>>,
}

#[derive(Default)]
pub(super) struct MapProgress {
    /// Callbacks that have yet to run.
    pending: AtomicUsize,
    /// Whether a buffer could not be mapped, in which case none of the batch's buffers is reused.
    has_failed: AtomicBool,
    /// The time of its last order, if a stopwatch has measured one.
    time: OnceLock<Duration>,
}

/// Keeps a batch from being reported, until it is dropped.
pub(super) struct Hold(Arc<MapProgress>);

impl Hold {
    pub fn set_time(&self, time: Duration) {
        let _ = self.0.time.set(time);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.pending.fetch_sub(1, Ordering::Release);
    }
}

pub(super) struct SubmittedBatch {
    pub index: Result<Option<wgpu::SubmissionIndex>>,
    /// Whether wgpu may refuse it with no harm to the device, as it may a batch of trials.
    pub may_fail: bool,
    pub is_heavy: bool,
    pub entries: Vec<Entry>,
    pub queries: Option<TimestampQueries>,
    pub status: StatusBuffer,
    pub uploads: Vec<wgpu::Buffer>,
    pub progress: Arc<MapProgress>,
}

impl SubmittedBatch {
    /// Asks wgpu to map its buffers. That happens only once the batch has run, so it signals the
    /// end.
    pub fn map_buffers(self) -> Self {
        let downloads = self.entries.iter().filter_map(|entry| Some(&entry.download.as_ref()?.0));
        let read = downloads
            .chain(self.queries.as_ref().map(|queries| &queries.readback))
            .chain(if self.status.is_used { Some(&self.status.buffer) } else { None })
            .map(|buffer| (buffer, wgpu::MapMode::Read));
        for (buffer, mode) in read.chain(self.uploads.iter().map(|it| (it, wgpu::MapMode::Write))) {
            let progress = self.progress.clone();
            progress.pending.fetch_add(1, Ordering::Relaxed);
            buffer.map_async(mode, .., move |result| {
                progress.has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
                progress.pending.fetch_sub(1, Ordering::Release);
            });
        }
        self
    }

    /// Whether its orders can be reported. An `Err` says why nothing on the device can be trusted.
    pub fn is_ready(&self) -> Result<bool> {
        let has_ended = self.has_ended();
        match &self.index {
            // A refused batch of jobs loses the device. One of trials has changed nothing, so only
            // its own orders fail.
            Err(error) if !self.may_fail => Err(error.clone()),
            Ok(_) if has_ended && self.status.is_used && !self.status.has_marker() => {
                Err(Error::device("the driver signalled a submit that it had not run"))
            }
            _ => Ok(has_ended),
        }
    }

    pub fn hold(&self) -> Hold {
        self.progress.pending.fetch_add(1, Ordering::Relaxed);
        Hold(self.progress.clone())
    }

    /// Gives the batch's last order a time from the host's clock.
    pub fn set_time(&mut self, time: Duration) {
        if let Some(entry) = self.entries.last_mut() {
            entry.done.device_time = Some(time);
        }
    }

    /// Releases the staging buffers of its uploads, if they have ended.
    pub fn reclaim(&mut self, staging: &mut Staging) {
        if self.has_ended() && self.is_reusable() {
            self.uploads.drain(..).for_each(|buffer| staging.release(buffer));
        }
    }

    /// Adds each order's result to `finished`, with its time, error flags and download read back.
    /// Then releases the batch's buffers.
    pub fn finish(
        mut self,
        timer: &mut GpuTimer,
        staging: &mut Staging,
        status_pool: &mut StatusPool,
        finished: &mut Vec<Done>,
    ) {
        self.reclaim(staging);
        if let Some(&time) = self.progress.time.get() {
            self.set_time(time);
        }
        let is_reusable = self.is_reusable();
        let intervals = match self.queries {
            Some(queries) if is_reusable => timer.read(queries),
            _ => Vec::new(),
        };
        for Entry { mut done, interval, flags_slot, download } in self.entries {
            if let Some(interval) = interval {
                done.device_time = intervals.get(interval as usize).copied().flatten();
            }
            if let Some((slot, kernel)) = flags_slot {
                let words = self.status.slot(slot).unwrap_or_default();
                done.result = done.result.and_then(|()| check_flags(words, &kernel));
            }
            if let Some((buffer, wanted, host)) = download.map(|download| *download) {
                let started = Instant::now();
                done.result = done.result.and_then(|()| {
                    let mapped = buffer
                        .get_mapped_range(..)
                        .map_err(|error| Error::device(&error).with_source(error))?;
                    Bytes::copied(&mapped[wanted]).map(|bytes| host.store(bytes))
                });
                if is_reusable {
                    staging.release(buffer);
                }
                done.host_time += started.elapsed();
            }
            finished.push(done);
        }
        if is_reusable {
            status_pool.release(self.status);
        }
    }

    fn has_ended(&self) -> bool {
        self.progress.pending.load(Ordering::Acquire) == 0
    }

    fn is_reusable(&self) -> bool {
        self.index.is_ok() && !self.progress.has_failed.load(Ordering::Relaxed)
    }
}
