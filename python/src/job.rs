//! A submitted job.

use pyo3::prelude::*;

use crate::dlpack::release_returned;
use crate::process::ProcessLocal;
use crate::report::selection_json;
use crate::value::duration;
use crate::wait::{wait, wait_for, wait_if_needed};

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Job(ProcessLocal<kernelyard::Job>);

impl From<kernelyard::Job> for Job {
    fn from(job: kernelyard::Job) -> Self {
        Self(ProcessLocal::new(job))
    }
}

/// Waits until the caller may use a job's shared memory again, if it has any.
pub fn hand_over(py: Python, job: &kernelyard::Job) -> PyResult<()> {
    // After Ctrl-C the caller goes on, and its stream may not last.
    wait_if_needed(py, job.enqueued_async()).inspect_err(|_| _ = job.cancel())?;
    release_returned(py);
    Ok(())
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
