//! Orders that go to the GPU in one submit.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::checked;
use super::receipt::Receipt;
use super::stopwatch::Stopwatch;
use super::submitted::{Entry, Submitted};
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::ComputeKernel;
use crate::message::{Done, TaskId};

/// A batch waits this long for a read or for more jobs. A submit of their own takes four times that.
const LINGER: Duration = Duration::from_micros(4);

/// This many orders make a batch heavy.
const MANY: usize = 32;

pub(super) struct Launch {
    pub pipeline: wgpu::ComputePipeline,
    pub group: wgpu::BindGroup,
    pub workgroups: [u32; 3],
}

pub(super) type Launches = SmallVec<[Launch; 1]>;

/// An order with its buffers allocated and bound. Only its `work` is timed.
#[derive(Default)]
pub(super) struct Encoded {
    pub before: Launches,
    pub work: Work,
    pub after: Launches,
    /// The kernel of a run that may raise the alarm.
    pub watched: Option<Arc<ComputeKernel>>,
}

#[derive(Default)]
pub(super) enum Work {
    #[default]
    Nothing,
    Dispatch(Arc<[Launch]>),
    Upload(Transfer),
    /// This range of what is copied goes to the host.
    Download(Transfer, Range<usize>, HostBuffer),
}

/// A copy between whole words of a buffer and the start of a staging buffer.
pub(super) struct Transfer {
    pub buffer: wgpu::Buffer,
    pub bytes: Range<usize>,
    pub staged: wgpu::Buffer,
}

impl From<Work> for Encoded {
    fn from(work: Work) -> Self {
        Self { work, ..Self::default() }
    }
}

pub(super) struct Batch {
    /// Untimed dispatches share one pass, which costs a fraction of a pass each.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
    pub stopwatch: Option<Stopwatch>,
    receipt: Receipt,
    entries: Vec<Entry>,
    uploads: Vec<wgpu::Buffer>,
    cleared: Vec<wgpu::Buffer>,
    trial: bool,
    opened: Instant,
    /// Whether submitting or finishing it takes more than a few microseconds.
    pub is_heavy: bool,
}

impl Batch {
    pub fn new(encoder: wgpu::CommandEncoder, receipt: Receipt, trial: bool) -> Self {
        let (pass, stopwatch, entries, uploads, cleared) = Default::default();
        Self {
            pass,
            encoder,
            stopwatch,
            receipt,
            entries,
            uploads,
            cleared,
            trial,
            opened: Instant::now(),
            is_heavy: false,
        }
    }

    /// Whether it should go now: someone waits for its last order, or no more seem to be coming.
    pub fn is_due(&self) -> bool {
        self.entries.last().is_some_and(|entry| entry.download.is_some())
            || self.opened.elapsed() >= LINGER
    }

    /// A batch fails as a whole, so trials never share one with jobs.
    pub fn has_room(&self, trial: bool) -> bool {
        trial == self.trial
            && !self.receipt.is_full()
            && !self.stopwatch.as_ref().is_some_and(Stopwatch::is_full)
    }

    pub fn clear(&mut self, buffer: wgpu::Buffer) {
        self.pass = None;
        self.encoder.clear_buffer(&buffer, 0, None);
        self.cleared.push(buffer);
    }

    /// Adds an order, or its failure, which is reported in its turn. A `timed` one needs a stopwatch.
    pub fn push(
        &mut self,
        task: TaskId,
        encoded: Result<Encoded>,
        timed: bool,
        started: Option<Instant>,
    ) {
        let timed = timed && !matches!(encoded, Err(_) | Ok(Encoded { work: Work::Nothing, .. }));
        let lap = self.stopwatch.as_mut().filter(|_| timed).map(Stopwatch::lap);
        let (mut download, mut slot) = (None, None);
        let result = encoded.map(|Encoded { before, work, after, watched }| {
            self.dispatch(&before, None);
            match work {
                Work::Nothing => {}
                Work::Dispatch(launches) => self.dispatch(&launches, lap),
                Work::Upload(transfer) => self.upload(transfer, lap),
                Work::Download(Transfer { buffer, bytes, staged }, wanted, host) => {
                    self.copy((&buffer, bytes.start), (&staged, 0), bytes.len(), lap);
                    download = Some(Box::new((staged, wanted, host)));
                }
            }
            self.dispatch(&after, None);
            if let Some(kernel) = watched {
                self.pass = None;
                slot = Some((self.receipt.collect(&mut self.encoder), kernel));
            }
        });
        let host_time = started.map_or(Duration::ZERO, |started| started.elapsed());
        self.entries.push(Entry {
            done: Done { host_time, ..Done::untimed(task, result) },
            lap,
            alarm: slot,
            download,
        });
        self.is_heavy |= self.entries.len() >= MANY;
    }

    pub fn upload(&mut self, Transfer { buffer, bytes, staged }: Transfer, lap: Option<u32>) {
        self.copy((&staged, 0), (&buffer, bytes.start), bytes.len(), lap);
        self.uploads.push(staged);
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

    fn copy(
        &mut self,
        from: (&wgpu::Buffer, usize),
        to: (&wgpu::Buffer, usize),
        len: usize,
        lap: Option<u32>,
    ) {
        self.pass = None;
        if lap.is_some() {
            self.begin(lap, true, false);
        }
        self.encoder.copy_buffer_to_buffer(from.0, from.1 as u64, to.0, to.1 as u64, len as u64);
        if lap.is_some() {
            self.begin(lap, false, true);
        }
    }

    fn begin(&mut self, lap: Option<u32>, start: bool, stop: bool) -> wgpu::ComputePass<'static> {
        let timed =
            self.stopwatch.as_ref().zip(lap).map(|(watch, lap)| watch.pass(lap, start, stop));
        self.encoder.begin_compute_pass(&timed.unwrap_or_default()).forget_lifetime()
    }

    /// `send` gives commands to the queue.
    pub fn submit(
        self,
        device: &wgpu::Device,
        send: impl Fn(SmallVec<[wgpu::CommandBuffer; 2]>) -> Option<wgpu::SubmissionIndex>,
    ) -> Submitted {
        let Self {
            pass,
            mut encoder,
            stopwatch,
            receipt,
            mut entries,
            uploads,
            cleared,
            trial,
            is_heavy,
            ..
        } = self;
        let started = Instant::now();
        let index = checked(device, || {
            drop(pass);
            receipt.sign(&mut encoder);
            let times = stopwatch.as_ref().map(|watch| watch.resolve(device));
            send([encoder.finish()].into_iter().chain(times).collect())
        })
        .map_err(|cause| Error::device(format!("the submit failed: {cause}")));
        let share = started.elapsed() / entries.len().max(1) as u32;
        for Entry { done, .. } in &mut entries {
            done.host_time += share;
            if let (Err(error), Ok(())) = (&index, &done.result) {
                done.result = Err(error.clone());
            }
        }
        // A tensor of zeros that was only read is not poisoned, so it must still be cleared.
        if index.is_err() {
            let mut encoder = device.create_command_encoder(&Default::default());
            cleared.iter().for_each(|buffer| encoder.clear_buffer(buffer, 0, None));
            send([encoder.finish()].into_iter().collect());
        }
        let progress = Arc::default();
        Submitted { index, trial, is_heavy, entries, stopwatch, receipt, uploads, progress }
            .awaited()
    }
}
