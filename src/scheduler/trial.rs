//! Trial: the selector's runs ride along with a real job, and write only scratch tensors.

use std::sync::Arc;
use std::time::Duration;

use smallvec::smallvec;

use super::components::{Memory, Task, Tensors, Work};
use super::{Command, Job, Waiter, World};
use crate::error::Error;
use crate::kernel::{Access, ComputeKernel};
use crate::message::{
    Action, DeviceId, DeviceMessage, Done, Part, Step, StepOutcome, TaskId, TensorId, Trial,
    TrialFailure, TrialOutcome, footprint,
};

/// The one trial in flight.
pub(super) struct Running {
    /// The job that it rides with.
    pub carrier: TaskId,
    /// Its own tasks and the carrier.
    pub unfinished: usize,
    cost: Duration,
    steps: Vec<StepOutcome>,
    failure: Option<TrialFailure>,
    /// Set once its tasks are all made.
    trial: Option<Trial>,
    scratch: Vec<TensorId>,
}

impl<W: Waiter> World<W> {
    /// Starts the trial on offer for a job that is being dispatched, if it can.
    pub(super) fn attach_trial(&mut self, carrier: TaskId, job: &Job, device: DeviceId) {
        let own = job.route.trial().take_if(|trial| self.can_start(trial));
        let Some(trial) = own
            .or_else(|| job.route.roaming.take(&job.route.problem, |trial| self.can_start(trial)))
        else {
            return;
        };
        self.trial_allowed &= trial.unbudgeted;
        let loans = self.loans(&trial, job, device);
        let has_room =
            self.queues.iter().zip(&loans).all(|(queue, &bytes)| queue.room.can_lend(bytes));
        if !has_room || self.lacks_device(&trial) {
            let error = Error::device("there is no room for a trial, or no device");
            let failure = Some(TrialFailure { step: None, error });
            let outcome = TrialOutcome { trial, cost: Duration::ZERO, steps: Vec::new(), failure };
            return self.commands.push(Command::Trial(outcome.into()));
        }
        self.queues.iter_mut().zip(loans).for_each(|(queue, bytes)| queue.room.lend(bytes));
        self.trial = Some(Running {
            carrier,
            unfinished: 1,
            cost: Duration::ZERO,
            steps: Vec::new(),
            failure: None,
            trial: None,
            scratch: Vec::new(),
        });

        let Step { device: bench, kernel, .. } = trial.candidate();
        self.messages.push((*bench, DeviceMessage::OnTrial(Some(kernel.clone()))));
        let (mut steps, mut scratch) = (Vec::new(), Vec::new());
        for (index, step) in trial.steps.iter().enumerate() {
            let outputs = self.start_step(index, step, job, device, &mut scratch);
            let mut outcome = StepOutcome::default();
            for tensor in outputs.into_iter().filter(|_| trial.keep_outputs) {
                outcome.outputs.push(self.tensors[tensor].host.clone());
                self.admit_read(self.whole(tensor), None);
            }
            steps.push(outcome);
        }
        if let Some(running) = &mut self.trial {
            (running.steps, running.scratch, running.trial) = (steps, scratch, Some(trial));
        }
    }

    /// Whether the budget allows a trial, and its kernels are compiled. No job waits for those.
    fn can_start(&mut self, trial: &Trial) -> bool {
        if self.paused && !trial.unbudgeted {
            return false;
        }
        let missing = trial
            .steps
            .iter()
            .find(|step| !self.is_compiled(step.device, &step.kernel))
            .filter(|_| !self.lacks_device(trial));
        if let Some(step) = missing {
            self.prepare(step.device, &step.kernel, trial);
        }
        for kernel in &trial.upcoming {
            self.prepare(trial.candidate().device, kernel, trial);
        }
        missing.is_none() && (self.trial_allowed || trial.unbudgeted) && self.trial.is_none()
    }

    fn lacks_device(&self, trial: &Trial) -> bool {
        trial.steps.iter().any(|step| self.queues[step.device.0].health.error().is_some())
    }

    /// The most bytes that a trial can take on each device.
    fn loans(&self, trial: &Trial, job: &Job, home: DeviceId) -> Vec<u64> {
        let mut loans = vec![0; self.queues.len()];
        for step in &trial.steps {
            let (on_the_job, is_home) = (step.data.is_none(), step.device == home);
            for (arg, len) in step.kernel.problem().arguments() {
                let is_shared = on_the_job && is_home && arg.access == Access::Read;
                let is_sent = on_the_job && !is_home && arg.access.reads();
                loans[step.device.0] += if is_shared { 0 } else { footprint(len) };
                loans[home.0] += if is_sent { footprint(len) } else { 0 };
            }
            let shared = if on_the_job && is_home { &job.tensors[..] } else { &[] };
            loans[step.device.0] += self.run_bytes(&step.kernel, shared);
        }
        let hosts = self.queues.iter().map(|queue| queue.memory == Memory::Host);
        loans
            .into_iter()
            .zip(hosts)
            .map(|(bytes, is_host)| if is_host { 0 } else { bytes })
            .collect()
    }

    /// Makes a new tensor the trial's, whose loan pays for it.
    fn scratch(&mut self, tensor: TensorId) -> Part {
        self.tensors[tensor].footprint = 0;
        self.whole(tensor)
    }

    /// A scratch copy of one of the dispatched job's inputs, as it is before the job.
    fn snapshot(&mut self, part: Part, device: DeviceId) -> Part {
        let copy = self.zeros(part.len);
        let copy = self.scratch(copy);
        let action = Action::Copy { from: self.operand(part), to: self.operand(copy) };
        let task = Task::new(
            Work::Scratch { action: action.into(), step: None },
            smallvec![part.tensor],
            smallvec![copy.tensor],
        );
        self.send_ahead(Task { trial: true, ..task }, device);
        copy
    }

    /// Makes a step's tensors and tasks, and returns its outputs.
    ///
    /// On the job's own device a step runs just ahead of the job and shares its inputs. Anywhere
    /// else it works on snapshots, so that no chain of jobs waits for it.
    fn start_step(
        &mut self,
        index: usize,
        step: &Step,
        job: &Job,
        home: DeviceId,
        scratch: &mut Vec<TensorId>,
    ) -> Tensors {
        let ahead = step.device == home && step.data.is_none();
        let start = |world: &mut Self, task: Task<W>| {
            let task = Task { trial: true, device: Some(step.device), ..task };
            if ahead { world.send_ahead(task, home) } else { world.admit(task) }
        };

        let problem = step.kernel.problem();
        let mut call = job.clone();
        if let Some(data) = &step.data {
            call.scalars = data.scalars.clone();
        }
        for (position, (arg, bytes)) in problem.arguments().enumerate() {
            call.tensors[position] = match (arg.access, &step.data) {
                (Access::Write, _) => {
                    let output = self.zeros(bytes);
                    let output = self.scratch(output);
                    let work = Work::Scratch {
                        action: Action::Poison(self.operand(output)).into(),
                        step: None,
                    };
                    start(self, Task::new(work, Tensors::new(), smallvec![output.tensor]));
                    output
                }
                (_, Some(data)) => {
                    let input = self.tensor(data.tensors[position].snapshot());
                    self.scratch(input)
                }
                (Access::Read, None) if ahead => continue,
                (_, None) => self.snapshot(job.tensors[position], home),
            };
            scratch.push(call.tensors[position].tensor);
        }

        let (_, outputs) = self.accesses(problem, &call.tensors);
        let present =
            problem.arguments().zip(&call.tensors).filter(|((arg, _), _)| problem.has(arg));
        let reads = Tensors::from_iter(present.map(|(_, part)| part.tensor));
        for _ in 0..step.runs {
            let work = Work::Scratch {
                action: self.run(&step.kernel, &call.tensors, &call.scalars).into(),
                step: Some(index),
            };
            // It reads its outputs too: their poison is what shows an element left unwritten.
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
            (Err(error), _) => {
                let failure =
                    TrialFailure { step: step.filter(|_| !inherited), error: error.clone() };
                running.failure.get_or_insert(failure);
            }
        }
        self.count_down_trial();
    }

    /// If the job has failed too, its data is at fault and not the candidate.
    pub(super) fn retire_carrier(&mut self, done: &Done) {
        let Some(running) = self.trial.as_mut().filter(|running| running.carrier == done.task)
        else {
            return;
        };
        if let Err(error) = &done.result {
            running.failure = Some(TrialFailure { step: None, error: error.clone() });
        }
        self.count_down_trial();
    }

    /// Holds a device's loss against one of the trial's steps, and returns its kernel.
    pub(super) fn blame_trial(&mut self, step: usize, error: &Error) -> Option<Arc<ComputeKernel>> {
        let running = self.trial.as_mut()?;
        running.failure = Some(TrialFailure { step: Some(step), error: error.clone() });
        Some(running.trial.as_ref()?.steps[step].kernel.clone())
    }

    /// Ends the trial, whose tasks are gone.
    pub(super) fn abandon_trial(&mut self) {
        let Some(running) = &mut self.trial else { return };
        running
            .failure
            .get_or_insert(TrialFailure { step: None, error: Error::device("it was cut short") });
        running.unfinished = 1;
        self.count_down_trial();
    }

    /// Reports the trial once nothing of it is left.
    fn count_down_trial(&mut self) {
        let Some(running) = &mut self.trial else { return };
        running.unfinished -= 1;
        if let Some(Running { trial: Some(trial), cost, steps, failure, scratch, .. }) =
            self.trial.take_if(|running| running.unfinished == 0)
        {
            scratch.into_iter().for_each(|tensor| self.release(tensor));
            self.queues.iter_mut().for_each(|queue| queue.room.lend(0));
            self.messages.push((trial.candidate().device, DeviceMessage::OnTrial(None)));
            self.commands.push(Command::Trial(TrialOutcome { trial, cost, steps, failure }.into()));
        }
    }
}
