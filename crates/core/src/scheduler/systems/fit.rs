//! Fit: how much memory a task needs on a GPU, and whether it could ever get that much.

use std::sync::Arc;

use crate::device::Alignment;
use crate::error::{Error, Result};
use crate::kernel::ComputeKernel;
use crate::message::{Part, footprint};
use crate::route::Chosen;
use crate::scheduler::components::{Device, Heaps, Task, TensorIds, TensorState, Tensors, Work};
use crate::scheduler::event::JobSpec;

/// Fails if the device is lost, or could not hold the task even with only pinned tensors beside it.
/// `temporary` gives the bytes that it needs besides its tensors.
pub fn check<W>(
    task: &Task<W>,
    temporary: impl FnOnce() -> u64,
    tensors: &Tensors,
    device: &Device,
    heaps: &Heaps,
) -> Result<()> {
    if let Some(error) = device.health.error() {
        return Err(error.clone());
    }
    let (name, max_len) = (&device.info.name, device.info.limits.max_tensor_bytes);
    let mut lengths = task.tensors().map(|tensor| tensors[tensor].host.len() as u64);
    if let Some(len) = lengths.find(|&len| len > max_len) {
        return Err(Error::out_of_memory(format!(
            "a tensor has {len} bytes, and one on {name} can have {max_len}"
        )));
    }
    let Some(limit) = heaps[device.id].limit else { return Ok(()) };
    let needed = tensor_bytes(task, tensors, |tensor| tensor.pin != Some(device.id)) + temporary();
    match heaps.of_card(device.id).map(|heap| heap.pinned).sum::<u64>() {
        pinned if needed + pinned <= limit => Ok(()),
        0 => Err(Error::out_of_memory(format!(
            "it needs {needed} bytes on {name}, whose `memory_limit` is {limit}"
        ))),
        pinned => Err(Error::out_of_memory(format!(
            "it needs {needed} bytes on {name} beside {pinned} that are pinned, and the `memory_limit` is {limit}"
        ))),
    }
}

/// The total footprint of those of a task's tensors that pass a filter.
pub fn tensor_bytes<W>(
    task: &Task<W>,
    tensors: &Tensors,
    filter: impl Fn(&TensorState) -> bool,
) -> u64 {
    let mut ids = TensorIds::from_iter(task.tensors().filter(|&id| filter(&tensors[id])));
    ids.sort_unstable();
    ids.dedup();
    ids.iter().map(|&id| tensors[id].footprint).sum()
}

/// The most that a task needs besides its tensors, if it runs this kernel.
pub fn temporary_bytes<W>(
    task: &Task<W>,
    kernel: Option<&Arc<ComputeKernel>>,
    tensors: &Tensors,
) -> u64 {
    match (&task.work, kernel) {
        (Work::Replay(segment), _) => segment_bytes(segment.jobs(), &segment.choices, tensors),
        (Work::Job { job, .. }, Some(kernel)) => run_bytes(kernel, &job.tensors, tensors),
        (_, Some(kernel)) => run_bytes(kernel, &[], tensors),
        (&Work::Write { part, .. }, None) if tensors.is_view(part) && !part.is_whole_words() => {
            footprint(part.len)
        }
        _ => 0,
    }
}

/// The most that any one of these jobs needs besides its tensors, under its choice.
pub fn segment_bytes(jobs: &[Arc<JobSpec>], choices: &[Chosen], tensors: &Tensors) -> u64 {
    let bytes = |(job, it): (&Arc<JobSpec>, &Chosen)| run_bytes(&it.kernel, &job.tensors, tensors);
    jobs.iter().zip(choices).map(bytes).max().unwrap_or(0)
}

/// The most that a run needs besides its tensors: the kernel's scratch, and the staged arguments.
pub fn run_bytes(kernel: &ComputeKernel, parts: &[Part], tensors: &Tensors) -> u64 {
    let args = kernel.problem().operation().tensors();
    let may_be_staged = |&position: &usize| {
        let host = &tensors[parts[position].tensor].host;
        let writes = |other: usize| args[other].access.writes();
        // A strided argument's part is aligned, and shares its tensor with no output.
        (kernel.problem().view_kind(position).is_none()
            && Alignment::WHOLE_TENSOR.needs_staging(position, parts, host.len(), writes))
            || Alignment::STRICTEST.rejects(host.gpu_region(), parts[position])
            || (0..parts.len()).any(|other| {
                host.shares_resource(&tensors[parts[other].tensor].host) && writes(other)
            })
    };
    let staged = (0..parts.len()).filter(may_be_staged).map(|position| parts[position].len);
    let scratch = kernel.scratch().unwrap_or_default().into_iter().map(|(len, _)| len);
    staged.chain(scratch).map(footprint).sum()
}
