//! What the scheduler is told, and what it asks its driver to do.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, Fingerprint, Kernel, Scalars};
use crate::message::{DeviceId, DeviceLoss, DeviceMessage, Done, Part, Priority, Sample};
use crate::message::{Span, TensorId, Trial, TrialOutcome};
use crate::route::{Chosen, Route};
use crate::shared::{Handover, LauncherSlot, Shared};

pub(crate) type Parts = SmallVec<[Part; 4]>;

/// One call of an operation, with its arguments in the signature's order.
#[derive(Clone)]
pub struct JobSpec {
    pub route: Arc<Route>,
    pub tensors: Parts,
    pub scalars: Scalars,
    pub priority: Priority,
    /// The call that it is a step of, if that call's views need copies.
    pub staged: Option<Arc<StagedCall>>,
}

/// A call that takes several jobs: copies of its strided inputs, its own job, and copies into its
/// strided outputs. They are ordered, placed and poisoned as that call would be.
pub struct StagedCall {
    /// Its own job's route.
    pub route: Arc<Route>,
    /// The caller's tensors that it reads, or writes only in part. Every step reads these too.
    pub reads: Vec<TensorId>,
    /// The caller's tensors that it writes.
    pub writes: Vec<TensorId>,
    /// Where its first step was placed.
    pub device: OnceLock<DeviceId>,
}

/// One call of a graph.
pub struct Replay {
    pub name: Arc<str>,
    /// In order. There is at least one.
    pub jobs: Vec<Arc<JobSpec>>,
    /// For each job, which of the recorded ones it stands for, counting from 1.
    pub numbers: Vec<usize>,
    pub groups: Vec<Group>,
    pub priority: Priority,
    /// The calls that it counts as for the selector. At 0, no job is timed and no trial runs in it.
    pub weight: u32,
    /// Where its first task was placed.
    pub device: OnceLock<DeviceId>,
    /// The error of the first of its tasks to fail.
    pub failure: OnceLock<Error>,
    pub capture: Option<CaptureRequest>,
}

/// Asks for a replay to be kept as one launch. That is done only if it runs as one untimed task.
#[derive(Default)]
pub struct CaptureRequest {
    pub launcher: LauncherSlot,
    /// What serves each job in the launcher.
    pub choices: OnceLock<Vec<Chosen>>,
}

/// Some of a replay's jobs that run one by one, though a fused kernel might do them at once.
pub struct Group {
    /// The same work as one job. It is not run, but its route is given their time and their inputs.
    pub spec: Arc<JobSpec>,
    pub jobs: Range<usize>,
}

/// The driver's handle on a caller. It arrives in an [`Event`] and returns in a [`Command`].
pub trait Waiter {
    fn job_id(&self) -> u64;

    fn has_cancelled(&self) -> bool;

    /// Prevents any later cancellation. Returns false if the job is already cancelled.
    fn commit(&self) -> bool;

    /// Another handle on the caller of a replay, or of a job on the host's shared memory. The call
    /// ends when all of them have returned.
    fn share(&self) -> Self;

    /// Set if its call uses shared memory.
    fn handover(&self) -> Option<&Arc<Handover>> {
        None
    }
}

pub enum Event<W> {
    Submit(Arc<JobSpec>, W),
    Replay(Arc<Replay>, W),
    /// Runs a trial that has its own data and so needs no job. A caller may wait for it.
    Stage(Box<Trial>, Option<W>),
    /// Answers when the device has finished every order that it already has.
    Fence(DeviceId, W),
    Compile(DeviceId, Arc<ComputeKernel>, W),
    /// Brings a part to the host, after the jobs that write its tensor.
    Read(Part, W),
    /// Overwrites a part, after the jobs that read or write its tensor.
    Write(Part, HostBuffer, W),
    /// Shares a tensor with the application, after the jobs that read or write it.
    Lend(TensorId, Arc<Shared>, W),
    /// Pins a tensor to a device, or unpins it.
    Pin(TensorId, Option<DeviceId>),
    /// The tensor's last handle was dropped, or a reference from [`super::World::retain`].
    Release(TensorId),
    Done(Done),
    /// The number is how often the device had been lost when the sender started. News from before
    /// the latest loss is ignored.
    Device(DeviceId, u64, Box<DeviceEvent>),
    /// The budget has room for one more trial.
    AllowTrial,
    /// Stops or resumes compiling for the trials that the budget pays for.
    HoldCompiles(bool),
    /// Pauses or resumes the selector's trials.
    Pause(bool),
    /// The application begins a frame.
    Frame,
    /// It will draw no more of them.
    EndFrames,
    /// Starts or stops timing and tracing every task.
    Trace(bool),
}

/// What happens to a device, besides finishing orders.
pub enum DeviceEvent {
    Compiled(Fingerprint, Box<Result<Kernel>>),
    /// Its oldest unreported order ran out of memory, and it has dropped the orders after that.
    Refused(Error),
    Lost(DeviceLoss),
    Reopened,
    /// It is not coming back soon, so tasks that need it should fail.
    Down,
}

pub enum Command<W> {
    /// A job has ended. It has a choice if it was placed. The driver drops it outside the lock.
    Finish(W, Arc<JobSpec>, Option<Chosen>, Result<()>),
    /// These of a replay's jobs have ended. They have a choice each if they were placed.
    Replayed(W, Box<(Arc<Replay>, Range<usize>, Vec<Chosen>)>, Result<()>),
    /// A read has ended: its bytes are this range of the buffer.
    Deliver(W, Result<(HostBuffer, Range<usize>)>),
    /// A write has ended. The driver drops its values outside the lock.
    Written(W, HostBuffer),
    Lent(W, Result<()>),
    Compiled(W, Box<Result<Kernel>>),
    Sample(Sample),
    Trial(Box<TrialOutcome>, Option<W>),
    Fenced(W),
    /// This kernel was running when its device stopped answering.
    Hung(DeviceId, Arc<ComputeKernel>, Error),
    Traced(Box<Span>),
    /// Memory for the driver to free outside the lock.
    Discard(HostBuffer),
}

pub(crate) type Commands<W> = Vec<Command<W>>;

/// Messages for devices, which the driver must deliver in this order.
pub(crate) type Messages = Vec<(DeviceId, DeviceMessage)>;
