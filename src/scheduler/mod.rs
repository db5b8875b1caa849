//! Orders jobs, places them and moves their tensors.
//!
//! A pure state machine: events in, commands out, with no threads, clock or I/O. Tasks and
//! tensors are entities ([`components`]). Each system is one file, and drains a work list:
//!
//! ```text
//! admit → resolve → place → transfer → (compile →) dispatch (→ trial) → retire
//! ```
//!
//! Two rules carry the rest:
//! - A task is dispatched after its predecessors on the same device are dispatched, and after
//!   those elsewhere have finished. Devices finish in order, so tasks that share a tensor retire
//!   in the order that they were submitted.
//! - So when a task retires, each tensor that it read is still at the version that it read, and
//!   that tensor's poison says whether the task's result can be trusted.

mod admit;
mod compile;
mod components;
mod dispatch;
mod place;
mod resolve;
mod retire;
#[cfg(test)]
mod tests;
mod transfer;
mod trial;

use std::collections::VecDeque;
use std::sync::Arc;

use slotmap::SlotMap;
use smallvec::SmallVec;

use crate::error::Result;
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, DeviceKind, Fingerprint, Kernel, Scalars};
use crate::message::{
    Choice, DeviceId, DeviceMessage, Done, Route, Sample, TaskId, TensorId, TrialOutcome,
};
use components::{Queue, Task, Tensor};

/// One call of an operation, with its arguments in the signature's order.
#[derive(Clone)]
pub(crate) struct Job {
    pub route: Arc<Route>,
    pub tensors: SmallVec<[TensorId; 4]>,
    pub scalars: Scalars,
}

/// One run of any kernel, into tensors that no caller has. Reading them tells how it went.
pub(crate) struct Rehearsal {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    pub tensors: SmallVec<[TensorId; 4]>,
    pub scalars: Scalars,
}

/// `W` is whatever the driver needs to wake a waiter. The scheduler only hands it back.
pub(crate) enum Event<W> {
    Submit(Job, W),
    Rehearse(Rehearsal),
    Compile(DeviceId, Arc<ComputeKernel>, W),
    /// Brings a tensor to the host, after the jobs that write it.
    Read(TensorId, W),
    /// The tensor's last handle is gone.
    Release(TensorId),
    Done(Done),
    Compiled(DeviceId, Fingerprint, Box<Result<Kernel>>),
    /// The budget has room for one more trial.
    AllowTrial,
    /// Whether trials are held back from now on.
    Pause(bool),
}

pub(crate) enum Command<W> {
    /// Must reach the device before any later one does.
    Device(DeviceId, DeviceMessage),
    /// A job has ended, on the device and with the kernel of this choice.
    Finish(W, Choice, Result<()>),
    Deliver(W, Result<HostBuffer>),
    Compiled(W, Box<Result<Kernel>>),
    Sample(Sample),
    Trial(TrialOutcome),
    /// Memory to give back once the scheduler's lock is released.
    Discard(HostBuffer),
}

pub(crate) struct World<W> {
    tasks: SlotMap<TaskId, Task<W>>,
    tensors: SlotMap<TensorId, Tensor>,
    queues: Vec<Queue>,
    caches: Vec<compile::Cache<W>>,
    /// Tasks with nothing left to wait for at their present stage.
    unblocked: VecDeque<TaskId>,
    trial_allowed: bool,
    paused: bool,
    trial: Option<trial::Running>,
    commands: Vec<Command<W>>,
}

impl<W> World<W> {
    /// Each device keeps `cached` compiled kernels.
    pub fn new(devices: &[DeviceKind], cached: usize) -> Self {
        let queues = devices.iter().enumerate();
        Self {
            tasks: SlotMap::with_key(),
            tensors: SlotMap::with_key(),
            queues: queues.map(|(index, &kind)| Queue::new(DeviceId(index), kind)).collect(),
            caches: devices.iter().map(|_| compile::Cache::new(cached)).collect(),
            unblocked: VecDeque::new(),
            trial_allowed: false,
            paused: false,
            trial: None,
            commands: Vec::new(),
        }
    }

    /// Takes in some news, and runs the systems until nothing more can move.
    pub fn handle(&mut self, events: impl IntoIterator<Item = Event<W>>) -> Vec<Command<W>> {
        for event in events {
            match event {
                Event::Submit(job, waiter) => self.admit_job(job, waiter),
                Event::Rehearse(rehearsal) => self.admit_rehearsal(rehearsal),
                Event::Compile(device, kernel, caller) => self.compile_for(caller, device, kernel),
                Event::Compiled(device, fingerprint, kernel) => {
                    self.compiled(device, fingerprint, *kernel)
                }
                Event::Read(tensor, waiter) => self.admit_read(tensor, Some(waiter)),
                Event::Release(tensor) => self.release(tensor),
                Event::Done(done) => self.retire(done),
                Event::Pause(paused) => self.paused = paused,
                Event::AllowTrial => self.trial_allowed = true,
            }
        }
        loop {
            self.resolve();
            if !self.dispatch() {
                return std::mem::take(&mut self.commands);
            }
        }
    }
}
