//! Transfer: a tensor is copied to where a task needs it. Between two GPUs it goes by the host.

use std::time::Duration;

use smallvec::smallvec;

use super::World;
use super::components::{Memory, Replica, Task, Tensors, Work};
use crate::message::{Action, TaskId, TensorId};

/// What a copy between the host and a GPU costs, as measured over PCIe with staging.
const BYTES_PER_SECOND: f64 = 4e9;
const LATENCY: Duration = Duration::from_micros(20);

fn hop_time(bytes: usize) -> Duration {
    LATENCY + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND)
}

impl<W> World<W> {
    /// The time to copy a tensor to a memory that lacks it.
    pub(super) fn transfer_time(&self, tensor: TensorId, to: Memory) -> Duration {
        let tensor = &self.tensors[tensor];
        let direct = to == Memory::Host || tensor.replica(Memory::Host).is_some();
        hop_time(tensor.host.len()) * if direct { 1 } else { 2 }
    }

    /// Holds `consumer` until `memory` has the tensor, and starts a transfer if none is coming.
    pub(super) fn bring(&mut self, tensor: TensorId, memory: Memory, consumer: TaskId) {
        let producer = match self.tensors[tensor].replica(memory) {
            Some(replica) => replica.producer,
            None => Some(self.start_transfer(tensor, memory, self.tasks[consumer].trial)),
        };
        if let Some(id) = producer
            && let Some(task) = self.tasks.get_mut(id)
        {
            if matches!(task.work, Work::Transfer { .. }) {
                task.links.consumers.push(consumer);
            }
            self.follow(consumer, id);
        }
    }

    fn start_transfer(&mut self, tensor: TensorId, to: Memory, trial: bool) -> TaskId {
        let operand = self.operand(tensor);
        let predicted = hop_time(operand.host.len());
        let (action, from, device) = match (to, self.tensors[tensor].replicas[0].memory) {
            (Memory::Device(device), _) => (Action::Upload(operand), Memory::Host, device),
            (Memory::Host, from @ Memory::Device(device)) => {
                (Action::Download(operand), from, device)
            }
            (Memory::Host, Memory::Host) => unreachable!("the host lacks this tensor"),
        };
        let task =
            Task::new(Work::Transfer { action, tensor, to }, smallvec![tensor], Tensors::new());
        let id = self.insert(Task { device: Some(device), predicted, trial, ..task });
        self.bring(tensor, from, id);
        self.settle(id);
        self.unblock_if_free(id);

        let tensor = &mut self.tensors[tensor];
        tensor.replicas.push(Replica { memory: to, producer: Some(id) });
        tensor.regret = Duration::ZERO;
        id
    }
}
