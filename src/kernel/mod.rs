//! What to compute and the ways to compute it, as plain data. Nothing here runs anything.

mod compute;
mod descriptor;
mod expression;
mod file;
mod function;
mod operation;
mod problem;
mod schema;
mod shader;
mod space;
mod target;
mod template;
mod value;

pub use compute::{ComputeKernel, Kernel};
pub use descriptor::{KernelDescriptor, KernelId};
pub use file::KernelFile;
pub use function::CpuCall;
pub use operation::{Access, Operation, ScalarArg, TensorArg};
pub use problem::Problem;
pub use target::{DeviceInfo, DeviceKind, Limits, Target};
pub use template::KernelTemplate;
pub use value::{DType, Element, Value};

pub(crate) use compute::Fingerprint;
pub(crate) use descriptor::Implementations;
pub(crate) use function::Slot;
pub(crate) use problem::{Sizes, tensor_bytes};
pub(crate) use shader::{Binding, Member, Resource, Shader};
pub(crate) use space::{Point, Space};
