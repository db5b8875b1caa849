//! Takes down what a thread does while it records, in place of doing it.
//!
//! The recorded code sees *traced* tensors. Each has an example, an ordinary tensor on which every
//! job is checked, and that no job ever runs on.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::Symbol;
use super::program::{Definition, Input, MadeContiguous, Program, RecordedArgument, RecordedJob};
use super::program::{Variable, VariableId, ViewOperation};
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{Operation, Role, Value};
use crate::runtime::{Argument, JobBuilder, Runtime, Tensor};

/// The most jobs in a graph, and the most tensors and views.
const MAX_JOBS: usize = 16_384;
const MAX_VARIABLES: usize = 16 * MAX_JOBS;

thread_local! {
    static CURRENT: RefCell<Weak<Recorder>> = const { RefCell::new(Weak::new()) };
}

pub(in crate::runtime) struct Recorder {
    id: u64,
    pub(super) runtime: Runtime,
    /// `None` once the recording has ended.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    program: Program,
    /// The variable of each tensor from outside, by [`Tensor::address`].
    captured: HashMap<usize, VariableId>,
    /// The variables that may not be contiguous at some call, even if their examples are.
    may_be_strided: HashSet<VariableId>,
    /// Whether the shape of a tensor was read, though it varies.
    has_leaked_shape: bool,
}

/// What marks a tensor as a recording's.
pub(in crate::runtime) struct Trace {
    recorder: Arc<Recorder>,
    id: VariableId,
    varies: Vec<bool>,
    pub may_be_strided: bool,
}

impl Trace {
    /// Called when a tensor's shape is read. If that varies, the recording will fail.
    pub fn note_shape_read(&self) {
        if self.varies.contains(&true)
            && let Some(state) = &mut *self.recorder.state.lock()
        {
            state.has_leaked_shape = true;
        }
    }

    /// The length of an axis, whose example has this one.
    pub fn size(&self, axis: usize, example: usize) -> Symbol {
        if self.varies[axis] {
            Symbol::length(self.recorder.id, self.id, axis, example)
        } else {
            example.into()
        }
    }
}

impl Recorder {
    /// Makes this thread record its work on a runtime.
    pub(super) fn begin(runtime: &Runtime) -> Result<Arc<Self>> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);

        if Self::of_thread().is_some() {
            return Err(Error::call("this thread is already recording a graph"));
        }
        let id = LAST_ID.fetch_add(1, Ordering::Relaxed);
        let recorder =
            Arc::new(Self { id, runtime: runtime.clone(), state: Some(State::default()).into() });
        let _ = CURRENT.try_with(|current| current.replace(Arc::downgrade(&recorder)));
        Ok(recorder)
    }

    /// The recording that this thread is making on a runtime.
    pub fn of(runtime: &Runtime) -> Option<Arc<Self>> {
        Self::of_thread().filter(|recorder| Arc::ptr_eq(&recorder.runtime.core, &runtime.core))
    }

    /// The recording that takes this thread's jobs. A job on another runtime than its own would run
    /// now and never again, so that is an error.
    pub fn for_jobs(runtime: &Runtime) -> Result<Option<Arc<Self>>> {
        match Self::of_thread() {
            Some(recorder) if !Arc::ptr_eq(&recorder.runtime.core, &runtime.core) => {
                Err(Error::call(
                    "this thread is recording a graph on another runtime, which would not replay this",
                ))
            }
            recorder => Ok(recorder),
        }
    }

    fn of_thread() -> Option<Arc<Self>> {
        let recorder = CURRENT.try_with(|current| current.borrow().upgrade()).ok()??;
        let is_open = recorder.state.lock().is_some();
        is_open.then_some(recorder)
    }

    /// Ends the recording, and returns its program with these outputs.
    pub(super) fn finish(&self, outputs: &[(&str, &Tensor)]) -> Result<Program> {
        let mut state = self.state.lock().take().ok_or_else(ended)?;
        for &(name, tensor) in outputs {
            if state.program.outputs.iter().any(|(earlier, _)| earlier == name) {
                return Err(Error::call(format!("the output `{name}` is given twice")));
            }
            let id =
                self.variable(tensor, &mut state).map_err(|error| error.at(format!("`{name}`")))?;
            state.program.outputs.push((name.into(), id));
        }
        if state.has_leaked_shape {
            return Err(Error::call(
                "`shape` was read from a tensor whose shape changes with a scalar; use its `sizes`",
            ));
        }
        if state.program.jobs.is_empty() {
            return Err(Error::call("no job was recorded"));
        }
        Ok(state.program)
    }

    pub(super) fn abandon(&self) {
        let _program = self.state.lock().take();
    }

    pub(super) fn tensor_input(
        self: &Arc<Self>,
        name: &str,
        like: &Tensor,
        varying: &[usize],
    ) -> Result<Tensor> {
        self.with(|state| {
            like.check_usable(&self.runtime)?;
            let shape = like.shape();
            if let Some(axis) = varying.iter().find(|&&axis| axis >= shape.len()) {
                return Err(Error::call(format!("the shape {shape:?} has no axis {axis}")));
            }
            let varies = (0..shape.len()).map(|axis| varying.contains(&axis)).collect();
            let example = self.runtime.zeros_of(shape, like.dtype())?;
            let id = state.program.variables.len();
            state.add_input(name, Input::Tensor(id))?;
            if !like.is_contiguous() {
                state.may_be_strided.insert(id);
            }
            self.traced(Definition::Input, example, Some(varies), state)
        })
    }

    pub(super) fn scalar_input(&self, name: &str, example: Value) -> Result<Symbol> {
        self.with(|state| {
            if matches!(example, Value::Text(_) | Value::Type(_)) {
                return Err(Error::call(format!("it must be a number or a flag, not {example}")));
            }
            let index = state.program.examples.scalars.len();
            state.add_input(name, Input::Scalar(index))?;
            state.program.examples.scalars.push(example.clone());
            Ok(Symbol::input(self.id, index, example))
        })
    }

    /// Traces a tensor that has just been made. Without `values`, it holds zeros.
    pub fn created(self: &Arc<Self>, tensor: Tensor, values: Option<HostBuffer>) -> Result<Tensor> {
        let definition = values.map_or(Definition::Zeros, Definition::Values);
        self.with(|state| self.traced(definition, tensor, None, state))
    }

    pub fn view(self: &Arc<Self>, tensor: &Tensor, operation: ViewOperation) -> Result<Tensor> {
        self.with(|state| {
            let of = self.variable(tensor, state)?;
            let Program { variables, examples, .. } = &state.program;
            let view = operation.apply(&examples.tensors[of], |it| it.example(Some(self.id)))?;
            let varies = operation.varies(variables[of].varies.clone());
            // Other views may be contiguous at one length and not at another.
            let keeps_order = examples.tensors[of].is_contiguous()
                && match operation {
                    ViewOperation::Reshape(_) => true,
                    ViewOperation::Narrow(axis, ..) => {
                        (0..axis).all(|it| !varies[it] && examples.tensors[of].shape()[it] == 1)
                    }
                    _ => false,
                };
            let is_fixed = !varies.contains(&true) && state.program.has_fixed_shape(of);
            if state.may_be_strided.contains(&of) || !(keeps_order || is_fixed) {
                state.may_be_strided.insert(state.program.variables.len());
            }
            self.traced(Definition::View(of, operation), view, Some(varies), state)
        })
    }

    /// Notes what [`Tensor::contiguous`] gave: a copy, or with none the source itself.
    pub fn made_contiguous(&self, source: &Tensor, copy: Option<&Tensor>) -> Result<()> {
        self.with(|state| {
            let source = self.variable(source, state)?;
            let copy = copy.map(|copy| self.variable(copy, state)).transpose()?;
            let next_job = state.program.jobs.len();
            state.program.made_contiguous.push(MadeContiguous { source, copy, next_job });
            Ok(())
        })
    }

    /// Checks a job without recording it.
    pub fn check(&self, job: &JobBuilder<'_>) -> Result<()> {
        self.with(|state| self.checked(job, state).map(drop))
    }

    pub fn submit(&self, job: &JobBuilder<'_>) -> Result<()> {
        self.with(|state| {
            if state.program.jobs.len() == MAX_JOBS {
                return Err(Error::call(format!("a graph takes {MAX_JOBS} jobs")));
            }
            let job = self.checked(job, state)?;
            state.program.jobs.push(job);
            Ok(())
        })
    }

    /// Traces the tensors that `make` makes for a job's arguments. It is given the job on examples.
    pub fn outputs(
        self: &Arc<Self>,
        job: &JobBuilder<'_>,
        make: impl FnOnce(&JobBuilder<'_>) -> Result<Vec<(String, Tensor)>>,
    ) -> Result<Vec<(String, Tensor)>> {
        self.with(|state| {
            let recorded = self.take_down(job, state)?;
            let mut outputs = make(&recorded.builder(&self.runtime, &state.program.examples)?)?;
            for (name, tensor) in &mut outputs {
                let varies =
                    self.varying_axes(&recorded, name, tensor.shape().len(), &state.program)?;
                let definition = if varies.contains(&true) {
                    Definition::Output(recorded.clone().into(), name.clone())
                } else {
                    Definition::Zeros
                };
                *tensor = self.traced(definition, tensor.clone(), Some(varies), state)?;
            }
            Ok(outputs)
        })
    }

    fn with<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        change(self.state.lock().as_mut().ok_or_else(ended)?)
    }

    fn checked(&self, job: &JobBuilder<'_>, state: &mut State) -> Result<RecordedJob> {
        let recorded = self.take_down(job, state)?;
        recorded.builder(&self.runtime, &state.program.examples)?.check()?;
        Ok(recorded)
    }

    fn take_down(&self, job: &JobBuilder<'_>, state: &mut State) -> Result<RecordedJob> {
        let mut args = Vec::new();
        for (name, argument) in &job.args {
            let argument = match argument {
                Argument::Tensor(tensor) => {
                    self.variable(tensor, state).map(RecordedArgument::Tensor)
                }
                Argument::Scalar(value) => Ok(RecordedArgument::Scalar(value.clone().into())),
                Argument::Symbol(it) => {
                    it.example(Some(self.id)).map(|_| RecordedArgument::Scalar(it.clone()))
                }
            };
            let located = |error: Error| error.at(format!("`{name}`")).at(job.operation);
            args.push(((*name).to_owned(), argument.map_err(located)?));
        }
        Ok(RecordedJob {
            operation: job.operation.into(),
            args,
            constraints: job.constraints.cloned(),
        })
    }

    /// [`Variable::varies`] for the argument that a job gives this name and this many axes.
    fn varying_axes(
        &self,
        job: &RecordedJob,
        name: &str,
        rank: usize,
        program: &Program,
    ) -> Result<Vec<bool>> {
        let operation = self.runtime.operation(&job.operation)?;
        if job.args.iter().any(|(name, it)| may_change_shapes(&operation, name, it)) {
            return Ok(vec![true; rank]);
        }
        let varies =
            |name: &str| job.tensor(name).map_or(&[][..], |id| &program.variables[id].varies);
        if operation.is_elementwise {
            let from_end = |back: usize| {
                let mut all = operation.tensors().iter().map(|arg| varies(&arg.name));
                all.any(|axes| axes.iter().nth_back(back) == Some(&true))
            };
            return Ok((0..rank).rev().map(from_end).collect());
        }
        let example = job.builder(&self.runtime, &program.examples)?;
        let inputs = example.broadcast_inputs(&operation)?;
        let (call, _) = example.replacing(&inputs).bind(&operation)?;
        Ok(call.varying_axes(operation.tensor(name)?.1, |name, axis| {
            varies(name).get(axis) == Some(&true)
        }))
    }

    fn variable(&self, tensor: &Tensor, state: &mut State) -> Result<VariableId> {
        if let Some(trace) = tensor.trace()
            && trace.recorder.id == self.id
        {
            return Ok(trace.id);
        }
        tensor.check_usable(&self.runtime)?;
        if let Some(&id) = state.captured.get(&tensor.address()) {
            return Ok(id);
        }
        let id = state.add_variable(Definition::Captured, tensor.clone(), None)?;
        state.captured.insert(tensor.address(), id);
        Ok(id)
    }

    fn traced(
        self: &Arc<Self>,
        definition: Definition,
        example: Tensor,
        varies: Option<Vec<bool>>,
        state: &mut State,
    ) -> Result<Tensor> {
        let id = state.add_variable(definition, example.clone(), varies)?;
        let varies = state.program.variables[id].varies.clone();
        let may_be_strided = state.may_be_strided.contains(&id);
        Ok(example.with_trace(Trace { recorder: self.clone(), id, varies, may_be_strided }))
    }
}

impl State {
    fn add_input(&mut self, name: &str, input: Input) -> Result<()> {
        if self.program.inputs.iter().any(|(earlier, _)| earlier == name) {
            return Err(Error::call("the graph has an input of that name already"));
        }
        self.program.inputs.push((name.into(), input));
        Ok(())
    }

    fn add_variable(
        &mut self,
        definition: Definition,
        example: Tensor,
        varies: Option<Vec<bool>>,
    ) -> Result<VariableId> {
        let Program { variables, examples, .. } = &mut self.program;
        let id = variables.len();
        if id == MAX_VARIABLES {
            return Err(Error::call(format!("a graph takes {MAX_VARIABLES} tensors and views")));
        }
        let root = if let Definition::View(of, _) = definition { variables[of].root } else { id };
        let varies = varies.unwrap_or_else(|| vec![false; example.shape().len()]);
        variables.push(Variable { definition, root, varies });
        examples.tensors.base_mut().push(example);
        Ok(id)
    }
}

/// Whether an argument is a symbol, and is a dimension or a scalar that is part of the problem.
fn may_change_shapes(operation: &Operation, name: &str, argument: &RecordedArgument) -> bool {
    matches!(argument, RecordedArgument::Scalar(symbol) if symbol.constant().is_none())
        && !operation.scalars().iter().any(|arg| arg.name == name && arg.role == Role::Value)
}

fn ended() -> Error {
    Error::call("the recording has ended")
}
