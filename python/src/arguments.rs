//! A job's keyword arguments, as the runtime's.

use std::sync::OnceLock;

use kernelyard::{Argument, Job, Runtime};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString};
use smallvec::SmallVec;

use crate::dlpack::{Borrowed, ImportCache, count_write};
use crate::error::raise;
use crate::job::hand_over;
use crate::symbol::Symbol;
use crate::tensor::Tensor;
use crate::value::scalar;

/// A dict's items. They are held for as long as the names and tensors in them are borrowed.
pub type Keywords<'py> = [(Bound<'py, PyAny>, Bound<'py, PyAny>)];

/// The package's class that wraps a tensor.
static TENSOR_CLASS: OnceLock<Py<PyAny>> = OnceLock::new();

#[pyfunction]
pub fn set_tensor_class(class: Py<PyAny>) {
    TENSOR_CLASS.get_or_init(|| class);
}

/// The arguments of one call, which takes no conversion in Python if they are of the usual kinds.
#[derive(Default)]
pub struct Given<'py> {
    pub keywords: SmallVec<[(Bound<'py, PyAny>, Bound<'py, PyAny>); 4]>,
    /// torch's tensors, by name.
    pub imports: SmallVec<[(Bound<'py, PyAny>, kernelyard::Tensor); 4]>,
    /// What each of those was imported from.
    sources: SmallVec<[Bound<'py, PyAny>; 4]>,
    borrowed: Borrowed,
}

impl<'py> Given<'py> {
    /// `None` if the package must convert one of them first, unless it says that it has.
    pub fn new(
        runtime: &Runtime,
        cache: &ImportCache,
        keywords: &Bound<'py, PyDict>,
        is_converted: bool,
    ) -> PyResult<Option<Self>> {
        let (py, mut given) = (keywords.py(), Self::default());
        let tensor_class = TENSOR_CLASS.get().map(Py::as_ptr);
        for (name, value) in keywords {
            if is_converted || is_plain_scalar(&value) {
                given.keywords.push((name, value));
            } else if tensor_class == Some(value.get_type_ptr().cast()) {
                if !value.getattr(intern!(py, "_struct"))?.is_none() {
                    return Ok(None);
                }
                given.keywords.push((name, value.getattr(intern!(py, "_handle"))?));
            // A graph keeps its tensors, and the package sees to it that their memory stays.
            } else if !runtime.is_recording()
                && let Some(tensor) = cache.import(runtime, &value, &mut given.borrowed)
            {
                given.imports.push((name, tensor));
                given.sources.push(value);
            } else if !value.is_none() {
                return Ok(None);
            }
        }
        Ok(Some(given))
    }

    /// The keyword of this name, if it is there.
    pub fn keyword(&self, name: &str) -> Option<&Bound<'py, PyAny>> {
        let mut all =
            self.keywords.iter().map(|it| &it.0).chain(self.imports.iter().map(|it| &it.0));
        all.find(|keyword| keyword.extract::<&str>().is_ok_and(|it| it == name))
    }

    /// Tells autograd which of torch's tensors the operation writes.
    pub fn count_writes(&self, runtime: &Runtime, operation: &str) -> PyResult<()> {
        if self.imports.is_empty() {
            return Ok(());
        }
        let operation = runtime.operation(operation).map_err(raise)?;
        for ((name, _), source) in self.imports.iter().zip(&self.sources) {
            let name: &str = name.extract()?;
            if operation.tensors().iter().any(|arg| arg.access.writes() && arg.name == name) {
                count_write(source)?;
            }
        }
        Ok(())
    }

    /// Leaves the arguments to their job, and waits until the caller may use their memory again.
    pub fn hand_over(self, py: Python, job: &Job) -> PyResult<()> {
        drop((self.keywords, self.imports, self.sources));
        self.borrowed.hold_for(job);
        hand_over(py, job)
    }
}

fn is_plain_scalar(value: &Bound<PyAny>) -> bool {
    value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyString>()
}

pub fn arguments<'a>(
    operation: &'a str,
    keywords: &'a Keywords,
) -> impl Iterator<Item = PyResult<(&'a str, Argument<'a>)>> {
    keywords.iter().map(move |(name, given)| {
        let name = name.extract()?;
        Ok((name, argument(operation, name, given)?))
    })
}

pub fn argument<'a>(
    operation: &str,
    name: &str,
    given: &'a Bound<PyAny>,
) -> PyResult<Argument<'a>> {
    if let Ok(tensor) = given.cast::<Tensor>() {
        Ok(Argument::Tensor(tensor.get().0.get()?))
    } else if let Ok(symbol) = given.cast::<Symbol>() {
        Ok(Argument::Symbol(symbol.get().0.clone()))
    } else {
        scalar(operation, name, given).map(Argument::Scalar)
    }
}
