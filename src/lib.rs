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
mod registry;
mod runtime;
mod scheduler;
mod selector;
mod telemetry;
mod thread;

// Starting a runtime, and giving it work.
pub use config::Mode;
pub use error::{Error, ErrorKind, Result};
pub use kernel::{DType, Element, Value};
pub use runtime::{Argument, Job, JobBuilder, JobReport, Runtime, RuntimeBuilder, Tensor};

// Asking what it has, and what it chose.
pub use kernel::{Access, Operation, Problem, ScalarArg, TensorArg};
pub use kernel::{DeviceInfo, DeviceKind, Limits, Target};
pub use message::{Candidate, KernelSelection, Reason, Standing};

// Bringing kernels, and looking into them.
pub use kernel::{ComputeKernel, Kernel, KernelDescriptor, KernelId, KernelTemplate};
pub use kernel::{CpuCall, KernelFile};
