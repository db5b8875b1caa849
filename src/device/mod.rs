//! Device actors: a thread for each device, which owns its queue, kernels and memory.

mod actor;
mod cpu;
mod status;

use kernelyard_wgpu as gpu;

use crate::config;
use crate::error::{Error, Result, suggest};
use crate::kernel::{DeviceInfo, Target};

pub(crate) use actor::{ActorReport, CompilePools, DeviceActor};
pub(crate) use kernelyard_core::device::{ActorLoop, Device, Progress, Reopener};
pub(crate) use status::ActorStatus;

/// Opens the devices that are wanted, or every one if none is named. The CPU comes first.
pub(crate) fn open(settings: &config::Devices) -> Result<Vec<Box<dyn Device>>> {
    let &config::Devices { ref wanted, threads, timestamps, memory_limit, .. } = settings;
    let is_cpu = |name: &String| name.eq_ignore_ascii_case("cpu");
    let is_wanted = |device: &DeviceInfo| {
        wanted.is_empty() || wanted.iter().any(|name| device.matches_name(name))
    };

    // Loading drivers takes a while, so a runtime for the CPU alone does not.
    let cpu_alone = !wanted.is_empty() && wanted.iter().all(is_cpu);
    let adapters = if cpu_alone { Vec::new() } else { gpu::adapters(timestamps) };
    let cpu = cpu::describe(threads);
    let found: Vec<&DeviceInfo> =
        [&cpu].into_iter().chain(adapters.iter().map(|a| &a.info)).collect();
    if let Some(name) =
        wanted.iter().find(|name| !found.iter().any(|device| device.matches_name(name)))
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
