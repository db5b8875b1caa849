//! Operations, and the kernels that compute them. Nothing here runs anything.
//!
//! A kernel file is read into a [`ParsedFile`]. Its tables become an [`Operation`], and a
//! [`KernelTemplate`] for each kernel. A call gives a [`Problem`], and a template that is filled in
//! for one problem is a [`ComputeKernel`].

mod compiled;
mod compute;
mod constraints;
mod descriptor;
pub mod dtype;
pub mod expression;
mod fingerprint;
mod function;
pub mod library;
pub(crate) mod operation;
mod parsed_file;
pub mod schema;
pub mod source;
pub mod target;
mod template;
pub mod texture;
mod value;

pub use compiled::{Kernel, KernelCache};
pub use compute::{ComputeKernel, ComputePass};
pub use constraints::Constraints;
pub use descriptor::{KernelDescriptor, KernelId};
pub use dtype::{DType, Element};
pub use function::CpuCall;
pub use operation::{Access, Operation, Problem, ScalarArg, TensorArg};
pub use target::{Backend, CodeKind, DeviceInfo, DeviceKind, Feature, Limits, Target};
pub use template::{KernelTemplate, Parameter, ParameterType};
pub use value::Value;

pub use descriptor::Implementations;
pub use dtype::tensor_bytes;
pub use fingerprint::{Fingerprint, source_version};
pub use function::{Function, Slot};
pub use operation::{Call, Role, Scalars, TensorSpec};
pub use parsed_file::ParsedFile;
pub use template::{Coordinate, Dispatch, Member, Point, Space, stride_names};
