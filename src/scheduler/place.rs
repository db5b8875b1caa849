//! Place: a job goes to the device where it should finish first.

use std::time::Duration;

use smallvec::smallvec;

use super::components::{Memory, Replica, Stage, Tensors, Work};
use super::{Job, Waiter, World};
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::DeviceKind;
use crate::message::{Choice, Chosen, DeviceId, TaskId, TensorId};

impl<W: Waiter> World<W> {
    /// Gives a task its device, brings its inputs there, and holds it behind its predecessors.
    /// It has already had its turn to wait for memory on the device `first_on`.
    pub(super) fn place(&mut self, id: TaskId, first_on: Option<DeviceId>) {
        if self.is_clearing {
            return self.stranded.push(id);
        }
        if let Err(error) = self.tasks[id].doomed.clone().map_or_else(|| self.decide(id), Err) {
            if self.tasks[id].doomed.is_none() && self.is_device_due() {
                return self.stranded.push(id);
            }
            (self.tasks[id].device, self.tasks[id].doomed) = (None, Some(error));
        }
        let device = self.tasks[id].device;
        if device.is_some_and(|device| !self.claim_room(id, device, first_on == Some(device))) {
            return;
        }

        if self.tasks[id].doomed.is_none() {
            self.add_regret(id);
            for tensor in self.tasks[id].reads.clone() {
                self.bring(tensor, self.memory_of(device), id);
            }
        }
        for predecessor in std::mem::take(&mut self.tasks[id].links.predecessors) {
            self.follow(id, predecessor);
        }
        for position in 0..self.tasks[id].writes.len() {
            if let Some(eviction) = self.tensors[self.tasks[id].writes[position]].eviction {
                self.follow(id, eviction);
            }
        }
        self.settle(id);
        self.unblock_if_free(id);
    }

    /// Books a task on its device, which from now on has the only valid copy of what it writes.
    pub(super) fn settle(&mut self, id: TaskId) {
        let task = &mut self.tasks[id];
        task.stage = Stage::Placed;
        let Some(device) = task.device else { return };
        let queue = &mut self.queues[device.0];
        queue.queued += 1;
        queue.placed += task.predicted;
        for &tensor in &task.writes {
            self.tensors[tensor].replicas =
                smallvec![Replica { memory: queue.memory, producer: Some(id) }];
        }
        self.occupy(id, device);
    }

    /// Picks a task's device, or says why it can have none.
    fn decide(&mut self, id: TaskId) -> Result<()> {
        let task = &self.tasks[id];
        let (device, chosen) = match &task.work {
            Work::Job { waiter, .. } if waiter.has_cancelled() => return Err(Error::cancelled()),
            Work::Job { job, .. } => {
                let chosen = self.choose(id, job).map_err(|error| error.at(&job.route.problem))?;
                (Some(chosen.device), Some(chosen))
            }
            Work::Write { part, .. } => (Some(self.home(id, part.tensor)?), None),
            // A view is read from where its tensor is, and the rest stays there.
            Work::Read { part, .. } => {
                let tensor = &self.tensors[part.tensor];
                let is_alone =
                    part.len < tensor.host.len() && tensor.replica(Memory::Host).is_none();
                (tensor.replicas[0].memory.device().filter(|_| is_alone), None)
            }
            _ => {
                let own = task.device.filter(|_| !self.is_on_loan(task));
                return own.map_or(Ok(()), |device| self.check_fit(id, device, task.kernel()));
            }
        };
        let task = &mut self.tasks[id];
        task.device = device;
        match &mut task.work {
            Work::Job { choice, .. } => {
                task.predicted = chosen.as_ref().map_or(Duration::ZERO, |chosen| chosen.predicted);
                *choice = chosen;
            }
            Work::Read { part, piece, .. } => *piece = device.map(|_| HostBuffer::zeros(part.len)),
            _ => {}
        }
        Ok(())
    }

    /// Of the choices that pins and memory allow, the one that should finish first.
    fn choose(&self, id: TaskId, job: &Job) -> Result<Chosen> {
        let (plan, pin, mut refusal) = (job.route.plan(), self.pin_of(id)?, None);
        let able = plan.iter().enumerate().filter(|(_, choice)| {
            pin.is_none_or(|pin| pin == choice.device)
                && self
                    .check_fit(id, choice.device, Some(&choice.kernel))
                    .map_err(|error| refusal = Some(error))
                    .is_ok()
        });
        // A software GPU shares the CPU's cores, so spilling work onto it gains nothing.
        let rank = |&(index, choice): &(usize, &Choice)| {
            let is_spill =
                index > 0 && self.queues[choice.device.0].info.kind == DeviceKind::SoftwareGpu;
            (
                self.tasks[id].setbacks.shuns(choice.device),
                is_spill,
                if plan.len() > 1 { self.finish(id, choice) } else { Duration::ZERO },
            )
        };
        match able.min_by_key(rank) {
            Some((index, _)) => Ok(Chosen { plan, index }),
            None => Err(refusal.unwrap_or_else(|| {
                let name = pin.map_or("", |pin| &self.queues[pin.0].info.name);
                Error::call(format!("a tensor is pinned to {name}, where no kernel may serve it"))
            })),
        }
    }

    /// The device that a task's outputs are pinned to, or else its first pinned input.
    fn pin_of(&self, id: TaskId) -> Result<Option<DeviceId>> {
        let (task, pin) = (&self.tasks[id], |tensor: &TensorId| self.tensors[*tensor].pin);
        let mut outputs = task.writes.iter().filter_map(pin);
        let Some(first) = outputs.next() else { return Ok(task.reads.iter().find_map(pin)) };
        match outputs.find(|&other| other != first) {
            None => Ok(Some(first)),
            Some(other) => {
                let [first, other] = [first, other].map(|device| &self.queues[device.0].info.name);
                Err(Error::call(format!("its outputs are pinned to {first} and to {other}")))
            }
        }
    }

    /// Where a host write goes: to the tensor's pin, or where it is in use and fits, or else to the CPU.
    fn home(&self, id: TaskId, tensor: TensorId) -> Result<DeviceId> {
        let tensor = &self.tensors[tensor];
        let in_use = tensor.buffers.iter().map(|buffer| buffer.device).find(|&device| {
            tensor.replica(Memory::Device(device)).is_some()
                && !self.tasks[id].setbacks.shuns(device)
                && self.check_fit(id, device, None).is_ok()
        });
        let others = (0..self.queues.len()).map(DeviceId);
        let other = others.min_by_key(|device| {
            let queue = &self.queues[device.0];
            (queue.health.error().is_some(), queue.memory != Memory::Host)
        });
        let device = tensor.pin.or(in_use).or(other).unwrap_or(DeviceId(0));
        self.check_fit(id, device, None).map(|()| device)
    }

    pub(super) fn memory_of(&self, device: Option<DeviceId>) -> Memory {
        device.map_or(Memory::Host, |device| self.queues[device.0].memory)
    }

    /// How long from now a job would end under `choice`. Its own time counts half again, since the
    /// jobs behind it lose that too: so a slow device does not get a job by a narrow lead.
    fn finish(&self, id: TaskId, choice: &Choice) -> Duration {
        let ends = self.tasks[id].links.predecessors.iter().filter_map(|&earlier| {
            let earlier = self.tasks.get(earlier)?;
            Some(earlier.due.saturating_sub(self.queues[earlier.device?.0].progress(self.now)))
        });
        let queue = &self.queues[choice.device.0];
        let start = ends.chain([queue.placed - queue.progress(self.now)]).max();
        start.unwrap_or_default() + self.cost(id, choice) * 3 / 2
    }

    /// A job's time under `choice`, with what is not yet paid of the transfers that it needs.
    fn cost(&self, id: TaskId, choice: &Choice) -> Duration {
        let memory = self.memory_of(Some(choice.device));
        let moving = self.missing(id, memory).map(|tensor| {
            self.transfer_time(tensor, memory).saturating_sub(self.tensors[tensor].regret)
        });
        moving.sum::<Duration>() + choice.predicted
    }

    /// Charges what a job loses, by a slower kernel or by transfers, to the inputs that kept it
    /// from the fastest other device, and hands that on to its outputs. Once the losses equal a
    /// transfer, the transfer looks free: so a long chain of small jobs moves, having paid at most
    /// twice what foresight would have.
    fn add_regret(&mut self, id: TaskId) {
        let Work::Job { choice: Some(chosen), .. } = &self.tasks[id].work else { return };
        let other = chosen.plan.iter().find(|other| other.device != chosen.device);
        let loss = other.and_then(|other| {
            let loss = self.cost(id, chosen).checked_sub(other.predicted)?;
            Some((loss, self.memory_of(Some(other.device)))).filter(|_| !loss.is_zero())
        });
        let mut inherited = Duration::ZERO;
        if let Some((loss, memory)) = loss {
            let missing: Tensors = self.missing(id, memory).collect();
            for &tensor in &missing {
                self.tensors[tensor].regret += loss / missing.len() as u32;
                inherited = inherited.max(self.tensors[tensor].regret);
            }
        }
        for &tensor in &self.tasks[id].writes {
            self.tensors[tensor].regret = inherited;
        }
    }

    fn missing(&self, id: TaskId, memory: Memory) -> impl Iterator<Item = TensorId> {
        let reads = self.tasks[id].reads.iter().copied();
        reads.filter(move |&tensor| self.tensors[tensor].replica(memory).is_none())
    }
}
