//! Trial: the selector's runs ride along with a real job, and write only scratch tensors.

use std::time::Duration;

use smallvec::smallvec;

use super::admit::accesses;
use super::components::{Task, Tensors, Work};
use super::{Command, Job, World};
use crate::kernel::Access;
use crate::message::{
    Action, DeviceId, Done, Step, StepOutcome, TaskId, TensorId, Trial, TrialFailure, TrialOutcome,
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

impl<W> World<W> {
    /// Starts the trial on offer for a job that is being dispatched, if it can.
    pub(super) fn attach_trial(&mut self, carrier: TaskId, job: &Job, device: DeviceId) {
        let own = job.route.trial().take_if(|trial| self.can_start(trial));
        let Some(trial) = own
            .or_else(|| job.route.roaming.take(&job.route.problem, |trial| self.can_start(trial)))
        else {
            return;
        };
        self.trial_allowed &= trial.unbudgeted;
        self.trial = Some(Running {
            carrier,
            unfinished: 1,
            cost: Duration::ZERO,
            steps: Vec::new(),
            failure: None,
            trial: None,
            scratch: Vec::new(),
        });

        let (mut steps, mut scratch) = (Vec::new(), Vec::new());
        for (index, step) in trial.steps.iter().enumerate() {
            let outputs = self.start_step(index, step, job, device, &mut scratch);
            let mut outcome = StepOutcome::default();
            for tensor in outputs.into_iter().filter(|_| trial.keep_outputs) {
                outcome.outputs.push(self.tensors[tensor].host.clone());
                self.admit_read(tensor, None);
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
        let missing = trial.steps.iter().find(|step| !self.is_compiled(step.device, &step.kernel));
        if let Some(step) = missing {
            self.prepare(step.device, &step.kernel);
        }
        missing.is_none() && (self.trial_allowed || trial.unbudgeted) && self.trial.is_none()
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
                    let work =
                        Work::Scratch { action: Action::Poison(self.operand(output)), step: None };
                    start(self, Task::new(work, Tensors::new(), smallvec![output]));
                    output
                }
                (_, Some(data)) => self.tensor(data.tensors[position].snapshot()),
                (Access::Read, None) if ahead => continue,
                (_, None) => self.snapshot(job.tensors[position], home, true),
            };
            scratch.push(call.tensors[position]);
        }

        let (_, outputs) = accesses(problem, &call.tensors);
        for _ in 0..step.runs {
            let work = Work::Scratch {
                action: self.run(&step.kernel, &call.tensors, &call.scalars),
                step: Some(index),
            };
            // It reads its outputs too: their poison is what shows an element left unwritten.
            start(self, Task::new(work, call.tensors.clone(), outputs.clone()));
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

    /// Reports the trial once nothing of it is left.
    fn count_down_trial(&mut self) {
        let Some(running) = &mut self.trial else { return };
        running.unfinished -= 1;
        if let Some(Running { trial: Some(trial), cost, steps, failure, scratch, .. }) =
            self.trial.take_if(|running| running.unfinished == 0)
        {
            scratch.into_iter().for_each(|tensor| self.release(tensor));
            self.commands.push(Command::Trial(TrialOutcome { trial, cost, steps, failure }));
        }
    }
}
