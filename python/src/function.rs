//! A Python function as a kernel file's CPU kernel.

use kernelyard::{CpuCall, Error, ErrorKind, KernelFile, Slot};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::tensor::bytes;
use crate::value::to_dict;
use crate::wait::IS_IN_KERNEL;

/// `adapter` is the package's wrapper of the user's function, which has this name and version.
pub fn add_to(
    file: KernelFile,
    (name, version, adapter): (String, String, Py<PyAny>),
) -> KernelFile {
    file.interpreted_function(&name, &version, move |call| {
        IS_IN_KERNEL.set(true);
        let outcome = Python::try_attach(|py| {
            run(adapter.bind(py), call).map_err(|error| error.value(py).to_string())
        });
        IS_IN_KERNEL.set(false);
        let outcome = outcome.unwrap_or(Err("Python is exiting".into()));
        outcome.map_err(|why| Error::new(ErrorKind::Kernel, why))
    })
}

/// The adapter gets copies, since it could keep a reference to any memory that it is given. It
/// returns the bytes of each tensor that is written.
fn run(adapter: &Bound<PyAny>, call: &mut CpuCall) -> PyResult<()> {
    let (py, kernel) = (adapter.py(), call.kernel);
    let (problem, operation) = (kernel.problem(), kernel.problem().operation());
    let names = operation.variables().chain(kernel.parameters().map(|(name, _)| name));
    let values = to_dict(py, names.filter_map(|name| Some((name, call.value(name).ok()?))))?;

    let (mut tensors, mut outputs) = (Vec::new(), Vec::new());
    for (position, arg) in operation.tensors().iter().enumerate() {
        if !problem.has(arg) {
            values.set_item(&arg.name, py.None())?;
            continue;
        }
        if call.view(position).is_some() {
            return Err(PyValueError::new_err("a Python function cannot have `strides`"));
        }
        let contents = match &call.slots[position] {
            Slot::Input(bytes) => Some(PyByteArray::new(py, bytes)),
            Slot::Output(Some(bytes)) if arg.access.reads() => Some(PyByteArray::new(py, bytes)),
            Slot::Output(_) => None,
        };
        let (dtype, shape) = (problem.dtype(arg), problem.shape(arg).map_err(crate::error::raise)?);
        let dtype = (dtype.to_string(), dtype.size());
        tensors.push((&arg.name, dtype, shape.to_vec(), contents, arg.access.writes()));
        if arg.access.writes() {
            outputs.push(position);
        }
    }

    let results: Vec<PyBuffer<u8>> = adapter.call1((tensors, values))?.extract()?;
    for (position, result) in outputs.into_iter().zip(&results) {
        match (&mut call.slots[position], bytes(py, result)?) {
            (Slot::Output(Some(output)), result) if output.len() == result.len() => {
                output.copy_from_slice(result)
            }
            _ => return Err(PyValueError::new_err("a result is not of its tensor's size")),
        }
    }
    Ok(())
}
