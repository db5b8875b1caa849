//! A simulated device, for tests.
//!
//! It computes real values by calling host functions. Its times come from a script and advance a
//! virtual clock, so nothing waits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{ActorLoop, Device, Reopener};
use crate::data::poison;
use crate::error::{Error, ErrorKind, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{
    Backend, CodeKind, ComputeKernel, DeviceInfo, DeviceKind, Limits, Slot, Target, Value,
};
use crate::message::{Action, Done, Operand, Order, TensorId, footprint};
use crate::shared::Region;

/// Given an order and the time on the device's clock, says how long it takes or how it fails.
type Script = Box<dyn FnMut(&Order, Duration) -> Result<Duration> + Send>;

/// Computes a kernel's outputs, given a slot for each tensor argument and the scalars.
type Interpreter = fn(&ComputeKernel, Vec<Slot<'_>>, &[Value]) -> Result<()>;

pub struct Sim {
    pub info: DeviceInfo,
    script: Script,
    memory: HashMap<TensorId, HostBuffer>,
    pub clock: Duration,
    pub reopener: Reopener,
    /// By default it calls the kernel's own function. A shader has none, so a test that runs
    /// shaders replaces this.
    pub interpreter: Interpreter,
}

impl Sim {
    /// A device that takes the kernels for [`Target::Cpu`]. Any `kind` but `Cpu` has its own memory,
    /// so tensors must be moved to it and from it.
    pub fn new(
        name: &str,
        kind: DeviceKind,
        script: impl FnMut(&Order, Duration) -> Result<Duration> + Send + 'static,
    ) -> Self {
        let info = DeviceInfo {
            model: format!("simulated {name}"),
            driver: "none".into(),
            timestamps: true,
            limits: Limits { max_threads: 1, ..Limits::NONE },
            ..DeviceInfo::new(name, kind)
        };
        Self {
            info,
            script: Box::new(script),
            memory: HashMap::new(),
            clock: Duration::ZERO,
            reopener: Arc::new(|| Err(Error::device("it is gone"))),
            interpreter: ComputeKernel::call,
        }
    }

    /// A discrete GPU, which takes the kernels for [`Target::Gpu`].
    pub fn gpu(
        name: &str,
        script: impl FnMut(&Order, Duration) -> Result<Duration> + Send + 'static,
    ) -> Self {
        let mut sim = Self::new(name, DeviceKind::DiscreteGpu, script);
        sim.info.target = Target::Gpu;
        sim.info.accepted_code = &[CodeKind::Shader];
        sim.info.backend = Backend::Vulkan;
        sim.info.limits = Limits::NONE;
        sim
    }

    /// What its buffers would take on a real GPU.
    pub fn bytes(&self) -> u64 {
        self.memory.values().map(|buffer| footprint(buffer.len())).sum()
    }

    pub fn has_buffer(&self, tensor: TensorId) -> bool {
        self.memory.contains_key(&tensor)
    }

    /// This device's copy of an operand's whole tensor. A region on it is owned by a host buffer.
    fn buffer(&mut self, Operand { part, host }: &Operand) -> HostBuffer {
        if self.info.kind == DeviceKind::Cpu {
            return host.clone();
        }
        if let Some(shared) = host.gpu_region().and_then(|it| it.owner.downcast_ref()) {
            return HostBuffer::clone(shared);
        }
        self.memory.entry(part.tensor).or_insert_with(|| HostBuffer::zeros(host.len())).clone()
    }

    fn read(&mut self, from: &Operand) -> Result<Bytes> {
        Bytes::copied(&self.buffer(from).load()?[from.part.range()])
    }

    fn write(&mut self, to: &Operand, values: &[u8]) -> Result<()> {
        self.buffer(to).change(|bytes| bytes[to.part.range()].copy_from_slice(values))
    }

    fn execute(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Run { kernel, tensors, scalars } => self.run(&kernel, &tensors, &scalars),
            Action::Copy { from, to } => self.read(&from).and_then(|bytes| self.write(&to, &bytes)),
            Action::Poison(tensor) => self.buffer(&tensor).change(poison),
            Action::Upload { from, to } => self.write(&to, &from.load()?),
            Action::Download { from, to } => self.read(&from).map(|bytes| to.store(bytes)),
            Action::Lend(tensor, shared) => {
                let (len, owner) = (tensor.part.len, Box::new(self.buffer(&tensor)));
                shared.region.get_or_init(|| Region { resource: None, address: 0, len, owner });
                Ok(())
            }
            Action::Skip => Ok(()),
        }
    }

    /// Runs a kernel on a copy of every argument, so that views and overlaps need no special case.
    fn run(
        &mut self,
        kernel: &ComputeKernel,
        tensors: &[Operand],
        scalars: &[Value],
    ) -> Result<()> {
        if kernel.problem().output_bytes() == 0 {
            return Ok(());
        }
        let args = kernel.problem().operation().tensors();
        let mut copies = tensors.iter().map(|it| self.read(it)).collect::<Result<Vec<_>>>()?;
        let slots = args.iter().zip(&mut copies).map(|(arg, bytes)| {
            if arg.access.writes() {
                Slot::Output(Some(&mut bytes[..]))
            } else {
                Slot::Input(bytes)
            }
        });
        (self.interpreter)(kernel, slots.collect(), scalars).map_err(|error| error.at(kernel))?;
        for ((arg, operand), bytes) in args.iter().zip(tensors).zip(&copies) {
            if arg.access.writes() {
                self.write(operand, bytes)?;
            }
        }
        Ok(())
    }
}

impl Device for Sim {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn host(mut self: Box<Self>, actor: ActorLoop) -> Result<()> {
        (actor.run)(&mut *self)
    }

    fn reopener(&self) -> Reopener {
        self.reopener.clone()
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        let time = match (self.script)(&order, self.clock) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && order.retries_on_out_of_memory() =>
            {
                return Err(error);
            }
            time => time,
        };
        let outcome = time.and_then(|time| {
            self.clock += time;
            self.execute(order.action).map(|()| time)
        });
        let device_time = if order.timed { outcome.as_ref().ok().copied() } else { None };
        Ok(Some(Done { device_time, ..Done::untimed(order.task, outcome.map(drop)) }))
    }

    fn free(&mut self, tensor: TensorId) {
        self.memory.remove(&tensor);
    }
}
