//! A simulated device, for tests.
//!
//! It runs CPU kernels for their values, in memory of its own, so tensors must be moved to it and
//! from it. Its times come from a script and advance a virtual clock, so nothing waits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Actor, Device, Reopener, cpu};
use crate::error::{Error, ErrorKind, Result};
use crate::host::HostBuffer;
use crate::kernel::{Backend, DeviceInfo, DeviceKind, Limits, Target};
use crate::message::{Action, Done, Operand, Order, TensorId, footprint};

/// Given an order and the time on the device's clock, says how long it takes or how it fails.
type Script = Box<dyn FnMut(&Order, Duration) -> Result<Duration> + Send>;

pub(crate) struct Sim {
    info: DeviceInfo,
    script: Script,
    memory: HashMap<TensorId, HostBuffer>,
    pub clock: Duration,
    pub reopener: Reopener,
}

impl Sim {
    /// A device of any `kind` but `Cpu` has its own memory.
    pub fn new(
        name: &str,
        kind: DeviceKind,
        script: impl FnMut(&Order, Duration) -> Result<Duration> + Send + 'static,
    ) -> Self {
        let info = DeviceInfo {
            name: name.into(),
            kind,
            target: Target::Cpu,
            backend: Backend::Native,
            features: Vec::new(),
            model: format!("simulated {name}"),
            driver: "none".into(),
            timestamps: true,
            pci_address: None,
            has_reset_timer: false,
            limits: Limits { max_threads: 1, ..Limits::NONE },
        };
        let reopener: Reopener = Arc::new(|| Err(Error::device("it is gone")));
        Self {
            info,
            script: Box::new(script),
            memory: HashMap::new(),
            clock: Duration::ZERO,
            reopener,
        }
    }

    /// What its buffers would take on a GPU.
    pub fn bytes(&self) -> u64 {
        self.memory.values().map(|buffer| footprint(buffer.len())).sum()
    }

    fn local(&mut self, tensor: &Operand) -> Operand {
        if self.info.kind == DeviceKind::Cpu {
            return tensor.clone();
        }
        let buffer = self
            .memory
            .entry(tensor.part.tensor)
            .or_insert_with(|| HostBuffer::zeros(tensor.host.len()));
        Operand { part: tensor.part, host: buffer.clone() }
    }

    fn execute(&mut self, action: Action) -> Result<()> {
        let local = match action {
            Action::Run { kernel, tensors, scalars } => Action::Run {
                kernel,
                tensors: tensors.iter().map(|t| self.local(t)).collect(),
                scalars,
            },
            Action::Copy { from, to } => {
                Action::Copy { from: self.local(&from), to: self.local(&to) }
            }
            Action::Poison(tensor) => Action::Poison(self.local(&tensor)),
            Action::Upload { from, to } => Action::Upload { from, to: self.local(&to) },
            Action::Download { from, to } => Action::Download { from: self.local(&from), to },
            Action::Skip => Action::Skip,
        };
        cpu::execute(&local, false).map(drop)
    }
}

impl Device for Sim {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn host(mut self: Box<Self>, actor: Actor) -> Result<()> {
        actor.run(&mut *self)
    }

    fn reopener(&self) -> Reopener {
        self.reopener.clone()
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        let time = match (self.script)(&order, self.clock) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && order.may_be_refused() => {
                return Err(error);
            }
            time => time,
        };
        let outcome = time.and_then(|time| {
            self.clock += time;
            self.execute(order.action).map(|()| time)
        });
        let device_time = outcome.as_ref().ok().copied().filter(|_| order.timed);
        Ok(Some(Done { device_time, ..Done::untimed(order.task, outcome.map(drop)) }))
    }

    fn free(&mut self, tensor: TensorId) {
        self.memory.remove(&tensor);
    }
}
