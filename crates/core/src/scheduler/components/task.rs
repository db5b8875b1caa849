//! Tasks, and the graph of their dependencies.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;
use smallvec::SmallVec;

use super::replay::Segment;
use super::tensor::{Memory, TensorIds};
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::ComputeKernel;
use crate::message::{Action, DeviceId, LONG_ORDER, Part, Priority, TaskId, TensorId};
use crate::route::Chosen;
use crate::scheduler::event::JobSpec;
use crate::shared::{Handover, Shared, Stream};

pub type TaskIds = SmallVec<[TaskId; 2]>;

pub struct Task<W> {
    /// Counts up in the order of admission.
    pub sequence: u64,
    pub work: Work<W>,
    pub origin: Origin,
    pub reads: TensorIds,
    pub writes: TensorIds,
    pub stage: Stage,
    /// Its own priority, or the highest among the tasks that wait for it.
    pub priority: Priority,
    /// The number of tasks in the longest chain from it to a long job that depends on it.
    pub chain_length: u8,
    /// Where it runs, once it is placed. A task has no device if it only reads the host's copy, or
    /// if it failed before placement.
    pub device: Option<DeviceId>,
    /// What it adds to its device's backlog.
    pub predicted: Duration,
    /// Once it is dispatched, the device's progress at which it should end.
    pub predicted_end: Duration,
    /// The bytes that it has claimed on its device for scratch and for staging views.
    pub temporary_bytes: u64,
    pub edges: Edges,
    /// If this is set, the task is skipped and retires with this error.
    pub failure: Option<Error>,
    pub faults: FaultHistory,
    /// Set if its call uses shared memory.
    pub handover: Option<Arc<Handover>>,
}

impl<W> Task<W> {
    pub fn new(work: Work<W>, reads: TensorIds, writes: TensorIds) -> Self {
        Self {
            sequence: 0,
            work,
            origin: Origin::Caller,
            reads,
            writes,
            stage: Stage::Admitted,
            priority: Priority::Normal,
            chain_length: 0,
            device: None,
            predicted: Duration::ZERO,
            predicted_end: Duration::ZERO,
            temporary_bytes: 0,
            edges: Edges::default(),
            failure: None,
            faults: FaultHistory::default(),
            handover: None,
        }
    }

    /// Whether the host's time for it is nothing beside the device's. A replay takes the host's time
    /// for each of its jobs.
    pub fn is_long(&self) -> bool {
        let jobs = self.segment().map_or(1, |segment| segment.replay.jobs.len());
        self.predicted >= LONG_ORDER * jobs as u32
    }

    /// The kernels that it will run.
    pub fn kernels(&self) -> impl Iterator<Item = &Arc<ComputeKernel>> {
        let (choices, scratch) = match &self.work {
            _ if self.failure.is_some() => (&[][..], None),
            Work::Job { choice, .. } => (choice.as_slice(), None),
            Work::Replay(segment) => (&segment.choices[..], None),
            Work::Scratch { action, .. } => (&[][..], action.kernel()),
            _ => (&[][..], None),
        };
        choices.iter().map(|choice| &choice.kernel).chain(scratch)
    }

    /// The kernel that it will run, if that is just one.
    pub fn kernel(&self) -> Option<&Arc<ComputeKernel>> {
        let mut kernels = self.kernels();
        let first = kernels.next();
        if kernels.next().is_none() { first } else { None }
    }

    pub fn segment(&self) -> Option<&Segment<W>> {
        if let Work::Replay(segment) = &self.work { Some(segment) } else { None }
    }

    /// The application's stream, if that is where its work goes.
    pub fn stream(&self) -> Option<Stream> {
        let stream = self.handover.as_ref()?.stream;
        match &self.work {
            Work::Job { .. } | Work::Lend { .. } => stream,
            Work::Replay(segment) if !segment.range.is_empty() => stream,
            _ => None,
        }
    }

    /// The index of the trial step that it runs.
    pub fn trial_step(&self) -> Option<usize> {
        if let Work::Scratch { step, .. } = self.work { step } else { None }
    }

    /// Its reads and then its writes. A tensor may appear more than once.
    pub fn tensors(&self) -> impl Iterator<Item = TensorId> {
        self.reads.iter().chain(&self.writes).copied()
    }
}

/// Actions are boxed to keep tasks small, so that a queue of jobs stays in the CPU's cache.
pub enum Work<W> {
    Job {
        job: Arc<JobSpec>,
        waiter: W,
        /// Set at placement, and refreshed at dispatch.
        choice: Option<Chosen>,
        /// If the job is timed, the number of jobs that its sample represents.
        sample_weight: Option<u32>,
    },
    Replay(Box<Segment<W>>),
    /// Brings a part to the host, for a waiter or for the running trial.
    Read {
        part: Part,
        waiter: Option<W>,
        /// Set if only the view is downloaded. Otherwise the host gets the whole tensor.
        view_buffer: Option<HostBuffer>,
    },
    Write {
        part: Part,
        values: HostBuffer,
        waiter: W,
    },
    Lend {
        tensor: TensorId,
        shared: Arc<Shared>,
        waiter: W,
    },
    Transfer {
        action: Box<Action>,
        tensor: TensorId,
        to: Memory,
    },
    /// Does nothing. It finishes after everything that its device was given earlier.
    Fence(W),
    /// A trial's run of the step with this index. With no step, one of its copies or fills.
    Scratch {
        action: Box<Action>,
        step: Option<usize>,
        is_only_timed: bool,
    },
}

/// Why a task exists. A transfer has the origin of the task that first needed it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Caller,
    /// A download after which the tensor's buffer is freed.
    Eviction,
    /// A trial that nobody waits for. It reserves all of its memory before it starts, so that it
    /// never causes an eviction.
    BackgroundTrial,
    /// A trial that a caller waits for. Its tasks claim memory as jobs do.
    ForegroundTrial,
}

impl Origin {
    pub fn of_trial<W>(waiter: Option<&W>) -> Self {
        if waiter.is_some() { Self::ForegroundTrial } else { Self::BackgroundTrial }
    }

    pub fn is_trial(self) -> bool {
        matches!(self, Self::BackgroundTrial | Self::ForegroundTrial)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Waiting for its predecessors to be dispatched, and then for memory.
    Admitted,
    /// Waiting for transfers, for predecessors on other devices, or for a compile.
    Placed,
    /// Waiting for its turn on its device.
    Runnable,
    Dispatched,
}

#[derive(Default)]
pub struct Edges {
    /// Earlier tasks that write a tensor that it uses, or read a tensor that it writes.
    pub predecessors: TaskIds,
    /// How many tasks it is waiting for.
    blockers: usize,
    pub woken_by_dispatch: TaskIds,
    pub woken_by_finish: TaskIds,
    /// For a transfer, the tasks that use the copy that it makes.
    pub consumers: TaskIds,
}

/// The device faults that have interrupted a task.
#[derive(Clone, Default)]
pub struct FaultHistory {
    pub count: u8,
    /// A device to avoid, and the latest error. Boxed, since nearly every task has none.
    latest: Option<Box<(Option<DeviceId>, Error)>>,
}

impl FaultHistory {
    pub fn avoids(&self, device: DeviceId) -> bool {
        self.latest.as_ref().is_some_and(|latest| latest.0 == Some(device))
    }

    pub fn latest_error(&self) -> Option<Error> {
        self.latest.as_ref().map(|latest| latest.1.clone())
    }

    pub fn record(&mut self, weight: u8, avoid: Option<DeviceId>, error: &Error) {
        self.count += weight;
        self.latest = Some(Box::new((avoid, error.clone())));
    }
}

/// Every task that has not retired.
pub struct Tasks<W> {
    all: SlotMap<TaskId, Task<W>>,
    next_sequence: u64,
    /// How many of them belong to the running trial.
    in_trial: usize,
    /// How many of them are for the application's streams, and have yet to be dispatched.
    pub awaited: usize,
    /// The latest whose call uses shared memory on the host.
    pub last_on_host: Option<TaskId>,
    /// Tasks that can move on to their next stage.
    pub unblocked: VecDeque<TaskId>,
    /// Tasks that cannot be placed until a recovery ends.
    pub deferred: Vec<TaskId>,
}

impl<W> Tasks<W> {
    pub fn new() -> Self {
        Self {
            all: SlotMap::with_key(),
            next_sequence: 0,
            in_trial: 0,
            awaited: 0,
            last_on_host: None,
            unblocked: VecDeque::new(),
            deferred: Vec::new(),
        }
    }

    pub fn insert(&mut self, mut task: Task<W>) -> TaskId {
        task.sequence = self.next_sequence;
        self.next_sequence += 1;
        self.in_trial += usize::from(task.origin.is_trial());
        self.awaited += usize::from(task.stream().is_some());
        self.all.insert(task)
    }

    pub fn remove(&mut self, id: TaskId) -> Option<Task<W>> {
        let task = self.all.remove(id)?;
        self.in_trial -= usize::from(task.origin.is_trial());
        self.awaited -= usize::from(task.stream().is_some() && task.stage != Stage::Dispatched);
        Some(task)
    }

    /// Removes every task, and returns them in the order of admission.
    pub fn drain(&mut self) -> Vec<Task<W>> {
        (self.in_trial, self.awaited) = (0, 0);
        self.unblocked.clear();
        self.deferred.clear();
        let mut tasks = Vec::from_iter(self.all.drain().map(|(_, task)| task));
        tasks.sort_by_key(|task| task.sequence);
        tasks
    }

    pub fn get(&self, id: TaskId) -> Option<&Task<W>> {
        self.all.get(id)
    }

    pub fn get_mut(&mut self, id: TaskId) -> Option<&mut Task<W>> {
        self.all.get_mut(id)
    }

    pub fn contains(&self, id: TaskId) -> bool {
        self.all.contains_key(id)
    }

    pub fn has_trial_tasks(&self) -> bool {
        self.in_trial > 0
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Blocks a placed task until `earlier` is dispatched to the same device, or has finished on
    /// another.
    pub fn order_after(&mut self, id: TaskId, earlier: TaskId) {
        let device = self.all[id].device;
        match self.all.get(earlier) {
            None => {}
            Some(task) if task.device == device => self.wait_for_dispatch(id, earlier),
            Some(_) => self.wait_for_finish(id, earlier),
        }
    }

    pub fn wait_for_finish(&mut self, id: TaskId, earlier: TaskId) {
        self.all[earlier].edges.woken_by_finish.push(id);
        self.all[id].edges.blockers += 1;
    }

    pub fn wait_for_dispatch(&mut self, id: TaskId, earlier: TaskId) {
        let earlier = &mut self.all[earlier];
        if earlier.stage != Stage::Dispatched {
            earlier.edges.woken_by_dispatch.push(id);
            self.all[id].edges.blockers += 1;
        }
    }

    /// Removes one blocker from each of these tasks.
    pub fn wake(&mut self, waiting: TaskIds) {
        for id in waiting {
            self.all[id].edges.blockers -= 1;
            self.unblock_if_ready(id);
        }
    }

    pub fn unblock_if_ready(&mut self, id: TaskId) {
        if self.all[id].edges.blockers == 0 {
            self.unblocked.push_back(id);
        }
    }

    pub fn retry_deferred(&mut self) {
        self.unblocked.extend(self.deferred.drain(..));
    }
}

impl<W> Index<TaskId> for Tasks<W> {
    type Output = Task<W>;

    fn index(&self, id: TaskId) -> &Task<W> {
        &self.all[id]
    }
}

impl<W> IndexMut<TaskId> for Tasks<W> {
    fn index_mut(&mut self, id: TaskId) -> &mut Task<W> {
        &mut self.all[id]
    }
}
