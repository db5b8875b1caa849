//! The selector alone, on which `@operation` is built.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kernelyard::{ComputeKernel, external};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::raise;
use crate::process::ProcessLocal;
use crate::report::selection_json;
use crate::trial::Trial;
use crate::value::{duration, to_dict};
use crate::wait::wait;

/// After Python has passed over a trial, calls do not mention it for this long. Otherwise each would
/// leave the fast path until the trial's candidate is compiled.
const OFFER_INTERVAL: Duration = Duration::from_millis(10);

/// A kernel's name and version, and its parameters.
pub type Variant<'py> = (String, String, Bound<'py, PyDict>);

pub fn variant<'py>(py: Python<'py>, kernel: &ComputeKernel) -> PyResult<Variant<'py>> {
    let template = kernel.template();
    let version = template.external_version().unwrap_or_default();
    Ok((template.name().into(), version.into(), to_dict(py, kernel.parameters())?))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Selector {
    selector: ProcessLocal<external::Selector>,
    last_offer: Mutex<Option<Instant>>,
}

impl From<external::Selector> for Selector {
    fn from(selector: external::Selector) -> Self {
        Self { selector: ProcessLocal::new(selector), last_offer: Mutex::new(None) }
    }
}

#[pymethods]
impl Selector {
    /// If the variant with the id `usual` serves, and no timing or trial is due, this counts the job
    /// and returns `None`.
    fn choose(&self, usual: u64) -> PyResult<Option<Launch>> {
        let selector = self.selector.get()?;
        let (launch, mut offered) = (selector.choose().map_err(raise)?, None);
        let _none = selector.trial(|kernel| {
            let mut last = lock(&self.last_offer);
            if last.is_none_or(|last| last.elapsed() >= OFFER_INTERVAL) {
                (*last, offered) = (Some(Instant::now()), Some(kernel.clone()));
            }
            false
        });
        let id = launch.kernel().fingerprint.0;
        if id == usual && !launch.is_timed() && offered.is_none() {
            launch.report(None);
            return Ok(None);
        }
        let (is_timed, launch) = (launch.is_timed(), ProcessLocal::new(Mutex::new(Some(launch))));
        Ok(Some(Launch { id, is_timed, launch, offered }))
    }

    /// Takes the trial that was offered with a launch, if it is still due.
    fn take_trial(&self, launch: &Launch) -> PyResult<Option<Trial>> {
        let Some(offered) = &launch.offered else { return Ok(None) };
        let trial = self.selector.get()?.trial(|kernel| kernel.fingerprint == offered.fingerprint);
        if trial.is_some() {
            *lock(&self.last_offer) = None;
        }
        Ok(trial.map(Trial::from))
    }

    fn explain(&self, py: Python) -> PyResult<String> {
        selection_json(&wait(py, self.selector.get()?.explain_async())?)
    }

    fn set_tuning(&self, is_tuning: bool) -> PyResult<()> {
        self.selector.get()?.set_tuning(is_tuning).map_err(raise)
    }
}

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Launch {
    /// Identifies its variant.
    #[pyo3(get)]
    id: u64,
    #[pyo3(get)]
    is_timed: bool,
    /// `None` once it has been reported.
    launch: ProcessLocal<Mutex<Option<external::Launch>>>,
    /// The candidate of a trial that could run with it.
    offered: Option<ComputeKernel>,
}

#[pymethods]
impl Launch {
    fn variant<'py>(&self, py: Python<'py>) -> PyResult<Option<Variant<'py>>> {
        let kernel = lock(self.launch.get()?).as_ref().map(|launch| launch.kernel().clone());
        kernel.map(|kernel| variant(py, &kernel)).transpose()
    }

    fn offered<'py>(&self, py: Python<'py>) -> PyResult<Option<Variant<'py>>> {
        self.offered.as_ref().map(|kernel| variant(py, kernel)).transpose()
    }

    fn report(&self, seconds: Option<f64>) -> PyResult<()> {
        let time = seconds.map(|seconds| duration("a time", Some(seconds))).transpose()?;
        if let Some(launch) = lock(self.launch.get()?).take() {
            launch.report(time);
        }
        Ok(())
    }

    fn reject(&self, why: &str) -> PyResult<()> {
        if let Some(launch) = lock(self.launch.get()?).take() {
            launch.reject(why);
        }
        Ok(())
    }
}
