//! The plain data that the actors and the scheduler pass to each other.

mod order;
mod plan;
mod selection;
mod trial;

pub use selection::{Candidate, KernelSelection, Reason, Standing};

pub(crate) use order::{
    Action, DeviceId, DeviceMessage, Done, Operand, Order, TaskId, TensorId, Urgency,
};
pub(crate) use plan::{Choice, Plan, Route, Sample};
pub(crate) use trial::{Step, StepOutcome, Trial, TrialFailure, TrialOutcome};

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::error::Result;
use crate::kernel::{Implementations, KernelDescriptor, KernelFile, KernelId, Problem};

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
    Trial(TrialOutcome),
    Explain(Problem, oneshot::Sender<Result<KernelSelection>>),
    /// Save the profile and end.
    Stop,
}
