//! A GPU, through wgpu. Nothing outside this folder names wgpu.

mod adapter;
mod batch;
mod binding;
mod fill;
mod memory;
mod pipelines;
mod stopwatch;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Actor, Compiler, Device};
use crate::error::{Error, Result};
use crate::kernel::data::POISON;
use crate::kernel::{DeviceInfo, Fingerprint};
use crate::message::{Action, Done, Order, TensorId};
use adapter::Adapter;
use batch::{Batch, Encoded, Launches, Submitted};
use binding::Run;
use fill::Filler;
use memory::Memory;
use pipelines::Pipelines;

pub(super) use adapter::adapters;

/// While this many submits are running, new orders gather in the next.
const MOST_SUBMITS: usize = 2;

/// An upload is staged in pieces of this size, since running out of staging loses the device.
const UPLOAD_PIECE: usize = 16 << 20;

/// How long shutting down waits for the device to go idle.
const LAST_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Gpu {
    info: DeviceInfo,
    device: wgpu::Device,
    queue: wgpu::Queue,
    pipelines: Arc<Pipelines>,
    filler: Filler,
    memory: Memory,
    open: Option<Batch>,
    submitted: VecDeque<Submitted>,
    /// Set by the driver's loss, or by an error that no scope caught.
    lost: Arc<OnceLock<String>>,
}

impl Gpu {
    pub fn open(adapter: Adapter) -> Result<Self> {
        let (device, queue) = adapter.open()?;
        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        Ok(Self {
            pipelines: Arc::new(Pipelines::new(
                device.clone(),
                adapter.info.clone(),
                adapter.matrix_shapes(),
            )),
            info: adapter.info,
            filler: Filler::new(&device)?,
            memory: Memory::new(device.clone(), queue.clone()),
            open: None,
            submitted: VecDeque::new(),
            device,
            queue,
            lost,
        })
    }

    /// Does everything that can fail for one order alone, so that its batch does not.
    fn encode(&mut self, order: &Order) -> Result<Encoded> {
        Ok(match &order.action {
            Action::Run { kernel, .. } if kernel.problem().output_bytes() == 0 => Encoded::Nothing,
            Action::Run { kernel, tensors, scalars } => {
                let run = Run {
                    kernel,
                    passes: &self.pipelines.get(kernel)?,
                    tensors,
                    scalars,
                    trial: order.trial,
                };
                run.encode(&mut self.memory, &self.filler).map_err(|error| error.at(kernel))?
            }
            Action::Copy { from, to } => {
                Encoded::Copy { from: self.memory.tensor(from)?, to: self.memory.tensor(to)? }
            }
            Action::Poison(tensor) => {
                let buffer = self.memory.tensor(tensor)?;
                let fill =
                    self.filler.fill(&buffer, 0..tensor.host.len(), POISON, &mut self.memory)?;
                Encoded::Dispatch { setup: Launches::new(), launches: Launches::from([fill]) }
            }
            Action::Download(tensor) => {
                let from = self.memory.tensor(tensor)?;
                Encoded::Download {
                    to: self.memory.readback(from.size())?,
                    from,
                    host: tensor.host.clone(),
                }
            }
            Action::Upload(tensor) => {
                // A write takes effect before every command of the next submit, even earlier ones.
                self.submit();
                let (buffer, bytes) = (self.memory.tensor(tensor)?, tensor.host.load()?);
                // Only whole words can be written.
                let (words, tail) = bytes.as_chunks::<4>();
                if !tail.is_empty() {
                    let last: [u8; 4] =
                        std::array::from_fn(|byte| tail.get(byte).copied().unwrap_or(0));
                    self.queue.write_buffer(&buffer, 4 * words.len() as u64, &last);
                }
                let mut staged = VecDeque::new();
                for (index, piece) in words.as_flattened().chunks(UPLOAD_PIECE).enumerate() {
                    if staged.len() == MOST_SUBMITS {
                        self.wait(staged.pop_front(), None)?;
                    }
                    self.queue.write_buffer(&buffer, (index * UPLOAD_PIECE) as u64, piece);
                    if piece.len() == UPLOAD_PIECE {
                        staged.extend(self.queue.submit([]));
                    }
                }
                Encoded::Nothing
            }
        })
    }

    fn submit(&mut self) {
        if let Some(batch) = self.open.take() {
            self.submitted.push_back(batch.submit(&self.device, &self.queue));
        }
    }

    /// Waits for one submit, or for all.
    fn wait(
        &self,
        submission_index: Option<wgpu::SubmissionIndex>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        self.device
            .poll(wgpu::PollType::Wait { submission_index, timeout })
            .map(drop)
            .map_err(Error::device)
    }
}

impl Device for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn host(mut self: Box<Self>, actor: Actor) {
        actor.run(&mut *self);
        let _ = self.wait(None, Some(LAST_WAIT));
    }

    fn compiler(&self) -> Compiler {
        let pipelines = self.pipelines.clone();
        Arc::new(move |kernel| pipelines.compile(kernel))
    }

    fn evict(&mut self, kernel: Fingerprint) {
        self.pipelines.evict(kernel);
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        // Without timestamps, an order is timed by running it alone against the host's clock.
        let by_wall_clock = order.timed && !self.info.timestamps;
        if by_wall_clock || self.open.as_ref().is_some_and(|batch| !batch.has_room_for(&order)) {
            self.submit();
        }
        if by_wall_clock {
            self.wait(None, None)?;
        }

        let started = Instant::now();
        let encoded = self.encode(&order).map_err(|error| error.at(&self.info.name));
        let batch = self.open.get_or_insert_with(|| Batch::new(&self.device, order.trial));
        batch.push(&self.device, order.task, encoded, order.timed && !by_wall_clock, started);

        if by_wall_clock {
            let started = Instant::now();
            self.submit();
            self.wait(None, None)?;
            if let Some(alone) = self.submitted.back_mut() {
                alone.set_time(started.elapsed());
            }
        }
        Ok(None)
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        if self.submitted.len() < MOST_SUBMITS {
            self.submit();
        }
        self.device.poll(wgpu::PollType::Poll).map_err(Error::device)?;
        if let Some(cause) = self.lost.get() {
            return Err(Error::device(cause));
        }
        let ready = self.submitted.iter().take_while(|batch| batch.is_finished()).count();
        let period = self.queue.get_timestamp_period();
        Ok(self.submitted.drain(..ready).flat_map(|batch| batch.finish(period)).collect())
    }

    fn free(&mut self, tensor: TensorId) {
        self.memory.free(tensor);
    }
}

/// Makes wgpu calls on this thread, and returns the first error that they raise.
fn checked<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> Result<T, String> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};

    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let value = calls();
    let errors: Vec<_> =
        scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
    // wgpu spreads a message over many indented lines.
    let one_line =
        |error: &wgpu::Error| error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    errors.first().map_or(Ok(value), |error| Err(one_line(error)))
}
