//! Buffers: a tensor gets one on a GPU when a task there first uses it. It keeps the buffer until it
//! is evicted or released.

use crate::message::{DeviceId, DeviceMessage, TensorId};
use crate::scheduler::components::{Buffer, Heap, Heaps, Memory, Task, TensorState, Tensors};
use crate::scheduler::event::{Command, Commands, Messages};

/// Gives each of a placed task's tensors a buffer, which cannot be evicted until the task retires.
pub fn occupy<W>(task: &Task<W>, tensors: &mut Tensors, heap: &mut Heap) {
    for id in task.tensors() {
        let tensor = &mut tensors[id];
        if let Some(buffer) = tensor.buffer_mut(heap.device) {
            buffer.users += 1;
            heap.unmark_idle(tensor);
        } else {
            tensor.buffers.push(Buffer { device: heap.device, users: 1, last_used: 0 });
            heap.allocate(tensor.footprint);
        }
    }
}

/// Undoes [`occupy`] for a task that retires, and frees its temporary memory.
pub fn vacate<W>(task: &Task<W>, tensors: &mut Tensors, heap: &mut Heap) {
    heap.free_temporary(task.temporary_bytes);
    for id in task.tensors() {
        let tensor = &mut tensors[id];
        if let Some(buffer) = tensor.buffer_mut(heap.device) {
            buffer.users -= 1;
            heap.mark_idle_if_unused(id, tensor);
        }
    }
}

/// Stops a card's pools once it has used two APIs under a limit. A pool keeps within what its own API
/// leaves of the limit, so two could exceed it.
pub fn limit_pools(device: DeviceId, heaps: &mut Heaps, messages: &mut Messages) {
    if heaps[device].limit.is_none() || !heaps[device].is_pooling {
        return;
    }
    let in_use = || heaps.of_card(device).filter(|heap| heap.used.peak_bytes > 0);
    if in_use().count() > 1 {
        for id in Vec::from_iter(in_use().map(|heap| heap.device)) {
            heaps[id].is_pooling = false;
            messages.push((id, DeviceMessage::StopPooling));
        }
    }
}

/// Pins a tensor to a device, or unpins it.
pub fn pin(id: TensorId, device: Option<DeviceId>, tensor: &mut TensorState, heaps: &mut Heaps) {
    let earlier = std::mem::replace(&mut tensor.pin, device);
    if let Some(device) = device {
        heaps[device].pinned += tensor.footprint;
        heaps[device].unmark_idle(tensor);
    }
    if let Some(earlier) = earlier {
        heaps[earlier].pinned -= tensor.footprint;
        heaps[earlier].mark_idle_if_unused(id, tensor);
    }
}

/// Frees a tensor's buffer on one device.
pub fn free(id: TensorId, tensor: &mut TensorState, heap: &mut Heap, messages: &mut Messages) {
    heap.unmark_idle(tensor);
    heap.free(tensor.footprint);
    tensor.buffers.retain(|buffer| buffer.device != heap.device);
    tensor.committed.retain(|memory| *memory != Memory::Device(heap.device));
    messages.push((heap.device, DeviceMessage::Free(id)));
}

/// Drops one reference to a tensor. After the last, frees the tensor everywhere.
pub fn release<W>(
    id: TensorId,
    tensors: &mut Tensors,
    heaps: &mut Heaps,
    messages: &mut Messages,
    commands: &mut Commands<W>,
) {
    tensors[id].references -= 1;
    if tensors[id].references == 0
        && let Some(mut tensor) = tensors.remove(id)
    {
        pin(id, None, &mut tensor, heaps);
        while let Some(&Buffer { device, .. }) = tensor.buffers.last() {
            free(id, &mut tensor, &mut heaps[device], messages);
        }
        commands.push(Command::Discard(tensor.host));
    }
}
