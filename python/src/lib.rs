//! `kernelyard._native`: the bindings that the Python package wraps and documents.
//!
//! Nothing here calls back into the package. Python may kill a daemon thread at exit while it runs
//! Python code, which is unsafe if there are Rust frames on its stack. The exception is
//! [`function`], which runs on the runtime's own threads. Those have ended by then.

#![warn(clippy::undocumented_unsafe_blocks)]

mod arguments;
mod call_key;
mod capture;
mod dlpack;
mod error;
mod function;
mod graph;
mod job;
mod log;
mod options;
mod prepared;
mod process;
mod profile;
mod report;
mod runtime;
mod selector;
mod settings;
mod symbol;
mod tensor;
mod trial;
mod value;
mod wait;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::arguments::set_tensor_class;
    #[pymodule_export]
    use crate::call_key::{quick_form, quick_key};
    #[pymodule_export]
    use crate::capture::Capture;
    #[pymodule_export]
    use crate::dlpack::{add_stream_source, addresses, current_stream, set_torch};
    #[pymodule_export]
    use crate::error::{
        BadIndexError, CallError, CancelledError, ConfigError, DeviceError, Error, KernelError,
        OutOfMemoryError, ShutDownError,
    };
    #[pymodule_export]
    use crate::graph::{Graph, Recording};
    #[pymodule_export]
    use crate::job::Job;
    #[pymodule_export]
    use crate::log::{close_log, take_log, wait_for_log};
    #[pymodule_export]
    use crate::options::{Constraints, Options};
    #[pymodule_export]
    use crate::prepared::{PreparedJob, submit_all};
    #[pymodule_export]
    use crate::process::{close_all, serve_as_helper, set_helper_command};
    #[pymodule_export]
    use crate::profile::{
        exchange_profile, merge_profiles, read_profile, save_profile, summarize_profile,
    };
    #[pymodule_export]
    use crate::runtime::Runtime;
    #[pymodule_export]
    use crate::selector::{Launch, Selector};
    #[pymodule_export]
    use crate::symbol::{Symbol, calculate};
    #[pymodule_export]
    use crate::tensor::Tensor;
    #[pymodule_export]
    use crate::trial::{Trial, TrialRun};

    #[pymodule_init]
    fn collect_log() {
        crate::log::collect();
    }
}
