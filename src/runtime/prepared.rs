//! Jobs that are checked once and submitted many times, alone or as a sequence.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;

use super::graph::Recorder;
use super::staging::Submission;
use super::wait::block_on;
use super::{Argument, Job, JobBuilder, Runtime, Symbol, Tensor};
use crate::error::{Error, Result};
use crate::kernel::{Constraints, Problem, Value};
use crate::message::Priority;

/// A job that was checked once, and can be submitted many times at less cost. It keeps its tensors
/// alive, and each submit is served by the best kernel known at the time.
///
/// Cloning is cheap, and [`set`](Self::set) on a clone does not change the original.
#[derive(Clone)]
pub struct PreparedJob {
    call: Arc<OwnedCall>,
    /// The checked job, shared with the clones that have the same arguments. `None` after `set`.
    resolved: Arc<Mutex<Option<Submission>>>,
}

/// What a [`JobBuilder`] borrows.
#[derive(Clone)]
struct OwnedCall {
    runtime: Runtime,
    operation: String,
    args: Vec<(String, OwnedArgument)>,
    constraints: Option<Constraints>,
    priority: Priority,
}

#[derive(Clone)]
enum OwnedArgument {
    Tensor(Tensor),
    Scalar(Value),
    Symbol(Symbol),
}

impl JobBuilder<'_> {
    /// Checks the call once, for a hot loop or a [`Sequence`] to submit many times.
    pub fn prepare(&self) -> Result<PreparedJob> {
        block_on(self.prepare_async())
    }

    /// [`Self::prepare`], without blocking.
    pub async fn prepare_async(&self) -> Result<PreparedJob> {
        let resolved = match Recorder::of(self.runtime) {
            Some(recorder) => recorder.check(self).map(|()| None)?,
            None => Some(self.merge_and_resolve().await?),
        };
        let resolved = Arc::new(Mutex::new(resolved));
        let args = self.args.iter().map(|(name, value)| ((*name).into(), value.clone().into()));
        let call = OwnedCall {
            runtime: self.runtime.clone(),
            operation: self.operation.into(),
            args: args.collect(),
            constraints: self.constraints.cloned(),
            priority: self.priority,
        };
        Ok(PreparedJob { call: Arc::new(call), resolved })
    }
}

impl PreparedJob {
    /// Changes an argument to another scalar, tensor or view. The call is checked at the next
    /// submit, so several arguments can first be changed to a new shape.
    pub fn set<'a>(&mut self, name: &str, value: impl Into<Argument<'a>>) -> &mut Self {
        let (args, value) = (&mut Arc::make_mut(&mut self.call).args, value.into().into());
        match args.iter_mut().find(|(given, _)| given == name) {
            Some((_, old)) => *old = value,
            None => args.push((name.into(), value)),
        }
        self.resolved = Arc::default();
        self
    }

    /// As [`JobBuilder::submit`].
    pub fn submit(&self) -> Result<Job> {
        if let Some(recorded) = self.record() {
            return recorded;
        }
        self.call.runtime.core.driver.submit(block_on(self.submission())?)
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Job> {
        if let Some(recorded) = self.record() {
            return recorded;
        }
        self.call.runtime.core.driver.submit_async(self.submission().await?).await
    }

    /// As [`JobBuilder::try_submit`].
    pub fn try_submit(&self) -> Result<Option<Job>> {
        if let Some(recorded) = self.record() {
            return recorded.map(Some);
        }
        self.call.runtime.core.driver.try_submit(block_on(self.submission())?)
    }

    /// The problem that its times count for.
    pub(super) async fn tuned_problem(&self) -> Result<Problem> {
        Ok(self.checked().await?.resolved.route().tuned().problem.clone())
    }

    fn record(&self) -> Option<Result<Job>> {
        Recorder::for_jobs(&self.call.runtime)
            .transpose()
            .and_then(|_| self.call.builder().record())
    }

    async fn submission(&self) -> Result<Submission> {
        let tensors = self.call.args.iter().filter_map(|(_, argument)| match argument {
            OwnedArgument::Tensor(tensor) => Some(tensor),
            _ => None,
        });
        let mut submission = self.checked().await?;
        if tensors.clone().any(Tensor::is_guarded) {
            self.call.builder().ask_guards()?;
        }
        submission.usage = self.call.runtime.usage(tensors)?;
        Ok(submission)
    }

    /// The checked job. It is checked again after `set`, or once its route is out of date.
    async fn checked(&self) -> Result<Submission> {
        let cached = self.resolved.lock().clone();
        if let Some(job) = cached
            && !job.resolved.is_retired()
        {
            return Ok(job);
        }
        // Boxed, to keep the future small in the common case above.
        let job = Box::pin(async { self.call.builder().merge_and_resolve().await }).await?;
        Ok(self.resolved.lock().insert(job).clone())
    }
}

impl OwnedCall {
    fn builder(&self) -> JobBuilder<'_> {
        let mut job = self.runtime.job(&self.operation).priority(self.priority);
        job.constraints = self.constraints.as_ref();
        self.args.iter().fold(job, |job, (name, argument)| match argument {
            OwnedArgument::Tensor(tensor) => job.arg(name, tensor),
            OwnedArgument::Scalar(value) => job.arg(name, value.clone()),
            OwnedArgument::Symbol(symbol) => job.arg(name, symbol),
        })
    }
}

impl From<Argument<'_>> for OwnedArgument {
    fn from(argument: Argument<'_>) -> Self {
        match argument {
            Argument::Tensor(tensor) => Self::Tensor(tensor.clone()),
            Argument::Scalar(value) => Self::Scalar(value),
            Argument::Symbol(symbol) => Self::Symbol(symbol),
        }
    }
}

impl fmt::Debug for PreparedJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PreparedJob").field(&self.call.operation).finish()
    }
}

/// Prepared jobs that are submitted together, in order, and count as one towards the admission
/// limit. It dereferences to a slice, so `sequence[2].set("a", 0.5)` changes the third job.
#[derive(Debug, Default)]
pub struct Sequence(Vec<PreparedJob>);

impl Sequence {
    /// An empty sequence.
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
        if let Some(recorder) = Recorder::for_jobs(&first.call.runtime)? {
            return self.record(&recorder);
        }
        let (jobs, driver) =
            (block_on(self.resolve(&first.call.runtime))?, &first.call.runtime.core.driver);
        Ok(driver.submit_all(driver.admission.admit()?, jobs))
    }

    /// [`Self::submit`], without blocking.
    pub async fn submit_async(&self) -> Result<Vec<Job>> {
        let Some(first) = self.0.first() else { return Ok(Vec::new()) };
        if let Some(recorder) = Recorder::for_jobs(&first.call.runtime)? {
            return self.record(&recorder);
        }
        let (jobs, driver) =
            (self.resolve(&first.call.runtime).await?, &first.call.runtime.core.driver);
        Ok(driver.submit_all(driver.admission.admit_async().await?, jobs))
    }

    /// [`Self::submit`], but at the admission limit it submits nothing and returns `None`.
    pub fn try_submit(&self) -> Result<Option<Vec<Job>>> {
        let Some(first) = self.0.first() else { return Ok(Some(Vec::new())) };
        if let Some(recorder) = Recorder::for_jobs(&first.call.runtime)? {
            return self.record(&recorder).map(Some);
        }
        let (jobs, driver) =
            (block_on(self.resolve(&first.call.runtime))?, &first.call.runtime.core.driver);
        Ok(driver.admission.try_admit()?.map(|place| driver.submit_all(place, jobs)))
    }

    fn record(&self, recorder: &Recorder) -> Result<Vec<Job>> {
        for (index, job) in self.0.iter().enumerate() {
            let checked = recorder.check(&job.call.builder());
            checked.map_err(|error| error.at(format!("job {index} of the sequence")))?;
        }
        self.0.iter().filter_map(PreparedJob::record).collect()
    }

    async fn resolve(&self, runtime: &Runtime) -> Result<Vec<Submission>> {
        let mut jobs = Vec::with_capacity(self.len());
        for (index, job) in self.0.iter().enumerate() {
            let resolved = if Arc::ptr_eq(&job.call.runtime.core, &runtime.core) {
                job.submission().await
            } else {
                Err(Error::call("it is of another runtime than the first"))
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
