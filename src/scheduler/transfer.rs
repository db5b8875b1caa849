//! Transfer: a tensor is copied to where a task needs it. Between two GPUs it goes by the host.

use std::time::Duration;

use smallvec::smallvec;

use super::components::{Memory, Replica, Task, Tensors, Work};
use super::{Command, Waiter, World};
use crate::host::HostBuffer;
use crate::message::{Action, Done, TaskId, TensorId};

/// What a copy between the host and a GPU is taken to cost, as over PCIe with staging.
const BYTES_PER_SECOND: f64 = 4e9;
const LATENCY: Duration = Duration::from_micros(20);

/// A transfer of this many bytes says something of its link's speed.
pub(super) const TIMED_FROM: usize = 256 << 10;

/// The bytes a second to one GPU and from it, as its transfers have shown.
pub(super) struct Link([f64; 2]);

impl Default for Link {
    fn default() -> Self {
        Self([BYTES_PER_SECOND; 2])
    }
}

impl Link {
    fn time(&self, bytes: usize, to: Memory) -> Duration {
        LATENCY + Duration::from_secs_f64(bytes as f64 / self.0[usize::from(to == Memory::Host)])
    }

    /// Moves halfway to what was measured. It is slower to believe bad news, since a transfer may
    /// have waited for other work.
    fn learn(&mut self, bytes: usize, to: Memory, time: Duration) {
        const SLOWEST: f64 = 1e6;

        let surprise = self.time(bytes, to).div_duration_f64(time).clamp(0.25, 16.0);
        let rate = &mut self.0[usize::from(to == Memory::Host)];
        *rate = (*rate * surprise.sqrt()).clamp(SLOWEST, SLOWEST * SLOWEST * 10.0);
    }
}

impl<W: Waiter> World<W> {
    /// The time to copy a tensor to a memory that lacks it.
    pub(super) fn transfer_time(&self, tensor: TensorId, to: Memory) -> Duration {
        let tensor = &self.tensors[tensor];
        let source =
            tensor.replicas[0].memory.device().filter(|_| tensor.replica(Memory::Host).is_none());
        let hops = [(source, Memory::Host), (to.device(), to)].into_iter();
        hops.filter_map(|(device, to)| {
            Some(self.queues[device?.0].link.time(tensor.host.len(), to))
        })
        .sum()
    }

    /// Holds `consumer` until `memory` has the tensor, and starts a transfer if none is coming.
    pub(super) fn bring(&mut self, tensor: TensorId, memory: Memory, consumer: TaskId) {
        let producer = match self.tensors[tensor].replica(memory) {
            Some(replica) => replica.producer,
            None => Some(self.start_transfer(tensor, memory, self.tasks[consumer].trial, false)),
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

    pub(super) fn retire_transfer(&mut self, task: &Task<W>, done: &Done) {
        let (Work::Transfer { action, tensor, to, .. }, Some(device)) = (&task.work, task.device)
        else {
            return;
        };
        let tensor = &mut self.tensors[*tensor];
        if done.result.is_ok() && !tensor.held.contains(to) {
            tensor.held.push(*to);
        }
        if let (Ok(()), Action::Download { to: arrived, .. }) = (&done.result, &**action) {
            self.commands.push(Command::Discard(tensor.host.snapshot()));
            tensor.host.share(arrived);
        }
        match (&done.result, done.device_time) {
            // The tensor is still whole where it came from, so only this copy's users fail.
            (Err(error), _) => {
                tensor
                    .replicas
                    .retain(|copy| (copy.memory, copy.producer) != (*to, Some(done.task)));

                for &consumer in &task.links.consumers {
                    self.tasks[consumer].doomed.get_or_insert(error.clone());
                }
            }
            (Ok(()), Some(time)) if tensor.host.len() >= TIMED_FROM => {
                self.queues[device.0].link.learn(tensor.host.len(), *to, time + done.host_time)
            }
            _ => {}
        }
    }

    pub(super) fn start_transfer(
        &mut self,
        tensor: TensorId,
        to: Memory,
        trial: bool,
        evicts: bool,
    ) -> TaskId {
        let operand = self.operand(self.whole(tensor));
        let host = operand.host.clone();
        let (action, from, device) = match (to, self.tensors[tensor].replicas[0].memory) {
            (Memory::Device(device), _) => {
                (Action::Upload { from: host, to: operand }, Memory::Host, device)
            }
            (Memory::Host, from @ Memory::Device(device)) => {
                // Not straight to the host's copy, which a device that is given up must not change.
                (
                    Action::Download { from: operand, to: HostBuffer::zeros(host.len()) },
                    from,
                    device,
                )
            }
            (Memory::Host, Memory::Host) => unreachable!("the host lacks this tensor"),
        };
        let predicted = self.queues[device.0].link.time(self.tensors[tensor].host.len(), to);
        let task = Task::new(
            Work::Transfer { action: action.into(), tensor, to, evicts },
            smallvec![tensor],
            Tensors::new(),
        );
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
