//! Orders that go to the GPU in one submit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::checked;
use super::stopwatch::Stopwatch;
use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::message::{Done, Order, TaskId};

pub(super) struct Launch {
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
    pub workgroups: [u32; 3],
}

pub(super) type Launches = SmallVec<[Launch; 1]>;

/// An order with its buffers allocated and bound.
pub(super) enum Encoded {
    Nothing,
    Dispatch {
        /// Comes first, and is never timed.
        setup: Launches,
        launches: Launches,
    },
    Copy {
        from: wgpu::Buffer,
        to: wgpu::Buffer,
    },
    Download {
        from: wgpu::Buffer,
        to: wgpu::Buffer,
        host: HostBuffer,
    },
}

struct Entry {
    done: Done,
    lap: Option<u32>,
    download: Option<(wgpu::Buffer, HostBuffer)>,
}

pub(super) struct Batch {
    /// Untimed dispatches share one pass, which costs a fraction of a pass each.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
    stopwatch: Option<Stopwatch>,
    entries: Vec<Entry>,
    trial: bool,
}

impl Batch {
    pub fn new(device: &wgpu::Device, trial: bool) -> Self {
        let encoder = device.create_command_encoder(&Default::default());
        Self { pass: None, encoder, stopwatch: None, entries: Vec::new(), trial }
    }

    /// A batch fails as a whole, so trials never share one with jobs.
    pub fn has_room_for(&self, order: &Order) -> bool {
        order.trial == self.trial && !self.stopwatch.as_ref().is_some_and(Stopwatch::is_full)
    }

    /// Adds an order, or its failure, which is reported in its turn.
    pub fn push(
        &mut self,
        device: &wgpu::Device,
        task: TaskId,
        encoded: Result<Encoded>,
        timed: bool,
        started: Instant,
    ) {
        let timed = timed && !matches!(encoded, Err(_) | Ok(Encoded::Nothing));
        let lap = timed.then(|| self.stopwatch.get_or_insert_with(|| Stopwatch::new(device)).lap());
        let mut download = None;
        let result = encoded.map(|encoded| match encoded {
            Encoded::Nothing => {}
            Encoded::Dispatch { setup, launches } => {
                self.dispatch(&setup, None);
                self.dispatch(&launches, lap);
            }
            Encoded::Copy { from, to } => self.copy(&from, &to, lap),
            Encoded::Download { from, to, host } => {
                self.copy(&from, &to, lap);
                download = Some((to, host));
            }
        });
        let done = Done { task, result, device_time: None, host_time: started.elapsed() };
        self.entries.push(Entry { done, lap, download });
    }

    fn dispatch(&mut self, launches: &[Launch], lap: Option<u32>) {
        if launches.is_empty() && lap.is_none() {
            return;
        }
        // Apple's GPUs write timestamps only at a pass's ends, so a timed order has its own.
        let shared = self.pass.take().filter(|_| lap.is_none());
        let mut pass = shared.unwrap_or_else(|| self.begin(lap, true, true));
        for Launch { pipeline, group, workgroups: [x, y, z] } in launches {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            pass.dispatch_workgroups(*x, *y, *z);
        }
        self.pass = lap.is_none().then_some(pass);
    }

    fn copy(&mut self, from: &wgpu::Buffer, to: &wgpu::Buffer, lap: Option<u32>) {
        self.pass = None;
        if lap.is_some() {
            self.begin(lap, true, false);
        }
        self.encoder.copy_buffer_to_buffer(from, 0, to, 0, from.size());
        if lap.is_some() {
            self.begin(lap, false, true);
        }
    }

    fn begin(&mut self, lap: Option<u32>, start: bool, stop: bool) -> wgpu::ComputePass<'static> {
        let timed =
            self.stopwatch.as_ref().zip(lap).map(|(watch, lap)| watch.pass(lap, start, stop));
        self.encoder.begin_compute_pass(&timed.unwrap_or_default()).forget_lifetime()
    }

    pub fn submit(self, device: &wgpu::Device, queue: &wgpu::Queue) -> Submitted {
        let Self { pass, encoder, stopwatch, mut entries, .. } = self;
        let started = Instant::now();
        let outcome = checked(device, || {
            drop(pass);
            queue.submit(
                [encoder.finish()]
                    .into_iter()
                    .chain(stopwatch.as_ref().map(|watch| watch.resolve(device))),
            )
        });
        let share = started.elapsed() / entries.len() as u32;
        for Entry { done, .. } in &mut entries {
            done.host_time += share;
            if let (Err(cause), Ok(())) = (&outcome, &done.result) {
                done.result = Err(Error::device(format!("the submit failed: {cause}")));
            }
        }

        let downloads = entries.iter().filter_map(|entry| Some(&entry.download.as_ref()?.0));
        let awaited = Arc::new(AtomicUsize::new(0));
        let signal = || {
            let awaited = awaited.clone();
            awaited.fetch_add(1, Ordering::Relaxed);
            move || _ = awaited.fetch_sub(1, Ordering::Release)
        };
        for buffer in downloads.chain(stopwatch.as_ref().map(|watch| &watch.readback)) {
            // A failure to map shows when the buffer is read.
            let mapped = signal();
            buffer.map_async(wgpu::MapMode::Read, .., move |_| mapped());
        }
        queue.on_submitted_work_done(signal());
        Submitted { entries, stopwatch, awaited }
    }
}

pub(super) struct Submitted {
    entries: Vec<Entry>,
    stopwatch: Option<Stopwatch>,
    /// Callbacks that have yet to run.
    awaited: Arc<AtomicUsize>,
}

impl Submitted {
    pub fn is_finished(&self) -> bool {
        self.awaited.load(Ordering::Acquire) == 0
    }

    /// Gives the batch's one order a time from the host's clock.
    pub fn set_time(&mut self, time: Duration) {
        self.entries[0].done.device_time = Some(time);
    }

    /// Reads the times and the downloads. `period` is the nanoseconds in a timestamp's tick.
    pub fn finish(self, period: f32) -> impl Iterator<Item = Done> {
        let laps = self.stopwatch.map(|watch| watch.read(period)).unwrap_or_default();
        self.entries.into_iter().map(move |Entry { mut done, lap, download }| {
            if let Some(lap) = lap {
                done.device_time = laps.get(lap as usize).copied().flatten();
            }
            if let Some((buffer, host)) = download {
                let started = Instant::now();
                done.result = done.result.and_then(|()| {
                    let mapped = buffer.get_mapped_range(..).map_err(Error::device)?;
                    Bytes::copied(&mapped[..host.len()]).map(|bytes| host.store(bytes))
                });
                drop(buffer);
                done.host_time += started.elapsed();
            }
            done
        })
    }
}
