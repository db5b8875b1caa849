//! Orders jobs, places them and moves their tensors.
//!
//! A pure state machine: events and the time in, commands out, with no threads or I/O. Tasks and
//! tensors are entities ([`components`]). Each system is one file, and drains a work list:
//!
//! ```text
//! admit → resolve → place (→ memory) → transfer → (compile →) dispatch (→ trial) → retire
//! ```
//!
//! [`recover`] takes over after a fault, and [`observe`] tells the telemetry.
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
mod memory;
mod observe;
mod place;
mod recover;
mod resolve;
mod retire;
mod runnable;
#[cfg(test)]
mod tests;
mod transfer;
mod trial;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use slotmap::SlotMap;
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint, Kernel, Scalars};
use crate::message::{Chosen, DeviceId, DeviceMessage, Done, Loss, Part, Priority, Route, Sample};
use crate::message::{Span, TaskId, TensorId, Trial, TrialOutcome};
use components::{Queue, Task, Tensor};

pub use memory::MemoryUse;

pub(crate) type Parts = SmallVec<[Part; 4]>;

/// One call of an operation, with its arguments in the signature's order.
#[derive(Clone)]
pub(crate) struct Job {
    pub route: Arc<Route>,
    pub tensors: Parts,
    pub scalars: Scalars,
    pub priority: Priority,
}

/// Whatever the driver needs to answer a caller, who may give up on a job.
pub(crate) trait Waiter {
    fn job_id(&self) -> u64;

    fn has_cancelled(&self) -> bool;

    /// Makes it too late to cancel. Returns whether the job is still wanted.
    fn commit(&self) -> bool;
}

pub(crate) enum Event<W> {
    Submit(Arc<Job>, W),
    /// A trial that needs no job, and any caller who waits for it.
    Stage(Box<Trial>, Option<W>),
    /// Answers once a device has ended all that it has now.
    Fence(DeviceId, W),
    Compile(DeviceId, Arc<ComputeKernel>, W),
    /// Brings a part to the host, after the jobs that write its tensor.
    Read(Part, W),
    /// Overwrites a part, after the jobs that touch its tensor.
    Write(Part, HostBuffer, W),
    /// Ties a tensor to a device, or sets it free.
    Pin(TensorId, Option<DeviceId>),
    /// The tensor's last handle is gone.
    Release(TensorId),
    Done(Done),
    /// From the actor that the device had after this many losses.
    Device(DeviceId, u64, Box<News>),
    /// The budget has room for one more trial.
    AllowTrial,
    /// Whether trials are held back from now on.
    Pause(bool),
    /// Whether every task is timed and traced from now on.
    Trace(bool),
}

/// What is heard of a device, besides its orders' ends.
pub(crate) enum News {
    Compiled(Fingerprint, Box<Result<Kernel>>),
    /// Memory ran out for the first order that it has not reported, and it has dropped the rest.
    Refused(Error),
    Lost(Loss),
    Reopened,
    /// It is not coming back soon, so tasks that need it should fail.
    Down,
}

pub(crate) enum Command<W> {
    /// A job has ended, and is to be dropped. It has a choice if it was ever placed.
    Finish(W, Arc<Job>, Option<Chosen>, Result<()>),
    /// A read has ended: its bytes are this range of the buffer.
    Deliver(W, Result<(HostBuffer, std::ops::Range<usize>)>),
    /// A write has ended, and these were its values.
    Written(W, HostBuffer),
    Compiled(W, Box<Result<Kernel>>),
    Sample(Sample),
    Trial(Box<TrialOutcome>, Option<W>),
    Fenced(W),
    /// This kernel was running when its device stopped answering.
    Hung(DeviceId, Arc<ComputeKernel>, Error),
    Traced(Box<Span>),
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
    /// Tasks that wait to be placed until a device is back, or has been cleared.
    stranded: Vec<TaskId>,
    is_clearing: bool,
    /// The time of the news that is being handled, from any fixed start.
    now: Duration,
    admitted: u64,
    trial_allowed: bool,
    paused: bool,
    trial: Option<trial::Running<W>>,
    /// Trials that need no job, and wait for the running one to end.
    stages: VecDeque<(Trial, Option<W>)>,
    is_traced: bool,
    /// How many have been traced.
    spans: u64,
    /// Each must reach its device before any later one does.
    pub messages: Vec<(DeviceId, DeviceMessage)>,
    pub commands: Vec<Command<W>>,
}

impl<W: Waiter> World<W> {
    /// Each GPU keeps `cached` compiled kernels, and at most `memory_limit` bytes.
    pub fn new(devices: &[DeviceInfo], cached: usize, memory_limit: Option<u64>) -> Self {
        let queue = |(index, info)| Queue::new(DeviceId(index), info, memory_limit);
        Self {
            tasks: SlotMap::with_key(),
            tensors: SlotMap::with_key(),
            queues: devices.iter().enumerate().map(queue).collect(),
            caches: devices.iter().map(|_| compile::Cache::new(cached)).collect(),
            unblocked: VecDeque::new(),
            stranded: Vec::new(),
            is_clearing: false,
            now: Duration::ZERO,
            admitted: 0,
            trial_allowed: false,
            paused: false,
            trial: None,
            stages: VecDeque::new(),
            is_traced: false,
            spans: 0,
            messages: Vec::new(),
            commands: Vec::new(),
        }
    }

    /// Takes in some news, and runs the systems until nothing more can move. What must then be
    /// done is added to [`Self::messages`] and [`Self::commands`].
    pub fn handle(&mut self, now: Duration, events: impl IntoIterator<Item = Event<W>>) {
        self.now = now;
        for event in events {
            match event {
                Event::Submit(job, waiter) => self.admit_job(job, waiter),
                Event::Stage(trial, waiter) => self.stages.push_back((*trial, waiter)),
                Event::Fence(device, waiter) => self.admit_fence(device, waiter),
                Event::Compile(device, kernel, caller) => self.compile_for(caller, device, kernel),
                Event::Device(device, losses, news) => self.hear(device, losses, *news),
                Event::Read(part, waiter) => self.admit_read(part, Some(waiter)),
                Event::Write(part, values, waiter) => self.admit_write(part, values, waiter),
                Event::Pin(tensor, device) => self.pin(tensor, device),
                Event::Release(tensor) => self.release(tensor),
                Event::Done(done) => self.hear_done(done),
                Event::Pause(paused) => self.paused = paused,
                Event::Trace(is_traced) => self.is_traced = is_traced,
                Event::AllowTrial => self.trial_allowed = true,
            }
        }
        while self.recover() {
            self.resolve();
            self.place_starved();
            if !self.dispatch() && self.unblocked.is_empty() && !self.start_stage() {
                return;
            }
        }
    }

    fn hear(&mut self, device: DeviceId, losses: u64, news: News) {
        match news {
            _ if losses != self.queues[device.0].losses => {}
            News::Compiled(fingerprint, kernel) => self.compiled(device, fingerprint, *kernel),
            News::Refused(error) => self.refused(device, error),
            News::Lost(loss) => self.lose(device, loss),
            News::Reopened => self.reopened(device, true),
            News::Down => self.reopened(device, false),
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty() && self.tensors.is_empty() && self.trial.is_none()
    }
}
