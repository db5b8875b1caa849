//! Evict: a task claims memory on a GPU, and idle tensors move to the host to make room for it.
//!
//! A task claims all of its memory when it is placed, and a placed task waits only for other placed
//! tasks. So all claimed memory is freed in the end, and waiting for memory cannot deadlock.

use super::{buffers, fit, transfer};
use crate::error::Result;
use crate::message::{DeviceId, TaskId, TensorId};
use crate::scheduler::components::{Devices, Heaps, Memory, Origin, Replica, Task, Tasks};
use crate::scheduler::components::{Tensors, Work};
use crate::scheduler::event::Messages;

/// Claims a task's memory, and evicts the least recently used tensors if it must. Returns false if
/// the task has to wait, in which case it is in the heap's queue.
pub fn claim<W>(
    id: TaskId,
    device: DeviceId,
    tasks: &mut Tasks<W>,
    tensors: &mut Tensors,
    devices: &mut Devices,
    heaps: &mut Heaps,
    messages: &mut Messages,
) -> bool {
    let (task, heap) = (&tasks[id], &mut heaps[device]);
    if heap.limit.is_none() || task.origin == Origin::BackgroundTrial {
        return true;
    }
    if heap.waiting.front().is_some_and(|&first| first != id) {
        heap.waiting.push_back(id);
        return false;
    }

    let temporary = fit::temporary_bytes(task, task.kernel(), tensors);
    let needed = temporary + fit::tensor_bytes(task, tensors, |it| it.buffer(device).is_none());
    while heaps.needs_eviction(device, needed) {
        // The task's own tensors may go too, from another API of the card.
        let victim = heaps.of_card(device).find_map(|heap| {
            let is_needed =
                |idle| heap.device == device && tasks[id].tensors().any(|own| own == idle);
            Some((heap.idle().find(|&idle| !is_needed(idle))?, heap.device))
        });
        let Some((victim, holder)) = victim else { break };
        evict(victim, holder, tasks, tensors, devices, heaps, messages);
    }

    let (has_room, heap) = (heaps.has_room(device, needed), &mut heaps[device]);
    if !has_room {
        if heap.waiting.is_empty() {
            heap.waiting.push_back(id);
        }
        return false;
    }
    heap.allocate_temporary(temporary);
    tasks[id].temporary_bytes = temporary;
    true
}

/// Evicts every idle tensor from a device.
pub fn flush<W>(
    device: DeviceId,
    tasks: &mut Tasks<W>,
    tensors: &mut Tensors,
    devices: &mut Devices,
    heaps: &mut Heaps,
    messages: &mut Messages,
) {
    for tensor in Vec::from_iter(heaps[device].idle()) {
        evict(tensor, device, tasks, tensors, devices, heaps, messages);
    }
}

/// Frees a tensor's buffer once its eviction has downloaded it, unless it is in use again.
pub fn finish<W>(
    download: &Task<W>,
    result: &Result<()>,
    tasks: &mut Tasks<W>,
    tensors: &mut Tensors,
    devices: &mut Devices,
    heaps: &mut Heaps,
    messages: &mut Messages,
) {
    let (&Work::Transfer { tensor: id, .. }, Some(device)) = (&download.work, download.device)
    else {
        return;
    };
    let (tensor, heap) = (&mut tensors[id], &mut heaps[device]);
    // A later eviction of the same tensor may be under way.
    tensor.eviction.take_if(|eviction| !tasks.contains(*eviction));
    heap.pending_free -= tensor.footprint;
    if let Err(error) = result {
        // The task that wanted the room fails, or it would retry the eviction for ever.
        let mut card = heap.card.clone().into_iter();
        if let Some(waiting) = card.find_map(|device| heaps[device].waiting.pop_front()) {
            tasks[waiting].failure = Some(error.clone().at("making room"));
            tasks.unblocked.push_back(waiting);
        }
    } else if heap.is_idle(tensor) {
        evict(id, device, tasks, tensors, devices, heaps, messages);
    }
}

/// Frees an idle buffer. If that holds the only copy, starts a download instead.
fn evict<W>(
    id: TensorId,
    device: DeviceId,
    tasks: &mut Tasks<W>,
    tensors: &mut Tensors,
    devices: &mut Devices,
    heaps: &mut Heaps,
    messages: &mut Messages,
) {
    let (tensor, heap) = (&mut tensors[id], &mut heaps[device]);
    let is_only_copy = tensor.download_source() == Some(device);
    if is_only_copy && tensor.poison.is_none() {
        heap.pending_free += tensor.footprint;
        let download =
            transfer::start(id, Memory::Host, Origin::Eviction, tasks, tensors, devices, heaps);
        tensors[id].eviction = Some(download);
        return;
    }
    tensor.replicas.retain(|replica| replica.memory != Memory::Device(device));
    if is_only_copy {
        // Its values are poisoned, so the host's stale copy is as good.
        tensor.replicas.insert(0, Replica { memory: Memory::Host, producer: None });
    }
    heap.used.evictions += 1;
    buffers::free(id, tensor, heap, messages);
}
