//! Orders that go to the GPU in one submit.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::error_scope::{capture_errors, from_wgpu};
use super::pipeline::{BufferRange, Command, Launch};
use super::status::StatusBuffer;
use super::submitted::{Entry, SubmittedBatch};
use super::timestamps::TimestampQueries;
use kernelyard_core::error::{ErrorKind, Result};
use kernelyard_core::host::HostBuffer;
use kernelyard_core::kernel::ComputeKernel;
use kernelyard_core::message::{Done, TaskId};
use kernelyard_shader::EncodedRun;

/// How long a batch stays open for a read or for more jobs. A separate submit would cost them about
/// four times as long.
const LINGER: Duration = Duration::from_micros(4);

/// A batch of this many orders takes more than a few microseconds to submit or finish.
const HEAVY_BATCH_ORDERS: usize = 32;

/// An order with its buffers allocated and bound.
pub(super) enum Work {
    Nothing,
    /// The kernel is given if it may set the error flags. The error then names it.
    Run(EncodedRun<Command>, Option<Arc<ComputeKernel>>),
    /// A copy or a fill on the device.
    Blit(Command),
    /// A view that is not whole words is uploaded to a temporary, and then blitted into place.
    Upload(Transfer, Option<Command>),
    /// The copy is rounded out to whole words. The range is the part of it that the host wants.
    Download(Transfer, Range<usize>, HostBuffer),
}

/// A copy between whole words of a buffer and the start of a staging buffer.
pub(super) struct Transfer {
    pub range: BufferRange,
    pub staged: wgpu::Buffer,
}

pub(super) struct Batch {
    /// Untimed dispatches share one pass, which costs a fraction of a pass each.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: wgpu::CommandEncoder,
    pub queries: Option<TimestampQueries>,
    status: StatusBuffer,
    entries: Vec<Entry>,
    uploads: Vec<wgpu::Buffer>,
    cleared: Vec<wgpu::Buffer>,
    trial: bool,
    opened: Instant,
    /// Whether submitting or finishing it takes more than a few microseconds.
    pub is_heavy: bool,
}

impl Batch {
    pub fn new(encoder: wgpu::CommandEncoder, status: StatusBuffer, trial: bool) -> Self {
        let (pass, queries, entries, uploads, cleared) = Default::default();
        Self {
            pass,
            encoder,
            queries,
            status,
            entries,
            uploads,
            cleared,
            trial,
            opened: Instant::now(),
            is_heavy: false,
        }
    }

    /// Whether to submit it now: its last order is a download that someone waits for, or it has
    /// been open for [`LINGER`].
    pub fn is_due(&self) -> bool {
        self.entries.last().is_some_and(|entry| entry.download.is_some())
            || self.opened.elapsed() >= LINGER
    }

    /// Whether another order fits. A batch fails as a whole, so trials never share one with jobs.
    pub fn accepts(&self, trial: bool) -> bool {
        trial == self.trial
            && !self.status.is_full()
            && !self.queries.as_ref().is_some_and(TimestampQueries::is_full)
    }

    pub fn orders(&self) -> usize {
        self.entries.len()
    }

    /// Leaves out the marker, unless error flags must be read back anyway. Whoever submits it must then
    /// [hold](SubmittedBatch::hold) it until it has run.
    pub fn skip_marker(&mut self) {
        self.status.is_used = self.status.has_flags();
    }

    pub fn clear(&mut self, buffer: wgpu::Buffer) {
        self.pass = None;
        self.encoder.clear_buffer(&buffer, 0, None);
        self.cleared.push(buffer);
    }

    /// Adds an order. One that failed to encode is added too, so that results are reported in
    /// order. A `timed` order is timed only if `queries` is set.
    pub fn push(
        &mut self,
        task: TaskId,
        work: Result<Work>,
        timed: bool,
        started: Option<Instant>,
    ) {
        let timed = timed && !matches!(work, Err(_) | Ok(Work::Nothing));
        let interval =
            if timed { self.queries.as_mut().map(TimestampQueries::reserve) } else { None };
        let (mut download, mut slot) = (None, None);
        let result = work.map(|work| match work {
            Work::Nothing => {}
            Work::Run(run, flagging_kernel) => {
                self.dispatch(&run.before, None);
                self.dispatch(&run.work, interval);
                self.dispatch(&run.after, None);
                if let Some(kernel) = flagging_kernel {
                    self.pass = None;
                    slot = Some((self.status.copy_flags(&mut self.encoder), kernel));
                }
            }
            Work::Blit(launch) => self.dispatch(&[launch], interval),
            Work::Upload(transfer, blit) => {
                self.upload(transfer, interval);
                self.dispatch(blit.as_slice(), None);
            }
            Work::Download(Transfer { range, staged }, wanted, host) => {
                self.copy((&range.buffer, range.start), (&staged, 0), range.len, interval);
                download = Some(Box::new((staged, wanted, host)));
            }
        });
        let host_time = started.map_or(Duration::ZERO, |started| started.elapsed());
        self.entries.push(Entry {
            done: Done { host_time, ..Done::untimed(task, result) },
            interval,
            flags_slot: slot,
            download,
        });
        self.is_heavy |= self.entries.len() >= HEAVY_BATCH_ORDERS;
    }

    pub fn upload(&mut self, Transfer { range, staged }: Transfer, interval: Option<u32>) {
        self.copy((&staged, 0), (&range.buffer, range.start), range.len, interval);
        self.uploads.push(staged);
    }

    fn dispatch(&mut self, commands: &[Command], interval: Option<u32>) {
        if commands.is_empty() && interval.is_none() {
            return;
        }
        let launches = || {
            commands
                .iter()
                .map_while(|it| if let Command::Launch(it) = it { Some(it) } else { None })
        };
        if launches().count() < commands.len() {
            return self
                .outside_pass(interval, |batch| commands.iter().for_each(|it| batch.record(it)));
        }
        // Apple's GPUs write timestamps only at a pass's ends, so a timed order has its own.
        if interval.is_some() {
            self.pass = None;
        }
        let mut pass = self.pass.take().unwrap_or_else(|| self.begin(interval, true, true));
        for Launch { pipeline, group, workgroups: [x, y, z], indirect } in launches() {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            match indirect {
                None => pass.dispatch_workgroups(*x, *y, *z),
                Some(counts) => pass.dispatch_workgroups_indirect(counts, 0),
            }
        }
        if interval.is_none() {
            self.pass = Some(pass);
        }
    }

    fn copy(
        &mut self,
        from: (&wgpu::Buffer, usize),
        to: (&wgpu::Buffer, usize),
        len: usize,
        interval: Option<u32>,
    ) {
        self.outside_pass(interval, |batch| {
            batch.encoder.copy_buffer_to_buffer(
                from.0,
                from.1 as u64,
                to.0,
                to.1 as u64,
                len as u64,
            )
        });
    }

    /// Records a command while no pass is open.
    fn record(&mut self, command: &Command) {
        match command {
            Command::Launch(_) => self.dispatch(std::slice::from_ref(command), None),
            Command::TextureToBuffer(from, to) => self.encoder.copy_texture_to_buffer(
                from.raw.as_image_copy(),
                from.in_buffer(to),
                from.raw.size(),
            ),
            Command::BufferToTexture(from, to) => self.encoder.copy_buffer_to_texture(
                to.in_buffer(from),
                to.raw.as_image_copy(),
                to.raw.size(),
            ),
            Command::TextureToTexture(from, to) => self.encoder.copy_texture_to_texture(
                from.raw.as_image_copy(),
                to.raw.as_image_copy(),
                to.raw.size(),
            ),
            Command::Sequence(commands) => commands.iter().for_each(|it| self.record(it)),
        }
        self.pass = None;
    }

    fn outside_pass(&mut self, interval: Option<u32>, record: impl FnOnce(&mut Self)) {
        self.pass = None;
        if interval.is_some() {
            self.begin(interval, true, false);
        }
        record(self);
        if interval.is_some() {
            self.begin(interval, false, true);
        }
    }

    fn begin(
        &mut self,
        interval: Option<u32>,
        start: bool,
        stop: bool,
    ) -> wgpu::ComputePass<'static> {
        let timed = self
            .queries
            .as_ref()
            .zip(interval)
            .map(|(queries, interval)| queries.pass(interval, start, stop));
        self.encoder.begin_compute_pass(&timed.unwrap_or_default()).forget_lifetime()
    }

    /// `send` gives commands to the queue.
    pub fn submit(
        self,
        device: &wgpu::Device,
        send: impl Fn(SmallVec<[wgpu::CommandBuffer; 2]>) -> Option<wgpu::SubmissionIndex>,
    ) -> SubmittedBatch {
        let Self {
            pass,
            mut encoder,
            queries,
            status,
            mut entries,
            uploads,
            cleared,
            trial,
            is_heavy,
            ..
        } = self;
        let started = Instant::now();
        let index = capture_errors(device, || {
            drop(pass);
            if status.is_used {
                status.write_marker(&mut encoder);
            }
            let times = queries.as_ref().map(|queries| queries.resolve(device));
            send([encoder.finish()].into_iter().chain(times).collect())
        })
        .map_err(|error| from_wgpu(ErrorKind::Device, error).at("the submit failed"));
        let share = started.elapsed() / entries.len().max(1) as u32;
        for Entry { done, .. } in &mut entries {
            done.host_time += share;
            if let (Err(error), Ok(())) = (&index, &done.result) {
                done.result = Err(error.clone());
            }
        }
        // The failed submit took its clears with it. A new tensor that its orders only read is
        // still valid and must hold zeros, so the clears are sent again.
        if index.is_err() {
            let mut encoder = device.create_command_encoder(&Default::default());
            cleared.iter().for_each(|buffer| encoder.clear_buffer(buffer, 0, None));
            send([encoder.finish()].into_iter().collect());
        }
        let progress = Arc::default();
        let may_fail = trial;
        SubmittedBatch { index, may_fail, is_heavy, entries, queries, status, uploads, progress }
            .map_buffers()
    }
}
