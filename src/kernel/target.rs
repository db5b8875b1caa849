//! Where kernels run, as far as a kernel needs to know.

use std::fmt;

use serde::Serialize;

/// The family of devices that a kernel is written for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Target {
    /// A Rust function.
    Cpu,
    /// A shader.
    Gpu,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
        })
    }
}

/// The class of a device, which says how fast it is until it has been measured.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's cores.
    Cpu,
    /// A card with memory of its own.
    DiscreteGpu,
    /// A GPU that shares the host's memory.
    IntegratedGpu,
    /// A driver that runs shaders on the host's cores.
    SoftwareGpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "CPU",
            Self::DiscreteGpu => "discrete GPU",
            Self::IntegratedGpu => "integrated GPU",
            Self::SoftwareGpu => "software GPU",
        })
    }
}

/// A device that the runtime uses.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// `cpu`, or `gpu0`, `gpu1` and so on.
    pub name: String,
    /// Its class.
    pub kind: DeviceKind,
    /// The kernels that it runs.
    pub target: Target,
    /// The maker's name for it.
    pub model: String,
    /// Its back end, driver and driver version; for the CPU, its thread count.
    pub driver: String,
    /// Whether kernels are timed by the device's own clock, and not the host's.
    pub timestamps: bool,
    /// What a kernel may ask of it.
    pub limits: Limits,
}

/// What a kernel may ask of a device. A kernel file's expressions can use each by its name.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Threads in one workgroup; on the CPU, in its pool.
    pub max_threads: u32,
    /// Bytes of workgroup memory.
    pub max_workgroup_bytes: u32,
    /// Workgroups along one axis of a dispatch.
    pub max_workgroups: u32,
    /// Loop iterations in one thread. Mesa's software driver silently ends loops past it.
    pub max_loop_iterations: u32,
    /// Bytes in one tensor.
    pub max_tensor_bytes: u64,
}

impl Limits {
    pub(crate) const NONE: Self = Self {
        max_threads: u32::MAX,
        max_workgroup_bytes: u32::MAX,
        max_workgroups: u32::MAX,
        max_loop_iterations: u32::MAX,
        max_tensor_bytes: super::problem::MAX_TENSOR_BYTES,
    };

    pub(super) fn named(&self) -> [(&'static str, i64); 5] {
        [
            ("max_threads", self.max_threads.into()),
            ("max_workgroup_bytes", self.max_workgroup_bytes.into()),
            ("max_workgroups", self.max_workgroups.into()),
            ("max_loop_iterations", self.max_loop_iterations.into()),
            ("max_tensor_bytes", self.max_tensor_bytes as i64),
        ]
    }
}
