//! What to compute and the ways to compute it, as plain data. Nothing here runs anything.
//!
//! A [`KernelFile`] is read into a [`Draft`], whose tables become an [`Operation`] and a
//! [`KernelTemplate`] for each kernel. A call gives a [`Problem`], and a template filled in for
//! one is a [`ComputeKernel`].

mod compiled;
mod compute;
mod constraints;
pub(crate) mod data;
mod descriptor;
mod draft;
mod dtype;
mod elementwise;
mod expression;
mod file;
mod fingerprint;
mod function;
mod operation;
mod schema;
mod shader;
mod target;
mod template;
mod value;

pub use compiled::{Kernel, KernelCache};
pub use compute::{ComputeKernel, ComputePass};
pub use constraints::Constraints;
pub use descriptor::{KernelDescriptor, KernelId};
pub use dtype::DType;
pub use file::KernelFile;
pub use function::CpuCall;
pub use operation::{Access, Operation, Problem, ScalarArg, TensorArg};
pub use target::{Backend, DeviceInfo, DeviceKind, Feature, Limits, Target};
pub use template::{KernelTemplate, Parameter, ParameterType};
pub use value::Value;

pub(crate) use descriptor::Implementations;
pub(crate) use draft::Draft;
pub(crate) use dtype::{PADDING, padded, tensor_bytes};
pub(crate) use elementwise::{EXP_SOURCE, exp};
pub(crate) use file::Stamps;
pub(crate) use fingerprint::{Fingerprint, source_version};
pub(crate) use function::Slot;
pub(crate) use operation::{Call, Given, Scalars};
pub(crate) use shader::{Binding, Code, Extent, Need, Resource, Shader, Spirv};
pub(crate) use template::{Coordinate, Point, Space};
