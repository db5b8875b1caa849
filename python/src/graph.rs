//! Recording a graph, and replaying it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kernelyard::{GraphStep, Outputs, ReplayBuilder};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use serde_json::json;

use crate::arguments::argument;
use crate::capture::Capture;
use crate::dlpack::Borrowed;
use crate::error::{CallError, raise};
use crate::job::hand_over;
use crate::options::Options;
use crate::process::ProcessLocal;
use crate::report::{json, with_reason};
use crate::runtime::Runtime;
use crate::symbol::Symbol;
use crate::tensor::Tensor;
use crate::value::scalar;
use crate::wait::{wait, wait_if_needed};

/// A context manager. It is written here so that no signal can keep it from ending the recording.
#[pyclass(frozen, module = "kernelyard._native")]
pub struct Recording(ProcessLocal<Mutex<Option<Open>>>);

struct Open {
    recording: kernelyard::Recording,
    inputs: Vec<String>,
}

#[pymethods]
impl Recording {
    fn __enter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<PyTuple>) -> PyResult<()> {
        self.lock()?.take();
        Ok(())
    }

    fn tensor(&self, name: &str, like: &Tensor, varying: Vec<usize>) -> PyResult<Tensor> {
        let like = like.0.get()?;
        self.add_input(name, |recording| recording.varying_tensor(name, like, &varying))
            .map(Tensor::from)
    }

    fn scalar(&self, name: &str, example: &Bound<PyAny>) -> PyResult<Symbol> {
        let example = scalar("a graph", name, example)?;
        self.add_input(name, |recording| recording.scalar(name, example)).map(Symbol)
    }

    fn finish(&self, py: Python, outputs: Vec<(String, Bound<Tensor>)>) -> PyResult<Graph> {
        let outputs = outputs
            .iter()
            .map(|(name, tensor)| Ok((name.as_str(), tensor.get().0.get()?)))
            .collect::<PyResult<Vec<_>>>()?;
        let Open { recording, inputs } = self.lock()?.take().ok_or_else(ended)?;
        let has_survivors = Box::new(recording.has_survivors());
        let graph = wait(py, recording.finish_async(&outputs))?;
        Ok(Graph { graph: ProcessLocal::new(graph), inputs, has_survivors })
    }
}

impl Recording {
    pub fn new(recording: kernelyard::Recording) -> Self {
        Self(ProcessLocal::new(Mutex::new(Some(Open { recording, inputs: Vec::new() }))))
    }

    fn add_input<T>(
        &self,
        name: &str,
        add: impl FnOnce(&kernelyard::Recording) -> kernelyard::Result<T>,
    ) -> PyResult<T> {
        let mut open = self.lock()?;
        let open = open.as_mut().ok_or_else(ended)?;
        let input = add(&open.recording).map_err(raise)?;
        open.inputs.push(name.into());
        Ok(input)
    }

    fn lock(&self) -> PyResult<MutexGuard<'_, Option<Open>>> {
        Ok(self.0.get()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn ended() -> PyErr {
    CallError::new_err("the recording has ended")
}

#[pyclass(frozen, module = "kernelyard._native")]
pub struct Graph {
    graph: ProcessLocal<kernelyard::Graph>,
    inputs: Vec<String>,
    has_survivors: Box<dyn Fn() -> bool + Send + Sync>,
}

#[pymethods]
impl Graph {
    /// The inputs and the outputs are in the order that they were recorded in. An input may be a
    /// plain tensor of torch's. If it `waits`, it returns once the jobs have ended.
    #[pyo3(signature = (runtime, inputs, options, weight = 1, waits = false))]
    fn replay(
        &self,
        py: Python,
        runtime: &Runtime,
        inputs: Vec<Bound<PyAny>>,
        options: &Options,
        weight: u32,
        waits: bool,
    ) -> PyResult<Vec<Tensor>> {
        let submit = |replay: ReplayBuilder| {
            let replay = replay.priority(options.priority).weight(weight);
            Ok((wait_if_needed(py, replay.call_async())?, ()))
        };
        Ok(self.call(py, runtime, &inputs, waits, submit)?.0)
    }

    /// A replay, which is also returned as one launch if it can be.
    fn capture(
        &self,
        py: Python,
        runtime: &Runtime,
        inputs: Vec<Bound<PyAny>>,
        options: &Options,
        waits: bool,
    ) -> PyResult<(Vec<Tensor>, Option<Capture>)> {
        let submit = |replay: ReplayBuilder| {
            wait_if_needed(py, replay.priority(options.priority).weight(0).capture_async())
        };
        let (outputs, capture) = self.call(py, runtime, &inputs, waits, submit)?;
        Ok((outputs, capture().map(Capture::from)))
    }

    /// Whether a tensor of its recording is still alive.
    fn has_survivors(&self) -> bool {
        (self.has_survivors)()
    }

    fn explain(&self, py: Python) -> PyResult<String> {
        json(Vec::from_iter(wait(py, self.graph.get()?.explain_async())?.iter().map(step_json)))
    }
}

impl Graph {
    /// Binds the inputs, has `submit` submit the replay, and hands its memory back.
    fn call<T>(
        &self,
        py: Python,
        runtime: &Runtime,
        inputs: &[Bound<PyAny>],
        waits: bool,
        submit: impl FnOnce(ReplayBuilder) -> PyResult<(Outputs, T)>,
    ) -> PyResult<(Vec<Tensor>, T)> {
        let (graph, mut borrowed) = (self.graph.get()?, Borrowed::default());
        let imports = inputs.iter().map(|given| runtime.import(given, &mut borrowed));
        let imports = imports.collect::<PyResult<Vec<_>>>()?;
        let mut replay = graph.replay();
        for ((name, given), import) in self.inputs.iter().zip(inputs).zip(&imports) {
            replay = match import {
                Some(tensor) => replay.arg(name, tensor),
                None => replay.arg(name, argument(graph.name(), name, given)?),
            };
        }
        let (outputs, more) = submit(replay)?;
        borrowed.hold_for(outputs.job());
        hand_over(py, outputs.job())?;
        if waits {
            wait(py, outputs.job().wait_async())?;
        }
        Ok((outputs.iter().map(|(_, tensor)| tensor.clone().into()).collect(), more))
    }
}

fn step_json(step: &GraphStep) -> serde_json::Value {
    json!({
        "jobs": step.jobs,
        "operations": step.operations,
        "problem": step.problem,
        "selection": with_reason(&step.selection),
        "saved_seconds": step.saved.map(|saved| saved.as_secs_f64()),
        "members": Vec::from_iter(step.members.iter().map(step_json)),
    })
}
