//! A submitted job.

use pyo3::prelude::*;

use crate::process::ProcessLocal;
use crate::report::selection_json;
use crate::value::duration;
use crate::wait::{wait, wait_for};

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Job(ProcessLocal<kernelyard::Job>);

impl From<kernelyard::Job> for Job {
    fn from(job: kernelyard::Job) -> Self {
        Self(ProcessLocal::new(job))
    }
}

#[pymethods]
impl Job {
    fn id(&self) -> PyResult<u64> {
        Ok(self.0.get()?.id())
    }

    fn is_suspect(&self, py: Python) -> PyResult<bool> {
        Ok(wait(py, self.0.get()?.wait_async())?.is_suspect())
    }

    fn wait(&self, py: Python, timeout: Option<f64>) -> PyResult<()> {
        wait_for(py, duration("timeout", timeout)?, self.0.get()?.wait_async()).map(drop)
    }

    fn selection(&self, py: Python) -> PyResult<String> {
        selection_json(wait(py, self.0.get()?.wait_async())?.selection())
    }

    fn cancel(&self) -> PyResult<bool> {
        Ok(self.0.get()?.cancel())
    }
}
