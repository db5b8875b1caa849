//! The plain data that the actors and the scheduler pass to each other.

mod ledger;
mod order;
mod plan;
mod reading;
mod selection;
mod statistics;
mod trial;

pub use ledger::Quarantine;
pub use order::Priority;
pub use selection::{Candidate, KernelSelection, Reason, Standing};
pub use statistics::{ChoiceCount, Statistics};

pub(crate) use ledger::{Evidence, Ledger};
pub(crate) use order::{
    Action, DeviceId, DeviceMessage, Done, LONG, Loss, Operand, Order, Part, TaskId, TensorId,
    Urgency, footprint,
};
pub(crate) use plan::{Choice, Chosen, Roaming, Route, Routes, Sample};
pub(crate) use reading::{Activity, Drift, Reading, Span, Traffic};
pub(crate) use selection::{each_in_seconds, optional_seconds};
pub(crate) use trial::{
    Brief, Purpose, Runner, Scope, Sponsor, Step, StepOutcome, Trial, TrialOutcome,
};

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::kernel::{
    ComputeKernel, Implementations, KernelDescriptor, KernelFile, KernelId, Problem,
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
    /// A problem has been given a route.
    Met(Problem),
    Sample(Sample),
    Trial(Box<TrialOutcome>),
    /// A proof that a caller waited for has found its candidate wrong, in this way.
    Refuted(Box<Brief>, String),
    /// This was running when its device stopped answering.
    Hung(DeviceId, Arc<ComputeKernel>, Error),
    Explain(Problem, oneshot::Sender<Result<KernelSelection>>),
    /// A caller has begun to tune a problem, or has ended.
    Tuning(Problem, bool),
    Statistics(oneshot::Sender<Result<Statistics>>),
    Save(oneshot::Sender<Result<()>>),
    /// Answer after this long. A caller's executor may have no timer.
    Wake(Duration, oneshot::Sender<Result<()>>),
    #[cfg(test)]
    Panic,
    /// Save the profile and end.
    Stop,
}
