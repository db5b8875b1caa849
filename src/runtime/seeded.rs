//! Jobs on generated data, to warm a problem up or to measure it.

use super::call::JobBuilder;
use super::handle::Runtime;
use super::tensor::Tensor;
use crate::data::{DataSpec, JobData};
use crate::error::{Error, Result, suggest};
use crate::kernel::{Problem, Scalars, Value};

/// Generated arguments for a problem, like the ordinary data of a proof. Values are signed, have no
/// symmetry, and follow any `range` and `data` in the signature.
#[derive(Debug, Clone)]
pub struct SeededJob {
    runtime: Runtime,
    problem: Problem,
    tensors: Vec<Tensor>,
    scalars: Scalars,
}

impl Runtime {
    /// Generates arguments for a problem. The same seed always gives the same values.
    pub fn seeded_job(&self, problem: &Problem, seed: u64) -> Result<SeededJob> {
        let data =
            JobData::new(problem, DataSpec::ORDINARY, None, seed, &*self.core.context.executor)?;
        SeededJob::new(self, problem, data)
    }
}

impl SeededJob {
    fn new(runtime: &Runtime, problem: &Problem, data: JobData) -> Result<Self> {
        let tensors = problem.arguments().zip(data.tensors);
        let tensors = tensors.map(|((arg, _), host)| {
            runtime.tensor_from_host(host, &problem.shape(arg)?, problem.dtype(arg))
        });
        Ok(Self {
            runtime: runtime.clone(),
            problem: problem.clone(),
            tensors: tensors.collect::<Result<_>>()?,
            scalars: data.scalars,
        })
    }

    /// Sets a scalar. A scalar that is a mode or a size must keep the value that it has in the
    /// problem.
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

    /// The tensor argument of this name. It is empty if the problem leaves the argument out.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let (position, _) = self.problem.operation().tensor(name).map_err(Error::call)?;
        Ok(&self.tensors[position])
    }
}
