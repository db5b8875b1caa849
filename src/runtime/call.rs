//! One call of an operation: building it, checking it and submitting it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::{SmallVec, smallvec};

use super::wait::block_on;
use super::{Job, PreparedJob, Runtime, Tensor};
use crate::error::{Error, Result, suggest};
use crate::kernel::{
    Call, Constraints, Given, Implementations, Operation, Problem, Scalars, TensorArg, Value,
};
use crate::message::{Priority, Route, SelectorMessage};
use crate::scheduler;

/// A call's tensors in the signature's order, and its other arguments by name.
type Tensors<'a> = SmallVec<[Option<&'a Tensor>; 4]>;
type Values<'a> = SmallVec<[(&'a str, Value); 4]>;

/// What [`JobBuilder::arg`] takes: a `&Tensor`, a number, a `bool` or a [`DType`](crate::DType).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Argument<'a> {
    /// For an argument with a shape.
    Tensor(&'a Tensor),
    /// For one without.
    Scalar(Value),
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

impl<'a> JobBuilder<'a> {
    pub(super) fn new(runtime: &'a Runtime, operation: &'a str) -> Self {
        Self { runtime, operation, args: Vec::new(), constraints: None, priority: Priority::Normal }
    }

    /// Gives the argument of this name, or a dimension or a type that no input settles.
    ///
    /// An input may overlap an output: it is then read as it was before the job.
    pub fn arg(mut self, name: &'a str, value: impl Into<Argument<'a>>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// Limits the candidates that may serve it, beside any limits that the runtime has.
    pub fn constrain(mut self, constraints: &'a Constraints) -> Self {
        self.constraints = Some(constraints);
        self
    }

    /// Lets it pass other jobs, or be passed. The jobs that it waits for get at least the same.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// A new tensor of zeros, of the shape and type that an argument must have, given the others.
    pub fn output(&self, name: &str) -> Result<Tensor> {
        let operation = self.runtime.operation(self.operation)?;
        let expected = || self.call(&operation)?.0.expected(operation.tensor(name)?.1);
        let (shape, dtype) = expected().map_err(|error| error.at(self.operation))?;
        self.runtime.zeros_of(&shape, dtype)
    }

    /// Queues the job behind those that it depends on. Blocks only at the admission limit.
    pub fn submit(&self) -> Result<Job> {
        self.runtime.core.driver.submit(block_on(self.resolve())?)
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Job> {
        self.runtime.core.driver.submit_async(self.resolve().await?).await
    }

    /// [`Self::submit`], which gives `None` and submits nothing at the admission limit.
    pub fn try_submit(&self) -> Result<Option<Job>> {
        self.runtime.core.driver.try_submit(block_on(self.resolve())?)
    }

    /// Checks the call once, for a hot loop or a [`Sequence`](crate::Sequence) to submit many times.
    pub fn prepare(&self) -> Result<PreparedJob> {
        block_on(self.prepare_async())
    }

    /// [`Self::prepare`], without blocking.
    pub async fn prepare_async(&self) -> Result<PreparedJob> {
        Ok(PreparedJob::new(self, self.resolve().await?))
    }

    /// The call as the scheduler takes it.
    pub(super) async fn resolve(&self) -> Result<Arc<scheduler::Job>> {
        let core = &self.runtime.core;
        let kernels = core.index.get(self.operation)?;
        let (problem, tensors, scalars) =
            self.check(&kernels.operation).map_err(|error| error.at(self.operation))?;
        let problem = self.constraints.into_iter().fold(problem, Problem::constrained);
        let route = match self.route(&problem, &kernels) {
            Ok(route) => route,
            Err(refusal) => {
                Box::pin(self.runtime.prove_one(&problem, &kernels, refusal)).await?;
                self.route(&problem, &kernels)?
            }
        };
        let tensors =
            tensors.iter().map(|given| given.map_or(core.driver.blank, Tensor::part)).collect();
        Ok(Arc::new(scheduler::Job { route, tensors, scalars, priority: self.priority }))
    }

    fn check(&self, operation: &Arc<Operation>) -> Result<(Problem, Tensors<'a>, Scalars)> {
        let missing =
            |arg: &TensorArg| Error::call(format!("the argument `{}` is missing", arg.name));
        let is_given = |arg: &&TensorArg| {
            arg.is_optional() || self.args.iter().any(|(name, _)| *name == arg.name)
        };
        if let Some(arg) = operation.tensors().iter().find(|arg| !is_given(arg)) {
            // A misspelt name is the likelier cause, and has the more useful message.
            self.sort(operation)?;
            return Err(missing(arg));
        }
        let (call, tensors) = self.call(operation)?;
        let (scalars, problem) = (call.scalars()?, call.problem()?);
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
            let mut earlier = all()
                .take(position)
                .filter(|(other, _)| other.access.writes() && arg.access.writes());
            if let Some((other, _)) = earlier.find(|(_, other)| {
                other.is_some_and(|other| {
                    other.part() == tensor.part() || other.part().overlaps(&tensor.part())
                })
            }) {
                return Err(Error::call(format!(
                    "the outputs `{}` and `{name}` overlap",
                    other.name
                )));
            }
        }
        Ok((problem, tensors, scalars))
    }

    fn call<'s>(&self, operation: &'s Arc<Operation>) -> Result<(Call<'s>, Tensors<'a>)>
    where
        'a: 's,
    {
        let (values, tensors) = self.sort(operation)?;
        let given = tensors.iter().map(|tensor| {
            tensor.map(|tensor| Given { shape: tensor.shape(), dtype: tensor.dtype() })
        });
        Ok((Call::new(operation, &values, &SmallVec::<[_; 4]>::from_iter(given))?, tensors))
    }

    /// Checks every name, and parts the values from the tensors.
    fn sort(&self, operation: &Operation) -> Result<(Values<'a>, Tensors<'a>)> {
        let (mut values, mut tensors): (_, Tensors<'a>) =
            (Values::new(), smallvec![None; operation.tensors().len()]);
        for &(name, ref argument) in &self.args {
            let position = operation.tensors().iter().position(|arg| arg.name == name);
            let complaint = match (position, argument) {
                (Some(position), Argument::Tensor(tensor)) => {
                    match tensors[position].replace(tensor) {
                        None => continue,
                        Some(_) => format!("`{name}` is given twice"),
                    }
                }
                (Some(_), Argument::Scalar(value)) => {
                    format!("`{name}` must be a tensor, not the scalar {value}")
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
            };
            return Err(Error::call(complaint));
        }
        Ok((values, tensors))
    }

    fn route(&self, problem: &Problem, kernels: &Arc<Implementations>) -> Result<Arc<Route>> {
        let core = &self.runtime.core;
        if let Some(route) = core.routes.get(problem) {
            return Ok(route.clone());
        }
        let route = Arc::new(core.context.first_route(problem, kernels)?);
        // Only the selector updates and removes routes, so it must hear of each. While the entry is
        // held, it cannot act on a change of kernels that comes after the look at the index.
        let entry = core.routes.entry(problem.clone());
        let _ = core.driver.selector.send(SelectorMessage::Met(problem.clone()));
        let is_current =
            core.index.find(self.operation).is_some_and(|now| Arc::ptr_eq(&now, kernels));
        route.is_retired.store(!is_current, Ordering::Relaxed);
        Ok(if is_current { entry.or_insert(route).clone() } else { route })
    }
}
