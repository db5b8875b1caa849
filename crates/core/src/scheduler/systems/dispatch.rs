//! Dispatch: runnable tasks become orders, while their device has room for more.

use std::sync::Arc;
use std::time::Duration;

use super::fit;
use crate::device::link::MIN_TIMED_BYTES;
use crate::error::Error;
use crate::message::{Action, DeviceId, DeviceMessage, Order, TaskId};
use crate::route::Chosen;
use crate::scheduler::components::{Cache, Device, Heaps, Stage, Task, Tasks};
use crate::scheduler::components::{Tensors, Work};
use crate::scheduler::event::{JobSpec, Messages, Waiter};

/// A device is given about this much work ahead. That keeps it busy between reports, and lets a job
/// far back in the queue be served with what is learned in the meantime.
const WINDOW: Duration = Duration::from_millis(10);

/// One task to run, and one to start while the first is being reported.
const MIN_IN_FLIGHT: usize = 2;

/// A GPU needs many small jobs at once to fill its submits.
const MAX_IN_FLIGHT_ON_GPU: usize = 1024;

/// The CPU has no submits to fill, and a short queue stays in its cache.
const MAX_IN_FLIGHT_PER_THREAD: usize = 32;

/// Queues a placed task that waits for nothing but its turn.
pub fn enqueue<W>(id: TaskId, task: &mut Task<W>, device: &mut Device) {
    task.stage = Stage::Runnable;
    let runnable = &mut device.queue.runnable;
    match task.work {
        Work::Transfer { .. } | Work::Read { .. } | Work::Write { .. } => runnable.push_copy(id),
        _ => runnable.push_back(id, task.priority),
    }
}

/// Takes the task whose turn it is, if the device has room for one.
pub fn next<W>(tasks: &Tasks<W>, device: &mut Device) -> Option<TaskId> {
    if !has_room(device) {
        return None;
    }
    loop {
        let id = device.queue.runnable.pop(tasks)?;
        if tasks.get(id).is_some_and(|task| task.stage == Stage::Runnable) {
            return Some(id);
        }
    }
}

fn has_room(device: &Device) -> bool {
    let (parallelism, max) = if device.is_host() {
        let threads = device.info.limits.max_threads;
        (threads, MAX_IN_FLIGHT_PER_THREAD * threads as usize)
    } else {
        (1, MAX_IN_FLIGHT_ON_GPU)
    };
    let (queue, min) = (&device.queue, MIN_IN_FLIGHT * parallelism as usize);
    // More long jobs than the minimum would only keep a transfer or an urgent job waiting.
    let is_window_full =
        queue.long_in_flight >= min || queue.in_flight_time >= WINDOW * parallelism;
    queue.in_flight.len() < if is_window_full { min } else { max }
}

/// Switches a job to the selector's latest kernel for its device, if there is memory for that
/// kernel's scratch. A kernel that has been found wrong is replaced even if there is not.
pub fn refresh_choice<W>(
    task: &mut Task<W>,
    device: DeviceId,
    tensors: &Tensors,
    heaps: &mut Heaps,
) {
    let Work::Job { job, choice: Some(current), .. } = &task.work else { return };
    let plan = job.route.plan();
    if Arc::ptr_eq(&plan, &current.plan) {
        return;
    }
    let Some(index) = plan.iter().position(|choice| choice.device == device) else { return };
    let latest = Chosen { plan, index };
    if heaps[device].limit.is_some() {
        let needed = fit::temporary_bytes(task, Some(&latest.kernel), tensors);
        let extra = needed.saturating_sub(task.temporary_bytes);
        if !heaps.has_room(device, extra) && !current.variant_usage.is_suspect() {
            return;
        }
        heaps[device].allocate_temporary(extra);
        task.temporary_bytes += extra;
    }
    if let Work::Job { choice, .. } = &mut task.work {
        *choice = Some(latest);
    }
}

/// Makes it too late to cancel a job, and decides whether to time it. Returns the job if it will run.
pub fn commit<W: Waiter>(task: &mut Task<W>) -> Option<&Arc<JobSpec>> {
    let Work::Job { job, waiter, choice, sample_weight } = &mut task.work else { return None };
    if !waiter.commit() {
        task.failure = Some(Error::cancelled());
    }
    if task.failure.is_some() {
        return None;
    }
    *sample_weight = job.route.tuned().count_job(choice.as_ref()?);
    Some(job)
}

/// What a task's device is to do. While a trace is recorded, every order is timed.
pub fn order<W>(id: TaskId, task: &Task<W>, is_traced: bool, tensors: &Tensors) -> Order {
    let trial = task.origin.is_trial();
    let (mut timed, mut expected) = (trial || is_traced, None);
    let action = match &task.work {
        _ if task.failure.is_some() => Action::Skip,
        Work::Job { job, choice: Some(choice), sample_weight, .. } => {
            timed |= sample_weight.is_some();
            expected = choice.selection.chosen.time;
            tensors.run_action(&choice.kernel, &job.tensors, &job.scalars)
        }
        Work::Read { part, view_buffer: Some(buffer), .. } => {
            Action::Download { from: tensors.operand(*part), to: buffer.clone() }
        }
        Work::Write { part, values, .. } => {
            Action::Upload { from: values.clone(), to: tensors.operand(*part) }
        }
        Work::Transfer { action, tensor, .. } => {
            timed |= tensors[*tensor].host.len() >= MIN_TIMED_BYTES;
            (**action).clone()
        }
        Work::Scratch { action, .. } => (**action).clone(),
        Work::Fence(_) => Action::Skip,
        Work::Job { .. } | Work::Read { .. } => unreachable!("it was placed on no device"),
    };
    Order { task: id, action, timed, expected, trial }
}

/// Sends an order, and wakes the tasks that waited for its dispatch.
pub fn send<W>(
    order: Order,
    now: Duration,
    tasks: &mut Tasks<W>,
    device: &mut Device,
    cache: &mut Cache<W>,
    messages: &mut Messages,
) {
    if let Some(kernel) = order.action.kernel() {
        cache.touch(kernel.fingerprint);
    }
    let task = &mut tasks[order.task];
    task.stage = Stage::Dispatched;
    task.predicted_end = device.queue.record_dispatch(order.task, task.predicted, now);
    let waiting = std::mem::take(&mut task.edges.woken_by_dispatch);
    tasks.wake(waiting);
    messages.push((device.id, DeviceMessage::Order(order)));
}
