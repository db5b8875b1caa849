//! Retire: a finished task passes on its failure, wakes its waiters and lets go of its tensors.

use super::components::{Task, Work};
use super::{Command, Waiter, World};
use crate::message::{Done, LONG, Sample, TaskId, TensorId};

impl<W: Waiter> World<W> {
    /// A device's word counts only for the order that it is to report next, and so not once it is lost.
    pub(super) fn hear_done(&mut self, done: Done) {
        let device = self.tasks.get(done.task).and_then(|task| task.device);
        if device.is_some_and(|device| self.queues[device.0].sent.front() == Some(&done.task)) {
            self.retire(done);
        }
    }

    fn retire(&mut self, mut done: Done) {
        let Some(task) = self.tasks.remove(done.task) else { return };
        if let Some(device) = task.device {
            let queue = &mut self.queues[device.0];
            queue.queued -= 1;
            queue.sent.pop_front();
            queue.reported += 1;
            queue.in_flight_time -= task.predicted;
            queue.long_in_flight -= usize::from(task.predicted >= LONG);
            queue.finished += task.predicted;
            queue.began = self.now;
            if !queue.suspects.is_empty()
                && let Some(kernel) = task.kernel()
            {
                queue.suspects.remove(&kernel.fingerprint);
            }
            for &tensor in &task.writes {
                let held = &mut self.tensors[tensor].held;
                held.clear();
                held.push(queue.memory);
            }
        }

        // The first cause wins: what a task does with a bad input says nothing about the task.
        let poison = task.reads.iter().find_map(|&tensor| self.tensors[tensor].poison.as_ref());
        // An eviction is for the sake of a job that has nothing to do with its tensor.
        let poison = poison.filter(|_| !matches!(task.work, Work::Transfer { evicts: true, .. }));
        let inherited = poison.or(task.doomed.as_ref()).cloned();
        let is_inherited = inherited.is_some();
        done.result = inherited.map_or(done.result, Err);
        for &tensor in &task.writes {
            self.tensors[tensor].poison = done.result.clone().err();
        }

        if task.trial {
            self.retire_trial_task(task.trial_step(), &done, is_inherited);
        }
        self.retire_carrier(&done);
        self.retire_transfer(&task, &done);
        if let Some(device) = task.device {
            self.observe(&task, device, &done);
            self.vacate(&task, device, &done.result);
        }

        let Task { work, links, reads, writes, .. } = task;
        self.answer_waiter(work, done);
        self.wake(links.woken_by_dispatch);
        self.wake(links.woken_by_finish);
        reads.into_iter().chain(writes).for_each(|tensor| self.release(tensor));
    }

    /// A task on no device has nothing left to do once it is unblocked.
    pub(super) fn retire_at_once(&mut self, task: TaskId) {
        self.retire(Done::untimed(task, Ok(())));
    }

    /// Takes one user from a tensor, and frees it after its last.
    pub(super) fn release(&mut self, id: TensorId) {
        self.tensors[id].users -= 1;
        if self.tensors[id].users == 0 {
            self.pin(id, None);
            while let Some(buffer) = self.tensors[id].buffers.last() {
                self.free(id, buffer.device);
            }
            self.commands
                .extend(self.tensors.remove(id).map(|tensor| Command::Discard(tensor.host)));
        }
    }

    fn answer_waiter(&mut self, work: Work<W>, Done { result, device_time, .. }: Done) {
        let command = match work {
            Work::Job { job, waiter, choice, stands_for } => {
                if let (Ok(()), Some(choice), Some(jobs)) = (&result, &choice, stands_for) {
                    let (device, kernel) = (choice.device, choice.kernel.clone());
                    match device_time {
                        Some(time) => self.commands.push(Command::Sample(Sample {
                            device,
                            kernel,
                            time,
                            jobs,
                        })),
                        None => job.route.uncount(device, jobs),
                    }
                }
                Command::Finish(waiter, job, choice, result)
            }
            Work::Read { part, waiter: Some(waiter), piece } => {
                let whole = || (self.tensors[part.tensor].host.snapshot(), part.range());
                Command::Deliver(
                    waiter,
                    result.map(|()| piece.map_or_else(whole, |piece| (piece, 0..part.len))),
                )
            }
            Work::Fence(waiter) => Command::Fenced(waiter),
            Work::Write { waiter, values, .. } => Command::Written(waiter, values),
            _ => return,
        };
        self.commands.push(command);
    }
}
