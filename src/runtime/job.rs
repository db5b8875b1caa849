//! One call of an operation: building it, submitting it and waiting for it.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::SetOnce;

use super::driver::Reply;
use super::wait::block_on;
use super::{Runtime, Tensor};
use crate::error::{Error, Result, suggest};
use crate::kernel::{Implementations, Operation, Problem, Sizes, TensorArg, Value};
use crate::message::{KernelSelection, Route, SelectorMessage, TensorId};
use crate::scheduler::{self, Event};

type Scalars = SmallVec<[Value; 2]>;

/// What [`JobBuilder::arg`] takes: a `&Tensor`, a number or a `bool`.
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
    runtime: &'a Runtime,
    operation: &'a str,
    args: Vec<(&'a str, Argument<'a>)>,
}

impl<'a> JobBuilder<'a> {
    pub(super) fn new(runtime: &'a Runtime, operation: &'a str) -> Self {
        Self { runtime, operation, args: Vec::new() }
    }

    /// Gives the argument of this name.
    ///
    /// A tensor may be both an input and an output: it is then read as it was before the job.
    pub fn arg(mut self, name: &'a str, value: impl Into<Argument<'a>>) -> Self {
        self.args.push((name, value.into()));
        self
    }

    /// The shape that a tensor argument must have, given the arguments so far.
    pub fn shape(&self, name: &str) -> Result<Vec<usize>> {
        let operation = self.runtime.operation(self.operation)?;
        let shape = || {
            let scalars = self.scalars(&operation)?;
            self.sizes(&operation, &scalars)?.shape(operation.tensor(name)?.1)
        };
        shape().map_err(|error| error.at(self.operation))
    }

    /// Queues the job behind those that it depends on. Blocks only at the admission limit.
    pub fn submit(&self) -> Result<Job> {
        block_on(self.submit_async())
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Job> {
        let core = &self.runtime.core;
        let kernels = core.index.get(self.operation)?;
        let (problem, tensors, scalars) =
            self.check(&kernels.operation).map_err(|error| error.at(self.operation))?;
        let job = scheduler::Job { route: self.route(problem, &kernels)?, tensors, scalars };

        let outcome = Arc::new(SetOnce::new());
        let waiter = core.driver.admit(Reply::Job(outcome.clone())).await?;
        core.driver.tell([Event::Submit(job, waiter)]);
        Ok(Job { outcome })
    }

    fn check(
        &self,
        operation: &Arc<Operation>,
    ) -> Result<(Problem, SmallVec<[TensorId; 4]>, Scalars)> {
        let scalars = self.scalars(operation)?;
        let sizes = self.sizes(operation, &scalars)?;
        let mut ids = SmallVec::new();
        for arg in operation.tensors() {
            let name = &arg.name;
            let tensor = self
                .tensor(arg)?
                .ok_or_else(|| Error::call(format!("the argument `{name}` is missing")))?;
            let id = (tensor.id_in(self.runtime))
                .ok_or_else(|| Error::call(format!("`{name}` is a tensor of another runtime")))?;
            let mut earlier = operation.tensors().iter().zip(&ids);
            if let Some((other, _)) = earlier
                .find(|&(other, &seen)| seen == id && other.access.writes() && arg.access.writes())
            {
                return Err(Error::call(format!(
                    "the outputs `{}` and `{name}` are the same tensor",
                    other.name
                )));
            }
            ids.push(id);
        }
        let problem = sizes.problem()?;
        drop(sizes);
        Ok((problem, ids, scalars))
    }

    /// Checks every name, and returns the value of each scalar in the signature.
    fn scalars(&self, operation: &Operation) -> Result<Scalars> {
        let tensors = operation.tensors().iter().map(|arg| arg.name.as_str());
        let known = tensors.chain(operation.scalars().iter().map(|arg| arg.name.as_str()));
        for (position, &(name, _)) in self.args.iter().enumerate() {
            if !known.clone().any(|known| known == name) {
                return Err(Error::call(format!(
                    "there is no argument `{name}`{}",
                    suggest(name, known)
                )));
            }
            if self.args[..position].iter().any(|&(earlier, _)| earlier == name) {
                return Err(Error::call(format!("`{name}` is given twice")));
            }
        }
        let scalars = operation.scalars().iter().map(|arg| match self.given(&arg.name) {
            Some(Argument::Tensor(_)) => Err(Error::call(format!(
                "`{}` must be a {} scalar, not a tensor",
                arg.name, arg.dtype
            ))),
            Some(Argument::Scalar(value)) => arg.resolve(Some(value)),
            None => arg.resolve(None),
        });
        scalars.collect()
    }

    /// What the tensors that have been given say of the dimensions.
    fn sizes<'s>(
        &'s self,
        operation: &'s Arc<Operation>,
        scalars: &'s [Value],
    ) -> Result<Sizes<'s>> {
        let mut sizes = Sizes::new(operation, scalars);
        for arg in operation.tensors() {
            if let Some(tensor) = self.tensor(arg)? {
                sizes.fit(arg, tensor.shape())?;
            }
        }
        Ok(sizes)
    }

    fn tensor(&self, arg: &TensorArg) -> Result<Option<&'a Tensor>> {
        let TensorArg { name, dtype, .. } = arg;
        match self.given(name) {
            None => Ok(None),
            Some(&Argument::Tensor(tensor)) if tensor.dtype() == *dtype => Ok(Some(tensor)),
            Some(Argument::Tensor(tensor)) => Err(Error::call(format!(
                "`{name}` holds {}, but must hold {dtype}",
                tensor.dtype()
            ))),
            Some(Argument::Scalar(value)) => {
                Err(Error::call(format!("`{name}` must be a tensor, not the scalar {value}")))
            }
        }
    }

    fn given(&self, name: &str) -> Option<&Argument<'a>> {
        self.args.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    fn route(&self, problem: Problem, kernels: &Implementations) -> Result<Arc<Route>> {
        let core = &self.runtime.core;
        if let Some(route) = core.routes.get(&problem) {
            return Ok(route.clone());
        }
        let route = Route::new(problem.clone(), core.context.first_plan(&problem, kernels)?);
        let route = core.routes.entry(problem.clone()).or_insert(Arc::new(route)).clone();
        // Only the selector removes routes, so it must hear of one whose jobs give no sample.
        let _ = core.driver.selector.send(SelectorMessage::Met(problem));
        Ok(route)
    }
}

/// A submitted job. It runs whether or not this is kept.
#[derive(Debug, Clone)]
pub struct Job {
    outcome: Arc<SetOnce<Result<JobReport>>>,
}

impl Job {
    /// Waits for the job to end. If one that it depended on failed, that error is returned.
    pub fn wait(&self) -> Result<JobReport> {
        block_on(self.wait_async())
    }

    /// [`Self::wait`], without blocking.
    pub async fn wait_async(&self) -> Result<JobReport> {
        self.outcome.wait().await.clone()
    }
}

/// How a job was served.
#[derive(Debug, Clone)]
pub struct JobReport {
    pub(super) selection: Arc<KernelSelection>,
}

impl JobReport {
    /// Which candidate ran and why, as things stood when the job was dispatched.
    pub fn selection(&self) -> &KernelSelection {
        &self.selection
    }
}
