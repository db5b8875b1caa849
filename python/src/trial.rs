//! A trial whose runs Python makes.
//!
//! Its data may be large, so it is copied and freed without the GIL.

use std::sync::Mutex;
use std::time::Duration;

use kernelyard::{Value, external, poll_for};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyBufferError, PyTimeoutError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{CallError, raise};
use crate::process::ProcessLocal;
use crate::selector::{Variant, lock, variant};
use crate::tensor::bytes;
use crate::value::{duration, scalar, to_dict};

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Trial {
    #[pyo3(get)]
    is_timing: bool,
    /// `None` once it is closed. One thread uses it at a time, so none waits for the lock.
    trial: ProcessLocal<Mutex<Option<external::Trial>>>,
}

impl From<external::Trial> for Trial {
    fn from(trial: external::Trial) -> Self {
        Self { is_timing: trial.is_timing(), trial: ProcessLocal::new(Mutex::new(Some(trial))) }
    }
}

#[pymethods]
impl Trial {
    /// No other thread may have the buffers, here or in `report`.
    fn set_arguments(
        &self,
        py: Python,
        inputs: Vec<PyBuffer<u8>>,
        scalars: &Bound<PyDict>,
    ) -> PyResult<()> {
        let convert = |(name, value): (Bound<PyAny>, Bound<PyAny>)| {
            let name: String = name.extract()?;
            let value = scalar("a trial", &name, &value)?;
            Ok((name, value))
        };
        let owned: Vec<(String, Value)> = scalars.iter().map(convert).collect::<PyResult<_>>()?;
        let scalars = Vec::from_iter(owned.iter().map(|(name, it)| (name.as_str(), it.clone())));
        let inputs = slices(py, &inputs)?;
        self.with(py, is_large(&inputs), |trial| trial.set_arguments(&inputs, &scalars))
    }

    fn job_runs(&self, py: Python) -> PyResult<Vec<TrialRun>> {
        self.with(py, false, |trial| Ok(trial.job_runs().into_iter().map(TrialRun).collect()))
    }

    fn needs_arguments(&self, py: Python) -> PyResult<bool> {
        self.with(py, false, |trial| Ok(trial.needs_arguments()))
    }

    fn report_distances(&self, py: Python, times: Vec<f64>, distances: Vec<f64>) -> PyResult<bool> {
        let times = durations(times)?;
        self.with(py, false, |trial| trial.report_distances(&times, &distances))
    }

    /// Raises `TimeoutError` if the selector has not answered in time. It may be called again.
    fn next_run(&self, py: Python, timeout: f64) -> PyResult<Option<TrialRun>> {
        let timeout = duration("timeout", Some(timeout))?;
        let poll = |waits: bool| {
            let timeout = if waits { timeout } else { Duration::ZERO };
            self.with(py, waits, |trial| {
                poll_for(timeout, std::pin::pin!(trial.next_run_async())).transpose()
            })
        };
        let run = match poll(false)? {
            Some(run) => run,
            None => poll(true)?.ok_or_else(|| PyTimeoutError::new_err("the selector is busy"))?,
        };
        Ok(run.map(TrialRun))
    }

    fn report(&self, py: Python, times: Vec<f64>, outputs: Vec<PyBuffer<u8>>) -> PyResult<()> {
        let (times, outputs) = (durations(times)?, slices(py, &outputs)?);
        self.with(py, is_large(&outputs), |trial| trial.report(&times, &outputs))
    }

    fn report_failure(&self, py: Python, why: &str) -> PyResult<()> {
        self.with(py, false, |trial| trial.report_failure(why))
    }

    fn charge(&self, py: Python, seconds: f64) -> PyResult<()> {
        let time = duration("a cost", Some(seconds.max(0.0)))?;
        self.with(py, false, |trial| {
            trial.charge(time);
            Ok(())
        })
    }

    /// Sends what has been reported, and gives up any runs that are left.
    fn close(&self) -> PyResult<()> {
        lock(self.trial.get()?).take();
        Ok(())
    }
}

impl Trial {
    fn with<T: Send>(
        &self,
        py: Python,
        is_slow: bool,
        work: impl FnOnce(&mut external::Trial) -> kernelyard::Result<T> + Send,
    ) -> PyResult<T> {
        let trial = self.trial.get()?;
        let work = || lock(trial).as_mut().map(work);
        let outcome = if is_slow { py.detach(work) } else { work() };
        outcome.ok_or_else(|| CallError::new_err("the trial is closed"))?.map_err(raise)
    }
}

fn durations(times: Vec<f64>) -> PyResult<Vec<Duration>> {
    times.into_iter().map(|seconds| duration("a time", Some(seconds))).collect()
}

fn slices<'a>(py: Python<'a>, buffers: &'a [PyBuffer<u8>]) -> PyResult<Vec<&'a [u8]>> {
    buffers.iter().map(|buffer| bytes(py, buffer)).collect()
}

/// Whether copying them takes longer than getting the GIL back would.
fn is_large(buffers: &[&[u8]]) -> bool {
    buffers.iter().map(|bytes| bytes.len()).sum::<usize>() > 256 << 10
}

#[pyclass(frozen, module = "kernelyard._native")]
pub struct TrialRun(external::TrialRun);

#[pymethods]
impl TrialRun {
    fn variant<'py>(&self, py: Python<'py>) -> PyResult<Variant<'py>> {
        variant(py, self.0.kernel())
    }

    /// Its problem's sizes, and any generated scalars.
    fn values<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let problem = self.0.kernel().problem();
        let names = problem.operation().scalars().iter().map(|arg| arg.name.as_str());
        let scalars = names.filter_map(|name| Some((name, self.0.scalar(name).ok()?)));
        to_dict(py, problem.values().chain(scalars))
    }

    #[getter]
    fn repeats(&self) -> u32 {
        self.0.repeats()
    }

    #[getter]
    fn is_compared(&self) -> bool {
        self.0.is_compared()
    }

    /// Copies a generated tensor to a buffer that no other thread has.
    fn read(&self, py: Python, name: &str, into: PyBuffer<u8>) -> PyResult<()> {
        let input = self.0.input(name).map_err(raise)?;
        if into.readonly() || !into.is_c_contiguous() || into.len_bytes() != input.len() {
            return Err(PyBufferError::new_err(format!("the buffer does not fit `{name}`")));
        }
        if input.is_empty() {
            return Ok(());
        }
        // SAFETY: the buffer is that many writable, contiguous bytes, which its exporter keeps in
        // place while it is borrowed. The package has just made it, so nothing else refers to them.
        let target =
            unsafe { std::slice::from_raw_parts_mut(into.buf_ptr().cast::<u8>(), input.len()) };
        if is_large(&[input]) {
            py.detach(|| target.copy_from_slice(input));
        } else {
            target.copy_from_slice(input);
        }
        Ok(())
    }
}
