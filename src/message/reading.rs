//! What the scheduler and the devices tell the telemetry.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::{DeviceId, TensorId};
use crate::error::Error;
use crate::kernel::ComputeKernel;

/// How a device stands now, with its totals since the runtime started.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    /// Why it takes no work.
    pub lost: Option<Error>,
    pub losses: u64,
    pub busy: Duration,
    /// The orders that it has reported, and the predicted time of any that it has not.
    pub reported: u64,
    pub owed: Option<Duration>,
    /// The tasks that are placed on it, and their predicted time.
    pub queued: usize,
    pub backlog: Duration,
    pub bytes: u64,
    pub memory_limit: Option<u64>,
    pub pooled_bytes: u64,
    pub evictions: u64,
    /// To it, and from it.
    pub traffic: [Traffic; 2],
    pub cache_hits: u64,
    pub cache_evictions: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub copies: u64,
    pub bytes: u64,
}

/// Whose speed has changed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Drift {
    Device,
    Candidate,
}

/// One thing that a device did, for a trace.
#[derive(Clone)]
pub(crate) struct Span {
    /// Spans that share a tensor took place in this order.
    pub turn: u64,
    pub device: DeviceId,
    pub activity: Activity,
    /// Known only where the host's clock timed it.
    pub started: Option<Instant>,
    pub time: Duration,
    pub reads: Copies,
    pub writes: Copies,
    pub error: Option<Error>,
}

/// Tensors, each on a GPU or with none on the host.
pub(crate) type Copies = SmallVec<[(TensorId, Option<DeviceId>); 3]>;

#[derive(Clone)]
pub(crate) enum Activity {
    /// With the job's id.
    Job(Arc<ComputeKernel>, u64),
    Trial(Arc<ComputeKernel>),
    /// A copy or a fill for a trial.
    Scratch,
    Upload(usize),
    Download(usize),
    Compile(Arc<ComputeKernel>),
}
