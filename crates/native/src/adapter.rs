//! A device that has been found, and how it is opened.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kernelyard_core::device::Reopener;
use kernelyard_core::error::Result;
use kernelyard_core::kernel::{Backend, CodeKind, DeviceInfo, DeviceKind, Feature, Target};
use kernelyard_shader::BinaryCache;

use super::api::Api;
use super::gpu::Gpu;

/// Change it whenever the translator changes what a shader becomes.
const VERSION: &str = "translator 2";

/// The limit of a grid's second and third axes on NVIDIA's cards. OpenCL has no way to ask for it.
const MAX_WORKGROUPS: u32 = 65_535;

/// A shader's indices are 32 bits wide. This leaves one bit for the threads that start past a
/// tensor's end, whose indices would otherwise wrap around to its start.
const MAX_SHADER_ELEMENTS: u64 = 1 << 31;

/// Copies the first slice to the second, of the same length.
pub(crate) type CopyBytes = fn(&[u8], &mut [u8]);

#[derive(Clone)]
pub struct Settings {
    /// Whether kernels are timed by the device's clock.
    pub timestamps: bool,
    pub memory_limit: Option<u64>,
    /// Where to look for NVIDIA's libraries, before the usual places.
    pub library_paths: Vec<PathBuf>,
    pub binary_cache: Option<BinaryCache>,
    /// Copies each chunk of a transfer to or from pinned memory.
    pub copy: CopyBytes,
    /// Whether trials are expected, so that the helper process is worth starting ahead of them.
    pub is_learning: bool,
    /// These two set how long a run in the helper process may take.
    pub max_trial: Duration,
    pub watchdog: Duration,
}

pub struct Adapter {
    pub info: DeviceInfo,
    pub open: Reopener,
}

impl Adapter {
    /// `connect` makes a new stream on the device.
    pub(crate) fn new<A: Api>(
        info: DeviceInfo,
        settings: &Settings,
        connect: impl Fn() -> Result<A> + Send + Sync + 'static,
    ) -> Self {
        let open = Gpu::opener(info.clone(), settings.clone(), Arc::new(connect));
        Self { info, open }
    }
}

/// What is the same for every device of both APIs.
pub(crate) fn describe(
    backend: Backend,
    index: usize,
    kind: DeviceKind,
    settings: &Settings,
) -> DeviceInfo {
    let mut device = DeviceInfo::new(&format!("{backend}{index}"), kind);
    device.target = Target::Gpu;
    device.backend = backend;
    device.accepted_code = if backend == Backend::Cuda {
        &[CodeKind::Shader, CodeKind::Cuda, CodeKind::Library]
    } else {
        &[CodeKind::Shader, CodeKind::OpenCl]
    };
    device.backend_version = VERSION;
    // The translator emulates it where the device has none.
    device.features = vec![Feature::F16];
    device.timestamps = settings.timestamps;
    device.limits.max_workgroups = MAX_WORKGROUPS;
    device.max_shader_elements = MAX_SHADER_ELEMENTS;
    device
}
