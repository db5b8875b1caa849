//! Recover: after a device is lost or runs out of memory, every task that has not retired starts
//! again.
//!
//! Nothing more is dispatched until the other devices have reported all that they have. Each tensor
//! is then as its last retired writer left it, in the memories that [`Tensor::held`] lists. So the
//! world is taken back to that, and the callers' tasks are admitted again in their order.
//!
//! [`Tensor::held`]: super::components::Tensor::held

use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::components::{Health, Memory, Replica, Task, Work};
use super::{Command, Waiter, World};
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::ComputeKernel;
use crate::message::{DeviceId, DeviceMessage, Loss, TensorId};

/// A task, or a kernel with no good run between, that is caught in this many faults is taken for
/// their cause.
const MOST_SETBACKS: u8 = 3;

/// Why a device will never report the orders that it has.
#[derive(Clone)]
pub(super) enum Fault {
    Lost(Error),
    OutOfMemory,
}

impl<W: Waiter> World<W> {
    pub(super) fn lose(&mut self, device: DeviceId, Loss { error, is_hang, begun, running }: Loss) {
        let queue = &mut self.queues[device.0];
        let reported =
            queue.reported - std::mem::replace(&mut queue.reported_at_loss, queue.reported);
        let begun = begun.map_or(usize::MAX, |begun| begun.saturating_sub(reported) as usize);
        let begun = Vec::from_iter(std::mem::take(&mut queue.sent).into_iter().take(begun));
        (queue.health, queue.fault) =
            (Health::Reopening(error.clone()), Some(Fault::Lost(error.clone())));
        queue.losses += 1;
        let is_host = queue.memory == Memory::Host;
        self.forget_kernels(device, &error);

        // Jobs ahead of a trial may have ended unheard, and it is the trial that is unproven. A job
        // that is the cause after all is caught when it runs again.
        let may_be_cause = |id: &_| running.is_empty() || running.contains(id);
        let runs = begun.iter().copied().filter(may_be_cause);
        let step = runs.filter_map(|id| self.tasks[id].trial_step()).next_back();
        let mut suspects = Vec::from_iter(step.and_then(|step| self.blame_trial(step, &error)));
        for id in begun {
            // The host's memory outlives its device, but a kernel may be half way through, or still
            // running. It keeps the old buffer.
            for &tensor in self.tasks[id].writes.iter().filter(|_| is_host) {
                let tensor = &mut self.tensors[tensor];
                tensor.poison.get_or_insert(error.clone());
                let fresh = HostBuffer::zeros(tensor.host.len());
                self.commands.push(Command::Discard(std::mem::replace(&mut tensor.host, fresh)));
            }
            let task = &mut self.tasks[id];
            let kernel = task.kernel().filter(|_| step.is_none() && may_be_cause(&id)).cloned();
            task.setbacks.count += if is_hang && kernel.is_some() { MOST_SETBACKS } else { 1 };
            task.setbacks.note(Some(device), &error);
            suspects.extend(kernel);
        }
        self.accuse(device, suspects, is_hang, &error);
    }

    /// Some drivers reset a GPU that is stuck long before the watchdog would, which shows as a loss.
    fn accuse(
        &mut self,
        device: DeviceId,
        mut kernels: Vec<Arc<ComputeKernel>>,
        is_hang: bool,
        error: &Error,
    ) {
        kernels.sort_by_key(|kernel| kernel.fingerprint);
        kernels.dedup_by_key(|kernel| kernel.fingerprint);
        for kernel in kernels {
            let losses = self.queues[device.0].suspects.entry(kernel.fingerprint).or_default();
            *losses = losses.saturating_add(1);
            if is_hang || *losses >= MOST_SETBACKS {
                self.commands.push(Command::Hung(device, kernel, error.clone()));
            }
        }
    }

    /// The first of a device's orders found no memory, and it has dropped the rest.
    pub(super) fn refused(&mut self, device: DeviceId, error: Error) {
        let queue = &mut self.queues[device.0];
        let Some(first) = std::mem::take(&mut queue.sent).pop_front() else { return };
        queue.fault = Some(Fault::OutOfMemory);
        for id in self.tasks[first].links.consumers.clone().into_iter().chain([first]) {
            let setbacks = &mut self.tasks[id].setbacks;
            setbacks.count += 1;
            setbacks.note(Some(device).filter(|_| setbacks.count > 1), &error);
        }
    }

    /// A lost device takes work again, or is not worth waiting for.
    pub(super) fn reopened(&mut self, device: DeviceId, is_up: bool) {
        let health = &mut self.queues[device.0].health;
        *health = health.error().filter(|_| !is_up).cloned().map_or(Health::Up, Health::Down);
        self.unblocked.extend(self.stranded.drain(..));
    }

    /// Whether a task that has nowhere to go should wait.
    pub(super) fn is_device_due(&self) -> bool {
        self.queues.iter().any(|queue| matches!(queue.health, Health::Reopening(_)))
    }

    /// Takes the next step of a recovery, if there is one. Returns whether the systems may run.
    pub(super) fn recover(&mut self) -> bool {
        if self.queues.iter().any(|queue| queue.fault.is_some()) {
            if self.queues.iter().any(|queue| !queue.sent.is_empty()) {
                return false;
            }
            self.start_over();
        }
        if self.is_clearing && self.queues.iter().all(|queue| queue.queued == 0) {
            self.is_clearing = false;
            self.queues.iter_mut().for_each(|queue| queue.room.end_clearing());
            self.unblocked.extend(self.stranded.drain(..));
        }
        true
    }

    fn start_over(&mut self) {
        let mut tasks = Vec::from_iter(self.tasks.drain().map(|(_, task)| task));
        tasks.sort_by_key(|task| task.number);
        self.unblocked.clear();
        self.stranded.clear();
        self.caches.iter_mut().for_each(|cache| cache.forget_tasks());
        for (device, task) in tasks.iter().filter_map(|task| Some((task.device?, task))) {
            self.queues[device.0].room.give_back(task.temporary);
        }
        let mut faults = Vec::new();
        for (index, queue) in self.queues.iter_mut().enumerate() {
            (queue.runnable, queue.queued, queue.long_in_flight) = Default::default();
            (queue.finished, queue.in_flight_time) = (queue.placed, Duration::ZERO);
            queue.room.start_over(matches!(queue.fault, Some(Fault::OutOfMemory)));
            faults.extend(queue.fault.take().map(|fault| (DeviceId(index), fault)));
        }
        let tensors = Vec::from_iter(self.tensors.keys());
        tensors.into_iter().for_each(|tensor| self.take_back(tensor, &faults));

        for (device, _) in faults.iter().filter(|(_, fault)| matches!(fault, Fault::OutOfMemory)) {
            self.messages.push((*device, DeviceMessage::Resume));
            self.is_clearing = true;
            self.evict_all(*device);
        }
        for task in tasks {
            let mentions = Vec::from_iter(task.tensors());
            self.readmit(task);
            mentions.into_iter().for_each(|tensor| self.release(tensor));
        }
        self.abandon_trial();
    }

    fn take_back(&mut self, id: TensorId, faults: &[(DeviceId, Fault)]) {
        for (device, fault) in faults {
            let Fault::Lost(error) = fault else { continue };
            if self.tensors[id].has_buffer(*device) {
                self.free(id, *device);
            }
            let tensor = &mut self.tensors[id];
            tensor.held.retain(|memory| *memory != Memory::Device(*device));
            if tensor.held.is_empty() {
                tensor
                    .poison
                    .get_or_insert_with(|| error.clone().at("a tensor's only copy is gone"));
            }
        }
        let tensor = &mut self.tensors[id];
        if tensor.held.is_empty() {
            // It was evicted once a writer was placed elsewhere. One that overwrites it heals this,
            // and one that needs it has seen its download fail.
            let gone = || {
                Error::out_of_memory("a tensor's only copy is gone: there was no memory to move it")
            };
            tensor.poison.get_or_insert_with(gone);
            tensor.held = smallvec![Memory::Host];
        }
        tensor.replicas =
            tensor.held.iter().map(|&memory| Replica { memory, producer: None }).collect();
        (tensor.writer, tensor.eviction) = (None, None);
        tensor.readers.clear();
        tensor.buffers.iter_mut().for_each(|buffer| buffer.users = 0);
        for device in Vec::from_iter(tensor.buffers.iter().map(|buffer| buffer.device)) {
            self.list_if_idle(id, device);
        }
    }

    /// Transfers are made again as they are needed, and a trial is given up.
    fn readmit(
        &mut self,
        Task { mut work, reads, writes, priority, setbacks, trial, .. }: Task<W>,
    ) {
        let doomed = setbacks.cause().filter(|_| setbacks.count >= MOST_SETBACKS);
        match &mut work {
            _ if trial => return,
            Work::Transfer { .. } => return,
            Work::Job { stands_for, .. } => *stands_for = None,
            _ => {}
        }
        self.admit(Task { priority, doomed, setbacks, ..Task::new(work, reads, writes) });
    }
}

/// The faults that a task has been caught in.
#[derive(Default)]
pub(super) struct Setbacks {
    count: u8,
    /// A device to keep away from, and the latest error. Boxed, since nearly every task has none.
    latest: Option<Box<(Option<DeviceId>, Error)>>,
}

impl Setbacks {
    pub fn shuns(&self, device: DeviceId) -> bool {
        self.latest.as_ref().is_some_and(|latest| latest.0 == Some(device))
    }

    fn cause(&self) -> Option<Error> {
        self.latest.as_ref().map(|latest| latest.1.clone())
    }

    fn note(&mut self, shunned: Option<DeviceId>, error: &Error) {
        self.latest = Some(Box::new((shunned, error.clone())));
    }
}
