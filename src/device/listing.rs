//! The machine's devices, through every API that the settings could be asking for.

use std::sync::Arc;

use kernelyard_wgpu::Application;

use super::{Selected, choice, cpu};
use crate::config::Config;
use crate::error::{Error, Result, suggest};
use crate::kernel::Target;
use crate::kernel::shader::BinaryCache;
use crate::packed::PackedMemory;

/// How the names of each API's devices begin.
const WGPU: &str = "gpu";
const CUDA: &str = "cuda";
const OPENCL: &str = "opencl";

pub(super) struct Listing {
    /// The CPU, and then the devices of CUDA, wgpu and OpenCL. None is open yet.
    pub devices: Vec<Selected>,
    pub missing: Vec<Error>,
    pub packed: Arc<PackedMemory>,
}

impl Listing {
    pub fn new(config: &Config, application: Option<&Application>) -> Result<Self> {
        let cpu = cpu::describe(config.devices.threads);
        let packed = Arc::new(cpu::packed_memory());
        let cpu =
            Selected { opener: cpu::opener(cpu.clone(), packed.clone()), info: cpu, opened: None };
        let mut listing = Self { devices: vec![cpu], missing: Vec::new(), packed };
        let wanted = &config.devices.wanted;
        // Loading a driver takes a while, so only those that a name could mean are loaded.
        let is_wanted = |api| match application {
            Some(_) => wanted.iter().any(|name| api_of(name) == Some(api)),
            None if wanted.is_empty() => true,
            None => wanted.iter().any(|name| api_of(name).is_none_or(|it| it == api)),
        };
        for api in [CUDA, WGPU, OPENCL] {
            if let (WGPU, Some(application)) = (api, application) {
                let (info, opener) = application.adopt(
                    config.devices.timestamps,
                    config.devices.memory_limit,
                    binary_cache(config),
                )?;
                listing.devices.push(Selected { info, opener, opened: None });
            } else if is_wanted(api) {
                let found =
                    if api == WGPU { wgpu_devices(config) } else { native_devices(api, config) };
                for device in found {
                    match device {
                        Ok(device) => listing.devices.push(device),
                        Err(error) => listing.missing.push(error),
                    }
                }
            }
        }
        Ok(listing)
    }

    /// Fails if a name selects no device.
    pub fn check_names(&self, wanted: &[String]) -> Result<()> {
        let infos = || self.devices.iter().map(|device| &device.info);
        let is_unknown = |name: &&String| !infos().any(|device| choice::selects(name, device));
        let Some(name) = wanted.iter().find(is_unknown) else { return Ok(()) };
        let is_any_gpu = name.eq_ignore_ascii_case(&Target::Gpu.to_string());
        let hint = if (is_any_gpu || api_of(name).is_some()) && !self.missing.is_empty() {
            format!(": {}", Vec::from_iter(self.missing.iter().map(Error::to_string)).join("\n  "))
        } else {
            suggest(name, infos().map(|device| device.name.as_str()))
        };
        Err(Error::config(format!("there is no device `{name}`{hint}")))
    }
}

/// The one API that a name can mean, or `cpu`. A name such as `gpu` or a model's can mean any.
fn api_of(name: &str) -> Option<&'static str> {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let api = [cpu::NAME, CUDA, WGPU, OPENCL].into_iter().find(|it| it.eq_ignore_ascii_case(stem));
    if api == Some(WGPU) && stem == name { None } else { api }
}

fn binary_cache(config: &Config) -> Option<BinaryCache> {
    let max_bytes = config.kernels.disk_cache_limit;
    let folder = if max_bytes > 0 { crate::config::cache_folder() } else { None };
    folder.map(|folder| BinaryCache { folder: folder.join("binaries"), max_bytes })
}

fn wgpu_devices(config: &Config) -> Vec<Result<Selected>> {
    let adapters = kernelyard_wgpu::adapters(config.devices.timestamps);
    if adapters.is_empty() {
        let narrowed = std::env::var("WGPU_BACKEND").map(|it| format!(" with WGPU_BACKEND={it}"));
        let narrowed = narrowed.unwrap_or_default();
        let message = format!("no Vulkan, Metal or Direct3D 12 driver offers a device{narrowed}");
        return vec![Err(Error::device(message))];
    }
    let memory_limit = config.devices.memory_limit;
    let listed = |adapter: kernelyard_wgpu::Adapter| Selected {
        info: adapter.info.clone(),
        opener: kernelyard_wgpu::Gpu::opener(adapter, memory_limit),
        opened: None,
    };
    adapters.into_iter().map(listed).map(Ok).collect()
}

#[cfg(feature = "native")]
fn native_devices(api: &str, config: &Config) -> Vec<Result<Selected>> {
    use kernelyard_native::{Adapter, Settings, cuda, opencl};

    let settings = Settings {
        timestamps: config.devices.timestamps,
        memory_limit: config.devices.memory_limit,
        is_learning: config.selector.mode == crate::Mode::Learn,
        max_trial: config.selector.max_trial,
        watchdog: config.devices.watchdog,
        copy: crate::thread::copy::copy,
        library_paths: config.devices.library_paths.clone(),
        binary_cache: binary_cache(config),
    };
    let adapters =
        if api == CUDA { cuda::adapters(&settings) } else { opencl::adapters(&settings) };
    let listed = |Adapter { info, open }| Selected { info, opener: open, opened: None };
    adapters.into_iter().map(|adapter| adapter.map(listed)).collect()
}

#[cfg(not(feature = "native"))]
fn native_devices(api: &str, _: &Config) -> Vec<Result<Selected>> {
    vec![Err(Error::device(format!("{api}: this build lacks the cargo feature `native`")))]
}
