//! The plain data that the actors and the scheduler pass to each other.

mod order;
mod plan;
mod selection;
mod trial;

pub use selection::{Candidate, KernelSelection, Reason, Standing};

pub(crate) use order::{
    Action, DeviceId, DeviceMessage, Done, Operand, Order, POISON, TaskId, TensorId,
};
pub(crate) use plan::{Choice, Plan, Route, Sample};
pub(crate) use trial::{Seeded, Step, StepOutcome, Trial, TrialFailure, TrialOutcome};

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::error::Result;
use crate::kernel::{Implementations, KernelFile, Problem};

/// What the registry actor is asked.
pub(crate) enum RegistryMessage {
    Register(KernelFile, oneshot::Sender<Result<()>>),
}

/// What the selector actor is told and asked.
pub(crate) enum SelectorMessage {
    /// An operation has new kernels.
    Kernels(Arc<Implementations>),
    /// A problem has been given a route.
    Met(Problem),
    Sample(Sample),
    Trial(TrialOutcome),
    Explain(Problem, oneshot::Sender<Result<KernelSelection>>),
    /// Save the profile and end.
    Stop,
}
