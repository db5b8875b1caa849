//! Compile: a task whose kernel is not compiled waits here, and its device's queue goes on.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Fingerprint, Kernel};
use crate::message::{CompilePriority, DeviceId, DeviceMessage, TaskId, Trial, TrialFunding};
use crate::scheduler::components::{Cache, Device, Origin, PendingCompile, Stage, TaskIds};
use crate::scheduler::components::{Tasks, Trials};
use crate::scheduler::event::{Command, Commands, Messages};

/// Whether a kernel must be compiled before the device is told to run it. A cached failure needs no
/// compile: the device reports it as the order's result.
pub fn is_needed<W>(kernel: &ComputeKernel, device: &Device, cache: &Cache<W>) -> bool {
    !device.is_host() && !cache.contains(kernel.fingerprint) && kernel.problem().output_bytes() > 0
}

/// Holds a runnable task back if one of its kernels has yet to be compiled. Returns whether it did.
pub fn hold_if_needed<W>(
    id: TaskId,
    tasks: &mut Tasks<W>,
    trials: &Trials<W>,
    device: &Device,
    cache: &mut Cache<W>,
    messages: &mut Messages,
) -> bool {
    let task = &mut tasks[id];
    let urgency = match (task.origin, &trials.running) {
        (Origin::BackgroundTrial, Some(running)) => trial_urgency(&running.outcome.trial),
        _ => CompilePriority::Now,
    };
    let mut is_held = false;
    for kernel in task.kernels() {
        if is_needed(kernel, device, cache) {
            let pending = start(kernel, urgency, device.id, cache, messages);
            // It waits for the first. Its next turn then finds any that has yet to end.
            if !std::mem::replace(&mut is_held, true) {
                pending.tasks.push(id);
            }
        }
    }
    if is_held {
        task.stage = Stage::Placed;
    }
    is_held
}

/// Compiles a kernel ahead of a trial, unless more compiles are under way than the trial looks
/// ahead to. That bound keeps the trials of many problems from evicting the kernels that serve jobs.
pub fn prefetch<W>(
    kernel: &Arc<ComputeKernel>,
    trial: &Trial,
    device: &Device,
    cache: &mut Cache<W>,
    messages: &mut Messages,
) {
    let has_room = cache.pending.len() <= trial.upcoming.len();
    if has_room && device.health.error().is_none() && is_needed(kernel, device, cache) {
        start(kernel, trial_urgency(trial), device.id, cache, messages);
    }
}

/// Compiles a kernel for a caller, or answers at once if it is cached or the device is lost.
pub fn request<W>(
    kernel: Arc<ComputeKernel>,
    caller: W,
    device: &Device,
    cache: &mut Cache<W>,
    messages: &mut Messages,
    commands: &mut Commands<W>,
) {
    if let Some(error) = device.health.error() {
        commands.push(reply(caller, &kernel, Err(error.clone())));
    } else if let Some(cached) = cache.touch(kernel.fingerprint) {
        commands.push(reply(caller, &kernel, cached.clone()));
    } else {
        start(&kernel, CompilePriority::Now, device.id, cache, messages)
            .callers
            .push((kernel, caller));
    }
}

/// Caches the result of a compile, and wakes the tasks and callers that waited for it.
pub fn finish<W>(
    fingerprint: Fingerprint,
    result: Result<Kernel>,
    tasks: &mut Tasks<W>,
    device: &mut Device,
    cache: &mut Cache<W>,
    messages: &mut Messages,
    commands: &mut Commands<W>,
) {
    let Some(pending) = cache.pending.remove(&fingerprint) else { return };
    if let Some(evicted) = cache.evict_if_full() {
        messages.push((device.id, DeviceMessage::Evict(evicted)));
    }
    cache.insert(fingerprint, result.clone(), pending.callers.is_empty());
    for id in pending.tasks.into_iter().rev() {
        tasks[id].stage = Stage::Runnable;
        device.queue.runnable.push_front(id, tasks[id].priority);
    }
    for (requested, caller) in pending.callers {
        commands.push(reply(caller, &requested, result.clone()));
    }
}

/// Empties a lost device's cache, and fails the callers who wait for its compiles.
pub fn abandon<W>(error: &Error, cache: &mut Cache<W>, commands: &mut Commands<W>) {
    cache.forget_kernels();
    for (requested, caller) in cache.pending.drain().flat_map(|(_, pending)| pending.callers) {
        commands.push(reply(caller, &requested, Err(error.clone())));
    }
}

/// Starts a compile, or joins the one that is under way.
fn start<'a, W>(
    kernel: &Arc<ComputeKernel>,
    urgency: CompilePriority,
    device: DeviceId,
    cache: &'a mut Cache<W>,
    messages: &mut Messages,
) -> &'a mut PendingCompile<W> {
    cache.demand.remove(kernel.fingerprint);
    cache.pending.entry(kernel.fingerprint).or_insert_with(|| {
        cache.totals.misses += 1;
        messages.push((device, DeviceMessage::Compile(kernel.clone(), urgency)));
        PendingCompile { tasks: TaskIds::new(), callers: Vec::new() }
    })
}

/// Several problems can share a compile, so the reply names the kernel that this caller asked for.
fn reply<W>(caller: W, requested: &ComputeKernel, result: Result<Kernel>) -> Command<W> {
    let result = result.map(|kernel| Kernel { compute_kernel: requested.clone(), ..kernel });
    Command::Compiled(caller, Box::new(result))
}

fn trial_urgency(trial: &Trial) -> CompilePriority {
    if trial.funding == TrialFunding::Caller {
        CompilePriority::Tuning
    } else {
        CompilePriority::ForTrial
    }
}
