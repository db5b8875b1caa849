//! What a device is told to do, and what it answers.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::{SmallVec, smallvec};

use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, Fingerprint, Scalars, padded};

slotmap::new_key_type! {
    /// A job, or a transfer or other step that the scheduler adds around one.
    pub(crate) struct TaskId;
    pub(crate) struct TensorId;
}

/// A position in the runtime's list of devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct DeviceId(pub usize);

/// How soon a job should run, among those that are free to. Results are the same at any.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Background work.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Ahead of the default.
    High,
    /// Ahead of everything.
    Critical,
}

/// Some of a tensor's bytes: all of them, or a view's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Part {
    pub tensor: TensorId,
    pub start: usize,
    pub len: usize,
}

impl Part {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// A GPU copies only those without a shader.
    pub fn is_whole_words(&self) -> bool {
        self.start.is_multiple_of(4) && self.len.is_multiple_of(4)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.tensor == other.tensor
            && self.start.max(other.start) < self.range().end.min(other.range().end)
    }
}

/// The size of the buffer that holds this many bytes on a GPU. Small ones come in eight sizes to
/// each doubling, so that a pool can reuse them for lengths that vary.
pub(crate) fn footprint(len: usize) -> u64 {
    const EXACT_FROM: usize = 64 << 20;

    let step = if len < EXACT_FROM { (len.next_power_of_two() / 16).max(1) } else { 1 };
    padded(len.next_multiple_of(step)) as u64
}

/// A part, as a device finds it. A device's own copy holds zeros until it is first written.
#[derive(Clone)]
pub(crate) struct Operand {
    pub part: Part,
    /// The host's copy of the whole tensor.
    pub host: HostBuffer,
}

impl Operand {
    pub fn is_whole(&self) -> bool {
        self.part.len == self.host.len()
    }
}

#[derive(Clone)]
pub(crate) enum Action {
    /// Runs a kernel, with its arguments in the signature's order. Outputs do not overlap each
    /// other, and an input that overlaps one is read as it was before.
    Run {
        kernel: Arc<ComputeKernel>,
        tensors: SmallVec<[Operand; 4]>,
        scalars: Scalars,
    },
    /// Copies a part to the whole of another tensor.
    Copy {
        from: Operand,
        to: Operand,
    },
    /// Fills a tensor with a word that shows what a kernel leaves unwritten.
    Poison(Operand),
    Upload {
        from: HostBuffer,
        to: Operand,
    },
    Download {
        from: Operand,
        to: HostBuffer,
    },
    /// Keeps the place of a job that will not run.
    Skip,
}

impl Action {
    pub fn kernel(&self) -> Option<&Arc<ComputeKernel>> {
        if let Self::Run { kernel, .. } = self { Some(kernel) } else { None }
    }

    /// Each tensor that it touches on its device, and whether it writes that.
    pub fn accesses(&self) -> SmallVec<[(TensorId, bool); 4]> {
        match self {
            Self::Run { kernel, tensors, .. } => {
                let args = kernel.problem().operation().tensors().iter().zip(tensors);
                args.map(|(arg, operand)| (operand.part.tensor, arg.access.writes())).collect()
            }
            Self::Copy { from, to } => smallvec![(from.part.tensor, false), (to.part.tensor, true)],
            Self::Poison(to) | Self::Upload { to, .. } => smallvec![(to.part.tensor, true)],
            Self::Download { from, .. } => smallvec![(from.part.tensor, false)],
            Self::Skip => SmallVec::new(),
        }
    }
}

/// Beside an order that takes this long, a submit and a report of its own cost next to nothing.
pub(crate) const LONG: Duration = Duration::from_millis(1);

/// A device reports its orders in the order that it got them, with the effects of running them so.
pub(crate) struct Order {
    pub task: TaskId,
    pub action: Action,
    pub timed: bool,
    /// How long it has been seen to take.
    pub expected: Option<Duration>,
    /// Whether it is part of a trial or a check, whose failure must not take a job with it.
    pub trial: bool,
}

impl Order {
    /// Whether, when memory runs out, room is made and it is given again. A trial is worth no
    /// eviction, and an eviction is itself a download.
    pub fn may_be_refused(&self) -> bool {
        !self.trial && !matches!(self.action, Action::Download { .. })
    }
}

pub(crate) struct Done {
    pub task: TaskId,
    pub result: Result<()>,
    /// How long the device took, if the order was timed and the clock gave a sane answer.
    pub device_time: Option<Duration>,
    /// What the actor's thread spent besides, on allocating, encoding and staging.
    pub host_time: Duration,
    /// When a timed order began, on a device that goes by the host's clock.
    pub started: Option<Instant>,
}

impl Done {
    pub fn untimed(task: TaskId, result: Result<()>) -> Self {
        Self { task, result, device_time: None, host_time: Duration::ZERO, started: None }
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly all are orders, and a box would cost each")]
pub(crate) enum DeviceMessage {
    Order(Order),
    Free(TensorId),
    /// Compiles beside the queue, so that no order waits for it.
    Compile(Arc<ComputeKernel>, Urgency),
    /// Lets go of a compiled kernel.
    Evict(Fingerprint),
    /// This is the candidate of the trial whose orders follow. With none, that trial has ended.
    OnTrial(Option<Arc<ComputeKernel>>),
    /// Ends the dropping of orders that follows one for which memory ran out.
    Resume,
}

/// Why a device's actor is given up.
pub(crate) struct Loss {
    pub error: Error,
    /// Whether it stopped answering, and did not fail.
    pub is_hang: bool,
    /// If it is known, how many of the orders that this actor was given can have begun.
    pub begun: Option<u64>,
    /// If it is known, those of them that are still running.
    pub running: Vec<TaskId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// A caller waits for it.
    Now,
    /// It is for a trial.
    Whenever,
    /// For the trials of a caller that tunes, several at once.
    Tuning,
}
