//! Assign: a task whose device is decided is recorded on that device.

use smallvec::smallvec;

use super::buffers;
use crate::message::TaskId;
use crate::scheduler::components::{Devices, Heaps, Replica, Stage, Task, Tensors};

/// Adds a task to its device's backlog, and gives its tensors buffers there. From then on, that
/// device has the only replica of each tensor that the task writes.
pub fn assign<W>(
    id: TaskId,
    task: &mut Task<W>,
    tensors: &mut Tensors,
    devices: &mut Devices,
    heaps: &mut Heaps,
) {
    task.stage = Stage::Placed;
    let Some(device) = task.device else { return };
    let device = &mut devices[device];
    device.queue.record_placement(task.predicted);
    for &tensor in &task.writes {
        tensors[tensor].replicas = smallvec![Replica { memory: device.memory, producer: Some(id) }];
    }
    if !device.is_host() {
        buffers::occupy(task, tensors, &mut heaps[device.id]);
    }
}
