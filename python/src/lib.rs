//! `kernelyard._native`: the runtime's calls, for the Python package to name and document.
//!
//! Reports cross as JSON, in the form that the command line prints them. Nothing here calls back
//! into the package, so a daemon thread is never ended at exit with Rust frames beneath it.

#![warn(clippy::undocumented_unsafe_blocks)]

mod error;
mod job;
mod log;
mod process;
mod profile;
mod runtime;
mod settings;
mod tensor;
mod value;
mod wait;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::error::{
        CallError, CancelledError, ConfigError, DeviceError, Error, KernelError, OutOfMemoryError,
        ShutDownError,
    };
    #[pymodule_export]
    use crate::job::Job;
    #[pymodule_export]
    use crate::log::{close_log, take_log, wait_for_log};
    #[pymodule_export]
    use crate::process::close_all;
    #[pymodule_export]
    use crate::profile::{merge_profiles, read_profile, save_profile, summarize_profile};
    #[pymodule_export]
    use crate::runtime::Runtime;
    #[pymodule_export]
    use crate::tensor::Tensor;

    #[pymodule_init]
    fn collect_log() {
        crate::log::collect();
    }
}

/// A selection, with its reason as a sentence.
fn explained(selection: &kernelyard::KernelSelection) -> PyResult<String> {
    json((selection, selection.reason.to_string()))
}

fn json(report: impl serde::Serialize) -> PyResult<String> {
    serde_json::to_string(&report).map_err(|error| error::Error::new_err(error.to_string()))
}
