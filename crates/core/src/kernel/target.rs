//! Where kernels run, as far as a kernel needs to know.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Value;
use super::expression::{Known, Scope};
use super::library::Library;
use crate::error::Error;

/// The variable that holds a repeated pass's iteration number, counted from 0.
pub(super) const PASS_INDEX: &str = "pass_index";

/// What a kernel is written for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Target {
    /// The host's cores: a Rust function.
    Cpu,
    /// A GPU: a shader, or CUDA or OpenCL source.
    Gpu,
    /// A function that its author says uses vector instructions.
    Simd,
    /// A function or a shader that its author says is tuned for no hardware.
    Generic,
    /// Code that the application launches itself, as a `Selector` tells it to.
    External,
}

/// A kind of code that a kernel can be written in. Each device lists the kinds that it accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CodeKind {
    /// A Rust function, which runs on the host.
    Function,
    /// WGSL, GLSL or SPIR-V.
    Shader,
    /// CUDA C++.
    Cuda,
    /// OpenCL C.
    OpenCl,
    /// A call of a vendor's library, which shaders may follow.
    Library,
    /// Code that the application launches itself. No device accepts it.
    External,
}

impl CodeKind {
    /// Whether it is a dialect of C, whose arguments go by position and which checks no bounds.
    pub fn is_c(self) -> bool {
        matches!(self, Self::Cuda | Self::OpenCl)
    }
}

/// The interface through which a device is driven.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// No GPU API: the device runs Rust functions.
    Native,
    /// Vulkan.
    Vulkan,
    /// Metal.
    Metal,
    /// Direct3D 12.
    Dx12,
    /// CUDA.
    Cuda,
    /// OpenCL.
    OpenCl,
}

impl Backend {
    /// Whether it takes no shaders itself, so that they are translated to its own language. Its
    /// devices are named after it.
    #[doc(hidden)]
    pub fn needs_translation(self) -> bool {
        matches!(self, Self::Cuda | Self::OpenCl)
    }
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
    /// CUDA's `wgmma`: matrix products by four warps together, which only Hopper has.
    WarpgroupMatrices,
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

/// The class of a device. It gives the first estimate of the device's speed, before any
/// measurement.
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
    /// `cpu`, or its API and a number: `cuda0`, `opencl0`, or `gpu0` for Vulkan, Metal and Direct3D.
    pub name: String,
    /// Its class.
    pub kind: DeviceKind,
    /// The kernels that it runs: those for [`Target::Cpu`], or those for [`Target::Gpu`].
    pub target: Target,
    /// The API that drives it.
    pub backend: Backend,
    /// The optional features that it supports.
    pub features: Vec<Feature>,
    /// The model name that its vendor gives it.
    pub model: String,
    /// For a GPU, its back end, driver and driver version. For the CPU, its thread count and exact
    /// model.
    pub driver: String,
    /// Where a card is plugged in, such as `0000:01:00.0`, if its driver says.
    pub pci_address: Option<String>,
    /// Whether kernels are timed by the device's own clock, and not the host's.
    pub timestamps: bool,
    /// Its limits on workgroups, loops and tensors.
    pub limits: Limits,
    /// Whether the system may reset it when one run takes a few seconds.
    #[serde(skip)]
    #[doc(hidden)]
    pub has_reset_timer: bool,
    /// The back end's name and version. It is part of a profile's key, since a kernel's speed and
    /// its proofs depend on the compiler.
    #[serde(skip)]
    #[doc(hidden)]
    pub backend_version: &'static str,
    #[serde(skip)]
    #[doc(hidden)]
    pub accepted_code: &'static [CodeKind],
    /// Those that kernels may call here, whether or not they are installed.
    #[serde(skip)]
    #[doc(hidden)]
    pub vendor_libraries: Vec<Arc<dyn Library>>,
    /// The most elements that a shader may be given in one tensor. A struct counts as its words.
    #[serde(skip)]
    #[doc(hidden)]
    pub max_shader_elements: u64,
    /// The most texels along a texture's width or height, and the most layers.
    #[serde(skip)]
    #[doc(hidden)]
    pub max_texture_size: [u32; 2],
    /// Whether it is used only once a call names it, or for a kernel that runs nowhere else. In a
    /// runtime's list, such devices come after all the others.
    #[serde(skip)]
    #[doc(hidden)]
    pub is_standby: bool,
}

impl DeviceInfo {
    /// A device that runs functions, with no features and no limits. Its back end fills in the rest.
    #[doc(hidden)]
    pub fn new(name: &str, kind: DeviceKind) -> Self {
        Self {
            name: name.into(),
            kind,
            target: Target::Cpu,
            backend: Backend::Native,
            features: Vec::new(),
            model: String::new(),
            driver: String::new(),
            pci_address: None,
            timestamps: false,
            limits: Limits::NONE,
            has_reset_timer: false,
            backend_version: "host 1",
            accepted_code: &[CodeKind::Function],
            vendor_libraries: Vec::new(),
            max_shader_elements: u64::MAX,
            max_texture_size: [u32::MAX; 2],
            is_standby: false,
        }
    }

    /// Each vendor's library that built-in kernels can call on it: the name and the version, or else
    /// what is missing and how to get it. This loads them, which otherwise waits until one is needed.
    pub fn libraries(&self) -> Vec<Result<String, Error>> {
        let describe = |it: &Arc<dyn Library>| Ok(format!("{} {}", it.name(), it.version()?));
        self.vendor_libraries.iter().map(describe).collect()
    }

    /// Whether it runs this kind of code. A kernel may still need features that it lacks.
    #[doc(hidden)]
    pub fn accepts(&self, code: CodeKind) -> bool {
        self.accepted_code.contains(&code)
    }

    /// Whether `name` is this device's name, API, model, target or PCI address, in any letter case.
    #[doc(hidden)]
    pub fn matches_name(&self, name: &str) -> bool {
        let target = self.target.to_string();
        let mut others = [&self.model, &target].into_iter().chain(&self.pci_address);
        self.is_named(name) || others.any(|own| own.eq_ignore_ascii_case(name))
    }

    /// Whether `name` asks for this device's own API, as `gpu0` or `cuda` does, and not only for
    /// its card.
    #[doc(hidden)]
    pub fn is_named(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name)
            || (self.backend.needs_translation()
                && self.backend.to_string().eq_ignore_ascii_case(name))
    }

    /// Whether the other is the same card through another API.
    #[doc(hidden)]
    pub fn shares_card_with(&self, other: &Self) -> bool {
        self.backend != other.backend
            && self.pci_address.is_some()
            && self.pci_address == other.pci_address
    }
}

/// A device's limits. A kernel file's expressions can use each by its name.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// Threads in one workgroup. For the CPU, the threads in its pool.
    pub max_threads: u32,
    /// Bytes of workgroup memory.
    pub max_workgroup_bytes: u32,
    /// Workgroups along one axis of a dispatch.
    pub max_workgroups: u32,
    /// Loop iterations in one thread. On Mesa's software driver, a job that exceeds this fails.
    pub max_loop_iterations: u32,
    /// Bytes in one tensor.
    pub max_tensor_bytes: u64,
}

impl Limits {
    /// The limits that WebGPU guarantees on every GPU.
    pub(super) const WEBGPU_MINIMUM: Self = Self {
        max_threads: 256,
        max_workgroup_bytes: 16 << 10,
        max_workgroups: 65_535,
        max_loop_iterations: u32::MAX,
        max_tensor_bytes: 128 << 20,
    };

    #[doc(hidden)]
    pub const NONE: Self = Self {
        max_threads: u32::MAX,
        max_workgroup_bytes: u32::MAX,
        max_workgroups: u32::MAX,
        max_loop_iterations: u32::MAX,
        max_tensor_bytes: super::dtype::MAX_TENSOR_BYTES,
    };
}

/// The device properties that expressions can use, in the order of [`built_in_values`].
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

/// The features that expressions can test, as `supports_NAME`.
pub const FEATURES: [Feature; 4] =
    [Feature::F16, Feature::F64, Feature::Subgroups, Feature::CooperativeMatrices];

/// An operation's scope, followed by the names that every kernel has.
pub fn with_built_ins(operation: &Scope) -> Result<Scope, String> {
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
