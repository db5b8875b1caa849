//! The runtime's own calls.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use kernelyard::{Argument, DType, JobBuilder, KernelFile, Problem};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::raise;
use crate::job::Job;
use crate::process::{self, Local};
use crate::tensor::{Tensor, bytes};
use crate::value::{duration, scalar};
use crate::wait::{poll_once, wait, wait_if_needed};
use crate::{explained, json, profile, settings};

type Arguments<'py> = Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>;

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Runtime(Local<Arc<kernelyard::Runtime>>);

#[pymethods]
impl Runtime {
    #[new]
    fn new(py: Python, config: Option<PathBuf>, settings: &Bound<PyDict>) -> PyResult<Self> {
        process::start(py, settings::builder(config, settings)?).map(Local::new).map(Self)
    }

    fn close(&self, py: Python) -> PyResult<()> {
        wait(py, self.0.get()?.shutdown_async())
    }

    fn devices(&self) -> PyResult<String> {
        json(self.0.get()?.devices())
    }

    fn profile_path(&self) -> PyResult<Option<PathBuf>> {
        Ok(self.0.get()?.profile_path().map(PathBuf::from))
    }

    /// The devices of a profile that are the same as one of this runtime's.
    fn own_devices(&self, profile: &str) -> PyResult<BTreeSet<String>> {
        let (devices, entries) = (self.0.get()?.devices(), profile::parse(profile)?.entries());
        let own = entries.into_iter().filter(|entry| devices.iter().any(|own| entry.is_for(own)));
        Ok(own.map(|entry| entry.device).collect())
    }

    fn statistics(&self, py: Python) -> PyResult<String> {
        json(wait(py, self.0.get()?.statistics_async())?)
    }

    fn quarantines(&self) -> PyResult<String> {
        json(self.0.get()?.quarantines())
    }

    /// A type with no name is a struct of `size` bytes.
    fn tensor(
        &self,
        py: Python,
        shape: Vec<usize>,
        name: Option<&str>,
        size: usize,
        values: PyBuffer<u8>,
    ) -> PyResult<Tensor> {
        let dtype = name.map_or(Ok(DType::Struct(size)), str::parse).map_err(raise)?;
        Tensor::new(self.0.get()?.tensor_from_bytes(shape, dtype, bytes(py, &values)?))
    }

    /// Each tensor of an operation: its name, whether it is read, written, and optional.
    fn signature(&self, operation: &str) -> PyResult<Vec<(String, bool, bool, bool)>> {
        let operation = self.0.get()?.operation(operation).map_err(raise)?;
        let describe = |arg: &kernelyard::TensorArg| {
            (arg.name.clone(), arg.access.reads(), arg.access.writes(), arg.is_optional())
        };
        Ok(operation.tensors().iter().map(describe).collect())
    }

    /// Each number of the caller's structs has its outermost member's name, its offset and its type.
    fn check_fields(
        &self,
        operation: &str,
        name: &str,
        numbers: Vec<(String, usize, String)>,
    ) -> PyResult<()> {
        let check = |runtime: &kernelyard::Runtime| {
            let typed = numbers
                .into_iter()
                .map(|(member, offset, name)| Ok((member, offset, name.parse()?)));
            runtime
                .operation(operation)?
                .tensor(name)?
                .1
                .check_fields(&typed.collect::<kernelyard::Result<Vec<_>>>()?)
        };
        check(self.0.get()?).map_err(raise)
    }

    fn output(&self, operation: &str, arguments: &Bound<PyDict>, name: &str) -> PyResult<Tensor> {
        Tensor::new(self.job(operation, &Vec::from_iter(arguments))?.output(name))
    }

    fn submit(&self, py: Python, operation: &str, arguments: &Bound<PyDict>) -> PyResult<Job> {
        let arguments = Vec::from_iter(arguments);
        wait_if_needed(py, self.job(operation, &arguments)?.submit_async()).map(Local::new).map(Job)
    }

    /// `file` is a path, or with `text`, what errors call that.
    fn register(
        &self,
        py: Python,
        file: PathBuf,
        text: Option<&str>,
        sources: HashMap<String, Vec<u8>>,
        replace: bool,
    ) -> PyResult<Vec<String>> {
        let runtime = self.0.get()?;
        let file = match text {
            Some(text) => KernelFile::from_text(&file.to_string_lossy(), text),
            None => KernelFile::open(file).map_err(raise)?,
        };
        let file = sources.iter().fold(file, |file, (name, source)| file.source(name, source));
        let kernels = match replace {
            true => wait(py, runtime.replace_async(file))?,
            false => wait(py, runtime.register_async(file))?,
        };
        Ok(kernels.iter().map(|kernel| kernel.name().into()).collect())
    }

    /// The name that a profile files a problem under.
    fn problem_name(&self, operation: &str, values: &Bound<PyDict>) -> PyResult<String> {
        Ok(self.problem(operation, values)?.to_string())
    }

    fn explain(&self, py: Python, operation: &str, values: &Bound<PyDict>) -> PyResult<String> {
        explained(&wait(py, self.0.get()?.explain_async(&self.problem(operation, values)?))?)
    }

    fn tune(
        &self,
        py: Python,
        operation: &str,
        values: &Bound<PyDict>,
        seconds: Option<f64>,
    ) -> PyResult<String> {
        let (problem, limit) = (self.problem(operation, values)?, duration("seconds", seconds)?);
        let started = Instant::now();
        explained(&wait(py, self.0.get()?.tune_async(&problem, |_| started.elapsed() < limit))?)
    }
}

impl Runtime {
    fn job<'a>(&'a self, operation: &'a str, arguments: &'a Arguments) -> PyResult<JobBuilder<'a>> {
        arguments.iter().try_fold(self.0.get()?.job(operation), |job, (name, given)| {
            let name = name.extract()?;
            let argument = match given.cast::<Tensor>() {
                Ok(tensor) => Argument::Tensor(tensor.get().0.get()?),
                Err(_) => Argument::Scalar(scalar(operation, name, given)?),
            };
            Ok(job.arg(name, argument))
        })
    }

    fn problem(&self, operation: &str, values: &Bound<PyDict>) -> PyResult<Problem> {
        let given = Vec::from_iter(values);
        let values = given.iter().map(|(name, value)| {
            let name = name.extract()?;
            Ok((name, scalar(operation, name, value)?))
        });
        let operation = self.0.get()?.operation(operation).map_err(raise)?;
        Problem::new(&operation, values.collect::<PyResult<Vec<_>>>()?).map_err(raise)
    }
}

impl Drop for Runtime {
    /// Begins the shutdown, which goes on in the background.
    fn drop(&mut self) {
        if let Ok(runtime) = self.0.get() {
            poll_once(runtime.shutdown_async());
        }
    }
}
