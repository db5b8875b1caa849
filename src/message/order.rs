//! What a device is told to do, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::error::Result;
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, Fingerprint, Scalars};

slotmap::new_key_type! {
    /// A job, or a transfer or other step that the scheduler adds around one.
    pub(crate) struct TaskId;
    pub(crate) struct TensorId;
}

/// A position in the runtime's list of devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct DeviceId(pub usize);

/// A tensor, as a device finds it. A device's own copy holds zeros until it is first written.
#[derive(Clone)]
pub(crate) struct Operand {
    pub id: TensorId,
    pub host: HostBuffer,
}

#[derive(Clone)]
pub(crate) enum Action {
    /// Runs a kernel, with its arguments in the signature's order. No output is also an input.
    Run {
        kernel: Arc<ComputeKernel>,
        tensors: SmallVec<[Operand; 4]>,
        scalars: Scalars,
    },
    Copy {
        from: Operand,
        to: Operand,
    },
    /// Fills a tensor with a word that shows what a kernel leaves unwritten.
    Poison(Operand),
    Upload(Operand),
    Download(Operand),
}

/// A device carries out its orders, and reports them, in the order that it got them.
pub(crate) struct Order {
    pub task: TaskId,
    pub action: Action,
    pub timed: bool,
    /// Whether it is part of a trial or a check, whose failure must not take a job with it.
    pub trial: bool,
}

pub(crate) struct Done {
    pub task: TaskId,
    pub result: Result<()>,
    /// How long the device took, if the order was timed and the clock gave a sane answer.
    pub device_time: Option<Duration>,
    /// What the actor's thread spent besides, on allocating, encoding and staging.
    pub host_time: Duration,
}

pub(crate) enum DeviceMessage {
    Order(Order),
    Free(TensorId),
    /// Compiles beside the queue, so that no order waits for it.
    Compile(Arc<ComputeKernel>, Urgency),
    /// Lets go of a compiled kernel.
    Evict(Fingerprint),
    Stop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// A caller waits for it.
    Now,
    /// It is for a trial.
    Whenever,
}
