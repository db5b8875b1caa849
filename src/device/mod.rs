//! Device actors: a thread for each device, which owns its queue, kernels and memory.

mod actor;
mod cpu;
mod gpu;
#[cfg(test)]
pub(crate) mod sim;
mod vitals;

use std::sync::Arc;

use crate::config;
use crate::error::{Error, Result, suggest};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Kernel, Target};
use crate::message::{Done, Order, TensorId};

pub(crate) use actor::{Actor, Compilers, Report};
pub(crate) use vitals::Vitals;

/// Compiles a kernel, from any thread. Its device keeps the outcome until it is told to evict it.
type Compiler = Arc<dyn Fn(&ComputeKernel) -> Result<Kernel> + Send + Sync>;

/// Opens a device afresh, once it has been lost.
pub(crate) type Reopener = Arc<dyn Fn() -> Result<Box<dyn Device>> + Send + Sync>;

/// What an actor drives. An `Err` from any method means that the device is lost.
pub(crate) trait Device: Send {
    fn info(&self) -> &DeviceInfo;

    /// Runs an actor's loop, wherever this device needs it to run.
    fn host(self: Box<Self>, actor: Actor) -> Result<()>;

    fn reopener(&self) -> Reopener;

    fn compiler(&self) -> Compiler {
        let name = self.info().name.clone();
        Arc::new(move |kernel| Ok(Kernel::new(kernel, &name)))
    }

    fn evict(&mut self, _kernel: Fingerprint) {}

    /// Carries out an order now, and returns its result, or queues it for [`Self::poll`].
    ///
    /// An `Err` for want of memory is no loss: the order had no effect, and may be given again.
    fn start(&mut self, order: Order) -> Result<Option<Done>>;

    /// Submits what is queued, and returns what has finished. Does not wait.
    fn poll(&mut self) -> Result<Vec<Done>> {
        Ok(Vec::new())
    }

    /// Whether starting this order, or with none the next [`Self::poll`], takes only microseconds.
    fn is_quick(&self, _order: Option<&Order>) -> bool {
        false
    }

    fn free(&mut self, _tensor: TensorId) {}

    /// The bytes in free buffers that it keeps for reuse.
    fn pooled_bytes(&self) -> u64 {
        0
    }
}

/// Opens the devices that are wanted, or every one if none is named. The CPU comes first.
pub(crate) fn open(settings: &config::Devices) -> Result<Vec<Box<dyn Device>>> {
    let &config::Devices { ref wanted, threads, timestamps, memory_limit, .. } = settings;
    let is_cpu = |name: &String| name.eq_ignore_ascii_case("cpu");
    let is_wanted = |device: &DeviceInfo| {
        wanted.is_empty() || wanted.iter().any(|name| device.answers_to(name))
    };

    // Loading drivers takes a while, so a runtime for the CPU alone does not.
    let cpu_alone = !wanted.is_empty() && wanted.iter().all(is_cpu);
    let adapters = if cpu_alone { Vec::new() } else { gpu::adapters(timestamps) };
    let cpu = cpu::describe(threads);
    let found: Vec<&DeviceInfo> =
        [&cpu].into_iter().chain(adapters.iter().map(|a| &a.info)).collect();
    if let Some(name) =
        wanted.iter().find(|name| !found.iter().any(|device| device.answers_to(name)))
    {
        let hint = if name.eq_ignore_ascii_case(&Target::Gpu.to_string()) {
            let narrowed =
                std::env::var("WGPU_BACKEND").map(|it| format!(" with WGPU_BACKEND={it}"));
            format!(
                ": no Vulkan, Metal or Direct3D 12 driver offers one{}",
                narrowed.unwrap_or_default()
            )
        } else {
            suggest(name, found.iter().map(|device| device.name.as_str()))
        };
        return Err(Error::config(format!("there is no device `{name}`{hint}")));
    }

    let mut devices: Vec<Box<dyn Device>> = Vec::new();
    if is_wanted(&cpu) {
        devices.push(Box::new(cpu::Cpu::open(cpu)?));
    }
    for adapter in adapters.into_iter().filter(|adapter| is_wanted(&adapter.info)) {
        match gpu::Gpu::open(adapter, memory_limit) {
            Ok(gpu) => devices.push(Box::new(gpu)),
            Err(error) if wanted.is_empty() => tracing::warn!("going on without a GPU: {error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(devices)
}
