//! Where kernels run, as far as a kernel needs to know.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Value;
use super::expression::{Known, Scope};

/// The name under which a repeated pass knows which time it is, counted from 0.
pub(super) const PASS_INDEX: &str = "pass_index";

/// What a kernel is written for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Target {
    /// The host's cores: a Rust function.
    Cpu,
    /// A GPU: a shader.
    Gpu,
    /// A function that its author says uses vector instructions.
    Simd,
    /// A function or a shader that its author says is tuned for no hardware.
    Generic,
}

/// The interface through which a device is driven.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// None: the device runs Rust functions.
    Native,
    /// Vulkan.
    Vulkan,
    /// Metal.
    Metal,
    /// Direct3D 12.
    Dx12,
}

/// Something that not every device can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Feature {
    /// Arithmetic on 16-bit floats.
    F16,
    /// Arithmetic on 64-bit floats.
    F64,
    /// Operations across the threads of a subgroup.
    Subgroups,
    /// Matrix products by a whole subgroup.
    CooperativeMatrices,
    /// Subgroups that always have 32 threads.
    #[serde(rename = "subgroups_of_32")]
    SubgroupsOf32,
}

macro_rules! displayed_as_in_files {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
displayed_as_in_files!(Target, Backend, Feature);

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
    /// The kernels that it runs: those for [`Target::Cpu`], or those for [`Target::Gpu`].
    pub target: Target,
    /// How it is driven.
    pub backend: Backend,
    /// What it can do that others may not.
    pub features: Vec<Feature>,
    /// The maker's name for it.
    pub model: String,
    /// Its back end, driver and driver version; for the CPU, its thread count and its exact model.
    pub driver: String,
    /// Where a card is plugged in, such as `0000:01:00.0`, if its driver says.
    pub pci_address: Option<String>,
    /// Whether kernels are timed by the device's own clock, and not the host's.
    pub timestamps: bool,
    /// What a kernel may ask of it.
    pub limits: Limits,
    /// Whether the system may reset it when one run takes a few seconds.
    #[serde(skip)]
    pub(crate) has_reset_timer: bool,
}

impl DeviceInfo {
    /// Whether a user could mean this device by a name: its own, its model's, its target's or its address.
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        [&self.name, &self.model, &self.target.to_string()]
            .into_iter()
            .chain(&self.pci_address)
            .any(|own| own.eq_ignore_ascii_case(name))
    }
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
    /// Loop iterations in one thread. Past it, a job on Mesa's software driver fails.
    pub max_loop_iterations: u32,
    /// Bytes in one tensor.
    pub max_tensor_bytes: u64,
}

impl Limits {
    /// What WebGPU promises of every GPU.
    pub(super) const LEAST: Self = Self {
        max_threads: 256,
        max_workgroup_bytes: 16 << 10,
        max_workgroups: 65_535,
        max_loop_iterations: u32::MAX,
        max_tensor_bytes: 128 << 20,
    };

    pub(crate) const NONE: Self = Self {
        max_threads: u32::MAX,
        max_workgroup_bytes: u32::MAX,
        max_workgroups: u32::MAX,
        max_loop_iterations: u32::MAX,
        max_tensor_bytes: super::dtype::MAX_TENSOR_BYTES,
    };
}

/// What expressions can ask of a device, in the order of [`built_in_values`].
const DEVICE_NAMES: [&str; 9] = [
    "max_threads",
    "max_workgroup_bytes",
    "max_workgroups",
    "max_loop_iterations",
    "max_tensor_bytes",
    "supports_f16",
    "supports_f64",
    "supports_subgroups",
    "supports_cooperative_matrices",
];

/// Those that expressions can ask about.
pub(super) const FEATURES: [Feature; 4] =
    [Feature::F16, Feature::F64, Feature::Subgroups, Feature::CooperativeMatrices];

/// An operation's scope, followed by the names that every kernel has.
pub(super) fn with_built_ins(operation: &Scope) -> Result<Scope, String> {
    let mut scope = operation.clone();
    DEVICE_NAMES.iter().try_for_each(|name| scope.declare(name, Known::Early).map(drop))?;
    scope.declare(PASS_INDEX, Known::PerDispatch)?;
    Ok(scope)
}

/// The values of the names that [`with_built_ins`] adds.
pub(super) fn built_in_values(
    limits: &Limits,
    features: &[Feature],
) -> impl Iterator<Item = Value> {
    let narrow = [
        limits.max_threads,
        limits.max_workgroup_bytes,
        limits.max_workgroups,
        limits.max_loop_iterations,
    ];
    let supported = FEATURES.map(|feature| features.contains(&feature).into());
    narrow
        .map(Value::from)
        .into_iter()
        .chain([Value::Int(limits.max_tensor_bytes as i64)])
        .chain(supported)
        .chain([Value::Int(0)])
}
