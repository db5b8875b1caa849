//! The plain data that the actors and the scheduler pass to each other.

mod order;
mod sample;
mod selection;
mod statistics;
mod telemetry;
mod trial;

pub use order::Priority;
pub use selection::{Candidate, KernelSelection, Reason, Standing, UNFUSED};
pub use statistics::{ChoiceCount, Statistics};

pub use order::{
    Action, CompilePriority, DeviceId, DeviceLoss, DeviceMessage, Done, LONG_ORDER, Operand, Order,
    Part, ReplayOrders, ReplayReport, TaskId, TensorId, footprint,
};
pub use sample::Sample;
pub use selection::{each_in_seconds, optional_seconds};
pub use telemetry::{Activity, DeviceStats, Drift, Span, Traffic};
pub use trial::{
    ComparisonSpec, KernelOnDevice, ProofScope, Step, StepOutcome, Trial, TrialFunding,
    TrialOutcome, TrialPurpose,
};
