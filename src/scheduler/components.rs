//! The state of tasks, tensors and device queues.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;

use super::Job;
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::DeviceKind;
use crate::message::{Action, Choice, DeviceId, TaskId, TensorId};

pub(super) type Tensors = SmallVec<[TensorId; 4]>;
pub(super) type Tasks = SmallVec<[TaskId; 4]>;

pub(super) struct Task<W> {
    pub work: Work<W>,
    pub reads: Tensors,
    pub writes: Tensors,
    pub stage: Stage,
    /// Where it runs, once it is placed. A read runs on no device.
    pub device: Option<DeviceId>,
    /// What it adds to its device's backlog.
    pub predicted: Duration,
    pub links: Links,
    /// The failure of a transfer that it needed.
    pub doomed: Option<Error>,
    /// Whether its cost is the running trial's.
    pub trial: bool,
}

impl<W> Task<W> {
    pub fn new(work: Work<W>, reads: Tensors, writes: Tensors) -> Self {
        Self {
            work,
            reads,
            writes,
            stage: Stage::Admitted,
            device: None,
            predicted: Duration::ZERO,
            links: Links::default(),
            doomed: None,
            trial: false,
        }
    }
}

pub(super) enum Work<W> {
    Job {
        job: Job,
        waiter: W,
        /// Set at placement, and brought up to date at dispatch.
        choice: Option<Choice>,
        /// If it is timed, the jobs that its time stands for.
        stands_for: Option<u32>,
    },
    /// Makes its tensor valid on the host, for a waiter or for the running trial.
    Read(Option<W>),
    Transfer {
        action: Action,
        tensor: TensorId,
        to: Memory,
    },
    /// A copy, a fill or a rehearsal, or a run of the trial's step with this number.
    Scratch {
        action: Action,
        step: Option<usize>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Waiting for its predecessors to be dispatched.
    Admitted,
    /// Waiting for transfers, for predecessors on other devices, and for room in the queue.
    Placed,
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

/// An up-to-date copy of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Replica {
    pub memory: Memory,
    /// The task that fills it, which may not have finished.
    pub producer: Option<TaskId>,
}

pub(super) struct Tensor {
    pub host: HostBuffer,
    /// Never empty.
    pub replicas: SmallVec<[Replica; 2]>,
    /// The devices that hold a buffer for it, up to date or not.
    pub buffers: SmallVec<[DeviceId; 2]>,
    /// The last task admitted that writes it, and those admitted since that read it.
    pub writer: Option<TaskId>,
    pub readers: VecDeque<TaskId>,
    /// Its handle, and each mention in a task that has not retired.
    pub users: usize,
    /// Why its values cannot be trusted.
    pub poison: Option<Error>,
    /// Time that jobs have lost by running slowly where it is, to avoid moving it.
    pub regret: Duration,
}

impl Tensor {
    pub fn replica(&self, memory: Memory) -> Option<Replica> {
        self.replicas.iter().copied().find(|replica| replica.memory == memory)
    }
}

pub(super) struct Queue {
    pub memory: Memory,
    /// Tasks that wait only for room on the device.
    pub runnable: VecDeque<TaskId>,
    /// The predicted time of every task placed here that has not finished.
    pub backlog: Duration,
    /// How many of those are dispatched, and their predicted time.
    pub in_flight: usize,
    pub in_flight_time: Duration,
}

impl Queue {
    pub fn new(device: DeviceId, kind: DeviceKind) -> Self {
        let memory = if kind == DeviceKind::Cpu { Memory::Host } else { Memory::Device(device) };
        let (backlog, in_flight_time) = (Duration::ZERO, Duration::ZERO);
        Self { memory, runnable: VecDeque::new(), backlog, in_flight: 0, in_flight_time }
    }
}
