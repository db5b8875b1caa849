//! Jobs on generated data, to warm a problem up or to measure it.

use super::{JobBuilder, Runtime, Tensor};
use crate::error::{Error, Result, suggest};
use crate::kernel::data::Seeded;
use crate::kernel::{Problem, Scalars, Value};

/// Arguments for a problem, like a proof's ordinary ones: signed, with no symmetry, and as any
/// `range` and `data` in the signature say.
#[derive(Debug, Clone)]
pub struct SeededJob {
    runtime: Runtime,
    problem: Problem,
    tensors: Vec<Tensor>,
    scalars: Scalars,
}

impl Runtime {
    /// Makes arguments for a problem. One seed always gives the same.
    pub fn seeded_job(&self, problem: &Problem, seed: u64) -> Result<SeededJob> {
        let (mut random, threads) =
            (fastrand::Rng::with_seed(seed), self.core.context.tuning_threads);
        SeededJob::new(self, problem, Seeded::ordinary(problem, &mut random, threads)?)
    }
}

impl SeededJob {
    fn new(runtime: &Runtime, problem: &Problem, data: Seeded) -> Result<Self> {
        let tensors = problem.arguments().zip(data.tensors);
        let tensors = tensors
            .map(|((arg, _), host)| runtime.adopt(host, &problem.shape(arg)?, problem.dtype(arg)));
        Ok(Self {
            runtime: runtime.clone(),
            problem: problem.clone(),
            tensors: tensors.collect::<Result<_>>()?,
            scalars: data.scalars,
        })
    }

    /// Gives a scalar this value. One that is a mode or a size must keep the problem's.
    pub fn scalar(mut self, name: &str, value: impl Into<Value>) -> Result<Self> {
        let names = || self.problem.operation().scalars().iter().map(|arg| arg.name.as_str());
        let position = names().position(|known| known == name).ok_or_else(|| {
            Error::call(format!("there is no scalar `{name}`{}", suggest(name, names())))
        })?;
        self.scalars[position] = value.into();
        Ok(self)
    }

    /// A job with these arguments, to submit any number of times.
    pub fn job(&self) -> JobBuilder<'_> {
        let operation = self.problem.operation();
        let is_scalar = |name: &str| operation.scalars().iter().any(|arg| arg.name == name);
        let scalars = operation.scalars().iter().map(|arg| arg.name.as_str()).zip(&self.scalars);
        let values = self.problem.values().filter(|(name, _)| !is_scalar(name)).chain(scalars);
        let job = values.fold(self.runtime.job(operation.name()), |job, (name, value)| {
            job.arg(name, value.clone())
        });
        let tensors =
            operation.tensors().iter().zip(&self.tensors).filter(|(arg, _)| self.problem.has(arg));
        let job = self.problem.constraints().into_iter().fold(job, JobBuilder::constrain);
        tensors.fold(job, |job, (arg, tensor)| job.arg(&arg.name, tensor))
    }

    /// The tensor argument of this name. One that the problem leaves out is empty.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let (position, _) = self.problem.operation().tensor(name).map_err(Error::call)?;
        Ok(&self.tensors[position])
    }
}
