//! One GPU as a [`Device`]. It gathers orders into batches, submits them, and reports their
//! results.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kernelyard_core::device::{ActorLoop, Compiler, Device, Reopener};
use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::{DeviceInfo, Fingerprint};
use kernelyard_core::message::{Done, Order, TensorId};
use kernelyard_shader::{CompiledKernels, LaunchCache};
use parking_lot::Mutex;

use super::adapter::{Adapter, adapters};
use super::batch::Batch;
use super::compile;
use super::error_scope::allocate;
use super::memory::{Binder, Memory, STORAGE};
use super::pipeline::Command;
use super::staging::Staging;
use super::status::{FLAG_BYTES, StatusPool};
use super::submitted::SubmittedBatch;
use super::timestamps::GpuTimer;

/// While this many submits are in flight, new orders stay in the open batch.
const MAX_SUBMITS_IN_FLIGHT: usize = 3;

/// How long shutting down waits for the device to go idle.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Who has opened a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ownership {
    Runtime,
    Application,
}

pub struct Gpu {
    pub(super) info: DeviceInfo,
    pub(super) ownership: Ownership,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) memory: Memory,
    pub(super) launch_cache: LaunchCache<Command>,
    pub(super) staging: Staging,
    status_pool: StatusPool,
    pub(super) timer: GpuTimer,
    pub(super) open: Option<Batch>,
    /// The next batch's encoder, made while the GPU works and not while a job waits.
    spare: Option<wgpu::CommandEncoder>,
    pub(super) submitted: VecDeque<SubmittedBatch>,
    /// Why the device is lost: the driver said so, or wgpu raised an error outside any error scope.
    pub(super) lost: Arc<OnceLock<String>>,
    /// This field must be last, since dropping it may close the device.
    pub(super) kernels: Arc<CompiledKernels<compile::Compiler>>,
}

impl Gpu {
    /// Opens this adapter when it is first called, and the same card anew after that.
    pub fn opener(adapter: Adapter, memory_limit: Option<u64>) -> Reopener {
        let reopen = reopener(adapter.info.clone(), memory_limit);
        let unused = Mutex::new(Some(adapter));
        Arc::new(move || match unused.lock().take() {
            Some(adapter) => Ok(Box::new(Self::open(adapter, memory_limit)?)),
            None => reopen(),
        })
    }

    pub(super) fn open(adapter: Adapter, memory_limit: Option<u64>) -> Result<Self> {
        let ((device, queue), lost) = (adapter.open()?, Arc::new(OnceLock::new()));
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |_, message| drop(on_loss.set(message)));
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        let matrix_shapes = adapter.matrix_shapes();
        let compiler = compile::Compiler { info: adapter.info, matrix_shapes, cache: None, device };
        Ok(Self { lost, ..Self::new(compiler, queue, Ownership::Runtime, memory_limit)? })
    }

    pub(super) fn new(
        compiler: compile::Compiler,
        queue: wgpu::Queue,
        ownership: Ownership,
        memory_limit: Option<u64>,
    ) -> Result<Self> {
        let (device, info) = (compiler.device.clone(), compiler.info.clone());
        let error_flags = allocate(&device, FLAG_BYTES, STORAGE, false)?;
        let mut binder =
            Binder::new(device.clone(), queue.clone(), error_flags.clone(), ownership)?;
        // Otherwise a texture's first trial would compile it, and a frame would wait for that.
        if ownership == Ownership::Application {
            binder.rows_pipeline()?;
        }
        Ok(Self {
            kernels: Arc::new(CompiledKernels::new(compiler, info.clone())),
            info,
            ownership,
            staging: Staging::new(device.clone()),
            launch_cache: LaunchCache::default(),
            status_pool: StatusPool::new(&device, error_flags),
            timer: GpuTimer::new(queue.get_timestamp_period()),
            memory: Memory::new(binder, memory_limit),
            open: None,
            spare: None,
            submitted: VecDeque::new(),
            device,
            queue,
            lost: Arc::default(),
        })
    }

    /// The open batch, or a new one. Any pending clears of reused buffers are recorded in it first.
    pub(super) fn batch(&mut self, trial: bool) -> &mut Batch {
        let batch = self.open.get_or_insert_with(|| {
            let new = || self.device.create_command_encoder(&Default::default());
            Batch::new(
                self.spare.take().unwrap_or_else(new),
                self.status_pool.acquire(&self.device),
                trial,
            )
        });
        let reused = self.memory.needs_clearing.drain(..);
        reused.flat_map(|(it, _)| it.into_buffer()).for_each(|range| batch.clear(range.buffer));
        batch
    }

    pub(super) fn submit(&mut self) {
        if let Some(batch) = self.open.take() {
            self.submitted.push_back(batch.submit(&self.device, |all| self.queue.submit(all)));
            self.spare = Some(self.device.create_command_encoder(&Default::default()));
        }
    }

    /// Where the latest order is, or will be once it is submitted: the position of its batch in
    /// `submitted`, and its own in that batch.
    pub(super) fn last_order(&self) -> Option<(usize, usize)> {
        let (batches, orders) = match &self.open {
            Some(open) => (self.submitted.len() + 1, open.orders()),
            None => (self.submitted.len(), self.submitted.back()?.entries.len()),
        };
        Some((batches - 1, orders.checked_sub(1)?))
    }

    /// Submits the open batch if its time has come.
    pub(super) fn submit_if_due(&mut self) {
        if self.submitted.len() < MAX_SUBMITS_IN_FLIGHT
            && self.open.as_ref().is_some_and(Batch::is_due)
        {
            self.submit();
        }
    }

    /// Lets wgpu run the callbacks of the submits that have ended.
    pub(super) fn maintain(&self) -> Result<wgpu::PollStatus> {
        let status = self.device.poll(wgpu::PollType::Poll);
        status.map_err(|error| Error::device(&error).with_source(error))
    }

    /// Whether [`Self::collect`] would give anything.
    pub(super) fn has_news(&self) -> bool {
        let is_running = |batch: &SubmittedBatch| matches!(batch.is_ready(), Ok(false));
        self.lost.get().is_some() || !self.submitted.front().is_none_or(is_running)
    }

    /// The orders whose submits have ended.
    pub(super) fn collect(&mut self) -> Result<Vec<Done>> {
        if let Some(cause) = self.lost.get() {
            return Err(Error::device(cause));
        }
        // Batches before a failed submit are reported first, and the failure on the next poll.
        // Batches after it are never reported, since they may have read stale data.
        let mut finished = Vec::new();
        while let Some(state) = self.submitted.front().map(SubmittedBatch::is_ready) {
            match state {
                Ok(true) => {
                    if let Some(batch) = self.submitted.pop_front() {
                        batch.finish(
                            &mut self.timer,
                            &mut self.staging,
                            &mut self.status_pool,
                            &mut finished,
                        );
                    }
                }
                Err(error) if finished.is_empty() => return Err(error),
                _ => break,
            }
        }
        if self.info.timestamps && self.timer.is_broken() {
            tracing::warn!("{}'s clock gives no times, so the host's is used", self.info.name);
            self.info.timestamps = false;
        }
        Ok(finished)
    }

    /// Gives the device's last submits time to end.
    pub(super) fn drain(&self) {
        let _ = self
            .device
            .poll(wgpu::PollType::Wait { submission_index: None, timeout: Some(SHUTDOWN_TIMEOUT) });
    }

    /// Waits for one submit, or for all.
    pub(super) fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.device
            .poll(wgpu::PollType::Wait { submission_index, timeout: None })
            .map(drop)
            .map_err(|error| Error::device(&error).with_source(error))
    }
}

impl Device for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn host(mut self: Box<Self>, actor: ActorLoop) -> Result<()> {
        (actor.run)(&mut *self)?;
        self.drain();
        Ok(())
    }

    fn reopener(&self) -> Reopener {
        reopener(self.info.clone(), Some(self.memory.limit))
    }

    fn compiler(&self) -> Compiler {
        let kernels = self.kernels.clone();
        Arc::new(move |kernel| kernels.compile(kernel))
    }

    fn evict(&mut self, kernel: Fingerprint) {
        self.kernels.evict(kernel);
        self.launch_cache.clear();
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        // Without timestamps, an order is timed by running it alone against the host's clock.
        let by_wall_clock = order.timed && !self.info.timestamps;
        // A batch is reported as a whole, so a long order gets its own and delays no other's
        // result.
        let is_alone = by_wall_clock || order.is_long();
        if is_alone || self.open.as_ref().is_some_and(|batch| !batch.accepts(order.trial)) {
            self.submit();
        }
        if by_wall_clock {
            self.wait(None)?;
        }

        let started = if order.timed { Some(Instant::now()) } else { None };
        let encoded = self.encode(&order).map_err(|error| error.at(&self.info.name));
        self.memory.end_order();
        let encoded = match encoded {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && order.retries_on_out_of_memory() =>
            {
                return Err(error);
            }
            encoded => encoded,
        };
        let mut timed = order.timed && !by_wall_clock;
        if timed && self.batch(order.trial).queries.is_none() {
            // If there is no memory for the queries, the order goes untimed.
            let queries = self.timer.acquire(&self.device);
            timed = queries.is_some();
            self.batch(order.trial).queries = queries;
        }
        self.batch(order.trial).push(order.task, encoded, timed, started);
        self.batch(order.trial).is_heavy |= order.is_large_transfer();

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

    fn end_replay(&mut self) -> Result<()> {
        self.submit();
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        self.submit_if_due();
        self.maintain()?;
        self.collect()
    }

    fn is_quick(&self, order: Option<&Order>) -> bool {
        let is_slow = |order: &Order| {
            order.is_large_transfer() || order.trial || (order.timed && !self.info.timestamps)
        };
        !order.is_some_and(is_slow)
            && self.open.as_ref().is_none_or(|batch| !batch.is_heavy)
            && self.submitted.iter().all(|batch| !batch.is_heavy)
    }

    fn free(&mut self, tensor: TensorId) {
        self.memory.free(tensor);
        self.launch_cache.forget(tensor);
    }

    fn stop_pooling(&mut self) {
        self.memory.stop_pooling();
    }

    fn pooled_bytes(&self) -> u64 {
        self.memory.pooled_bytes()
    }
}

/// Lists the adapters again, since that of a lost device may be of no more use.
fn reopener(info: DeviceInfo, memory_limit: Option<u64>) -> Reopener {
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
        Ok(Box::new(Gpu::open(adapter, memory_limit)?))
    })
}
