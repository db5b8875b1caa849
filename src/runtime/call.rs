//! One call of an operation: building it, checking it and submitting it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use smallvec::{SmallVec, smallvec};

use super::graph::Recorder;
use super::staging::{Resolved, Submission};
use super::wait::block_on;
use super::{Job, Runtime, Symbol, Tensor};
use crate::error::{Error, Result, suggest};
use crate::kernel::{
    Call, Constraints, Implementations, Operation, Problem, Scalars, TensorArg, TensorSpec, Value,
};
use crate::mailbox::SelectorMessage;
use crate::message::Priority;
use crate::route::Route;
use crate::scheduler::JobSpec;

/// A call's tensors, in the signature's order.
pub(super) type Tensors<'a> = SmallVec<[Option<&'a Tensor>; 4]>;
/// A call's other arguments, by name.
type Values<'a> = SmallVec<[(&'a str, Value); 4]>;

/// A call that fits its operation's signature.
pub(super) struct Checked<'a> {
    pub problem: Problem,
    tensors: Tensors<'a>,
    pub scalars: Scalars,
}

impl Checked<'_> {
    /// Each tensor that was given, with its position and its argument.
    pub fn given(&self) -> impl Iterator<Item = (usize, &TensorArg, &Tensor)> {
        let all = self.problem.operation().tensors().iter().zip(&self.tensors).enumerate();
        all.filter_map(|(position, (arg, &tensor))| Some((position, arg, tensor?)))
    }
}

/// What [`JobBuilder::arg`] takes: a `&Tensor`, a number, a `bool`, a [`DType`](crate::DType) or a
/// [`Symbol`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// For an argument with a shape.
    Tensor(&'a Tensor),
    /// For an argument without a shape, a dimension or a type variable.
    Scalar(Value),
    /// A scalar that may change from one call of a graph to the next.
    Symbol(Symbol),
}

impl From<Symbol> for Argument<'_> {
    fn from(symbol: Symbol) -> Self {
        Self::Symbol(symbol)
    }
}

impl From<&Symbol> for Argument<'_> {
    fn from(symbol: &Symbol) -> Self {
        Self::Symbol(symbol.clone())
    }
}

impl<'a> From<&'a Tensor> for Argument<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<V: Into<Value>> From<V> for Argument<'_> {
    fn from(value: V) -> Self {
        Self::Scalar(value.into())
    }
}

/// A job that has not been submitted. One builder can be submitted many times.
#[derive(Debug, Clone)]
#[must_use = "a job does nothing until it is submitted"]
pub struct JobBuilder<'a> {
    pub(super) runtime: &'a Runtime,
    pub(super) operation: &'a str,
    pub(super) args: Vec<(&'a str, Argument<'a>)>,
    pub(super) constraints: Option<&'a Constraints>,
    pub(super) priority: Priority,
}

impl Runtime {
    /// Begins a call of an operation. Any mistake in it is reported when it is submitted.
    pub fn job<'a>(&'a self, operation: &'a str) -> JobBuilder<'a> {
        JobBuilder::new(self, operation)
    }
}

impl<'a> JobBuilder<'a> {
    pub(super) fn new(runtime: &'a Runtime, operation: &'a str) -> Self {
        Self { runtime, operation, args: Vec::new(), constraints: None, priority: Priority::Normal }
    }

    /// Sets an argument by name. A dimension or a type that no input determines is set this way too.
    ///
    /// An input may overlap an output: it is then read as it was before the job.
    pub fn arg(mut self, name: &'a str, value: impl Into<Argument<'a>>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// Limits the candidates that may serve it. The runtime's own constraints also apply.
    pub fn constrain(mut self, constraints: &'a Constraints) -> Self {
        self.constraints = Some(constraints);
        self
    }

    /// Sets its priority among the jobs that are ready. The jobs that it depends on inherit it.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Queues the job behind those that it depends on. Blocks only at the admission limit.
    ///
    /// While this thread [records a graph](Runtime::record), it only adds the job to that.
    pub fn submit(&self) -> Result<Job> {
        if let Some(recorded) = self.record() {
            return recorded;
        }
        self.runtime.core.driver.submit(block_on(self.submission())?)
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Job> {
        if let Some(recorded) = self.record() {
            return recorded;
        }
        self.runtime.core.driver.submit_async(self.submission().await?).await
    }

    /// [`Self::submit`], but at the admission limit it submits nothing and returns `None`.
    pub fn try_submit(&self) -> Result<Option<Job>> {
        if let Some(recorded) = self.record() {
            return recorded.map(Some);
        }
        self.runtime.core.driver.try_submit(block_on(self.submission())?)
    }

    /// Adds the job to this thread's recording, if there is one.
    pub(super) fn record(&self) -> Option<Result<Job>> {
        let recorder = Recorder::for_jobs(self.runtime).transpose()?;
        Some(recorder.and_then(|it| it.submit(self)).map(|()| Job::recorded()))
    }

    /// Checks the call against its operation, and finds no kernel for it.
    pub(super) fn check(&self) -> Result<(Arc<Implementations>, Problem)> {
        let kernels = self.runtime.core.index.get(self.operation)?;
        let problem = self
            .broadcast_inputs(&kernels.operation)
            .and_then(|inputs| Ok(self.replacing(&inputs).validate(&kernels.operation)?.problem));
        Ok((kernels, problem.map_err(|error| error.at(self.operation))?))
    }

    pub(super) async fn submission(&self) -> Result<Submission> {
        let mut submission = self.merge_and_resolve().await?;
        self.ask_guards()?;
        submission.usage = self.runtime.usage(self.tensors())?;
        Ok(submission)
    }

    /// [`Self::resolve`], for a call whose imports may overlap.
    pub(super) async fn merge_and_resolve(&self) -> Result<Submission> {
        if !self.has_aliases() {
            return self.resolve().await.map(Submission::from);
        }
        let operation = self.runtime.operation(self.operation)?;
        let merged = self.merged_aliases(&operation).map_err(|error| error.at(self.operation))?;
        let resolved = Box::pin(self.replacing(&merged).resolve()).await?;
        Ok(Submission { resolved, merged, usage: None })
    }

    /// Checks the call, and turns it into jobs for the scheduler. Any imports that overlap must have been
    /// merged, as a graph's are.
    pub(super) async fn resolve(&self) -> Result<Resolved> {
        let kernels = &self.runtime.core.index.get(self.operation)?;
        match self.validate(&kernels.operation) {
            Ok(checked) if checked.tensors.iter().flatten().all(|it| it.is_contiguous()) => {
                let route = self.find_route(&checked.problem, &checked.scalars, kernels).await?;
                Ok(Resolved::Single(self.job_spec(route, &checked).into()))
            }
            // Boxed, to keep the future small in the common case above.
            Ok(checked) => Box::pin(self.resolve_views(&checked, kernels)).await,
            Err(_) => Box::pin(self.resolve_broadcast(kernels)).await,
        }
    }

    /// Resolves a call that does not fit its signature, unless its inputs are broadcast.
    async fn resolve_broadcast(&self, kernels: &Arc<Implementations>) -> Result<Resolved> {
        let located = |error: Error| error.at(self.operation);
        let inputs = self.broadcast_inputs(&kernels.operation).map_err(located)?;
        let job = self.replacing(&inputs);
        job.resolve_views(&job.validate(&kernels.operation).map_err(located)?, kernels).await
    }

    /// The same call, with these tensors in place of those of their names.
    pub(super) fn replacing<'r>(&'r self, tensors: &'r [(String, Tensor)]) -> JobBuilder<'r> {
        let mut job = self.clone();
        for (name, argument) in &mut job.args {
            if let Some((_, tensor)) = tensors.iter().find(|(replaced, _)| replaced == name) {
                *argument = tensor.into();
            }
        }
        job
    }

    /// A job that takes each tensor as if it were contiguous.
    pub(super) fn job_spec(&self, route: Arc<Route>, checked: &Checked<'_>) -> JobSpec {
        let empty = self.runtime.core.driver.empty_tensor;
        let tensors = checked.tensors.iter().map(|given| given.map_or(empty, Tensor::part));
        let (tensors, scalars) = (tensors.collect(), checked.scalars.clone());
        JobSpec { route, tensors, scalars, priority: self.priority, staged: None }
    }

    pub(super) async fn find_route(
        &self,
        problem: &Problem,
        scalars: &[Value],
        kernels: &Arc<Implementations>,
    ) -> Result<Arc<Route>> {
        match self.route(problem, scalars, kernels) {
            Ok(route) => Ok(route),
            // Constraints may exclude every reference. Another candidate must then be proven first.
            Err(refusal) => {
                Box::pin(self.runtime.prove_one(problem, kernels, refusal)).await?;
                self.route(problem, scalars, kernels)
            }
        }
    }

    pub(super) fn validate(&self, operation: &Arc<Operation>) -> Result<Checked<'a>> {
        self.require(operation, |arg| !arg.is_optional())?;
        let (call, tensors) = self.bind(operation)?;
        self.validate_bound(operation, &call, tensors)
    }

    /// The checks that are left once its arguments fit the signature.
    pub(super) fn validate_bound<'t>(
        &self,
        operation: &Operation,
        call: &Call<'_>,
        tensors: Tensors<'t>,
    ) -> Result<Checked<'t>> {
        let (scalars, mut problem) = (call.scalars()?, call.problem()?);
        let all = || operation.tensors().iter().zip(tensors.iter().copied());
        for (position, (arg, tensor)) in all().enumerate() {
            let name = &arg.name;
            let tensor = match (tensor, problem.has(arg)) {
                (Some(tensor), true) => tensor,
                (None, false) => continue,
                (None, true) => return Err(missing(arg)),
                (Some(_), false) => {
                    return Err(Error::call(format!(
                        "`{name}` is given, and is also said to be left out"
                    )));
                }
            };
            if !tensor.is_in(self.runtime) {
                return Err(Error::call(format!("`{name}` is a tensor of another runtime")));
            }
            if !arg.access.writes() {
                continue;
            }
            tensor.check_writable(format_args!("`{name}`"))?;
            if tensor.is_broadcast() {
                return Err(Error::call(format!(
                    "`{name}` is a broadcast view, whose elements overlap, so it cannot be written"
                )));
            }
            for (earlier, other) in all().take(position) {
                if earlier.access.writes() && other.is_some_and(|it| it.overlaps(tensor)) {
                    return Err(Error::call(format!(
                        "the outputs `{}` and `{name}` overlap",
                        earlier.name
                    )));
                }
            }
        }
        if let Some(constraints) = self.constraints {
            problem = problem.constrained(constraints);
        }
        Ok(Checked { problem, tensors, scalars })
    }

    pub(super) fn has_arg(&self, name: &str) -> bool {
        self.args.iter().any(|(given, _)| *given == name)
    }

    /// Fails if a tensor that `is_required` was not given.
    pub(super) fn require(
        &self,
        operation: &Operation,
        is_required: impl Fn(&TensorArg) -> bool,
    ) -> Result<()> {
        for arg in operation.tensors() {
            if is_required(arg) && !self.has_arg(&arg.name) {
                // If its name was misspelt, that error is the more useful one.
                self.split_args(operation)?;
                return Err(missing(arg));
            }
        }
        Ok(())
    }

    /// Infers the signature's dimensions and types from the arguments given so far.
    pub(super) fn bind<'s>(&self, operation: &'s Arc<Operation>) -> Result<(Call<'s>, Tensors<'a>)>
    where
        'a: 's,
    {
        let (values, tensors) = self.split_args(operation)?;
        let given = tensors.iter().map(|tensor| {
            tensor.map(|tensor| TensorSpec { shape: tensor.shape(), dtype: tensor.dtype() })
        });
        Ok((Call::new(operation, &values, &SmallVec::<[_; 4]>::from_iter(given))?, tensors))
    }

    /// Checks every argument's name, and separates the scalars from the tensors.
    pub(super) fn split_args(&self, operation: &Operation) -> Result<(Values<'a>, Tensors<'a>)> {
        let mut values = Values::new();
        let mut tensors: Tensors<'a> = smallvec![None; operation.tensors().len()];
        for &(name, ref argument) in &self.args {
            let position = operation.tensors().iter().position(|arg| arg.name == name);
            let kernel_error = match (position, argument) {
                (Some(position), Argument::Tensor(tensor)) => {
                    if tensor.trace().is_some() {
                        tensor
                            .check_usable(self.runtime)
                            .map_err(|it| it.at(format!("`{name}`")))?;
                    }
                    match tensors[position].replace(tensor) {
                        None => continue,
                        Some(_) => format!("`{name}` is given twice"),
                    }
                }
                (Some(_), Argument::Scalar(value)) => {
                    format!("`{name}` must be a tensor, not the scalar {value}")
                }
                (Some(_), Argument::Symbol(_)) => {
                    format!("`{name}` must be a tensor, not a symbol")
                }
                (None, _) if operation.variables().all(|known| known != name) => {
                    let tensors = operation.tensors().iter().map(|arg| arg.name.as_str());
                    let known =
                        tensors.chain(operation.scalars().iter().map(|arg| arg.name.as_str()));
                    format!("there is no argument `{name}`{}", suggest(name, known))
                }
                (None, Argument::Tensor(_)) => format!("`{name}` must be a scalar, not a tensor"),
                (None, Argument::Scalar(value)) => {
                    values.push((name, value.clone()));
                    continue;
                }
                (None, Argument::Symbol(symbol)) => {
                    values.push((
                        name,
                        symbol.example(None).map_err(|it| it.at(format!("`{name}`")))?,
                    ));
                    continue;
                }
            };
            return Err(Error::call(kernel_error));
        }
        Ok((values, tensors))
    }

    /// A route that follows the job's bucket if it can, and otherwise the problem's own.
    pub(super) fn route(
        &self,
        problem: &Problem,
        scalars: &[Value],
        kernels: &Arc<Implementations>,
    ) -> Result<Arc<Route>> {
        if let Some(bucket) = self.runtime.core.context.bucket(problem, Some(scalars), kernels)
            && let Ok(route) = self.own_route(&bucket, kernels)
            && let Some(shared) = route.share(problem)
        {
            return Ok(shared.into());
        }
        self.own_route(problem, kernels)
    }

    /// The problem's cached route, or a first one if the problem is new.
    fn own_route(&self, problem: &Problem, kernels: &Arc<Implementations>) -> Result<Arc<Route>> {
        let core = &self.runtime.core;
        if let Some(route) = core.routes.get(problem) {
            return Ok(route.clone());
        }
        let (started, may_predict) = (Instant::now(), core.context.may_predict(problem));
        let route = Arc::new(core.context.first_route(problem, kernels, may_predict)?);
        let time = may_predict.then(|| started.elapsed());
        // Only the selector updates and removes routes, so it must be told of each new one. The
        // kernels may change meanwhile. A change before the check below keeps this route out of the
        // cache. After the check, the locked entry makes the selector wait until the route is in.
        let entry = core.routes.entry(problem.clone());
        let _ = core.driver.selector.send(SelectorMessage::NewProblem(problem.clone(), time));
        let is_current =
            core.index.find(self.operation).is_some_and(|now| Arc::ptr_eq(&now, kernels));
        route.is_retired.store(!is_current, Ordering::Relaxed);
        Ok(if is_current { entry.or_insert(route).clone() } else { route })
    }
}

fn missing(arg: &TensorArg) -> Error {
    Error::call(format!("the argument `{}` is missing", arg.name))
}
