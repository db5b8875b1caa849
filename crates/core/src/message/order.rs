//! What a device is told to do, and what it answers.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::{SmallVec, smallvec};

use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, Fingerprint, Scalars};
use crate::shared::{Handover, LauncherSlot, Shared};

slotmap::new_key_type! {
    /// A job, or a transfer or other step that the scheduler adds around one.
    pub struct TaskId;
    pub struct TensorId;
}

/// A position in the runtime's list of devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeviceId(pub usize);

/// How soon a job should run, among the jobs that are ready. It never affects results.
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
pub struct Part {
    pub tensor: TensorId,
    pub start: usize,
    pub len: usize,
}

impl Part {
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// Whether it is aligned to 4 bytes. A GPU needs a shader to copy a part that is not.
    pub fn is_whole_words(&self) -> bool {
        self.start.is_multiple_of(4) && self.len.is_multiple_of(4)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.tensor == other.tensor
            && self.start.max(other.start) < self.range().end.min(other.range().end)
    }
}

impl AsRef<Self> for Part {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The size of the GPU buffer that holds `len` bytes. Small buffers are rounded up to one of eight
/// sizes between powers of two, so that a pool can reuse them when lengths vary.
pub fn footprint(len: usize) -> u64 {
    const EXACT_FROM: usize = 64 << 20;
    /// No allocator hands out less, or in finer steps.
    const MIN_STEP: usize = 16;

    let step = if len < EXACT_FROM { len.next_power_of_two() / 16 } else { 0 };
    len.max(1).next_multiple_of(step.max(MIN_STEP)) as u64
}

/// A part of a tensor, as an order refers to it. A device's own copy holds zeros until it is first
/// written.
#[derive(Clone)]
pub struct Operand {
    pub part: Part,
    /// The host's copy of the whole tensor.
    pub host: HostBuffer,
}

impl Operand {
    pub fn is_whole(&self) -> bool {
        self.part.len == self.host.len()
    }
}

impl AsRef<Part> for Operand {
    fn as_ref(&self) -> &Part {
        &self.part
    }
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "nearly every order is a run")]
pub enum Action {
    /// Runs a kernel, with its arguments in the signature's order. Outputs do not overlap each
    /// other. If an input overlaps an output, the kernel reads the values from before the run.
    Run {
        kernel: Arc<ComputeKernel>,
        /// Room for a fused job's. A thread that frees another's memory may wait for its allocator.
        tensors: SmallVec<[Operand; 8]>,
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
    /// Gives a tensor its region, unless it has one. The application may then use its buffer on the
    /// stream that the device has joined.
    Lend(Operand, Arc<Shared>),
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
            Self::Poison(to) | Self::Upload { to, .. } | Self::Lend(to, _) => {
                smallvec![(to.part.tensor, true)]
            }
            Self::Download { from, .. } => smallvec![(from.part.tensor, false)],
            Self::Skip => SmallVec::new(),
        }
    }
}

/// If an order takes this long, submitting and reporting it by itself adds a negligible cost.
pub const LONG_ORDER: Duration = Duration::from_millis(1);

/// One piece of work for a device. A device reports its orders in the order that it received them,
/// and the effects are as if they had run in that order.
pub struct Order {
    pub task: TaskId,
    pub action: Action,
    pub timed: bool,
    /// Its expected time, if it has been measured.
    pub expected: Option<Duration>,
    /// Whether it is part of a trial or a check. If so, its failure must not fail any job.
    pub trial: bool,
    /// Whether it is a trial's run whose results nothing reads.
    pub is_only_timed: bool,
}

impl Order {
    /// Whether the scheduler frees memory and sends it again if it runs out of memory. A trial is
    /// not worth an eviction. A download is not retried, because an eviction is itself a download.
    pub fn retries_on_out_of_memory(&self) -> bool {
        !self.trial && !matches!(self.action, Action::Download { .. })
    }

    /// Whether it should be submitted by itself, so that it delays no other order's report.
    pub fn is_long(&self) -> bool {
        self.expected.is_some_and(|time| time >= LONG_ORDER)
    }

    /// Whether it moves enough bytes to take a GPU's actor more than a few microseconds.
    pub fn is_large_transfer(&self) -> bool {
        const MIN_BYTES: usize = 64 << 10;

        match &self.action {
            Action::Upload { from: host, .. } | Action::Download { to: host, .. } => {
                host.len() >= MIN_BYTES
            }
            _ => false,
        }
    }
}

pub struct Done {
    pub task: TaskId,
    pub result: Result<()>,
    /// How long the device took, if the order was timed and the clock gave a sane answer.
    pub device_time: Option<Duration>,
    /// The time that the actor's thread spent on allocating, encoding and staging.
    pub host_time: Duration,
    /// When it began, if it was timed by the host's clock.
    pub started: Option<Instant>,
    /// Set if it answers a [`DeviceMessage::Replay`], whose outcome it then holds.
    pub replay: Option<Box<ReplayReport>>,
}

/// The orders of one task, which are reported as one.
pub struct ReplayOrders {
    /// There is at least one.
    pub orders: Vec<Order>,
    /// The first one's index among the jobs of the whole replay, and the number of those.
    pub first: usize,
    pub total: usize,
    /// Set if they are also to be [captured](crate::device::Device::capture).
    pub launcher: Option<LauncherSlot>,
}

#[derive(Default)]
pub struct ReplayReport {
    /// How many of its orders ran. That is all of them, unless memory ran out.
    pub ran: usize,
    /// The index and the report of each order that failed or was timed.
    pub notable: Vec<(usize, Done)>,
}

impl Done {
    pub fn untimed(task: TaskId, result: Result<()>) -> Self {
        let (device_time, host_time, started, replay) = Default::default();
        Self { task, result, device_time, host_time, started, replay }
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly all are orders, and a box would cost each")]
pub enum DeviceMessage {
    Order(Order),
    Replay(ReplayOrders),
    /// The orders up to the next `LeaveStream` go on the application's stream with this handle.
    JoinStream(usize),
    /// Names their call, and says whether they complete one of its steps.
    LeaveStream(Arc<Handover>, bool),
    Free(TensorId),
    /// Drops its free buffers, now and from now on.
    StopPooling,
    /// Compiles on another thread, so that no order waits for it.
    Compile(Arc<ComputeKernel>, CompilePriority),
    /// Drops a compiled kernel.
    Evict(Fingerprint),
    /// Names the candidate of the trial whose orders follow. `None` means that the trial has ended.
    OnTrial(Option<Arc<ComputeKernel>>),
    /// After an order runs out of memory, the device drops further orders until it receives this.
    Resume,
}

/// Why a device's actor is abandoned.
pub struct DeviceLoss {
    pub error: Error,
    /// Whether it hung, as opposed to reporting a failure.
    pub is_hang: bool,
    /// An upper bound on how many of this actor's orders have begun, if one is known.
    pub begun: Option<u64>,
    /// The orders that are known to be still running.
    pub running: Vec<TaskId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CompilePriority {
    /// A caller waits for it.
    Now,
    /// It is for a trial.
    ForTrial,
    /// It is for the trials of `tune`, which compiles several kernels at once.
    Tuning,
}
