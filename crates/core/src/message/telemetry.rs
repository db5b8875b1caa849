//! What the scheduler and the devices report to the telemetry.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{DeviceId, TensorId};
use crate::error::Error;
use crate::kernel::ComputeKernel;

/// A device's current state, and its totals since the runtime started.
#[derive(Clone, Default)]
pub struct DeviceStats {
    /// The cause, if the device is lost.
    pub lost: Option<Error>,
    pub losses: u64,
    pub busy: Duration,
    /// How many orders it has reported.
    pub reported: u64,
    /// The predicted time of the orders that it has not reported, if there are any.
    pub owed: Option<Duration>,
    /// How many tasks are placed on it.
    pub queued: usize,
    /// The predicted time of those tasks.
    pub backlog: Duration,
    pub bytes: u64,
    pub memory_limit: Option<u64>,
    pub pooled_bytes: u64,
    pub evictions: u64,
    /// Transfers to the device, then transfers from it.
    pub traffic: [Traffic; 2],
    pub cache_hits: u64,
    pub cache_evictions: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub copies: u64,
    pub bytes: u64,
}

/// What has changed speed: a whole device, or one candidate.
#[derive(Clone, Copy, PartialEq)]
pub enum Drift {
    Device,
    Candidate,
}

/// One thing that a device did, for a trace.
#[derive(Clone)]
pub struct Span {
    /// A sequence number. Spans that share a tensor took place in this order.
    pub turn: u64,
    pub device: DeviceId,
    pub activity: Activity,
    /// `None` unless the host's clock timed it.
    pub started: Option<Instant>,
    pub time: Duration,
    pub reads: Copies,
    pub writes: Copies,
    pub error: Option<Error>,
}

/// Copies of tensors. Each is on a GPU, or on the host if its device is `None`.
pub(crate) type Copies = SmallVec<[(TensorId, Option<DeviceId>); 3]>;

#[derive(Clone)]
pub enum Activity {
    /// With the job's id, and what it saved if it is a fused group.
    Job(Arc<ComputeKernel>, u64, Option<Duration>),
    Trial(Arc<ComputeKernel>),
    /// A copy or a fill for a trial.
    Scratch,
    Upload(usize),
    Download(usize),
    Compile(Arc<ComputeKernel>),
}
