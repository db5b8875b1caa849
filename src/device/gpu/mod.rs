//! A GPU, through wgpu. Nothing outside this folder names wgpu.

mod adapter;
mod alarm;
mod batch;
mod binding;
mod bytes;
mod encode;
mod memory;
mod pipelines;
mod pool;
mod receipt;
mod repeats;
mod stage;
mod staging;
mod stopwatch;
mod submitted;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Actor, Compiler, Device, Reopener};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{DeviceInfo, Fingerprint};
use crate::message::{Action, Done, LONG, Order, TensorId};
use adapter::Adapter;
use alarm::Alarm;
use batch::Batch;
use bytes::Mover;
use memory::Memory;
use pipelines::Pipelines;
use receipt::Receipts;
use repeats::Repeats;
use staging::Staging;
use stopwatch::Clock;
use submitted::Submitted;

pub(super) use adapter::adapters;

/// While this many submits are running, new orders gather in the next.
const MOST_SUBMITS: usize = 3;

/// A transfer of this many bytes takes the actor more than a few microseconds.
const BULKY: usize = 64 << 10;

/// How long shutting down waits for the device to go idle.
const LAST_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Gpu {
    info: DeviceInfo,
    device: wgpu::Device,
    queue: wgpu::Queue,
    mover: Mover,
    memory: Memory,
    repeats: Repeats,
    staging: Staging,
    alarm: Alarm,
    receipts: Receipts,
    clock: Clock,
    open: Option<Batch>,
    /// The next batch's encoder, made while the GPU works and not while a job waits.
    spare: Option<wgpu::CommandEncoder>,
    submitted: VecDeque<Submitted>,
    /// Set by the driver's loss, or by an error that no scope caught.
    lost: Arc<OnceLock<String>>,
    /// Last, since dropping it may close the device.
    pipelines: Arc<Pipelines>,
}

impl Gpu {
    pub fn open(adapter: Adapter, memory_limit: Option<u64>) -> Result<Self> {
        let (last_handle, queue) = adapter.open()?;
        let (device, lost) = (last_handle.clone(), Arc::new(OnceLock::new()));
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        let alarm = Alarm::new(&device)?;
        Ok(Self {
            mover: Mover::new(&device)?,
            pipelines: Arc::new(Pipelines::new(
                last_handle,
                adapter.info.clone(),
                adapter.matrix_shapes(),
            )),
            info: adapter.info,
            staging: Staging::new(device.clone()),
            repeats: Repeats::default(),
            receipts: Receipts::new(&device, alarm.buffer.clone()),
            alarm,
            clock: Clock::new(queue.get_timestamp_period()),
            memory: Memory::new(device.clone(), queue.clone(), memory_limit),
            open: None,
            spare: None,
            submitted: VecDeque::new(),
            device,
            queue,
            lost,
        })
    }

    /// The open batch, with every buffer cleared that has to be.
    fn batch(&mut self, trial: bool) -> &mut Batch {
        let batch = self.open.get_or_insert_with(|| {
            let new = || self.device.create_command_encoder(&Default::default());
            Batch::new(
                self.spare.take().unwrap_or_else(new),
                self.receipts.take(&self.device),
                trial,
            )
        });
        self.memory.soiled.drain(..).for_each(|buffer| batch.clear(buffer));
        batch
    }

    fn submit(&mut self) {
        if let Some(batch) = self.open.take() {
            self.submitted.push_back(batch.submit(&self.device, |all| self.queue.submit(all)));
            self.spare = Some(self.device.create_command_encoder(&Default::default()));
        }
    }

    /// Waits for one submit, or for all.
    fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.device
            .poll(wgpu::PollType::Wait { submission_index, timeout: None })
            .map(drop)
            .map_err(Error::device)
    }
}

impl Device for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn host(mut self: Box<Self>, actor: Actor) -> Result<()> {
        actor.run(&mut *self)?;

        let _ = self
            .device
            .poll(wgpu::PollType::Wait { submission_index: None, timeout: Some(LAST_WAIT) });
        Ok(())
    }

    fn reopener(&self) -> Reopener {
        let (info, memory_limit) = (self.info.clone(), self.memory.limit);
        Arc::new(move || {
            let mut adapters = adapters(info.timestamps).into_iter();
            let mut adapter = adapters
                .find(|Adapter { info: found, .. }| {
                    // A card may come back under another number.
                    (&found.pci_address, &found.model, &found.driver)
                        == (&info.pci_address, &info.model, &info.driver)
                        && (found.name == info.name || found.pci_address.is_some())
                })
                .ok_or_else(|| Error::device("its driver no longer offers it"))?;
            adapter.info.name.clone_from(&info.name);
            Ok(Box::new(Self::open(adapter, Some(memory_limit))?))
        })
    }

    fn compiler(&self) -> Compiler {
        let pipelines = self.pipelines.clone();
        Arc::new(move |kernel| pipelines.compile(kernel))
    }

    fn evict(&mut self, kernel: Fingerprint) {
        self.pipelines.evict(kernel);
        self.repeats.clear();
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        // Without timestamps, an order is timed by running it alone against the host's clock.
        let by_wall_clock = order.timed && !self.info.timestamps;
        // A batch is reported as a whole, so no other order shares a long one's.
        let is_alone = by_wall_clock || order.expected.is_some_and(|time| time >= LONG);
        if is_alone || self.open.as_ref().is_some_and(|batch| !batch.has_room(order.trial)) {
            self.submit();
        }
        if by_wall_clock {
            self.wait(None)?;
        }

        let started = order.timed.then(Instant::now);
        let encoded = self.encode(&order).map_err(|error| error.at(&self.info.name));
        self.memory.end_order();
        let encoded = match encoded {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && order.may_be_refused() => {
                return Err(error);
            }
            encoded => encoded,
        };
        let mut timed = order.timed && !by_wall_clock;
        if timed && self.batch(order.trial).stopwatch.is_none() {
            // With no memory for one, the order goes untimed.
            let stopwatch = self.clock.stopwatch(&self.device);
            timed = stopwatch.is_some();
            self.batch(order.trial).stopwatch = stopwatch;
        }
        self.batch(order.trial).push(order.task, encoded, timed, started);
        self.batch(order.trial).is_heavy |= is_bulky(&order);

        if by_wall_clock {
            let started = Instant::now();
            self.submit();
            self.wait(None)?;
            if let Some(alone) = self.submitted.back_mut() {
                alone.set_time(started.elapsed());
            }
        } else if is_alone {
            self.submit();
        }
        Ok(None)
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        if self.submitted.len() < MOST_SUBMITS && self.open.as_ref().is_some_and(Batch::is_due) {
            self.submit();
        }
        self.device.poll(wgpu::PollType::Poll).map_err(Error::device)?;
        if let Some(cause) = self.lost.get() {
            return Err(Error::device(cause));
        }
        // What came before a failed submit of jobs stands. What follows it may have read stale data.
        let mut finished = Vec::new();
        while let Some(state) = self.submitted.front().map(Submitted::is_ready) {
            match (state, finished.is_empty()) {
                (Ok(true), _) => self.submitted.pop_front().into_iter().for_each(|batch| {
                    batch.finish(
                        &mut self.clock,
                        &mut self.staging,
                        &mut self.receipts,
                        &mut finished,
                    )
                }),
                (Err(error), true) => return Err(error),
                _ => break,
            }
        }
        if self.info.timestamps && self.clock.is_stopped() {
            tracing::warn!("{}'s clock gives no times, so the host's is used", self.info.name);
            self.info.timestamps = false;
        }
        Ok(finished)
    }

    fn is_quick(&self, order: Option<&Order>) -> bool {
        let is_slow = |order: &Order| {
            is_bulky(order) || order.trial || (order.timed && !self.info.timestamps)
        };
        !order.is_some_and(is_slow)
            && self.open.as_ref().is_none_or(|batch| !batch.is_heavy)
            && self.submitted.iter().all(|batch| !batch.is_heavy)
    }

    fn free(&mut self, tensor: TensorId) {
        self.memory.free(tensor);
        self.repeats.clear();
    }

    fn pooled_bytes(&self) -> u64 {
        self.memory.pool.bytes
    }
}

fn is_bulky(order: &Order) -> bool {
    matches!(&order.action, Action::Upload { from: host, .. } | Action::Download { to: host, .. } if host.len() >= BULKY)
}

fn allocate(
    device: &wgpu::Device,
    size: u64,
    usage: wgpu::BufferUsages,
    mapped_at_creation: bool,
) -> Result<wgpu::Buffer> {
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
    checked(device, || device.create_buffer(&descriptor))
        .map_err(|cause| Error::out_of_memory(format!("cannot allocate {size} bytes: {cause}")))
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
