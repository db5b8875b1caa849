//! Dispatch: runnable tasks become orders, while their device has room.

use std::sync::Arc;
use std::time::Duration;

use super::components::{Memory, Queue, Stage, Task, Work};
use super::transfer::TIMED_FROM;
use super::{Waiter, World};
use crate::error::Error;
use crate::kernel::{ComputeKernel, Scalars};
use crate::message::{Action, Chosen, DeviceId, DeviceMessage, LONG, Order, Part, TaskId};

/// A device is given about this much work ahead: enough that it never idles between reports, and
/// little enough that a job behind a long queue is served with what has been learned meanwhile.
const WINDOW: Duration = Duration::from_millis(10);
const FEWEST_IN_FLIGHT: usize = 2;
const MOST_IN_FLIGHT: usize = 1024;

/// The CPU has no submits to fill, and a short queue stays in its cache.
const MOST_FOR_A_THREAD: usize = 32;

impl Queue {
    fn has_room(&self) -> bool {
        // The CPU runs a job on each of its threads.
        let (width, most) = match self.info.limits.max_threads {
            threads if self.memory == Memory::Host => {
                (threads, MOST_FOR_A_THREAD * threads as usize)
            }
            _ => (1, MOST_IN_FLIGHT),
        };
        let fewest = FEWEST_IN_FLIGHT * width as usize;
        // More than the fewest long jobs would only keep a transfer or an urgent job waiting.
        let is_full = self.long_in_flight >= fewest || self.in_flight_time >= WINDOW * width;
        self.sent.len() < if is_full { fewest } else { most }
    }
}

impl<W: Waiter> World<W> {
    /// Returns whether any task has moved.
    pub(super) fn dispatch(&mut self) -> bool {
        let mut any = false;
        for device in (0..self.queues.len()).map(DeviceId) {
            while self.queues[device.0].has_room()
                && let Some(id) = self.queues[device.0].runnable.pop(&self.tasks)
            {
                if self.tasks.get(id).is_none_or(|task| task.stage != Stage::Runnable) {
                    continue;
                }
                self.update_choice(id, device);
                match self.tasks[id].kernel().filter(|kernel| !self.is_compiled(device, kernel)) {
                    Some(missing) => self.hold(id, device, &missing.clone()),
                    None => self.send(id, device),
                }
                any = true;
                // Those that wait for it are placed first, or the download of its result would
                // queue behind another long job.
                if self.tasks[id].predicted >= LONG {
                    break;
                }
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

    pub(super) fn run(
        &self,
        kernel: &Arc<ComputeKernel>,
        tensors: &[Part],
        scalars: &Scalars,
    ) -> Action {
        let tensors = tensors.iter().map(|&part| self.operand(part)).collect();
        Action::Run { kernel: kernel.clone(), tensors, scalars: scalars.clone() }
    }

    /// Gives a job the latest choice on its device, if that has room for its scratch. One that
    /// has been found wrong goes whether or not it has.
    fn update_choice(&mut self, id: TaskId, device: DeviceId) {
        let Work::Job { job, choice: Some(choice), .. } = &self.tasks[id].work else { return };
        let plan = job.route.plan();
        let index = plan.iter().position(|latest| latest.device == device);
        let Some(index) = index.filter(|_| !Arc::ptr_eq(&plan, &choice.plan)) else { return };
        let (must, latest) = (choice.ledger.is_suspect(), Chosen { plan, index });
        if self.set_aside(id, device, &latest.kernel, must)
            && let Work::Job { choice, .. } = &mut self.tasks[id].work
        {
            *choice = Some(latest);
        }
    }

    fn send(&mut self, id: TaskId, device: DeviceId) {
        let task = &mut self.tasks[id];
        if let Work::Job { waiter, .. } = &task.work
            && !waiter.commit()
        {
            task.doomed = Some(Error::cancelled());
        }
        if let (Work::Job { job, choice: Some(choice), stands_for, .. }, None) =
            (&mut task.work, &task.doomed)
        {
            *stands_for = job.route.count_job(choice);
            if job.route.has_trial() {
                let job = job.clone();
                self.attach_trial(id, &job, device);
            }
        }

        let order = self.order(id);
        if let Some(kernel) = order.action.kernel() {
            self.caches[device.0].touch(kernel.fingerprint);
        }
        self.messages.push((device, DeviceMessage::Order(order)));
        let (task, queue) = (&mut self.tasks[id], &mut self.queues[device.0]);
        task.stage = Stage::Dispatched;
        if queue.sent.is_empty() {
            queue.began = self.now;
        }
        queue.sent.push_back(id);
        queue.in_flight_time += task.predicted;
        queue.long_in_flight += usize::from(task.predicted >= LONG);
        task.due = queue.finished + queue.in_flight_time;
        let waiting = std::mem::take(&mut task.links.woken_by_dispatch);
        self.wake(waiting);
    }

    fn order(&self, id: TaskId) -> Order {
        let task = &self.tasks[id];
        let (mut timed, trial, mut expected) = (task.trial, task.trial, None);
        let action = match &task.work {
            _ if task.doomed.is_some() => Action::Skip,
            Work::Job { job, choice: Some(choice), stands_for, .. } => {
                (timed, expected) = (stands_for.is_some(), choice.selection.chosen.time);
                self.run(&choice.kernel, &job.tensors, &job.scalars)
            }
            Work::Read { part, piece: Some(piece), .. } => {
                Action::Download { from: self.operand(*part), to: piece.clone() }
            }
            Work::Write { part, values, .. } => {
                Action::Upload { from: values.clone(), to: self.operand(*part) }
            }
            Work::Transfer { action, tensor, .. } => {
                timed |= self.tensors[*tensor].host.len() >= TIMED_FROM;
                (**action).clone()
            }
            Work::Scratch { action, .. } => (**action).clone(),
            Work::Fence(_) => Action::Skip,
            Work::Job { .. } | Work::Read { .. } => unreachable!("it was placed on no device"),
        };
        Order { task: id, action, timed: timed || self.is_traced, expected, trial }
    }
}
