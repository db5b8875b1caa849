#![doc = include_str!("../README.md")]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod config;
mod device;
mod files;
mod kernel;
mod mailbox;
mod ops;
mod profile;
mod registry;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod replay;
mod runtime;
mod selector;
#[cfg(test)]
mod simulation;
mod telemetry;
mod thread;

use kernelyard_core::{
    data, document, error, host, message, packed, proof, route, scheduler, settings, shared, view,
};

// Starting a runtime, and giving it work.
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use kernel::{DType, Element, Value};
pub use message::Priority;
pub use runtime::{
    Argument, Job, JobBuilder, JobReport, Outputs, PreparedJob, Runtime, RuntimeBuilder, SeededJob,
    Sequence, Tensor,
};
pub use runtime::{Graph, GraphStep, Recording, ReplayBuilder, Symbol};
pub use runtime::{MemoryLocation, SharedMemory};
pub use settings::{Mode, Verify};

// Living in an application that has a wgpu device.
pub use kernelyard_wgpu::useful_features as wgpu_features;
pub use runtime::SharedBuffer;
pub use wgpu;

// Asking what it has, and what it chose.
pub use kernel::{Access, Operation, Problem, ScalarArg, TensorArg};
pub use kernel::{Backend, DeviceInfo, DeviceKind, Feature, Limits, Target};
pub use message::{Candidate, KernelSelection, Reason, Standing};
pub use registry::{KernelCounts, KernelQuery};
pub use scheduler::MemoryUse;

// Steering what it learns, and keeping that.
pub use kernel::Constraints;
pub use message::{ChoiceCount, Statistics};
pub use profile::{Profile, ProfileCandidate, ProfileEntry, ProfileQuarantine};
pub use route::Quarantine;

// Bringing kernels, and looking into them.
pub use kernel::{ComputeKernel, ComputePass, Kernel, KernelCache};
pub use kernel::{CpuCall, KernelDescriptor, KernelFile, KernelId};
pub use kernel::{KernelTemplate, Parameter, ParameterType};
pub use runtime::{CheckOutcome, KernelCheck};

pub use runtime::external;

// For the Python module.
#[doc(hidden)]
pub use error::BadIndex;
#[doc(hidden)]
pub use kernel::Slot;
#[cfg(feature = "native")]
#[doc(hidden)]
pub use kernelyard_native::{serve_as_helper, set_helper_command};
#[doc(hidden)]
pub use runtime::{Capture, poll_for};

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
struct Tutorial;

#[cfg(doctest)]
#[doc = include_str!("../docs/graphs.md")]
struct Graphs;

#[cfg(doctest)]
#[doc = include_str!("../docs/selector-alone.md")]
struct SelectorAlone;

#[cfg(doctest)]
#[doc = include_str!("../docs/shared-memory.md")]
struct Sharing;

#[cfg(doctest)]
#[doc = include_str!("../docs/wgpu.md")]
struct InsideAnApplication;
