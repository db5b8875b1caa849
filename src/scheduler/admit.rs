//! Admit: new tensors and tasks enter the world, and each task learns what it must follow.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::components::{Memory, Replica, Task, Tasks, Tensor, Tensors, Work};
use super::{Job, Rehearsal, World};
use crate::host::HostBuffer;
use crate::kernel::{Access, Problem};
use crate::message::{Operand, TaskId, TensorId};

impl<W> World<W> {
    /// A tensor with these contents. [`super::Event::Release`] ends it.
    pub fn tensor(&mut self, host: HostBuffer) -> TensorId {
        self.tensors.insert(Tensor {
            host,
            replicas: smallvec![Replica { memory: Memory::Host, producer: None }],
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
        self.tensors[id].replicas.extend(devices.map(|memory| Replica { memory, producer: None }));
        id
    }

    pub(super) fn admit_job(&mut self, job: Job, waiter: W) {
        let (reads, writes) = accesses(&job.route.problem, &job.tensors);
        self.admit(Task::new(
            Work::Job { job, waiter, choice: None, stands_for: None },
            reads,
            writes,
        ));
    }

    pub(super) fn admit_rehearsal(
        &mut self,
        Rehearsal { device, kernel, tensors, scalars }: Rehearsal,
    ) {
        let (_, outputs) = accesses(kernel.problem(), &tensors);
        let work = Work::Scratch { action: self.run(&kernel, &tensors, &scalars), step: None };
        // It reads its outputs too, since what they hold beforehand is part of the test.
        self.admit(Task { device: Some(device), ..Task::new(work, tensors, outputs) });
    }

    pub(super) fn admit_read(&mut self, tensor: TensorId, waiter: Option<W>) {
        let trial = waiter.is_none();
        self.admit(Task {
            trial,
            ..Task::new(Work::Read(waiter), smallvec![tensor], Tensors::new())
        });
    }

    pub(super) fn admit(&mut self, task: Task<W>) {
        let id = self.insert(task);
        let mut predecessors = Tasks::new();
        for &read in &self.tasks[id].reads {
            let tensor = &mut self.tensors[read];
            predecessors.extend(tensor.writer);
            // Weights are read for ever and never written, so finished readers must leave here.
            while tensor.readers.front().is_some_and(|&reader| !self.tasks.contains_key(reader)) {
                tensor.readers.pop_front();
            }
            tensor.readers.push_back(id);
        }
        for &written in &self.tasks[id].writes {
            let tensor = &mut self.tensors[written];
            predecessors.extend(tensor.writer.replace(id));
            predecessors.extend(tensor.readers.drain(..));
        }
        predecessors.retain(|other| *other != id && self.tasks.contains_key(*other));
        predecessors.sort_unstable();
        predecessors.dedup();

        for &predecessor in &predecessors {
            self.wait_for_dispatch(id, predecessor);
        }
        self.tasks[id].links.predecessors = predecessors;
        self.unblock_if_free(id);
    }

    /// Makes the entity, which keeps its tensors and its trial alive until it retires.
    pub(super) fn insert(&mut self, task: Task<W>) -> TaskId {
        for &tensor in task.reads.iter().chain(&task.writes) {
            self.tensors[tensor].users += 1;
        }
        if let Some(trial) = self.trial.as_mut().filter(|_| task.trial) {
            trial.unfinished += 1;
        }
        self.tasks.insert(task)
    }

    pub(super) fn operand(&self, id: TensorId) -> Operand {
        Operand { id, host: self.tensors[id].host.clone() }
    }
}

/// Which of a call's tensors are read, and which are written.
pub(super) fn accesses(problem: &Problem, tensors: &[TensorId]) -> (Tensors, Tensors) {
    let those = |wanted: fn(Access) -> bool| {
        let args = problem.operation().tensors().iter().zip(tensors);
        args.filter(|(arg, _)| wanted(arg.access)).map(|(_, &tensor)| tensor).collect()
    };
    (those(Access::reads), those(Access::writes))
}
