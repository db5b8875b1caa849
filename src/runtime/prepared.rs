//! Jobs that are checked once and submitted many times, alone or as a sequence.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::wait::block_on;
use super::{Argument, Job, JobBuilder, Runtime, Tensor};
use crate::error::{Error, Result};
use crate::kernel::{Constraints, Value};
use crate::message::Priority;
use crate::scheduler;

/// A call that is submitted with no check and no look-up. It keeps its tensors alive, and each
/// submit is served by the best kernel known at the time.
pub struct PreparedJob {
    runtime: Runtime,
    operation: String,
    args: Vec<(String, Kept)>,
    constraints: Option<Constraints>,
    priority: Priority,
    /// Gone once an argument has changed.
    resolved: Mutex<Option<Arc<scheduler::Job>>>,
}

enum Kept {
    Tensor(Tensor),
    Scalar(Value),
}

impl PreparedJob {
    pub(super) fn new(call: &JobBuilder<'_>, resolved: Arc<scheduler::Job>) -> Self {
        Self {
            runtime: call.runtime.clone(),
            operation: call.operation.into(),
            args: call
                .args
                .iter()
                .map(|(name, value)| ((*name).into(), value.clone().into()))
                .collect(),
            constraints: call.constraints.cloned(),
            priority: call.priority,
            resolved: Mutex::new(Some(resolved)),
        }
    }

    /// Gives an argument another scalar, tensor or view. The next submit checks the call again, so
    /// several can change to a new shape first.
    pub fn set<'a>(&mut self, name: &str, value: impl Into<Argument<'a>>) -> &mut Self {
        match self.args.iter_mut().find(|(own, _)| own == name) {
            Some((_, kept)) => *kept = value.into().into(),
            None => self.args.push((name.into(), value.into().into())),
        }
        *self.resolved.get_mut() = None;
        self
    }

    /// As [`JobBuilder::submit`].
    pub fn submit(&self) -> Result<Job> {
        self.runtime.core.driver.submit(block_on(self.resolve())?)
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Job> {
        self.runtime.core.driver.submit_async(self.resolve().await?).await
    }

    /// As [`JobBuilder::try_submit`].
    pub fn try_submit(&self) -> Result<Option<Job>> {
        self.runtime.core.driver.try_submit(block_on(self.resolve())?)
    }

    async fn resolve(&self) -> Result<Arc<scheduler::Job>> {
        let known = self.resolved.lock().clone();
        if let Some(job) = known.filter(|job| !job.route.is_retired.load(Ordering::Relaxed)) {
            return Ok(job);
        }
        let job = Box::pin(async { self.call().resolve().await }).await?;
        Ok(self.resolved.lock().insert(job).clone())
    }

    fn call(&self) -> JobBuilder<'_> {
        let call = self.runtime.job(&self.operation).priority(self.priority);
        let call = self.constraints.iter().fold(call, JobBuilder::constrain);
        self.args.iter().fold(call, |call, (name, kept)| match kept {
            Kept::Tensor(tensor) => call.arg(name, tensor),
            Kept::Scalar(value) => call.arg(name, value.clone()),
        })
    }
}

impl From<Argument<'_>> for Kept {
    fn from(argument: Argument<'_>) -> Self {
        match argument {
            Argument::Tensor(tensor) => Self::Tensor(tensor.clone()),
            Argument::Scalar(value) => Self::Scalar(value),
        }
    }
}

impl fmt::Debug for PreparedJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PreparedJob").field(&self.operation).finish()
    }
}

/// Prepared jobs that are submitted together, in order, and take one place under the admission
/// limit. It is a slice of them, so `sequence[2].set("a", 0.5)` changes the third.
#[derive(Debug, Default)]
pub struct Sequence(Vec<PreparedJob>);

impl Sequence {
    /// One with no jobs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a job at the end.
    pub fn push(&mut self, job: PreparedJob) {
        self.0.push(job);
    }

    /// Submits every job, or none if one has a mistake. Blocks only at the admission limit.
    pub fn submit(&self) -> Result<Vec<Job>> {
        let Some(first) = self.0.first() else { return Ok(Vec::new()) };
        let (jobs, driver) = (block_on(self.resolve(&first.runtime))?, &first.runtime.core.driver);
        Ok(driver.submit_all(driver.admission.admit()?, jobs))
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Vec<Job>> {
        let Some(first) = self.0.first() else { return Ok(Vec::new()) };
        let (jobs, driver) = (self.resolve(&first.runtime).await?, &first.runtime.core.driver);
        Ok(driver.submit_all(driver.admission.admit_async().await?, jobs))
    }

    /// [`Self::submit`], which gives `None` and submits nothing at the admission limit.
    pub fn try_submit(&self) -> Result<Option<Vec<Job>>> {
        let Some(first) = self.0.first() else { return Ok(Some(Vec::new())) };
        let (jobs, driver) = (block_on(self.resolve(&first.runtime))?, &first.runtime.core.driver);
        Ok(driver.admission.try_admit()?.map(|place| driver.submit_all(place, jobs)))
    }

    async fn resolve(&self, runtime: &Runtime) -> Result<Vec<Arc<scheduler::Job>>> {
        let mut jobs = Vec::with_capacity(self.len());
        for (index, job) in self.0.iter().enumerate() {
            let resolved = match Arc::ptr_eq(&job.runtime.core, &runtime.core) {
                true => job.resolve().await,
                false => Err(Error::call("it is of another runtime than the first")),
            };
            jobs.push(resolved.map_err(|error| error.at(format!("job {index} of the sequence")))?);
        }
        Ok(jobs)
    }
}

impl FromIterator<PreparedJob> for Sequence {
    fn from_iter<I: IntoIterator<Item = PreparedJob>>(jobs: I) -> Self {
        Self(jobs.into_iter().collect())
    }
}

impl Deref for Sequence {
    type Target = [PreparedJob];

    fn deref(&self) -> &[PreparedJob] {
        &self.0
    }
}

impl DerefMut for Sequence {
    fn deref_mut(&mut self) -> &mut [PreparedJob] {
        &mut self.0
    }
}
