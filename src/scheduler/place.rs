//! Place: a job goes to the device where it should finish first.

use std::time::Duration;

use smallvec::smallvec;

use super::World;
use super::components::{Memory, Replica, Stage, Tensors, Work};
use crate::message::{Choice, DeviceId, TaskId, TensorId};

impl<W> World<W> {
    /// Gives a task its device, brings its inputs there, and holds it behind its predecessors.
    pub(super) fn place(&mut self, id: TaskId) {
        if let Work::Job { job, .. } = &self.tasks[id].work {
            let plan = job.route.plan();
            let best = plan.iter().min_by_key(|choice| self.finish(id, choice)).unwrap_or(&plan[0]);
            self.add_regret(id, best, &plan[0]);
            let task = &mut self.tasks[id];
            (task.device, task.predicted) = (Some(best.device), best.predicted);
            if let Work::Job { choice, .. } = &mut task.work {
                *choice = Some(best.clone());
            }
        }

        let memory = self.memory_of(self.tasks[id].device);
        for tensor in self.tasks[id].reads.clone() {
            self.bring(tensor, memory, id);
        }
        for predecessor in std::mem::take(&mut self.tasks[id].links.predecessors) {
            self.follow(id, predecessor);
        }
        self.settle(id);
        self.unblock_if_free(id);
    }

    /// Books a task on its device, which from now on has the only valid copy of what it writes.
    pub(super) fn settle(&mut self, id: TaskId) {
        let memory = self.memory_of(self.tasks[id].device);
        let task = &mut self.tasks[id];
        task.stage = Stage::Placed;
        if let Some(device) = task.device {
            self.queues[device.0].backlog += task.predicted;
        }
        for &tensor in &task.writes {
            self.tensors[tensor].replicas = smallvec![Replica { memory, producer: Some(id) }];
        }
        for &tensor in task.reads.iter().chain(&task.writes) {
            let buffers = &mut self.tensors[tensor].buffers;
            if let Memory::Device(device) = memory
                && !buffers.contains(&device)
            {
                buffers.push(device);
            }
        }
    }

    pub(super) fn memory_of(&self, device: Option<DeviceId>) -> Memory {
        device.map_or(Memory::Host, |device| self.queues[device.0].memory)
    }

    /// How long from now a job would end under `choice`.
    fn finish(&self, id: TaskId, choice: &Choice) -> Duration {
        let predecessors = self.tasks[id].links.predecessors.iter();
        let busy = predecessors.filter_map(|&earlier| self.tasks.get(earlier)?.device);
        let start = busy.chain([choice.device]).map(|device| self.queues[device.0].backlog).max();
        let memory = self.memory_of(Some(choice.device));
        let moving = self.missing(id, memory).map(|tensor| {
            self.transfer_time(tensor, memory).saturating_sub(self.tensors[tensor].regret)
        });
        start.unwrap_or_default() + moving.sum::<Duration>() + choice.predicted
    }

    /// Charges what a job loses on a slower device to the inputs that kept it there, and hands
    /// that on to its outputs. Once the losses equal a transfer, the transfer looks free: so a
    /// long chain of small jobs moves, having paid at most twice what foresight would have.
    fn add_regret(&mut self, id: TaskId, chosen: &Choice, fastest: &Choice) {
        let missing: Tensors = self.missing(id, self.memory_of(Some(fastest.device))).collect();
        let loss = chosen.predicted.saturating_sub(fastest.predicted);
        let mut inherited = Duration::ZERO;
        for &tensor in &missing {
            self.tensors[tensor].regret += loss / missing.len() as u32;
            inherited = inherited.max(self.tensors[tensor].regret);
        }
        for &tensor in &self.tasks[id].writes {
            self.tensors[tensor].regret = if loss.is_zero() { Duration::ZERO } else { inherited };
        }
    }

    fn missing(&self, id: TaskId, memory: Memory) -> impl Iterator<Item = TensorId> {
        let reads = self.tasks[id].reads.iter().copied();
        reads.filter(move |&tensor| self.tensors[tensor].replica(memory).is_none())
    }
}
