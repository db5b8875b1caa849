//! The host's cores. Kernels work on the host's copy of each tensor, so nothing is transferred.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Actor, Device};
use crate::error::{Error, Result, panic_message};
use crate::host::Bytes;
use crate::kernel::data::poison;
use crate::kernel::{
    Backend, ComputeKernel, DeviceInfo, DeviceKind, Feature, Limits, Slot, Target, Value,
};
use crate::message::{Action, Done, Operand, Order};
use crate::thread::mark_own_thread;

/// The CPU device with this many threads; with 0, one for each core.
pub(super) fn describe(threads: usize) -> DeviceInfo {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = if threads == 0 { cores } else { threads };
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    DeviceInfo {
        name: "cpu".into(),
        kind: DeviceKind::Cpu,
        target: Target::Cpu,
        backend: Backend::Native,
        features: vec![Feature::F16, Feature::F64],
        model: model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).into(),
        driver: format!("{threads} thread{}", if threads == 1 { "" } else { "s" }),
        timestamps: false,
        limits: Limits { max_threads: threads as u32, ..Limits::NONE },
    }
}

pub(super) struct Cpu {
    info: DeviceInfo,
    pool: Arc<rayon::ThreadPool>,
}

impl Cpu {
    pub fn open(info: DeviceInfo) -> Result<Self> {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(info.limits.max_threads as usize)
            .thread_name(|index| format!("kernelyard-cpu-{index}"))
            .start_handler(|_| mark_own_thread())
            .build()
            .map_err(|error| Error::device(format!("cannot start the CPU's threads: {error}")))?;
        Ok(Self { info, pool: Arc::new(pool) })
    }
}

impl Device for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// The actor is one of the pool's threads, so a small kernel needs no other to wake.
    fn host(mut self: Box<Self>, actor: Actor) {
        self.pool.clone().install(|| actor.run(&mut *self));
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        let started = Instant::now();
        let outcome = execute(&order.action);
        let device_time =
            outcome.as_ref().ok().copied().filter(|time| order.timed && !time.is_zero());
        let host_time = started.elapsed().saturating_sub(device_time.unwrap_or_default());
        Ok(Some(Done { task: order.task, result: outcome.map(drop), device_time, host_time }))
    }
}

/// Carries out an action on host buffers, and returns the time in its kernel.
pub(super) fn execute(action: &Action) -> Result<Duration> {
    match action {
        Action::Run { kernel, tensors, scalars } => return run(kernel, tensors, scalars),
        Action::Copy { from, to } => to.host.store(Bytes::copied(&from.host.load()?)?),
        Action::Poison(tensor) => {
            let mut bytes = tensor.host.take()?;
            poison(&mut bytes);
            tensor.host.store(bytes);
        }
        Action::Upload(_) | Action::Download(_) => {}
    }
    Ok(Duration::ZERO)
}

enum Held {
    Input(Arc<Bytes>),
    Output(Bytes),
}

fn run(kernel: &ComputeKernel, tensors: &[Operand], scalars: &[Value]) -> Result<Duration> {
    if kernel.problem().output_bytes() == 0 {
        return Ok(Duration::ZERO);
    }
    let mut held = Vec::with_capacity(tensors.len());
    for (arg, Operand { host, .. }) in kernel.problem().operation().tensors().iter().zip(tensors) {
        held.push(if arg.access.writes() {
            Held::Output(host.take()?)
        } else {
            Held::Input(host.load()?)
        });
    }
    let slots = held.iter_mut().map(|bytes| match bytes {
        Held::Input(bytes) => Slot::Input(bytes),
        Held::Output(bytes) => Slot::Output(Some(bytes)),
    });

    let started = Instant::now();
    let result = catch_unwind(AssertUnwindSafe(|| kernel.call(slots.collect(), scalars)))
        .unwrap_or_else(|panic| {
            Err(Error::kernel(format!("panicked: {}", panic_message(&*panic))))
        });
    let time = started.elapsed();

    for (bytes, tensor) in held.into_iter().zip(tensors) {
        if let Held::Output(bytes) = bytes {
            tensor.host.store(bytes);
        }
    }
    result.map(|()| time).map_err(|error| error.at(kernel))
}
