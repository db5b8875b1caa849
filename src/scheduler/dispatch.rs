//! Dispatch: runnable tasks become orders, while their device has room.

use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::components::{Queue, Stage, Task, Work};
use super::{Command, Job, World};
use crate::kernel::{Access, ComputeKernel, Scalars};
use crate::message::{Action, DeviceId, DeviceMessage, Order, TaskId, TensorId};

/// A device is given about this much work ahead: enough that it never idles between reports, and
/// little enough that a job behind a long queue is served with what has been learned meanwhile.
const WINDOW: Duration = Duration::from_millis(10);
const FEWEST_IN_FLIGHT: usize = 2;
const MOST_IN_FLIGHT: usize = 512;

impl Queue {
    fn next(&mut self) -> Option<TaskId> {
        let room = self.in_flight < FEWEST_IN_FLIGHT
            || (self.in_flight < MOST_IN_FLIGHT && self.in_flight_time < WINDOW);
        if room { self.runnable.pop_front() } else { None }
    }
}

impl<W> World<W> {
    /// Returns whether any task has moved.
    pub(super) fn dispatch(&mut self) -> bool {
        let mut any = false;
        for device in (0..self.queues.len()).map(DeviceId) {
            while let Some(id) = self.queues[device.0].next() {
                match self.choose(id, device).filter(|kernel| !self.is_compiled(device, kernel)) {
                    Some(missing) => self.hold(id, device, &missing),
                    None => self.send(id, device),
                }
                any = true;
            }
        }
        any
    }

    /// Sends a new task to `device` at once, ahead of the job that is being dispatched there.
    ///
    /// It may read that job's inputs: they are in place by now, and every later writer follows
    /// the job. It may write only scratch tensors.
    pub(super) fn send_ahead(&mut self, task: Task<W>, device: DeviceId) {
        let id = self.insert(Task { device: Some(device), ..task });
        for &tensor in &self.tasks[id].writes {
            self.tensors[tensor].writer = Some(id);
        }
        self.settle(id);
        self.send(id, device);
    }

    /// A scratch copy of one of the dispatched job's inputs, as it is before the job.
    pub(super) fn snapshot(&mut self, tensor: TensorId, device: DeviceId, trial: bool) -> TensorId {
        let copy = self.zeros(self.tensors[tensor].host.len());
        let action = Action::Copy { from: self.operand(tensor), to: self.operand(copy) };
        let task =
            Task::new(Work::Scratch { action, step: None }, smallvec![tensor], smallvec![copy]);
        self.send_ahead(Task { trial, ..task }, device);
        copy
    }

    pub(super) fn run(
        &self,
        kernel: &Arc<ComputeKernel>,
        tensors: &[TensorId],
        scalars: &Scalars,
    ) -> Action {
        let tensors = tensors.iter().map(|&tensor| self.operand(tensor)).collect();
        Action::Run { kernel: kernel.clone(), tensors, scalars: scalars.clone() }
    }

    /// The kernel that a task runs, which for a job is the latest choice on its device.
    fn choose(&mut self, id: TaskId, device: DeviceId) -> Option<Arc<ComputeKernel>> {
        match &mut self.tasks[id].work {
            Work::Job { job, choice: Some(choice), .. } => {
                if let Some(latest) = job.route.plan().iter().find(|latest| latest.device == device)
                {
                    choice.clone_from(latest);
                }
                Some(choice.kernel.clone())
            }
            Work::Scratch { action: Action::Run { kernel, .. }, .. } => Some(kernel.clone()),
            _ => None,
        }
    }

    fn send(&mut self, id: TaskId, device: DeviceId) {
        let task = &mut self.tasks[id];
        let (action, timed) = match &mut task.work {
            Work::Job { job, choice, stands_for, .. } => {
                let choice = choice.as_ref().expect("a placed job has a choice");
                *stands_for = job.route.count_job(choice);
                let (mut job, kernel, timed) =
                    (job.clone(), choice.kernel.clone(), stands_for.is_some());
                self.attach_trial(id, &job, device);
                self.separate_overlaps(id, &mut job, device);
                (self.run(&kernel, &job.tensors, &job.scalars), timed)
            }
            Work::Transfer { action, .. } | Work::Scratch { action, .. } => {
                (action.clone(), task.trial)
            }
            Work::Read(_) => unreachable!("a read has no device"),
        };

        if let Action::Run { kernel, .. } = &action {
            self.caches[device.0].touch(kernel.fingerprint);
        }
        let task = &mut self.tasks[id];
        let trial =
            task.trial || matches!(task.work, Work::Scratch { action: Action::Run { .. }, .. });
        task.stage = Stage::Dispatched;
        let queue = &mut self.queues[device.0];
        queue.in_flight += 1;
        queue.in_flight_time += task.predicted;
        let order = Order { task: id, action, timed, trial };
        self.commands.push(Command::Device(device, DeviceMessage::Order(order)));
        let waiting = std::mem::take(&mut task.links.woken_by_dispatch);
        self.wake(waiting);
    }

    /// Swaps each input that is also an output for a snapshot, which the job then owns.
    fn separate_overlaps(&mut self, id: TaskId, job: &mut Job, device: DeviceId) {
        for (arg, tensor) in job.route.problem.operation().tensors().iter().zip(&mut job.tensors) {
            if arg.access == Access::Read && self.tasks[id].writes.contains(tensor) {
                *tensor = self.snapshot(*tensor, device, false);
                self.tasks[id].reads.push(*tensor);
            }
        }
    }
}
