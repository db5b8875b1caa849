//! What DLPack leaves out for torch: a tensor's memory can move, and autograd counts the writes to it.

use kernelyard::{Error, ErrorKind, Tensor};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::torch::address;

/// Has each call on an import check that its source is still there, and report any write.
pub fn guard(import: &Tensor, source: &Bound<PyAny>) -> PyResult<()> {
    let (imported_at, source) = (address(source)?, source.clone().unbind());
    let is_in_place = move |py: Python, is_written: bool| {
        if is_written {
            count_write(source.bind(py))?;
        }
        PyResult::Ok(address(source.bind(py))? == imported_at)
    };
    import.set_guard(move |is_written| {
        let why =
            match Python::attach(|py| is_in_place(py, is_written).map_err(|it| it.to_string())) {
                Ok(true) => return Ok(()),
                Ok(false) => MOVED.into(),
                Err(why) => why,
            };
        Err(Error::new(ErrorKind::Call, why))
    });
    Ok(())
}

const MOVED: &str = "torch has moved a tensor's memory since it was imported, as `resize_` and \
                     `share_memory_` do; import it, prepare its job or make its graph again";

/// Autograd then refuses to use a saved tensor that has since been written.
pub fn count_write(tensor: &Bound<PyAny>) -> PyResult<()> {
    static INCREMENT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let increment = INCREMENT.import(tensor.py(), "torch.autograd.graph", "increment_version")?;
    increment.call1((tensor,)).map(drop)
}
