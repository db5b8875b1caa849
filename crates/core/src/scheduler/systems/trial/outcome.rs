//! A trial's results are collected as its tasks retire, and reported after the last.

use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, ErrorKind};
use crate::kernel::ComputeKernel;
use crate::message::{DeviceMessage, Done, Trial, TrialOutcome};
use crate::scheduler::components::{Heaps, RunningTrial, Task, Tasks, Tensors, Trials};
use crate::scheduler::event::{Command, Commands, Messages};
use crate::scheduler::systems::buffers;

/// The report of a trial that could not start.
pub fn rejection<W>(trial: Trial, error: Error, waiter: Option<W>) -> Command<W> {
    let (cost, steps) = (Duration::ZERO, Vec::new());
    let outcome = TrialOutcome { trial, cost, steps, job: None, failure: Some(error) };
    Command::Trial(outcome.into(), waiter)
}

/// Tells the candidate's device which kernel the orders that follow are trying.
pub fn announce(trial: &Trial, messages: &mut Messages) {
    let kernel = trial.candidate.kernel.clone();
    messages.push((trial.candidate.device, DeviceMessage::OnTrial(Some(kernel))));
}

/// Records a retiring task in the outcome, if it is one of the trial's or is the attached job.
/// `is_inherited` says that its error came from an earlier task.
pub fn record<W>(task: &Task<W>, done: &Done, is_inherited: bool, running: &mut RunningTrial<W>) {
    let outcome = &mut running.outcome;
    if task.origin.is_trial() {
        outcome.cost += done.host_time + done.device_time.unwrap_or_default();
        match (&done.result, task.trial_step()) {
            (Ok(()), Some(step)) => outcome.steps[step].times.extend(done.device_time),
            (Ok(()), None) => {}
            (Err(error), Some(step)) if !is_inherited => {
                let is_isolated = outcome.trial.steps[step].kernel.is_isolated();
                let (blames_step, fails_trial) = match error.kind() {
                    // Losing a helper process is like losing a device.
                    ErrorKind::Device if is_isolated => (true, true),
                    // There is no helper process, or no room for its copy of the data.
                    ErrorKind::Config | ErrorKind::OutOfMemory if is_isolated => (false, true),
                    _ => (true, false),
                };
                if blames_step {
                    outcome.steps[step].error.get_or_insert_with(|| error.clone());
                }
                if fails_trial {
                    outcome.failure.get_or_insert_with(|| error.clone());
                }
            }
            // The tasks after a failed step inherit its error. That does not fail the whole trial.
            (Err(error), _) if outcome.steps.iter().any(|it| it.error.as_ref() == Some(error)) => {}
            (Err(error), _) => {
                outcome.failure.get_or_insert_with(|| error.clone());
            }
        }
    } else if running.job == Some(done.task) {
        running.job = None;
        // If the job failed too, its data is at fault and the candidate is not.
        if let Err(error) = &done.result {
            outcome.failure = Some(error.clone());
            outcome.steps.iter_mut().for_each(|step| step.error = None);
        }
    }
}

/// Blames a device's loss on one of the trial's steps, and returns that step's kernel.
pub fn blame<W>(step: usize, error: &Error, running: &mut RunningTrial<W>) -> Arc<ComputeKernel> {
    let outcome = &mut running.outcome;
    outcome.steps[step].error = Some(error.clone());
    outcome.failure = Some(error.clone());
    outcome.trial.steps[step].kernel.clone()
}

/// Fails a trial whose tasks a recovery has dropped.
pub fn abandon<W>(running: &mut RunningTrial<W>) {
    running.outcome.failure.get_or_insert_with(|| Error::device("it was cut short"));
    running.job = None;
}

/// Frees the running trial's memory and reports it, if its tasks and its job have all retired.
pub fn finish_if_done<W>(
    tasks: &Tasks<W>,
    tensors: &mut Tensors,
    heaps: &mut Heaps,
    trials: &mut Trials<W>,
    messages: &mut Messages,
    commands: &mut Commands<W>,
) {
    let finished = trials.running.take_if(|it| it.job.is_none() && !tasks.has_trial_tasks());
    let Some(RunningTrial { outcome, waiter, scratch, .. }) = finished else { return };
    for tensor in scratch {
        buffers::release(tensor, tensors, heaps, messages, commands);
    }
    heaps.iter_mut().for_each(|heap| heap.set_reserved(0));
    messages.push((outcome.trial.candidate.device, DeviceMessage::OnTrial(None)));
    commands.push(Command::Trial(outcome.into(), waiter));
}
