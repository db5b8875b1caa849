//! The runtime's methods.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use kernelyard::{Constraints, DType, JobBuilder, KernelFile, Problem};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use smallvec::SmallVec;

use crate::arguments::{Given, Keywords, arguments};
use crate::dlpack::{Borrowed, ImportCache};
use crate::error::raise;
use crate::graph::Recording;
use crate::job::Job;
use crate::options::Options;
use crate::prepared::PreparedJob;
use crate::process::{self, ProcessLocal};
use crate::report::{json, selection_json};
use crate::selector::Selector;
use crate::tensor::{Tensor, bytes};
use crate::value::{duration, scalar};
use crate::wait::{poll_once, wait, wait_if_needed};
use crate::{dlpack, function, settings};

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Runtime(ProcessLocal<Arc<kernelyard::Runtime>>, ProcessLocal<ImportCache>);

impl Runtime {
    /// See [`ImportCache::import`].
    pub fn import(
        &self,
        given: &Bound<PyAny>,
        borrowed: &mut Borrowed,
    ) -> PyResult<Option<kernelyard::Tensor>> {
        Ok(self.1.get()?.import(self.0.get()?, given, borrowed))
    }
}

#[pymethods]
impl Runtime {
    #[new]
    fn new(py: Python, config: Option<PathBuf>, settings: &Bound<PyDict>) -> PyResult<Self> {
        let runtime = process::start(py, settings::builder(config, settings)?)?;
        Ok(Self(ProcessLocal::new(runtime), ProcessLocal::new(ImportCache::default())))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        wait(py, self.0.get()?.shutdown_async()).map(|()| dlpack::release_returned(py))
    }

    fn devices(&self) -> PyResult<String> {
        json(self.0.get()?.devices())
    }

    fn profile_path(&self) -> PyResult<Option<PathBuf>> {
        Ok(self.0.get()?.profile_path().map(PathBuf::from))
    }

    fn save_profile(&self, py: Python) -> PyResult<()> {
        wait(py, self.0.get()?.save_profile_async())
    }

    fn refresh_profile(&self, py: Python) -> PyResult<()> {
        wait(py, self.0.get()?.refresh_profile_async())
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
        self.0
            .get()?
            .tensor_from_bytes(shape, dtype, bytes(py, &values)?)
            .map(Tensor::from)
            .map_err(raise)
    }

    fn import_capsule(
        &self,
        capsule: &Bound<PyAny>,
        is_read_only: bool,
        is_bf16: bool,
    ) -> PyResult<Tensor> {
        dlpack::from_capsule(self.0.get()?, capsule, is_read_only, is_bf16).map(Tensor::from)
    }

    /// The names of the tensors that an operation writes.
    fn output_names(&self, operation: &str) -> PyResult<Vec<String>> {
        let operation = self.0.get()?.operation(operation).map_err(raise)?;
        let outputs = operation.tensors().iter().filter(|arg| arg.access.writes());
        Ok(outputs.map(|arg| arg.name.clone()).collect())
    }

    /// Checks a struct's layout against the shader's. `numbers` has an entry for each number in
    /// the struct: the name of its outermost member, its offset and its type.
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

    /// Returns the output, or a tuple if there are several. One that was given comes as its keyword.
    /// Returns `None` as [`Given::new`] does.
    fn call<'py>(
        &self,
        py: Python<'py>,
        operation: &str,
        keywords: &Bound<'py, PyDict>,
        options: &Options,
        is_converted: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(given) = Given::new(self.0.get()?, self.1.get()?, keywords, is_converted)? else {
            return Ok(None);
        };
        let outputs = wait_if_needed(py, self.job_on(operation, &given, options)?.call_async())?;
        let written = outputs.iter().map(|(name, tensor)| match given.keyword(name) {
            Some(keyword) => Ok(keyword.clone()),
            None => Bound::new(py, Tensor::from(tensor.clone())).map(Bound::into_any),
        });
        let written = written.collect::<PyResult<SmallVec<[_; 2]>>>();
        given.hand_over(py, outputs.job())?;
        Ok(Some(match &written?[..] {
            [only] => only.clone(),
            all => PyTuple::new(py, all)?.into_any(),
        }))
    }

    fn submit(
        &self,
        py: Python,
        operation: &str,
        keywords: &Bound<PyDict>,
        options: &Options,
        is_converted: bool,
    ) -> PyResult<Option<Job>> {
        let Some(given) = Given::new(self.0.get()?, self.1.get()?, keywords, is_converted)? else {
            return Ok(None);
        };
        let job = wait_if_needed(py, self.job_on(operation, &given, options)?.submit_async())?;
        given.hand_over(py, &job).map(|()| Some(job.into()))
    }

    fn prepare(
        &self,
        py: Python,
        operation: &str,
        keywords: &Bound<PyDict>,
        options: &Options,
    ) -> PyResult<PreparedJob> {
        let keywords = Vec::from_iter(keywords);
        let job = wait_if_needed(py, self.job(operation, &keywords, options)?.prepare_async())?;
        Ok(PreparedJob::new(operation, job))
    }

    fn record(&self, name: &str) -> PyResult<Recording> {
        self.0.get()?.record(name).map(Recording::new).map_err(raise)
    }

    fn is_recording(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_recording())
    }

    /// `file` is the path to read. If `text` is given, it is only the name that errors use.
    fn register(
        &self,
        py: Python,
        file: PathBuf,
        text: Option<&str>,
        sources: HashMap<String, Vec<u8>>,
        functions: Vec<(String, String, Py<PyAny>)>,
        replace: bool,
    ) -> PyResult<Vec<String>> {
        let runtime = self.0.get()?;
        let file = match text {
            Some(text) => KernelFile::from_text(&file.to_string_lossy(), text),
            None => KernelFile::open(file).map_err(raise)?,
        };
        let file = sources.iter().fold(file, |file, (name, source)| file.source(name, source));
        let file = functions.into_iter().fold(file, function::add_to);
        let kernels = if replace {
            wait(py, runtime.replace_async(file))?
        } else {
            wait(py, runtime.register_async(file))?
        };
        Ok(kernels.iter().map(|kernel| kernel.name().into()).collect())
    }

    fn selector(
        &self,
        operation: &str,
        values: &Bound<PyDict>,
        device: &str,
    ) -> PyResult<Selector> {
        let problem = self.problem(operation, values, None)?;
        self.0.get()?.selector(&problem, device).map(Selector::from).map_err(raise)
    }

    fn budget(&self) -> PyResult<f64> {
        Ok(self.0.get()?.budget())
    }

    fn max_trial(&self) -> PyResult<f64> {
        Ok(self.0.get()?.max_trial().as_secs_f64())
    }

    /// Those on standby too.
    fn device_names(&self) -> PyResult<Vec<String>> {
        let runtime = self.0.get()?;
        let all = runtime.devices().iter().chain(runtime.standby_devices());
        Ok(all.map(|device| device.name.clone()).collect())
    }

    /// A problem's name in a profile.
    fn problem_name(&self, operation: &str, values: &Bound<PyDict>) -> PyResult<String> {
        Ok(self.problem(operation, values, None)?.to_string())
    }

    fn explain(
        &self,
        py: Python,
        operation: &str,
        values: &Bound<PyDict>,
        options: &Options,
    ) -> PyResult<String> {
        let problem = self.problem(operation, values, options.constraints.as_ref())?;
        selection_json(&wait(py, self.0.get()?.explain_async(&problem))?)
    }

    fn tune(
        &self,
        py: Python,
        operation: &str,
        values: &Bound<PyDict>,
        options: &Options,
        seconds: Option<f64>,
    ) -> PyResult<String> {
        let problem = self.problem(operation, values, options.constraints.as_ref())?;
        let (limit, started) = (duration("seconds", seconds)?, Instant::now());
        selection_json(&wait(
            py,
            self.0.get()?.tune_async(&problem, |_| started.elapsed() < limit),
        )?)
    }
}

impl Runtime {
    fn job<'a>(
        &'a self,
        operation: &'a str,
        keywords: &'a Keywords,
        options: &'a Options,
    ) -> PyResult<JobBuilder<'a>> {
        let mut job = self.0.get()?.job(operation).priority(options.priority);
        if let Some(constraints) = &options.constraints {
            job = job.constrain(constraints);
        }
        for argument in arguments(operation, keywords) {
            let (name, argument) = argument?;
            job = job.arg(name, argument);
        }
        Ok(job)
    }

    fn job_on<'a>(
        &'a self,
        operation: &'a str,
        given: &'a Given,
        options: &'a Options,
    ) -> PyResult<JobBuilder<'a>> {
        let job = self.job(operation, &given.keywords, options)?;
        given.count_writes(self.0.get()?, operation)?;
        given.imports.iter().try_fold(job, |job, (name, it)| Ok(job.arg(name.extract()?, it)))
    }

    fn problem(
        &self,
        operation: &str,
        values: &Bound<PyDict>,
        constraints: Option<&Constraints>,
    ) -> PyResult<Problem> {
        let given = Vec::from_iter(values);
        let values = given.iter().map(|(name, value)| {
            let name = name.extract()?;
            Ok((name, scalar(operation, name, value)?))
        });
        let operation = self.0.get()?.operation(operation).map_err(raise)?;
        let problem =
            Problem::new(&operation, values.collect::<PyResult<Vec<_>>>()?).map_err(raise)?;
        Ok(match constraints {
            Some(constraints) => problem.constrained(constraints),
            None => problem,
        })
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
