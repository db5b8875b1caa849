//! An exception for each kind of error.

use std::error::Error as _;

use kernelyard::{BadIndex, ErrorKind};
use pyo3::create_exception;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

create_exception!(kernelyard, Error, PyException, "The base of kernelyard's exceptions.");
create_exception!(kernelyard, ConfigError, Error, "A setting or a profile is wrong.");
create_exception!(kernelyard, KernelError, Error, "A kernel file is wrong, or a kernel failed.");
create_exception!(kernelyard, CallError, Error, "A name, a shape or a type does not fit the call.");
create_exception!(kernelyard, BadIndexError, CallError, "A tensor holds an index out of range.");
create_exception!(
    kernelyard,
    DeviceError,
    Error,
    "A device failed, was lost, or stopped answering."
);
create_exception!(kernelyard, OutOfMemoryError, Error, "The host or a device is out of memory.");
create_exception!(kernelyard, CancelledError, Error, "The job was cancelled, or one it needed.");
create_exception!(kernelyard, ShutDownError, Error, "The runtime is closed.");

pub fn raise(error: kernelyard::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Config => ConfigError::new_err(message),
        ErrorKind::Kernel => KernelError::new_err(message),
        _ if error.source().is_some_and(|it| it.is::<BadIndex>()) => {
            BadIndexError::new_err(message)
        }
        ErrorKind::Call => CallError::new_err(message),
        ErrorKind::Device => DeviceError::new_err(message),
        ErrorKind::OutOfMemory => OutOfMemoryError::new_err(message),
        ErrorKind::Cancelled => CancelledError::new_err(message),
        ErrorKind::ShutDown => ShutDownError::new_err(message),
        _ => Error::new_err(message),
    }
}

/// The error for a keyword whose value could not be converted.
pub fn invalid_setting(name: &str, value: &Bound<PyAny>, cause: PyErr) -> PyErr {
    ConfigError::new_err(format!("`{name}` cannot be {value:?}: {}", cause.value(value.py())))
}
