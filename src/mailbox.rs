//! What the registry and selector actors receive. Each request carries a channel for its reply.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::kernel::{
    ComputeKernel, Implementations, KernelDescriptor, KernelFile, KernelId, Problem,
};
use crate::message::{
    ComparisonSpec, DeviceId, KernelSelection, Sample, Statistics, Trial, TrialOutcome,
};

/// What the registry actor is asked.
pub(crate) enum RegistryMessage {
    Register(KernelFile, oneshot::Sender<Result<Vec<KernelDescriptor>>>),
    Replace(KernelFile, oneshot::Sender<Result<Vec<KernelDescriptor>>>),
    Remove(KernelId, oneshot::Sender<Result<KernelDescriptor>>),
    Stop,
}

/// What the selector actor is told and asked.
pub(crate) enum SelectorMessage {
    /// These are an operation's kernels from now on. With none, the operation is gone. The reply
    /// comes once every route is up to date.
    Kernels(Arc<Implementations>, oneshot::Sender<()>),
    /// A call has named a standby device. The reply comes once every route is up to date.
    Activate(DeviceId, oneshot::Sender<Result<()>>),
    /// A problem has been given a route. If that was allowed a prediction, this is how long it took.
    NewProblem(Problem, Option<Duration>),
    /// A compile for a trial has taken this long, and the budget pays for it.
    Compiled(Duration),
    Sample(Sample),
    Trial(Box<TrialOutcome>),
    /// The application has run a trial or a stage. The reply is the next stage, if there is one.
    ExternalTrial(Box<TrialOutcome>, oneshot::Sender<Trial>),
    /// A proof that a caller waited for has found its candidate wrong, in this way.
    Refuted(Box<ComparisonSpec>, String),
    /// This was running when its device stopped answering, or the application has rejected it.
    Reject(DeviceId, Arc<ComputeKernel>, Error),
    Explain(Problem, oneshot::Sender<Result<KernelSelection>>),
    /// A caller has begun to tune a problem, or has ended.
    Tuning(Problem, bool),
    /// The reply comes once none of this problem's trials is under way.
    AwaitTrial(Problem, oneshot::Sender<Result<()>>),
    Statistics(oneshot::Sender<Result<Statistics>>),
    Save(oneshot::Sender<Result<()>>),
    /// Take in what other processes have saved.
    Refresh(oneshot::Sender<Result<()>>),
    /// Answer after this long. A caller's executor may have no timer.
    Wake(Duration, oneshot::Sender<Result<()>>),
    #[cfg(test)]
    Panic,
    /// Save the profile and end.
    Stop,
}
