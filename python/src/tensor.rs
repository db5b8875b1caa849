//! A tensor, and moving its bytes to and from NumPy.

use std::slice;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::dlpack;
use crate::error::raise;
use crate::process::ProcessLocal;
use crate::symbol::{from_symbol, to_symbol};
use crate::wait::{wait, wait_if_needed};

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Tensor(pub ProcessLocal<kernelyard::Tensor>);

impl From<kernelyard::Tensor> for Tensor {
    fn from(tensor: kernelyard::Tensor) -> Self {
        Self(ProcessLocal::new(tensor))
    }
}

#[pymethods]
impl Tensor {
    /// A length that varies between a graph's calls is a symbol.
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.0.get()?.sizes().into_iter().map(|size| from_symbol(py, size)).collect()
    }

    /// The type's name, and its size.
    fn dtype(&self) -> PyResult<(String, usize)> {
        let dtype = self.0.get()?.dtype();
        Ok((dtype.to_string(), dtype.size()))
    }

    fn reshape(&self, shape: Vec<Bound<PyAny>>) -> PyResult<Self> {
        let sizes = shape.iter().map(to_symbol).collect::<PyResult<Vec<_>>>()?;
        self.0.get()?.reshape_to(&sizes).map(Self::from).map_err(raise)
    }

    fn narrow(&self, axis: usize, start: &Bound<PyAny>, len: &Bound<PyAny>) -> PyResult<Self> {
        let (start, len) = (to_symbol(start)?, to_symbol(len)?);
        self.0.get()?.narrow(axis, start, len).map(Self::from).map_err(raise)
    }

    fn step_by(&self, axis: usize, step: isize) -> PyResult<Self> {
        self.0.get()?.step_by(axis, step).map(Self::from).map_err(raise)
    }

    fn permute(&self, axes: Vec<usize>) -> PyResult<Self> {
        self.0.get()?.permute(axes).map(Self::from).map_err(raise)
    }

    fn broadcast_to(&self, shape: Vec<Bound<PyAny>>) -> PyResult<Self> {
        let sizes = shape.iter().map(to_symbol).collect::<PyResult<Vec<_>>>()?;
        self.0.get()?.broadcast_to_sizes(&sizes).map(Self::from).map_err(raise)
    }

    fn is_contiguous(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_contiguous())
    }

    fn contiguous(&self, py: Python) -> PyResult<Self> {
        wait_if_needed(py, self.0.get()?.contiguous_async()).map(Self::from)
    }

    fn is_shared(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_shared())
    }

    /// `source` is the tensor of torch's that this has just been imported from.
    fn guard(&self, source: &Bound<PyAny>) -> PyResult<()> {
        dlpack::guard(self.0.get()?, source)
    }

    fn device(&self) -> PyResult<(i32, i32)> {
        Ok(dlpack::device(self.0.get()?.location()))
    }

    /// `cuda` is a card and a stream, or `None` for the host.
    fn to_capsule<'py>(
        &self,
        py: Python<'py>,
        cuda: Option<(usize, usize)>,
        is_versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::to_capsule(py, self.0.get()?, cuda, is_versioned)
    }

    fn read(&self, py: Python) -> PyResult<Bytes> {
        wait(py, self.0.get()?.read_bytes_async()).map(Bytes)
    }

    fn write(&self, py: Python, values: PyBuffer<u8>) -> PyResult<()> {
        // The first poll copies the bytes, and `wait_if_needed` makes that poll with the GIL held.
        wait_if_needed(py, self.0.get()?.write_bytes_async(bytes(py, &values)?))
    }
}

/// The bytes of a buffer. The caller must copy them before it releases the GIL.
pub fn bytes<'a>(_: Python<'a>, buffer: &'a PyBuffer<u8>) -> PyResult<&'a [u8]> {
    match buffer.len_bytes() {
        0 => Ok(&[]),
        _ if !buffer.is_c_contiguous() => Err(PyBufferError::new_err("it is not contiguous")),
        // SAFETY: the buffer is `len` contiguous bytes, which its exporter keeps in place while it
        // is borrowed. No Python code can change them under the GIL. Native code that writes to an
        // array while another thread reads it breaks NumPy's own rule, as with any copy.
        len => Ok(unsafe { slice::from_raw_parts(buffer.buf_ptr().cast(), len) }),
    }
}

/// Memory that NumPy takes over with no copy. After that, Rust only frees it.
#[pyclass(module = "kernelyard._native")]
struct Bytes(Vec<u8>);

#[pymethods]
impl Bytes {
    #[getter]
    fn __array_interface__<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (interface, is_read_only) = ([("version", 3)].into_py_dict(py)?, false);
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.0.len(),))?;
        interface.set_item("data", (self.0.as_mut_ptr().expose_provenance(), is_read_only))?;
        Ok(interface)
    }
}
