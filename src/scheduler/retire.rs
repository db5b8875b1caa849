//! Retire: a finished task passes on its failure, wakes its waiters and lets go of its tensors.

use std::time::Duration;

use super::components::Work;
use super::{Command, World};
use crate::message::{DeviceMessage, Done, Sample, TaskId, TensorId};

impl<W> World<W> {
    pub(super) fn retire(&mut self, mut done: Done) {
        let Some(task) = self.tasks.remove(done.task) else { return };
        if let Some(device) = task.device {
            let queue = &mut self.queues[device.0];
            queue.in_flight -= 1;
            queue.in_flight_time -= task.predicted;
            queue.backlog -= task.predicted;
        }

        // The first cause wins: what a task does with a bad input says nothing about the task.
        let poison = task.reads.iter().find_map(|&tensor| self.tensors[tensor].poison.clone());
        let inherited = poison.or(task.doomed);
        done.result = inherited.clone().map_or(done.result, Err);
        for &tensor in &task.writes {
            self.tensors[tensor].poison = done.result.clone().err();
        }

        if task.trial {
            let step = if let Work::Scratch { step, .. } = task.work { step } else { None };
            self.retire_trial_task(step, &done, inherited.is_some());
        }
        self.retire_carrier(&done);
        match (task.work, done.result) {
            (Work::Job { waiter, choice: Some(choice), stands_for, .. }, result) => {
                if let (Ok(()), Some(time), Some(jobs)) = (&result, done.device_time, stands_for) {
                    let (device, kernel) = (choice.device, choice.kernel.clone());
                    self.commands.push(Command::Sample(Sample { device, kernel, time, jobs }));
                }
                self.commands.push(Command::Finish(waiter, choice, result));
            }
            (Work::Read(Some(waiter)), result) => {
                let contents = result.map(|()| self.tensors[task.reads[0]].host.snapshot());
                self.commands.push(Command::Deliver(waiter, contents));
            }
            // The tensor is still whole where it came from, so only this copy's users fail.
            (Work::Transfer { tensor, to, .. }, Err(error)) => {
                let failed = (to, Some(done.task));
                self.tensors[tensor].replicas.retain(|copy| (copy.memory, copy.producer) != failed);
                for &consumer in &task.links.consumers {
                    self.tasks[consumer].doomed.get_or_insert(error.clone());
                }
            }
            _ => {}
        }

        self.wake(task.links.woken_by_dispatch);
        self.wake(task.links.woken_by_finish);
        task.reads.into_iter().chain(task.writes).for_each(|tensor| self.release(tensor));
    }

    /// A read has nothing left to do once the host has its tensor.
    pub(super) fn retire_read(&mut self, task: TaskId) {
        self.retire(Done { task, result: Ok(()), device_time: None, host_time: Duration::ZERO });
    }

    /// Takes one user from a tensor, and frees it after its last.
    pub(super) fn release(&mut self, id: TensorId) {
        self.tensors[id].users -= 1;
        if self.tensors[id].users == 0
            && let Some(tensor) = self.tensors.remove(id)
        {
            let frees = tensor
                .buffers
                .iter()
                .map(|&device| Command::Device(device, DeviceMessage::Free(id)));
            self.commands.extend(frees.chain([Command::Discard(tensor.host)]));
        }
    }
}
