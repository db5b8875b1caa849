//! Memory: what each GPU holds, and what must leave it to make room.
//!
//! A task claims all of its memory when it is placed. A placed task waits only for others that
//! are placed, so whatever is claimed comes free again, and a task that is starved gets its turn.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::Serialize;

use super::components::{Buffer, Memory, Replica, Task, Tensors, Work};
use super::{Waiter, World};
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, TensorArg};
use crate::message::{DeviceId, DeviceMessage, Part, TaskId, TensorId, footprint};

/// What a GPU holds for tensors and trials, and under a limit for scratch too. The CPU's is all 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The bytes now.
    pub bytes: u64,
    /// The most bytes so far.
    pub peak_bytes: u64,
    /// How often a tensor has had to leave, to make room.
    pub evictions: u64,
}

#[derive(Default)]
pub(super) struct Room {
    pub limit: Option<u64>,
    used: MemoryUse,
    /// The bytes of tensors that are pinned here, those that are sure to come free, and the trial's.
    pinned: u64,
    leaving: u64,
    lent: u64,
    /// Whether memory has run out, and all that can leave is doing so.
    is_clearing: bool,
    /// Under a limit or while clearing, the tensors that could leave, with the one used longest ago first.
    pub idle: BTreeMap<u64, TensorId>,
    clock: u64,
    /// Tasks that wait for memory, in the order that they came.
    starved: VecDeque<TaskId>,
}

impl Room {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Whether a trial of this size fits without taking anything from a job.
    pub fn can_lend(&self, bytes: u64) -> bool {
        bytes == 0 || (self.starved.is_empty() && self.has(bytes))
    }

    /// Sets what the trial has, which is nothing once it has ended.
    pub fn lend(&mut self, bytes: u64) {
        self.used.bytes -= std::mem::replace(&mut self.lent, bytes);
        self.take(bytes);
    }

    /// Takes back what a task had set aside.
    pub fn give_back(&mut self, temporary: u64) {
        self.used.bytes -= temporary;
        self.leaving -= temporary;
    }

    /// Forgets every task.
    pub fn start_over(&mut self, must_clear: bool) {
        self.starved.clear();
        self.idle.clear();
        (self.leaving, self.is_clearing) = (0, must_clear);
    }

    pub fn end_clearing(&mut self) {
        self.is_clearing = false;
        self.idle.retain(|_, _| self.limit.is_some());
    }

    fn has(&self, bytes: u64) -> bool {
        self.limit.is_none_or(|limit| self.used.bytes.saturating_add(bytes) <= limit)
    }

    fn take_briefly(&mut self, bytes: u64) {
        self.leaving += bytes;
        self.take(bytes);
    }

    fn take(&mut self, bytes: u64) {
        self.used.bytes += bytes;
        self.used.peak_bytes = self.used.peak_bytes.max(self.used.bytes);
    }
}

impl<W: Waiter> World<W> {
    pub fn memory_use(&self, device: DeviceId) -> MemoryUse {
        self.queues[device.0].room.used
    }

    /// Whether a device is up and could ever hold a task, beside what is pinned to it.
    pub(super) fn check_fit(
        &self,
        id: TaskId,
        device: DeviceId,
        kernel: Option<&Arc<ComputeKernel>>,
    ) -> Result<()> {
        let (task, queue) = (&self.tasks[id], &self.queues[device.0]);
        queue.health.error().cloned().map_or(Ok(()), Err)?;
        let (name, most) = (&queue.info.name, queue.info.limits.max_tensor_bytes);
        let mut lengths = task.tensors().map(|tensor| self.tensors[tensor].host.len() as u64);
        if let Some(len) = lengths.find(|&len| len > most) {
            return Err(Error::out_of_memory(format!(
                "a tensor has {len} bytes, and one on {name} can have {most}"
            )));
        }
        let Some(limit) = queue.room.limit else { return Ok(()) };
        let needed = self.bytes(task, |tensor| self.tensors[tensor].pin != Some(device))
            + self.temporary(task, kernel);
        match queue.room.pinned {
            pinned if needed + pinned <= limit => Ok(()),
            0 => Err(Error::out_of_memory(format!(
                "it needs {needed} bytes on {name}, whose `memory_limit` is {limit}"
            ))),
            pinned => Err(Error::out_of_memory(format!(
                "it needs {needed} bytes on {name} beside {pinned} that are pinned, and the `memory_limit` is {limit}"
            ))),
        }
    }

    /// Makes room for a task, or has it wait for some: behind the others, unless it `is_first`.
    pub(super) fn claim_room(&mut self, id: TaskId, device: DeviceId, is_first: bool) -> bool {
        let (task, room) = (&self.tasks[id], &self.queues[device.0].room);
        if room.limit.is_none() || self.is_on_loan(task) {
            return true;
        }
        let temporary = self.temporary(task, task.kernel());
        let needed =
            temporary + self.bytes(task, |tensor| !self.tensors[tensor].has_buffer(device));
        let is_first = is_first || room.starved.is_empty();
        let has_room = is_first && self.make_room(id, device, needed);
        let room = &mut self.queues[device.0].room;
        match (has_room, is_first) {
            (true, _) => {
                room.take_briefly(temporary);
                self.tasks[id].temporary = temporary;
            }
            (false, true) => room.starved.push_front(id),
            (false, false) => room.starved.push_back(id),
        }
        has_room
    }

    pub(super) fn place_starved(&mut self) {
        for device in (0..self.queues.len()).map(DeviceId) {
            while let Some(id) = self.queues[device.0].room.starved.pop_front() {
                self.place(id, Some(device));
                if self.queues[device.0].room.starved.front() == Some(&id) {
                    break;
                }
            }
        }
    }

    /// Changes what a placed task has set aside to what another kernel needs, if there is room or
    /// if it `must`.
    pub(super) fn set_aside(
        &mut self,
        id: TaskId,
        device: DeviceId,
        kernel: &Arc<ComputeKernel>,
        must: bool,
    ) -> bool {
        if self.queues[device.0].room.limit.is_none() {
            return true;
        }
        let task = &self.tasks[id];
        let more = self.temporary(task, Some(kernel)).saturating_sub(task.temporary);
        let room = &mut self.queues[device.0].room;
        let is_allowed = must || room.has(more);
        if is_allowed {
            room.take_briefly(more);
            self.tasks[id].temporary += more;
        }
        is_allowed
    }

    /// Gives each of a placed task's tensors a buffer, which stays while the task does.
    pub(super) fn occupy(&mut self, id: TaskId, device: DeviceId) {
        let queue = &mut self.queues[device.0];
        for tensor in self.tasks[id].tensors().filter(|_| queue.memory != Memory::Host) {
            let tensor = &mut self.tensors[tensor];
            if let Some(buffer) = tensor.buffer(device) {
                buffer.users += 1;
                queue.room.idle.remove(&buffer.last_used);
            } else {
                tensor.buffers.push(Buffer { device, users: 1, last_used: 0 });
                queue.room.take(tensor.footprint);
            }
        }
    }

    /// Undoes [`Self::occupy`], and ends an eviction.
    pub(super) fn vacate(&mut self, task: &Task<W>, device: DeviceId, result: &Result<()>) {
        self.queues[device.0].room.give_back(task.temporary);
        for tensor in task.tensors() {
            if let Some(buffer) = self.tensors[tensor].buffer(device) {
                buffer.users -= 1;
                self.list_if_idle(tensor, device);
            }
        }
        let Work::Transfer { tensor: id, evicts: true, .. } = task.work else { return };
        let (tensor, room) = (&mut self.tensors[id], &mut self.queues[device.0].room);
        tensor.eviction.take_if(|eviction| !self.tasks.contains_key(*eviction));
        room.leaving -= tensor.footprint;
        match (result, tensor.buffer(device)) {
            // Otherwise it would be tried again for ever.
            (Err(error), _) => {
                if let Some(starved) = room.starved.pop_front() {
                    self.tasks[starved].doomed = Some(error.clone().at("making room"));
                    self.unblocked.push_back(starved);
                }
            }
            (Ok(()), Some(buffer)) if room.idle.contains_key(&buffer.last_used) => {
                self.evict(id, device)
            }
            _ => {}
        }
    }

    pub(super) fn pin(&mut self, id: TensorId, device: Option<DeviceId>) {
        let tensor = &mut self.tensors[id];
        let (earlier, bytes) = (std::mem::replace(&mut tensor.pin, device), tensor.footprint);
        if let Some(device) = device {
            let room = &mut self.queues[device.0].room;
            room.pinned += bytes;
            tensor.buffer(device).map(|buffer| room.idle.remove(&buffer.last_used));
        }
        if let Some(earlier) = earlier {
            self.queues[earlier.0].room.pinned -= bytes;
            self.list_if_idle(id, earlier);
        }
    }

    /// Gives a tensor's buffer back to its device.
    pub(super) fn free(&mut self, id: TensorId, device: DeviceId) {
        let (tensor, room) = (&mut self.tensors[id], &mut self.queues[device.0].room);
        tensor.buffer(device).map(|buffer| room.idle.remove(&buffer.last_used));
        tensor.buffers.retain(|buffer| buffer.device != device);
        tensor.held.retain(|memory| *memory != Memory::Device(device));
        room.used.bytes -= tensor.footprint;
        self.messages.push((device, DeviceMessage::Free(id)));
    }

    /// The most that a run may take besides its tensors: a kernel's scratch, and a copy of each
    /// argument that the device might not be able to bind where it is.
    pub(super) fn run_bytes(&self, kernel: &ComputeKernel, parts: &[Part]) -> u64 {
        let args = kernel.problem().operation().tensors();
        let is_staged = |&(position, part): &(usize, &Part)| {
            let writes_it = |(arg, other): (&TensorArg, &Part)| {
                arg.access.writes() && other.tensor == part.tensor
            };
            let writer = args.iter().zip(parts).position(writes_it);
            *part != self.whole(part.tensor) || writer.is_some_and(|writer| writer != position)
        };
        let staged = parts.iter().enumerate().filter(is_staged);
        let scratch = kernel.scratch().unwrap_or_default().into_iter().map(|(len, _)| len);
        staged.map(|(_, part)| part.len).chain(scratch).map(footprint).sum()
    }

    fn temporary(&self, task: &Task<W>, kernel: Option<&Arc<ComputeKernel>>) -> u64 {
        match (&task.work, kernel) {
            (Work::Job { job, .. }, Some(kernel)) => self.run_bytes(kernel, &job.tensors),
            (_, Some(kernel)) => self.run_bytes(kernel, &[]),
            (Work::Write { part, .. }, _) if !task.reads.is_empty() && !part.is_whole_words() => {
                footprint(part.len)
            }
            _ => 0,
        }
    }

    /// What those of a task's tensors take that `count`.
    fn bytes(&self, task: &Task<W>, count: impl Fn(TensorId) -> bool) -> u64 {
        let mut tensors = Tensors::from_iter(task.tensors().filter(|&tensor| count(tensor)));
        tensors.sort_unstable();
        tensors.dedup();
        tensors.iter().map(|&tensor| self.tensors[tensor].footprint).sum()
    }

    /// Evicts until these bytes are free or soon will be. Returns whether they are free now.
    fn make_room(&mut self, id: TaskId, device: DeviceId, bytes: u64) -> bool {
        loop {
            let room = &self.queues[device.0].room;
            let excess = (room.used.bytes + bytes).saturating_sub(room.limit.unwrap_or(u64::MAX));
            let mut idle = room.idle.values().copied();
            match idle.find(|&idle| self.tasks[id].tensors().all(|own| own != idle)) {
                // What a trial has is waited for, so that nothing is evicted for its sake.
                Some(victim) if excess > room.leaving + room.lent => self.evict(victim, device),
                _ => return excess == 0,
            }
        }
    }

    pub(super) fn evict_all(&mut self, device: DeviceId) {
        for tensor in Vec::from_iter(self.queues[device.0].room.idle.values().copied()) {
            self.evict(tensor, device);
        }
    }

    /// Frees an idle buffer, or if it has the only copy, starts that on its way to the host.
    fn evict(&mut self, id: TensorId, device: DeviceId) {
        let (tensor, memory) = (&mut self.tensors[id], Memory::Device(device));
        let is_only_copy =
            tensor.replicas[0].memory == memory && tensor.replica(Memory::Host).is_none();
        if is_only_copy && tensor.poison.is_none() {
            self.queues[device.0].room.leaving += tensor.footprint;
            self.tensors[id].eviction = Some(self.start_transfer(id, Memory::Host, false, true));
            return;
        }
        tensor.replicas.retain(|replica| replica.memory != memory);
        if is_only_copy {
            tensor.replicas.insert(0, Replica { memory: Memory::Host, producer: None });
        }
        self.queues[device.0].room.used.evictions += 1;
        self.free(id, device);
    }

    pub(super) fn list_if_idle(&mut self, id: TensorId, device: DeviceId) {
        let (tensor, room) = (&mut self.tensors[id], &mut self.queues[device.0].room);
        let may_leave = (room.limit.is_some() || room.is_clearing)
            && tensor.pin != Some(device)
            && tensor.footprint > 0;
        if let Some(buffer) = tensor.buffer(device).filter(|buffer| may_leave && buffer.users == 0)
        {
            room.clock += 1;
            room.idle.remove(&std::mem::replace(&mut buffer.last_used, room.clock));
            room.idle.insert(room.clock, id);
        }
    }
}
