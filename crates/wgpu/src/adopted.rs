//! The application's device as a [`Device`]. It is a [`Gpu`] that is a guest there: it installs no
//! handler, never waits for the GPU, and submits each call on shared memory before that call goes on.

use std::any::Any;
use std::sync::Arc;

use kernelyard_core::device::{ActorLoop, Allocator, Compiler, Device, Reopener};
use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::{Backend, ComputeKernel, DeviceInfo, Fingerprint};
use kernelyard_core::message::{Action, Done, Order, TensorId};

use super::application::Application;
use super::error_scope::{capture_errors, from_wgpu};
use super::gpu::Gpu;
use super::stopwatch::Stopwatch;

pub(super) struct Adopted {
    /// For a device with no timestamps. It starts with the first order that is timed.
    stopwatch: Option<Stopwatch>,
    application: Application,
    /// While it takes the orders of a call on shared memory.
    call: Option<Call>,
    /// Whether a call has been submitted since the last poll. A submit polls wgpu by itself.
    has_submitted: bool,
    gpu: Gpu,
}

#[derive(Default)]
struct Call {
    /// The position of its first batch among those submitted. None is reported until it has ended.
    first_batch: usize,
    /// The position in [`Gpu::submitted`] and in that batch of each of its jobs.
    jobs: Vec<(usize, usize)>,
    /// The application's objects that those use, each with a kernel and its argument's position.
    objects: Vec<(Arc<dyn Any + Send + Sync>, Arc<ComputeKernel>, usize)>,
}

pub(super) fn never_reopens() -> Result<Box<dyn Device>> {
    Err(Error::device("only the application can open its device again"))
}

impl Adopted {
    pub fn new(gpu: Gpu, application: Application) -> Self {
        Self { stopwatch: None, application, call: None, has_submitted: false, gpu }
    }

    /// Does some work whose stray errors must not reach the application's handler. As on any other
    /// device, one of those means that it is lost.
    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let device = self.application.device.clone();
        let outcome = capture_errors(&device, || work(self));
        match outcome.unwrap_or_else(|error| Err(from_wgpu(ErrorKind::Device, error))) {
            Err(error) => self.application.check_alive().and(Err(error)),
            done => done,
        }
    }

    fn start_timed(&mut self, order: Order) -> Result<()> {
        let stopwatch = match &mut self.stopwatch {
            Some(stopwatch) => stopwatch,
            missing => missing.insert(Stopwatch::new(self.gpu.device.clone())?),
        };
        self.gpu.submit();
        let is_idle = self.gpu.maintain()?.is_queue_empty();
        stopwatch.start(if is_idle { None } else { self.gpu.queue.submit([]) });
        self.gpu.start(Order { timed: false, ..order })?;
        stopwatch.stop(|| {
            self.gpu.submit();
            self.gpu.submitted.back()
        });
        Ok(())
    }

    /// Submits what is left of a call, and returns whether all of its jobs are on the queue.
    fn end_call(&mut self, Call { first_batch, jobs, objects }: Call) -> Result<bool> {
        if let Some(batch) = &mut self.gpu.open {
            // The marker would take much of a small job's time, and Vulkan drops no submit unseen.
            if self.gpu.info.backend == Backend::Vulkan {
                batch.skip_marker();
            }
            self.gpu.submit();
            self.has_submitted = true;
            if let Some(batch) = self.gpu.submitted.back().filter(|it| !it.status.is_used) {
                let hold = batch.hold();
                self.gpu.queue.on_submitted_work_done(move || drop(hold));
            }
        }
        let submitted = &mut self.gpu.submitted;
        for batch in submitted.range_mut(first_batch..) {
            // The application may have destroyed or mapped one of its objects.
            batch.may_fail = true;
            if matches!(batch.index, Ok(None)) {
                self.application.check_alive()?;
            }
        }
        let mut failed = jobs;
        failed.retain(|&(batch, entry)| submitted[batch].entries[entry].done.result.is_err());
        if failed.is_empty() {
            return Ok(true);
        }
        self.application.check_alive()?;
        let cause = objects.iter().find_map(|(object, kernel, position)| {
            let error = self.application.check_usable(&**object).err()?;
            let name = kernel.buffer_name(*position);
            Some(error.at(format!("{}: `{name}`", kernel.problem().operation().name())))
        });
        if let Some(cause) = cause {
            for (batch, entry) in failed {
                submitted[batch].entries[entry].done.result = Err(cause.clone());
            }
        }
        Ok(false)
    }
}

impl Call {
    fn note_objects(&mut self, action: &Action) {
        let Action::Run { kernel, tensors, .. } = action else { return };
        for (position, operand) in tensors.iter().enumerate() {
            if let Some(resource) = operand.host.gpu_region().and_then(|it| it.resource.as_ref()) {
                self.objects.push((resource.handle.clone(), kernel.clone(), position));
            }
        }
    }
}

impl Device for Adopted {
    fn info(&self) -> &DeviceInfo {
        self.gpu.info()
    }

    fn host(mut self: Box<Self>, actor: ActorLoop) -> Result<()> {
        (actor.run)(&mut *self)?;
        self.gpu.drain();
        Ok(())
    }

    fn reopener(&self) -> Reopener {
        Arc::new(never_reopens)
    }

    fn compiler(&self) -> Compiler {
        self.gpu.compiler()
    }

    fn evict(&mut self, kernel: Fingerprint) {
        self.gpu.evict(kernel);
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        let is_job = !order.trial;
        if is_job && let Some(call) = &mut self.call {
            call.note_objects(&order.action);
        }
        if order.timed && !self.gpu.info.timestamps {
            self.guarded(|it| it.start_timed(order))?;
        } else {
            self.guarded(|it| it.gpu.start(order))?;
        }
        if is_job && let Some(call) = &mut self.call {
            call.jobs.extend(self.gpu.last_order());
        }
        Ok(None)
    }

    fn end_replay(&mut self) -> Result<()> {
        self.guarded(|it| it.gpu.end_replay())
    }

    fn join_stream(&mut self, _: usize) {
        // wgpu refuses a submit as a whole, and a fault in this call must fail no earlier order.
        if self.gpu.open.is_some()
            && let Err(error) = self.end_replay()
        {
            let _ = self.gpu.lost.set(error.to_string());
        }
        self.call = Some(Call { first_batch: self.gpu.submitted.len(), ..Call::default() });
    }

    fn leave_stream(&mut self, release: &dyn Fn(bool)) -> Result<()> {
        let outcome = match self.call.take() {
            Some(call) => self.guarded(|it| it.end_call(call)),
            None => Ok(false),
        };
        release(matches!(outcome, Ok(true)));
        outcome.map(drop)
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        if !std::mem::take(&mut self.has_submitted) {
            // This may run the application's own callbacks, whose errors are for its own handler.
            self.gpu.maintain()?;
        }
        if self.gpu.open.is_none() && !self.gpu.has_news() {
            return Ok(Vec::new());
        }
        self.guarded(|it| {
            it.gpu.submit_if_due();
            it.gpu.collect()
        })
    }

    fn is_quick(&self, order: Option<&Order>) -> bool {
        self.gpu.is_quick(order)
    }

    fn free(&mut self, tensor: TensorId) {
        // A cached bind group would keep the application's memory alive.
        if self.gpu.memory.is_shared(tensor) {
            self.gpu.memory.allocator.forget_buffers();
        }
        self.gpu.free(tensor);
    }

    fn stop_pooling(&mut self) {
        self.gpu.stop_pooling();
    }

    fn pooled_bytes(&self) -> u64 {
        self.gpu.pooled_bytes()
    }
}
