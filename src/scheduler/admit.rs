//! Admit: new tensors and tasks enter the world, and each task learns what it must follow.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::components::{Memory, Replica, Stage, Task, Tasks, Tensor, Tensors, Work};
use super::{Job, Waiter, World};
use crate::host::HostBuffer;
use crate::kernel::Problem;
use crate::message::{DeviceId, Operand, Part, Priority, TaskId, TensorId, footprint};

/// Longer chains count as this long, which bounds the work that measuring them adds to a task.
const LONGEST_CHAIN: u8 = 64;

impl<W: Waiter> World<W> {
    /// A tensor with these contents. [`super::Event::Release`] ends it.
    pub fn tensor(&mut self, host: HostBuffer) -> TensorId {
        self.tensors.insert(Tensor {
            footprint: footprint(host.len()),
            host,
            pin: None,
            eviction: None,
            replicas: smallvec![Replica { memory: Memory::Host, producer: None }],
            held: smallvec![Memory::Host],
            buffers: SmallVec::new(),
            writer: None,
            readers: VecDeque::new(),
            users: 1,
            poison: None,
            regret: Duration::ZERO,
        })
    }

    /// A tensor of zeros, which every device has without a transfer.
    pub fn zeros(&mut self, bytes: usize) -> TensorId {
        let id = self.tensor(HostBuffer::zeros(bytes));
        let devices = self.queues.iter().map(|queue| queue.memory).filter(|&m| m != Memory::Host);
        self.tensors[id].held.extend(devices.clone());
        self.tensors[id].replicas.extend(devices.map(|memory| Replica { memory, producer: None }));
        id
    }

    pub(super) fn admit_job(&mut self, job: Arc<Job>, waiter: W) {
        let ((reads, writes), priority) =
            (self.accesses(&job.route.problem, &job.tensors), job.priority);
        let work = Work::Job { job, waiter, choice: None, stands_for: None };
        self.admit(Task { priority, ..Task::new(work, reads, writes) });
    }

    pub(super) fn admit_fence(&mut self, device: DeviceId, waiter: W) {
        let task = Task::new(Work::Fence(waiter), Tensors::new(), Tensors::new());
        self.admit(Task { device: Some(device), ..task });
    }

    pub(super) fn admit_read(&mut self, part: Part, waiter: Option<W>) {
        let (trial, work) = (waiter.is_none(), Work::Read { part, waiter, piece: None });
        self.admit(Task { trial, ..Task::new(work, smallvec![part.tensor], Tensors::new()) });
    }

    pub(super) fn admit_write(&mut self, part: Part, values: HostBuffer, waiter: W) {
        let kept =
            Tensors::from_iter(Some(part.tensor).filter(|_| part != self.whole(part.tensor)));
        self.admit(Task::new(Work::Write { part, values, waiter }, kept, smallvec![part.tensor]));
    }

    pub(super) fn admit(&mut self, task: Task<W>) {
        let id = self.insert(task);
        let mut predecessors = Tasks::new();
        let mut add = |other: TaskId| {
            if other != id && predecessors.last() != Some(&other) && self.tasks.contains_key(other)
            {
                predecessors.push(other);
            }
        };
        let Task { reads, writes, .. } = &self.tasks[id];
        for &read in reads.iter().filter(|read| !writes.contains(read)) {
            let tensor = &mut self.tensors[read];
            tensor.writer.into_iter().for_each(&mut add);
            // Weights are read for ever and never written, so finished readers must leave here.
            while tensor.readers.front().is_some_and(|&reader| !self.tasks.contains_key(reader)) {
                tensor.readers.pop_front();
            }
            tensor.readers.push_back(id);
        }
        for &written in writes {
            let tensor = &mut self.tensors[written];
            tensor.writer.replace(id).into_iter().for_each(&mut add);
            while let Some(reader) = tensor.readers.pop_front() {
                add(reader);
            }
        }
        predecessors.sort_unstable();
        predecessors.dedup();

        for &predecessor in &predecessors {
            self.wait_for_dispatch(id, predecessor);
        }
        if let Work::Job { job, .. } = &self.tasks[id].work {
            if job.route.is_long() {
                self.lengthen_chains(&predecessors);
            }
            self.raise(&predecessors, self.tasks[id].priority);
        }
        self.tasks[id].links.predecessors = predecessors;
        self.unblock_if_free(id);
    }

    /// Gives these tasks, and all that they wait for, at least this priority.
    fn raise(&mut self, tasks: &[TaskId], priority: Priority) {
        let mut due = Tasks::from_slice(tasks);
        while let Some(id) = due.pop() {
            let Some(task) = self.tasks.get_mut(id).filter(|task| task.priority < priority) else {
                continue;
            };
            task.priority = priority;
            due.extend_from_slice(&task.links.predecessors);
            if let (Stage::Runnable, Some(device)) = (task.stage, task.device) {
                self.queues[device.0].runnable.push_back(id, priority);
            }
        }
    }

    /// Tells these tasks, and all that they wait for, of a new long job behind them.
    fn lengthen_chains(&mut self, tasks: &[TaskId]) {
        let mut due = VecDeque::from_iter(tasks.iter().map(|&id| (id, 1)));
        while let Some((id, chain)) = due.pop_front() {
            if let Some(task) = self.tasks.get_mut(id).filter(|task| task.chain < chain) {
                task.chain = chain;
                let next = LONGEST_CHAIN.min(chain + 1);
                due.extend(task.links.predecessors.iter().map(|&earlier| (earlier, next)));
            }
        }
    }

    /// Makes the entity, which keeps its tensors and its trial alive until it retires.
    pub(super) fn insert(&mut self, mut task: Task<W>) -> TaskId {
        self.admitted += 1;
        task.number = self.admitted;
        for &tensor in task.reads.iter().chain(&task.writes) {
            self.tensors[tensor].users += 1;
        }
        if let Some(trial) = self.trial.as_mut().filter(|_| task.trial) {
            trial.unfinished += 1;
        }
        self.tasks.insert(task)
    }

    pub(super) fn whole(&self, tensor: TensorId) -> Part {
        Part { tensor, start: 0, len: self.tensors[tensor].host.len() }
    }

    pub(super) fn operand(&self, part: Part) -> Operand {
        Operand { part, host: self.tensors[part.tensor].host.clone() }
    }

    /// Which of a call's tensors are read, and which are written. To write a view is to keep the
    /// rest of its tensor, and so to read that.
    pub(super) fn accesses(&self, problem: &Problem, parts: &[Part]) -> (Tensors, Tensors) {
        let (mut reads, mut writes) = (Tensors::new(), Tensors::new());
        let args = problem.operation().tensors().iter().zip(parts);
        for (arg, &part) in args.filter(|(arg, _)| problem.has(arg)) {
            if arg.access.reads() || part != self.whole(part.tensor) {
                reads.push(part.tensor);
            }
            if arg.access.writes() {
                writes.push(part.tensor);
            }
        }
        (reads, writes)
    }
}
