//! The state of tasks, tensors and device queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Job;
use super::memory::Room;
use super::recover::{Fault, Setbacks};
use super::runnable::Runnable;
use super::transfer::Link;
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, DeviceInfo, DeviceKind, Fingerprint};
use crate::message::{Action, Chosen, DeviceId, Part, Priority, TaskId, TensorId, Traffic};

pub(super) type Tensors = SmallVec<[TensorId; 4]>;
pub(super) type Tasks = SmallVec<[TaskId; 2]>;

pub(super) struct Task<W> {
    /// Counts up in the order of admission.
    pub number: u64,
    pub work: Work<W>,
    pub reads: Tensors,
    pub writes: Tensors,
    pub stage: Stage,
    /// Its own, or the highest of those that wait for it.
    pub priority: Priority,
    /// The most tasks in a row that wait for it, up to a long job.
    pub chain: u8,
    /// Where it runs, once it is placed. A read from the host runs on none, and nor does a task that
    /// was doomed by then.
    pub device: Option<DeviceId>,
    /// What it adds to its device's backlog.
    pub predicted: Duration,
    /// Once it is dispatched, what its device's [`Queue::finished`] will be when it ends.
    pub due: Duration,
    /// The bytes that it has set aside on its device, for scratch and for staging views.
    pub temporary: u64,
    pub links: Links,
    /// Why it will not run.
    pub doomed: Option<Error>,
    pub setbacks: Setbacks,
    /// Whether its cost is the running trial's.
    pub trial: bool,
}

impl<W> Task<W> {
    /// The step of the trial that this is a run of.
    pub fn trial_step(&self) -> Option<usize> {
        if let Work::Scratch { step, .. } = self.work { step } else { None }
    }

    pub fn new(work: Work<W>, reads: Tensors, writes: Tensors) -> Self {
        Self {
            number: 0,
            setbacks: Setbacks::default(),
            work,
            reads,
            writes,
            stage: Stage::Admitted,
            priority: Priority::Normal,
            chain: 0,
            device: None,
            due: Duration::ZERO,
            temporary: 0,
            predicted: Duration::ZERO,
            links: Links::default(),
            doomed: None,
            trial: false,
        }
    }

    /// The kernel that it is to run.
    pub fn kernel(&self) -> Option<&Arc<ComputeKernel>> {
        match &self.work {
            _ if self.doomed.is_some() => None,
            Work::Job { choice, .. } => choice.as_ref().map(|choice| &choice.kernel),
            Work::Scratch { action, .. } => action.kernel(),
            _ => None,
        }
    }

    /// Each tensor that it touches, as often as it is mentioned.
    pub fn tensors(&self) -> impl Iterator<Item = TensorId> + Clone {
        self.reads.iter().chain(&self.writes).copied()
    }
}

/// Actions are boxed, since nearly every task is a job and a queue of small tasks stays in cache.
pub(super) enum Work<W> {
    Job {
        job: Arc<Job>,
        waiter: W,
        /// Set at placement, and brought up to date at dispatch.
        choice: Option<Chosen>,
        /// If it is timed, the jobs that its time stands for.
        stands_for: Option<u32>,
    },
    /// Gets a part to the host, for a waiter or for the running trial.
    Read {
        part: Part,
        waiter: Option<W>,
        /// Where the part alone is downloaded to. Otherwise the host gets the whole tensor.
        piece: Option<HostBuffer>,
    },
    Write {
        part: Part,
        values: HostBuffer,
        waiter: W,
    },
    Transfer {
        action: Box<Action>,
        tensor: TensorId,
        to: Memory,
        /// Whether its buffer is to be freed once the host has the tensor.
        evicts: bool,
    },
    /// Nothing, after all that its device was given before.
    Fence(W),
    /// A copy or a fill, or a run of the trial's step with this number.
    Scratch {
        action: Box<Action>,
        step: Option<usize>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Waiting for its predecessors to be dispatched, and then for memory.
    Admitted,
    /// Waiting for transfers, for predecessors on other devices, or for a compile.
    Placed,
    /// Waiting for its turn on its device.
    Runnable,
    Dispatched,
}

#[derive(Default)]
pub(super) struct Links {
    /// Earlier tasks that write what it touches, or read what it writes.
    pub predecessors: Tasks,
    /// How many tasks it is waiting for.
    pub blockers: usize,
    pub woken_by_dispatch: Tasks,
    pub woken_by_finish: Tasks,
    /// For a transfer, the tasks that use the copy that it makes.
    pub consumers: Tasks,
}

/// A place where a tensor can have a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Memory {
    Host,
    Device(DeviceId),
}

impl Memory {
    pub fn device(self) -> Option<DeviceId> {
        if let Self::Device(device) = self { Some(device) } else { None }
    }
}

/// An up-to-date copy of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Replica {
    pub memory: Memory,
    /// The task that fills it, which may not have finished.
    pub producer: Option<TaskId>,
}

/// A tensor's place on a GPU, up to date or not.
pub(super) struct Buffer {
    pub device: DeviceId,
    /// Each mention in a task that is placed there and has not retired.
    pub users: usize,
    /// When it last had any, as its key in [`Room::idle`].
    pub last_used: u64,
}

pub(super) struct Tensor {
    pub host: HostBuffer,
    /// Never empty.
    pub replicas: SmallVec<[Replica; 2]>,
    /// The memories that have it as its last retired writer left it. Replicas run ahead of this.
    pub held: SmallVec<[Memory; 2]>,
    pub buffers: SmallVec<[Buffer; 2]>,
    /// What each of those takes. A trial's scratch counts for nothing, since the trial has paid.
    pub footprint: u64,
    pub pin: Option<DeviceId>,
    /// The download that is evicting it. It is no reader, so a writer must look here too.
    pub eviction: Option<TaskId>,
    /// The last task admitted that writes it, and those admitted since that read it.
    pub writer: Option<TaskId>,
    pub readers: VecDeque<TaskId>,
    /// Its handle, and each mention in a task that has not retired.
    pub users: usize,
    /// Why its values cannot be trusted.
    pub poison: Option<Error>,
    /// Time that jobs have lost by running where it is, to avoid moving it.
    pub regret: Duration,
}

impl Tensor {
    pub fn buffer(&mut self, device: DeviceId) -> Option<&mut Buffer> {
        self.buffers.iter_mut().find(|buffer| buffer.device == device)
    }

    pub fn has_buffer(&self, device: DeviceId) -> bool {
        self.buffers.iter().any(|buffer| buffer.device == device)
    }

    pub fn replica(&self, memory: Memory) -> Option<Replica> {
        self.replicas.iter().copied().find(|replica| replica.memory == memory)
    }
}

pub(super) enum Health {
    Up,
    /// It is lost, and tasks that can go nowhere else wait for it.
    Reopening(Error),
    Down(Error),
}

impl Health {
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Up => None,
            Self::Reopening(error) | Self::Down(error) => Some(error),
        }
    }
}

pub(super) struct Queue {
    pub info: DeviceInfo,
    pub health: Health,
    /// Until the world has recovered from it.
    pub fault: Option<Fault>,
    /// This also tells its present actor from earlier ones.
    pub losses: u64,
    pub memory: Memory,
    pub room: Room,
    pub link: Link,
    /// To it, and from it.
    pub traffic: [Traffic; 2],
    pub runnable: Runnable,
    /// The tasks that are placed here and have not retired.
    pub queued: usize,
    /// The predicted time of every task ever placed here, and of those that have finished.
    pub placed: Duration,
    pub finished: Duration,
    /// Those that are dispatched and unfinished, their predicted time, and how many are `LONG`.
    pub sent: VecDeque<TaskId>,
    pub in_flight_time: Duration,
    pub long_in_flight: usize,
    /// When the first of those began: at the last report, or when it was sent to an idle device.
    pub began: Duration,
    /// The orders that it has reported in all, and had when it was last lost.
    pub reported: u64,
    pub reported_at_loss: u64,
    /// The losses that each kernel has been caught in since it last came to an end.
    pub suspects: HashMap<Fingerprint, u8>,
}

impl Queue {
    pub fn new(device: DeviceId, info: &DeviceInfo, memory_limit: Option<u64>) -> Self {
        let is_host = info.kind == DeviceKind::Cpu;
        Self {
            info: info.clone(),
            health: Health::Up,
            fault: None,
            losses: 0,
            memory: if is_host { Memory::Host } else { Memory::Device(device) },
            room: Room::new(memory_limit.filter(|_| !is_host)),
            link: Link::default(),
            traffic: Default::default(),
            runnable: Runnable::default(),
            queued: 0,
            placed: Duration::ZERO,
            finished: Duration::ZERO,
            sent: VecDeque::new(),
            reported: 0,
            reported_at_loss: 0,
            suspects: HashMap::default(),
            in_flight_time: Duration::ZERO,
            long_in_flight: 0,
            began: Duration::ZERO,
        }
    }

    pub fn backlog(&self) -> Duration {
        self.placed - self.finished
    }

    /// [`Self::finished`], with what it should have got through since then.
    pub fn progress(&self, now: Duration) -> Duration {
        self.finished + self.in_flight_time.min(now.saturating_sub(self.began))
    }
}
