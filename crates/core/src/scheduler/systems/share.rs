//! Share: what differs for the tasks of a call that uses [shared memory](crate::shared).

use std::sync::Arc;

use smallvec::smallvec;

use super::{admit, buffers};
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::message::{DeviceMessage, TaskId, TensorId};
use crate::scheduler::components::{Devices, Heaps, Memory, Replica, Task, TaskIds, Tasks};
use crate::scheduler::components::{Tensors, Work};
use crate::scheduler::event::{Command, Commands, Waiter};
use crate::shared::Shared;

pub fn lend_task<W: Waiter>(tensor: TensorId, shared: Arc<Shared>, waiter: W) -> Task<W> {
    let (handover, work) = (waiter.handover().cloned(), Work::Lend { tensor, shared, waiter });
    Task { handover, ..Task::new(work, smallvec![tensor], smallvec![tensor]) }
}

/// A read of each tensor that a task writes and whose home is the host. If the task runs on a GPU,
/// that brings the result home before the call ends.
pub fn write_backs<W: Waiter>(task: &Task<W>, tensors: &Tensors) -> Vec<Task<W>> {
    let (handover, waiter) = match (&task.handover, &task.work) {
        (Some(handover), Work::Job { waiter, .. }) => (handover, waiter),
        (Some(handover), Work::Replay(segment)) => (handover, &segment.waiter),
        _ => return Vec::new(),
    };
    let mut reads = Vec::new();
    for &tensor in task.writes.iter().filter(|&&id| tensors[id].home() == Some(Memory::Host)) {
        handover.defer();
        let read = admit::read_task(tensors.whole(tensor), Some(waiter.share()));
        reads.push(Task { handover: Some(handover.clone()), ..read });
    }
    reads
}

/// Puts a new task behind the last one on the same kind of shared memory. Two imports may be the same
/// memory, so their tensors do not show all that depends on what.
///
/// Streams that are followed do not wait for each other, or one thread's compile would stall all others.
pub fn follow_earlier<W>(
    id: TaskId,
    predecessors: &mut TaskIds,
    tasks: &mut Tasks<W>,
    devices: &mut Devices,
) {
    let Some(uses_host) = tasks[id].handover.as_ref().map(|it| it.uses_host) else { return };
    let on_stream = tasks[id].stream().and_then(|stream| {
        let (latest, own) = (
            &mut devices[stream.device].queue.last_on_stream,
            stream.is_followed.then_some(stream.handle),
        );
        let earlier = latest.iter().find(|it| it.0 == own).map(|it| it.1);
        latest.retain(|&(other, task)| other != own && tasks.contains(task));
        latest.push((own, id));
        earlier
    });
    let on_host = if uses_host { tasks.last_on_host.replace(id) } else { None };
    for earlier in [on_stream, on_host].into_iter().flatten() {
        let Some(task) = tasks.get(earlier) else { continue };
        // The CPU runs the orders of different tensors at once.
        if task.handover.as_ref().is_some_and(|it| it.stream.is_none()) {
            tasks.wait_for_finish(id, earlier);
        }
        if !predecessors.contains(&earlier) {
            predecessors.push(earlier);
        }
    }
}

/// The poison of an input that no task is about to heal. The application cannot see poison, so the
/// task fails before it touches any shared memory.
pub fn known_poison<W>(task: &Task<W>, tasks: &Tasks<W>, tensors: &Tensors) -> Option<Error> {
    task.handover.as_ref()?;
    let is_made = |replica: &Replica| replica.producer.is_none_or(|it| !tasks.contains(it));
    let inputs = task.reads.iter().map(|&id| &tensors[id]);
    inputs.filter(|it| it.replicas.iter().all(is_made)).find_map(|it| it.poison.clone())
}

/// Forgets the copies that a placed task has had made, since the application may change the original.
pub fn forget_copies<W>(task: &Task<W>, tensors: &mut Tensors) {
    if task.handover.is_none() {
        return;
    }
    for &id in &task.reads {
        let tensor = &mut tensors[id];
        if let Some(home) = tensor.home().and_then(|home| tensor.replica(home)) {
            tensor.replicas = smallvec![home];
        }
    }
}

/// The messages that go around a task's own and its trial's, if it goes on the application's stream.
pub fn bracket<W>(task: &Task<W>) -> Option<[DeviceMessage; 2]> {
    let handover = task.handover.as_ref()?;
    if task.failure.is_some() {
        handover.defer();
        return None;
    }
    let ends_step = task.segment().is_none_or(|it| it.range.end == it.replay.jobs.len());
    let join = DeviceMessage::JoinStream(task.stream()?.handle);
    Some([join, DeviceMessage::LeaveStream(handover.clone(), ends_step)])
}

/// If a retiring task lends a tensor, that is shared from now on. A GPU has given it its region already.
pub fn finish_lending<W>(
    task: &Task<W>,
    result: &mut Result<()>,
    tensors: &mut Tensors,
    heaps: &mut Heaps,
    commands: &mut Commands<W>,
) {
    let Work::Lend { tensor: id, shared, .. } = &task.work else { return };
    let (tensor, gpu) = (&mut tensors[*id], shared.home.gpu());
    if tensor.home().is_some() {
        return;
    }
    if gpu.is_none() && result.is_ok() {
        *result = tensor.host.lend().map(|region| _ = shared.region.set(region));
    }
    if shared.region.get().is_none() {
        return;
    }
    let own = std::mem::replace(&mut tensor.host, HostBuffer::of_shared(shared.clone()));
    commands.push(Command::Discard(own));
    buffers::pin(*id, gpu, tensor, heaps);
    let memory = gpu.map_or(Memory::Host, Memory::Device);
    let replica = tensor.replica(memory).unwrap_or(Replica { memory, producer: None });
    tensor.replicas = smallvec![replica];
    tensor.commit(memory);
}
