#![doc = include_str!("../README.md")]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

mod background;
mod config;
mod device;
mod document;
mod error;
mod host;
mod kernel;
mod message;
mod ops;
mod profile;
mod proof;
mod registry;
mod replace;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod replay;
mod runtime;
mod scheduler;
mod selector;
mod telemetry;
mod thread;

// Starting a runtime, and giving it work.
pub use config::{Mode, Verify};
pub use error::{Error, ErrorKind, Result};
pub use half::f16;
pub use kernel::{DType, Value};
pub use message::Priority;
pub use runtime::{
    Argument, Job, JobBuilder, JobReport, PreparedJob, Runtime, RuntimeBuilder, SeededJob,
    Sequence, Tensor,
};

// Asking what it has, and what it chose.
pub use kernel::{Access, Operation, Problem, ScalarArg, TensorArg};
pub use kernel::{Backend, DeviceInfo, DeviceKind, Feature, Limits, Target};
pub use message::{Candidate, KernelSelection, Reason, Standing};
pub use registry::{KernelCounts, KernelQuery};
pub use scheduler::MemoryUse;

// Steering what it learns, and keeping that.
pub use kernel::Constraints;
pub use message::{ChoiceCount, Quarantine, Statistics};
pub use profile::{Profile, ProfileCandidate, ProfileEntry, ProfileQuarantine};

// Bringing kernels, and looking into them.
pub use kernel::{ComputeKernel, ComputePass, Kernel, KernelCache};
pub use kernel::{CpuCall, KernelDescriptor, KernelFile, KernelId};
pub use kernel::{KernelTemplate, Parameter, ParameterType};
pub use runtime::{CheckOutcome, KernelCheck};

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
struct Tutorial;
