//! Dispatch: runnable tasks become orders, while their device has room for more.

use std::sync::Arc;
use std::time::Duration;

use super::{fit, replay};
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
    // A caller that waits for its job to be on a stream must not wait for the GPU.
    if !has_room(device) && (tasks.awaited == 0 || device.is_host()) {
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

/// Switches each of a task's jobs to the selector's latest kernel for its device, if there is memory
/// for that kernel's scratch. A kernel that has been found wrong is replaced even if there is not.
pub fn refresh_choices<W>(
    task: &mut Task<W>,
    device: DeviceId,
    tensors: &Tensors,
    heaps: &mut Heaps,
) {
    let (jobs, choices) = match &mut task.work {
        Work::Job { job, choice, .. } => (std::slice::from_ref(&*job), choice.as_mut_slice()),
        Work::Replay(segment) => {
            (&segment.replay.jobs[segment.range.clone()], &mut segment.choices[..])
        }
        _ => return,
    };
    for (job, current) in jobs.iter().zip(choices) {
        let plan = job.route.plan();
        if Arc::ptr_eq(&plan, &current.plan) {
            continue;
        }
        let Some(latest) = Chosen::on(device, &plan) else { continue };
        if heaps[device].limit.is_some() {
            let needed = fit::run_bytes(&latest.kernel, &job.tensors, tensors);
            let extra = needed.saturating_sub(task.temporary_bytes);
            if !heaps.has_room(device, extra) && !current.variant_usage.is_suspect() {
                continue;
            }
            heaps[device].allocate_temporary(extra);
            task.temporary_bytes += extra;
        }
        *current = latest;
    }
}

/// Makes it too late to cancel a task, and decides which of its jobs to time.
pub fn commit<W: Waiter>(task: &mut Task<W>, device: &mut Device, now: Duration) {
    let waiter = match &task.work {
        Work::Job { waiter, .. } => waiter,
        Work::Replay(segment) => &segment.waiter,
        _ => return,
    };
    if !waiter.commit() {
        task.failure = Some(Error::cancelled());
    }
    match &mut task.work {
        _ if task.failure.is_some() => {}
        Work::Job { job, choice: Some(choice), sample_weight, .. } => {
            *sample_weight = job.route.tuned().count_job(choice, false);
        }
        Work::Replay(segment) => replay::dispatch::count_jobs(segment, device, now),
        _ => {}
    }
}

/// The jobs that a trial can be attached to, just ahead of this task.
pub fn first_jobs<W>(task: &Task<W>) -> impl Iterator<Item = &Arc<JobSpec>> {
    let (job, segment) = match &task.work {
        _ if task.failure.is_some() => (None, None),
        Work::Job { job, .. } => (Some(job), None),
        _ => (None, task.segment()),
    };
    job.into_iter().chain(segment.into_iter().flat_map(replay::dispatch::first_jobs))
}

/// What a task's device is to do. While a trace is recorded, every order is timed.
pub fn message<W>(id: TaskId, task: &Task<W>, is_traced: bool, tensors: &Tensors) -> DeviceMessage {
    let trial = task.origin.is_trial();
    let (mut timed, mut expected) = (trial || is_traced, None);
    let action = match &task.work {
        _ if task.failure.is_some() => Action::Skip,
        Work::Job { job, choice: Some(choice), sample_weight, .. } => {
            timed |= sample_weight.is_some();
            expected = choice.selection.chosen.time;
            tensors.run_action(&choice.kernel, &job.tensors, &job.scalars)
        }
        Work::Replay(segment) if !segment.range.is_empty() => {
            return DeviceMessage::Replay(replay::dispatch::orders(
                id, segment, is_traced, tensors,
            ));
        }
        Work::Read { part, view_buffer: Some(buffer), .. } => {
            Action::Download { from: tensors.operand(*part), to: buffer.clone() }
        }
        Work::Write { part, values, .. } => {
            Action::Upload { from: values.clone(), to: tensors.operand(*part) }
        }
        Work::Lend { tensor, shared, .. } => {
            Action::Lend(tensors.operand(tensors.whole(*tensor)), shared.clone())
        }
        Work::Transfer { action, tensor, .. } => {
            timed |= tensors[*tensor].host.len() >= MIN_TIMED_BYTES;
            (**action).clone()
        }
        Work::Scratch { action, .. } => (**action).clone(),
        Work::Replay(_) | Work::Fence(_) => Action::Skip,
        Work::Job { .. } | Work::Read { .. } => unreachable!("it was placed on no device"),
    };
    let is_only_timed = matches!(task.work, Work::Scratch { is_only_timed: true, .. });
    DeviceMessage::Order(Order { task: id, action, timed, expected, trial, is_only_timed })
}

/// Sends a task's message, and wakes the tasks that waited for its dispatch.
pub fn send<W>(
    id: TaskId,
    message: DeviceMessage,
    now: Duration,
    tasks: &mut Tasks<W>,
    device: &mut Device,
    cache: &mut Cache<W>,
    messages: &mut Messages,
) {
    let task = &mut tasks[id];
    for kernel in task.kernels() {
        cache.touch(kernel.fingerprint);
    }
    task.stage = Stage::Dispatched;
    task.predicted_end = device.queue.record_dispatch(id, task, now);
    let waiting = std::mem::take(&mut task.edges.woken_by_dispatch);
    tasks.awaited -= usize::from(tasks[id].stream().is_some());
    tasks.wake(waiting);
    messages.push((device.id, message));
}
