//! Making a job's outputs from its operation's signature.

use std::sync::Arc;

use super::call::Tensors;
use super::graph::Recorder;
use super::staging::{Resolved, Submission};
use super::wait::block_on;
use super::{Argument, Job, JobBuilder, Tensor};
use crate::error::{Error, Result, suggest};
use crate::kernel::{Call, DType, Operation, TensorArg};

/// Each tensor that a job writes, with its name.
type Written = Vec<(String, Tensor)>;

/// The tensors that a job writes, from [`JobBuilder::call`], or that a graph returns. Reading one waits for the job.
#[derive(Debug, Clone)]
pub struct Outputs {
    job: Job,
    tensors: Vec<(String, Tensor)>,
}

impl Outputs {
    pub(super) fn new(job: Job, tensors: Vec<(String, Tensor)>) -> Self {
        Self { job, tensors }
    }

    /// The output of this name.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.iter().find(|(output, _)| *output == name) {
            Some((_, tensor)) => Ok(tensor.clone()),
            None => {
                let hint = suggest(name, self.iter().map(|(output, _)| output));
                Err(Error::call(format!("there is no output `{name}`{hint}")))
            }
        }
    }

    /// Every output with its name, in the signature's order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The job that writes them.
    pub fn job(&self) -> &Job {
        &self.job
    }
}

impl<'a> JobBuilder<'a> {
    /// Makes the outputs that were not given, submits the job, and returns all that it writes.
    ///
    /// `rt.job("relu").arg("x", &x).call()?.tensor("out")?` is a new tensor, ready to be read or
    /// passed to the next job. Its shape and type follow from the other arguments, and each call
    /// makes a fresh one. An output that was given is written in place, and is returned too.
    ///
    /// A tensor that the job both reads and writes must be given. An optional output is left out
    /// unless it is given, for example from [`Self::output`].
    ///
    /// Like [`Self::submit`], it does not wait for the job, and blocks only at the admission limit.
    pub fn call(&self) -> Result<Outputs> {
        if let Some(recorder) = Recorder::for_jobs(self.runtime)? {
            return self.record_call(&recorder);
        }
        let (submission, tensors) = block_on(self.submission_with_outputs())?;
        Ok(Outputs { job: self.runtime.core.driver.submit(submission)?, tensors })
    }

    /// [`Self::call`], without blocking.
    pub async fn call_async(&self) -> Result<Outputs> {
        if let Some(recorder) = Recorder::for_jobs(self.runtime)? {
            return self.record_call(&recorder);
        }
        let (submission, tensors) = self.submission_with_outputs().await?;
        Ok(Outputs { job: self.runtime.core.driver.submit_async(submission).await?, tensors })
    }

    /// A new tensor of zeros, of the shape and type that an argument must have, given the others.
    pub fn output(&self, name: &str) -> Result<Tensor> {
        let Some(recorder) = Recorder::of(self.runtime) else { return self.new_output(name) };
        let mut made =
            recorder.outputs(self, |job| Ok(vec![(name.into(), job.new_output(name)?)]))?;
        Ok(made.remove(0).1)
    }

    pub(super) fn new_output(&self, name: &str) -> Result<Tensor> {
        let operation = self.runtime.operation(self.operation)?;
        let expected = || {
            let inputs = self.broadcast_inputs(&operation)?;
            self.replacing(&inputs).bind(&operation)?.0.expected(operation.tensor(name)?.1)
        };
        let (shape, dtype) = expected().map_err(|error| error.at(self.operation))?;
        self.zeros(&shape, dtype)
    }

    fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let new = self.runtime.zeros_of(shape, dtype)?;
        Tensor::pass_on_origin(self.tensors().filter(|it| it.is_in(self.runtime)), [&new]);
        Ok(new)
    }

    /// New outputs fit the signature as the other arguments have bound it. So the usual call, whose
    /// tensors need no views or copies, is bound only once.
    async fn submission_with_outputs(&self) -> Result<(Submission, Written)> {
        let kernels = self.runtime.core.index.get(self.operation)?;
        let (operation, located) = (&kernels.operation, |error: Error| error.at(self.operation));
        self.require(operation, is_needed).map_err(located)?;
        if self.tensors().all(Tensor::is_contiguous)
            && !self.has_aliases()
            && let Ok((call, given)) = self.bind(operation)
        {
            let written = self.written(operation, &call, &given).map_err(located)?;
            let all = operation.tensors().iter().zip(&given).map(|(arg, &given)| {
                given.or_else(|| written.iter().find(|it| it.0 == arg.name).map(|it| &it.1))
            });
            let checked = self.validate_bound(operation, &call, all.collect()).map_err(located)?;
            let route = self.find_route(&checked.problem, &checked.scalars, &kernels).await?;
            let resolved = Resolved::Single(self.job_spec(route, &checked).into());
            drop(checked);
            self.ask_guards()?;
            let usage = self.runtime.usage(self.tensors())?;
            return Ok((Submission { usage, ..resolved.into() }, written));
        }
        let written = self.given_or_new_outputs()?;
        let submission = Box::pin(self.with_outputs(&written).submission()).await?;
        Ok((submission, written))
    }

    fn record_call(&self, recorder: &Arc<Recorder>) -> Result<Outputs> {
        let mut names = Vec::new();
        let new = recorder.outputs(self, |job| {
            let all = job.given_or_new_outputs()?;
            names.extend(all.iter().map(|(name, _)| name.clone()));
            Ok(all.into_iter().filter(|(name, _)| !job.has_arg(name)).collect())
        })?;
        let job = self.with_outputs(&new);
        let tensor = |name: String| match job.args.iter().find(|(own, _)| *own == name)? {
            (_, Argument::Tensor(tensor)) => Some((name, (*tensor).clone())),
            _ => None,
        };
        let tensors = names.into_iter().filter_map(tensor).collect();
        Ok(Outputs { job: job.submit()?, tensors })
    }

    fn given_or_new_outputs(&self) -> Result<Written> {
        let operation = self.runtime.operation(self.operation)?;
        let located = |error: Error| error.at(self.operation);
        self.require(&operation, is_needed).map_err(located)?;
        let inputs;
        let (call, given) = match self.bind(&operation) {
            Ok(bound) => bound,
            Err(_) => {
                inputs = self.broadcast_inputs(&operation).map_err(located)?;
                self.replacing(&inputs).bind(&operation).map_err(located)?
            }
        };
        self.written(&operation, &call, &given).map_err(located)
    }

    /// Each tensor that the job will write: the one that was given, or else a new one.
    fn written(&self, operation: &Operation, call: &Call, given: &Tensors) -> Result<Written> {
        let mut written = Vec::new();
        for (arg, &given) in operation.tensors().iter().zip(given) {
            let tensor = match given {
                _ if !arg.access.writes() => continue,
                Some(tensor) => tensor.clone(),
                None if arg.is_optional() => continue,
                None => {
                    let (shape, dtype) = call.expected(arg)?;
                    self.zeros(&shape, dtype)?
                }
            };
            written.push((arg.name.clone(), tensor));
        }
        Ok(written)
    }

    /// A copy of this builder that also has those of `outputs` that it lacked.
    fn with_outputs(&self, outputs: &'a [(String, Tensor)]) -> Self {
        let new = outputs.iter().filter(|(name, _)| !self.has_arg(name));
        new.fold(self.clone(), |job, (name, tensor)| job.arg(name, tensor))
    }
}

/// Whether a call must be given this tensor, since it cannot make it.
fn is_needed(arg: &TensorArg) -> bool {
    arg.access.reads() && !arg.is_optional()
}
