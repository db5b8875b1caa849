//! Retire: a finished task's writes are committed, its failure spreads, and its caller is answered.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::message::{Done, Sample, TaskId};
use crate::scheduler::components::{Device, Devices, Origin, Task, Tasks, Tensors, Work};
use crate::scheduler::event::{Command, Commands};

/// Whether this is the task that its device should report next. A lost device has none in flight,
/// so its late reports are ignored.
pub fn is_expected<W>(id: TaskId, tasks: &Tasks<W>, devices: &Devices) -> bool {
    let device = tasks.get(id).and_then(|task| task.device);
    device.is_some_and(|device| devices[device].queue.in_flight.front() == Some(&id))
}

/// An earlier error that replaces a task's own result: an input's poison, or the reason that the
/// task was skipped. The first cause is the one that a caller can act on.
pub fn inherited_error<W>(task: &Task<W>, tensors: &Tensors) -> Option<Error> {
    // An eviction makes room for an unrelated job, which must not fail with this tensor's poison.
    if task.origin != Origin::Eviction
        && let Some(poison) = task.reads.iter().find_map(|&tensor| tensors[tensor].poison.as_ref())
    {
        return Some(poison.clone());
    }
    task.failure.clone()
}

/// A failed task poisons its outputs, and a successful one heals them.
pub fn update_poison<W>(task: &Task<W>, result: &Result<()>, tensors: &mut Tensors) {
    for &tensor in &task.writes {
        tensors[tensor].poison = result.clone().err();
    }
}

/// Takes a task off its device's queue. That device has the only committed copy of its outputs.
pub fn commit<W>(task: &Task<W>, now: Duration, tensors: &mut Tensors, device: &mut Device) {
    device.queue.record_finish(task.predicted, now);
    if !device.losses_by_kernel.is_empty()
        && let Some(kernel) = task.kernel()
    {
        device.losses_by_kernel.remove(&kernel.fingerprint);
    }
    for &tensor in &task.writes {
        let committed = &mut tensors[tensor].committed;
        committed.clear();
        committed.push(device.memory);
    }
}

/// Answers a task's waiter. If it is a timed job, also sends its sample to the selector.
pub fn reply<W>(work: Work<W>, done: Done, tensors: &Tensors, commands: &mut Commands<W>) {
    let Done { result, device_time, .. } = done;
    match work {
        Work::Job { job, waiter, choice, sample_weight } => {
            if let (Ok(()), Some(choice), Some(jobs)) = (&result, &choice, sample_weight) {
                let device = choice.device;
                if let Some(time) = device_time {
                    let kernel = choice.tuned_kernel.as_ref().unwrap_or(&choice.kernel).clone();
                    commands.push(Command::Sample(Sample { device, kernel, time, jobs }));
                } else {
                    job.route.tuned().restore_untimed(device, jobs);
                }
            }
            commands.push(Command::Finish(waiter, job, choice, result));
        }
        Work::Read { part, waiter: Some(waiter), view_buffer } => {
            let contents = result.map(|()| match view_buffer {
                Some(buffer) => (buffer, 0..part.len),
                None => (tensors[part.tensor].host.snapshot(), part.range()),
            });
            commands.push(Command::Deliver(waiter, contents));
        }
        Work::Write { waiter, values, .. } => commands.push(Command::Written(waiter, values)),
        Work::Fence(waiter) => commands.push(Command::Fenced(waiter)),
        Work::Read { waiter: None, .. } | Work::Transfer { .. } | Work::Scratch { .. } => {}
    }
}
