//! The memory that a background trial sets aside before it starts.

use super::expand::{AttachedJob, is_on_host};
use super::offer::lost_device;
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::Access;
use crate::message::{DeviceId, Step, Trial, footprint};
use crate::scheduler::components::{Devices, Heaps, Origin, Tasks, Tensors};
use crate::scheduler::systems::fit;

/// Reserves a background trial's memory on every GPU, or on none. Fails if that memory is not free,
/// or if any trial needs a lost device.
pub fn reserve<W>(
    trial: &Trial,
    origin: Origin,
    attached: Option<AttachedJob<'_>>,
    tasks: &Tasks<W>,
    tensors: &Tensors,
    devices: &Devices,
    heaps: &mut Heaps,
) -> Result<()> {
    if let Some(error) = lost_device(trial, devices) {
        return Err(error.clone());
    }
    if origin == Origin::ForegroundTrial {
        return Ok(());
    }
    let needed = devices.gpus().map(|gpu| {
        let steps = trial.steps.iter().map(|step| step_bytes(step, gpu, attached, tensors));
        let copies = argument_copy_bytes(trial, gpu, attached, tasks, tensors);
        (gpu, steps.sum::<u64>() + copies + helper_bytes(trial, gpu, tensors))
    });
    let needed = Vec::from_iter(needed);
    let on_card =
        |gpu| heaps.of_card(gpu).flat_map(|heap| needed.iter().find(|it| it.0 == heap.device));
    if !devices.gpus().all(|gpu| heaps.can_reserve(gpu, on_card(gpu).map(|it| it.1).sum())) {
        return Err(Error::out_of_memory("there is no room for a trial"));
    }
    for (gpu, bytes) in needed {
        heaps[gpu].set_reserved(bytes);
    }
    Ok(())
}

/// The most that one step needs on a GPU.
fn step_bytes(
    step: &Step,
    gpu: DeviceId,
    attached: Option<AttachedJob<'_>>,
    tensors: &Tensors,
) -> u64 {
    let argument_bytes = |counts: fn(Access) -> bool| -> u64 {
        let problem = step.kernel.problem();
        let arguments = problem.arguments().enumerate().filter(|(_, (arg, _))| counts(arg.access));
        let lengths = arguments.map(|(position, (_, len))| match attached {
            Some(it) if problem.view_kind(position).is_some() => it.job.tensors[position].len,
            _ => len,
        });
        lengths.map(footprint).sum()
    };
    let run_bytes = |parts| fit::run_bytes(&step.kernel, parts, tensors);
    let runs_here = step.device == gpu;
    match (&step.data, attached) {
        (Some(data), _) if runs_here => {
            data.tensors.iter().map(HostBuffer::len).map(footprint).sum::<u64>() + run_bytes(&[])
        }
        // It shares the job's read-only inputs.
        (None, Some(AttachedJob { job, device, .. })) if runs_here && device == gpu => {
            argument_bytes(|access| access != Access::Read) + run_bytes(&job.tensors)
        }
        (None, Some(_)) if runs_here => argument_bytes(|_| true) + run_bytes(&[]),
        // It runs elsewhere, on snapshots that are taken here.
        (None, Some(attached)) if attached.device == gpu => argument_bytes(Access::reads),
        (None, None) if runs_here => run_bytes(&[]),
        _ => 0,
    }
}

/// The most that a helper process holds on a GPU. It has a copy of one step's tensors at a time.
fn helper_bytes(trial: &Trial, gpu: DeviceId, tensors: &Tensors) -> u64 {
    let isolated = trial.steps.iter().filter(|it| it.device == gpu && it.kernel.is_isolated());
    let bytes = |it: &Step| it.kernel.problem().bytes() + fit::run_bytes(&it.kernel, &[], tensors);
    isolated.map(bytes).max().unwrap_or(0)
}

/// The snapshots that bring the job's inputs to the host, if the trial's outputs are compared.
fn argument_copy_bytes<W>(
    trial: &Trial,
    gpu: DeviceId,
    attached: Option<AttachedJob<'_>>,
    tasks: &Tasks<W>,
    tensors: &Tensors,
) -> u64 {
    let Some(AttachedJob { job, device, .. }) = attached else { return 0 };
    if device != gpu || !trial.steps.iter().any(|step| step.is_kept) {
        return 0;
    }
    (job.route.problem.arguments().zip(&job.tensors))
        .filter(|&((arg, _), &part)| arg.access.reads() && !is_on_host(part, tasks, tensors))
        .map(|(_, part)| footprint(part.len))
        .sum()
}
