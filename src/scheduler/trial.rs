//! Trial: the selector's runs ride along with a real job, or bring data of their own. They write
//! only scratch tensors.

use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::components::{Memory, Task, Tensors, Work};
use super::{Command, Job, Parts, Waiter, World};
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::data::Seeded;
use crate::kernel::{Access, ComputeKernel};
use crate::message::{Action, DeviceId, DeviceMessage, Done, Part, Sponsor, Step, StepOutcome};
use crate::message::{TaskId, TensorId, Trial, TrialOutcome, Urgency, footprint};

/// The one trial in flight.
pub(super) struct Running<W> {
    carrier: Option<TaskId>,
    /// A caller who waits for it. It then takes memory as a job does, and needs no loan.
    waiter: Option<W>,
    /// Its own tasks and the carrier.
    pub unfinished: usize,
    pub urgency: Urgency,
    cost: Duration,
    steps: Vec<StepOutcome>,
    job: Option<Seeded>,
    failure: Option<Error>,
    /// Set once its tasks are all made.
    trial: Option<Trial>,
    scratch: Vec<TensorId>,
}

/// The job that a trial rides with, as it is being dispatched to its device.
#[derive(Clone, Copy)]
struct Carrier<'a> {
    task: TaskId,
    job: &'a Job,
    home: DeviceId,
}

/// The tensors that a trial has made. Steps that read the same data share those in `shared`.
#[derive(Default)]
struct Scratch {
    all: Vec<TensorId>,
    shared: Vec<(HostBuffer, Part)>,
}

impl Trial {
    pub(super) fn urgency(&self) -> Urgency {
        if self.sponsor == Sponsor::Caller { Urgency::Tuning } else { Urgency::Whenever }
    }
}

impl<W: Waiter> World<W> {
    /// Starts the trial on offer for a job that is being dispatched, if it can.
    pub(super) fn attach_trial(&mut self, task: TaskId, job: &Job, home: DeviceId) {
        let own = job.route.trial().take_if(|trial| self.can_start(trial));
        let Some(trial) = own
            .or_else(|| job.route.roaming.take(&job.route.problem, |trial| self.can_start(trial)))
        else {
            return;
        };
        self.trial_allowed &= trial.sponsor != Sponsor::Budget;
        self.start_trial(trial, Some(Carrier { task, job, home }), None);
    }

    /// Starts the next of the trials that need no job, if it is its turn. Returns whether it did.
    pub(super) fn start_stage(&mut self) -> bool {
        let next = if self.trial.is_none() { self.stages.pop_front() } else { None };
        next.map(|(trial, waiter)| self.start_trial(trial, None, waiter)).is_some()
    }

    /// Whether a task's memory is paid for by the running trial's loan.
    pub(super) fn is_on_loan(&self, task: &Task<W>) -> bool {
        task.trial && self.trial.as_ref().is_none_or(|running| running.waiter.is_none())
    }

    fn start_trial(&mut self, trial: Trial, carrier: Option<Carrier<'_>>, waiter: Option<W>) {
        let loans = if waiter.is_some() { Vec::new() } else { self.loans(&trial, carrier) };
        let has_room =
            self.queues.iter().zip(&loans).all(|(queue, &bytes)| queue.room.can_lend(bytes));
        let no_room = (!has_room).then(|| Error::out_of_memory("there is no room for a trial"));
        if let failure @ Some(_) = self.lost_device(&trial).cloned().or(no_room) {
            let (cost, steps) = Default::default();
            let outcome = TrialOutcome { trial, cost, steps, job: None, failure };
            return self.commands.push(Command::Trial(outcome.into(), waiter));
        }
        self.queues.iter_mut().zip(loans).for_each(|(queue, bytes)| queue.room.lend(bytes));
        // A caller's own runs are nothing that the selector has chosen to try.
        if waiter.is_none() {
            let kernel = Some(trial.candidate.kernel.clone());
            self.messages.push((trial.candidate.device, DeviceMessage::OnTrial(kernel)));
        }
        self.trial = Some(Running {
            carrier: carrier.map(|carrier| carrier.task),
            urgency: if waiter.is_some() { Urgency::Now } else { trial.urgency() },
            waiter,
            unfinished: 1,
            cost: Duration::ZERO,
            steps: Vec::new(),
            job: None,
            failure: None,
            trial: None,
            scratch: Vec::new(),
        });

        let (mut steps, mut scratch) = (Vec::new(), Scratch::default());
        for (index, step) in trial.steps.iter().enumerate() {
            let outputs = self.start_step(index, step, carrier, &mut scratch);
            let kept = outputs.into_iter().filter(|_| step.is_kept);
            let outputs = kept.map(|tensor| self.fetch(tensor)).collect();
            steps.push(StepOutcome { outputs, ..StepOutcome::default() });
        }
        let is_compared = trial.steps.iter().any(|step| step.is_kept);
        let job = carrier.filter(|_| is_compared).map(|it| self.copy_arguments(it, &mut scratch));
        if let Some(running) = &mut self.trial {
            (running.steps, running.job) = (steps, job);
            (running.scratch, running.trial) = (scratch.all, Some(trial));
        }
        if carrier.is_none() {
            self.count_down_trial();
        }
    }

    /// Whether the budget allows a trial, and its kernels are compiled. No job waits for those.
    fn can_start(&mut self, trial: &Trial) -> bool {
        if self.paused && trial.sponsor != Sponsor::Caller {
            return false;
        }
        let runs = trial.steps.iter().map(|step| (step.device, &step.kernel));
        let missing = runs
            .chain([(trial.candidate.device, &trial.candidate.kernel)])
            .find(|(device, kernel)| !self.is_compiled(*device, kernel))
            .filter(|_| self.lost_device(trial).is_none());
        if let Some((device, kernel)) = missing {
            self.prepare(device, kernel, trial);
        }
        for kernel in &trial.upcoming {
            self.prepare(trial.candidate.device, kernel, trial);
        }
        missing.is_none()
            && (self.trial_allowed || trial.sponsor != Sponsor::Budget)
            && self.trial.is_none()
            && self.stages.is_empty()
    }

    fn lost_device(&self, trial: &Trial) -> Option<&Error> {
        let devices = trial.steps.iter().map(|step| step.device).chain([trial.candidate.device]);
        devices.into_iter().find_map(|device| self.queues[device.0].health.error())
    }

    /// The most bytes that a trial can take on each device.
    fn loans(&self, trial: &Trial, carrier: Option<Carrier<'_>>) -> Vec<u64> {
        let mut loans = vec![0; self.queues.len()];
        for step in &trial.steps {
            let mut shared = &[][..];
            if let Some(data) = &step.data {
                let lengths = data.tensors.iter().map(HostBuffer::len);
                loans[step.device.0] += lengths.map(footprint).sum::<u64>();
            } else if let Some(Carrier { job, home, .. }) = carrier {
                let is_home = step.device == home;
                for (arg, len) in step.kernel.problem().arguments() {
                    let is_shared = is_home && arg.access == Access::Read;
                    loans[step.device.0] += if is_shared { 0 } else { footprint(len) };
                    loans[home.0] +=
                        if !is_home && arg.access.reads() { footprint(len) } else { 0 };
                }
                shared = if is_home { &job.tensors } else { &[] };
            }
            loans[step.device.0] += self.run_bytes(&step.kernel, shared);
        }
        if let Some(Carrier { job, home, .. }) = carrier
            && trial.steps.iter().any(|step| step.is_kept)
        {
            let inputs = job.route.problem.arguments().zip(&job.tensors);
            let copied =
                inputs.filter(|&((arg, _), &part)| arg.access.reads() && !self.is_on_host(part));
            loans[home.0] += copied.map(|(_, part)| footprint(part.len)).sum::<u64>();
        }
        let hosts = self.queues.iter().map(|queue| queue.memory == Memory::Host);
        loans
            .into_iter()
            .zip(hosts)
            .map(|(bytes, is_host)| if is_host { 0 } else { bytes })
            .collect()
    }

    /// Makes a new tensor the trial's. A loan pays for it, if the trial has one.
    fn adopt(&mut self, tensor: TensorId, scratch: &mut Scratch) -> Part {
        if self.trial.as_ref().is_some_and(|running| running.waiter.is_none()) {
            self.tensors[tensor].footprint = 0;
        }
        scratch.all.push(tensor);
        self.whole(tensor)
    }

    /// A scratch copy of one of the dispatched job's inputs, as it is before the job.
    fn snapshot(&mut self, part: Part, device: DeviceId, scratch: &mut Scratch) -> Part {
        let copy = self.zeros(part.len);
        let copy = self.adopt(copy, scratch);
        let action = Action::Copy { from: self.operand(part), to: self.operand(copy) };
        let task = Task::new(
            Work::Scratch { action: action.into(), step: None },
            smallvec![part.tensor],
            smallvec![copy.tensor],
        );
        self.send_ahead(Task { trial: true, ..task }, device);
        copy
    }

    /// The buffer that will have a scratch tensor's contents when the trial ends.
    fn fetch(&mut self, tensor: TensorId) -> HostBuffer {
        self.admit_read(self.whole(tensor), None);
        self.tensors[tensor].host.clone()
    }

    /// Whether the host has all of an input already, as it has weights.
    fn is_on_host(&self, part: Part) -> bool {
        let replica = self.tensors[part.tensor].replica(Memory::Host);
        let is_filled = |producer| !self.tasks.contains_key(producer);
        part == self.whole(part.tensor)
            && replica.is_some_and(|it| it.producer.is_none_or(is_filled))
    }

    /// The carrier's arguments, so that its round can be run again.
    fn copy_arguments(
        &mut self,
        Carrier { job, home, .. }: Carrier<'_>,
        scratch: &mut Scratch,
    ) -> Seeded {
        let tensors = job.route.problem.arguments().zip(&job.tensors).map(|((arg, len), &part)| {
            if !arg.access.reads() || len == 0 {
                HostBuffer::zeros(len)
            } else if self.is_on_host(part) {
                self.tensors[part.tensor].host.snapshot()
            } else {
                let copy = self.snapshot(part, home, scratch);
                self.fetch(copy.tensor)
            }
        });
        Seeded { tensors: tensors.collect(), scalars: job.scalars.clone() }
    }

    /// A tensor with some of a step's own data. Steps that only read the same data share one.
    fn upload(&mut self, host: &HostBuffer, access: Access, scratch: &mut Scratch) -> Part {
        let is_shared = access == Access::Read;
        if let Some(&(_, part)) =
            scratch.shared.iter().find(|(known, _)| is_shared && known.is(host))
        {
            return part;
        }
        let tensor = self.tensor(host.snapshot());
        let part = self.adopt(tensor, scratch);
        scratch.shared.extend(is_shared.then(|| (host.clone(), part)));
        part
    }

    /// Makes a step's tensors and tasks, and returns its outputs.
    ///
    /// On the job's own device a step runs just ahead of the job and shares its inputs. Anywhere
    /// else it works on snapshots, so that no chain of jobs waits for it.
    fn start_step(
        &mut self,
        index: usize,
        step: &Step,
        carrier: Option<Carrier<'_>>,
        scratch: &mut Scratch,
    ) -> Tensors {
        let carrier = carrier.filter(|_| step.data.is_none());
        let ahead = carrier.is_some_and(|carrier| carrier.home == step.device);
        let start = |world: &mut Self, task: Task<W>| {
            let task = Task { trial: true, device: Some(step.device), ..task };
            if ahead { world.send_ahead(task, step.device) } else { world.admit(task) }
        };

        let (problem, mut parts) = (step.kernel.problem(), Parts::new());
        for (position, (arg, bytes)) in problem.arguments().enumerate() {
            parts.push(match (arg.access, &step.data, carrier) {
                (Access::Read | Access::ReadWrite, Some(data), _) => {
                    self.upload(&data.tensors[position], arg.access, scratch)
                }
                (Access::Read, _, Some(Carrier { job, .. })) if ahead => job.tensors[position],
                (Access::Read | Access::ReadWrite, _, Some(Carrier { job, home, .. })) => {
                    self.snapshot(job.tensors[position], home, scratch)
                }
                _ => {
                    let output = self.zeros(bytes);
                    let output = self.adopt(output, scratch);
                    let action = Action::Poison(self.operand(output)).into();
                    let work = Work::Scratch { action, step: None };
                    if step.is_poisoned {
                        start(self, Task::new(work, Tensors::new(), smallvec![output.tensor]));
                    }
                    output
                }
            });
        }

        let (_, mut outputs) = self.accesses(problem, &parts);
        let present = problem.arguments().zip(&parts).filter(|((arg, _), _)| problem.has(arg));
        // It reads its outputs too: their poison is what shows an element left unwritten.
        let mut reads = Tensors::from_iter(present.map(|(_, part)| part.tensor));
        if let Some(counter) = step.data.as_ref().and_then(|data| data.tensors.get(parts.len())) {
            let counter = self.upload(counter, Access::ReadWrite, scratch);
            parts.push(counter);
            reads.push(counter.tensor);
            outputs.push(counter.tensor);
        }
        let scalars = step.data.as_ref().map(|data| &data.scalars);
        let scalars = scalars.or(carrier.map(|it| &it.job.scalars)).cloned().unwrap_or_default();
        for _ in 0..step.runs {
            let action = self.run(&step.kernel, &parts, &scalars).into();
            let work = Work::Scratch { action, step: Some(index) };
            start(self, Task::new(work, reads.clone(), outputs.clone()));
        }
        outputs
    }

    /// Books one of the trial's tasks.
    pub(super) fn retire_trial_task(&mut self, step: Option<usize>, done: &Done, inherited: bool) {
        let Some(running) = &mut self.trial else { return };
        running.cost += done.host_time + done.device_time.unwrap_or_default();
        match (&done.result, step) {
            (Ok(()), Some(step)) => running.steps[step].times.extend(done.device_time),
            (Ok(()), None) => {}
            (Err(error), Some(step)) if !inherited => {
                running.steps[step].error.get_or_insert(error.clone());
            }
            // What a step has failed to write cannot be read, or run on again.
            (Err(error), _)
                if running.steps.iter().any(|step| step.error.as_ref() == Some(error)) => {}
            (Err(error), _) => _ = running.failure.get_or_insert(error.clone()),
        }
        self.count_down_trial();
    }

    /// If the job has failed too, its data is at fault and not the candidate.
    pub(super) fn retire_carrier(&mut self, done: &Done) {
        let Some(running) = self.trial.as_mut().filter(|it| it.carrier == Some(done.task)) else {
            return;
        };
        if let Err(error) = &done.result {
            running.failure = Some(error.clone());
            running.steps.iter_mut().for_each(|step| step.error = None);
        }
        self.count_down_trial();
    }

    /// Holds a device's loss against one of the trial's steps, and returns its kernel.
    pub(super) fn blame_trial(&mut self, step: usize, error: &Error) -> Option<Arc<ComputeKernel>> {
        let running = self.trial.as_mut()?;
        running.steps[step].error = Some(error.clone());
        running.failure = Some(error.clone());
        Some(running.trial.as_ref()?.steps[step].kernel.clone())
    }

    /// Ends the trial, whose tasks are gone.
    pub(super) fn abandon_trial(&mut self) {
        let Some(running) = &mut self.trial else { return };
        running.failure.get_or_insert(Error::device("it was cut short"));
        running.unfinished = 1;
        self.count_down_trial();
    }

    /// Reports the trial once nothing of it is left.
    fn count_down_trial(&mut self) {
        let Some(running) = &mut self.trial else { return };
        running.unfinished -= 1;
        if let Some(Running {
            trial: Some(trial),
            waiter,
            cost,
            steps,
            job,
            failure,
            scratch,
            ..
        }) = self.trial.take_if(|running| running.unfinished == 0)
        {
            scratch.into_iter().for_each(|tensor| self.release(tensor));
            self.queues.iter_mut().for_each(|queue| queue.room.lend(0));
            self.messages.push((trial.candidate.device, DeviceMessage::OnTrial(None)));
            let outcome = TrialOutcome { trial, cost, steps, job, failure };
            self.commands.push(Command::Trial(outcome.into(), waiter));
        }
    }
}
