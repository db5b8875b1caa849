//! Whether the trial that the selector offers can start.

use std::time::Duration;

use crate::error::Error;
use crate::message::{Trial, TrialFunding};
use crate::route::Route;
use crate::scheduler::components::{Caches, Devices, Trials};
use crate::scheduler::event::Messages;
use crate::scheduler::systems::compile;

/// Takes the trial on offer to a route or to its family, if it can start. No job waits for a trial's
/// compiles, so this only starts those, and a later job takes the trial. `job` is this one's time.
pub fn take_offer<W>(
    route: &Route,
    job: Duration,
    devices: &Devices,
    caches: &mut Caches<W>,
    trials: &mut Trials<W>,
    messages: &mut Messages,
) -> Option<Trial> {
    let mut can_start = |trial: &Trial| {
        is_ready(trial, job, devices, caches, trials, messages)
            && trials.running.is_none()
            && trials.standalone.is_empty()
    };
    let own = route.take_trial(&mut can_start);
    let trial = own.or_else(|| route.family_slot.take(&route.problem, can_start))?;
    if trial.funding == TrialFunding::Budget {
        trials.has_budget = false;
    }
    Some(trial)
}

/// Whether [`take_offer`] would give a trial if no other were running. It starts the same compiles.
pub fn has_offer<W>(
    route: &Route,
    job: Duration,
    devices: &Devices,
    caches: &mut Caches<W>,
    trials: &Trials<W>,
    messages: &mut Messages,
) -> bool {
    let mut has_offer = false;
    let mut look = |trial: &Trial| {
        has_offer |= is_ready(trial, job, devices, caches, trials, messages);
        false
    };
    route.take_trial(&mut look);
    route.family_slot.take(&route.problem, look);
    has_offer
}

fn is_ready<W>(
    trial: &Trial,
    job: Duration,
    devices: &Devices,
    caches: &mut Caches<W>,
    trials: &Trials<W>,
    messages: &mut Messages,
) -> bool {
    if trials.is_paused && trial.funding != TrialFunding::Caller {
        return false;
    }
    let is_budgeted = trial.funding == TrialFunding::Budget;
    let may_compile = !(is_budgeted && trials.are_compiles_held);
    let is_compiled = prefetch_kernels(trial, job, may_compile, devices, caches, messages);
    is_compiled && (trials.has_budget || !is_budgeted) && trials.fits_frame(trial)
}

/// Asks for a trial's first missing kernel to be compiled, and those of the trials after it. Returns
/// whether the trial has no compile to wait for.
fn prefetch_kernels<W>(
    trial: &Trial,
    job: Duration,
    may_compile: bool,
    devices: &Devices,
    caches: &mut Caches<W>,
    messages: &mut Messages,
) -> bool {
    let candidate = &trial.candidate;
    let steps = trial.steps.iter().map(|step| (step.device, &step.kernel));
    let mut kernels = steps.chain([(candidate.device, &candidate.kernel)]);
    // With a lost device it would wait for ever. It starts instead, and fails at once.
    let missing = if lost_device(trial, devices).is_some() {
        None
    } else {
        kernels.find(|&(id, kernel)| compile::is_needed(kernel, &devices[id], &caches[id]))
    };
    if may_compile
        && let Some((id, kernel)) = missing
        && !caches[id].pending.contains_key(&kernel.fingerprint)
    {
        let next = caches[id].demand.add(kernel, job);
        compile::prefetch(&next, trial, &devices[id], &mut caches[id], messages);
    }
    for kernel in &trial.upcoming {
        let id = candidate.device;
        compile::prefetch(kernel, trial, &devices[id], &mut caches[id], messages);
    }
    missing.is_none()
}

/// The error of the first lost device that a trial needs.
pub(super) fn lost_device<'a>(trial: &Trial, devices: &'a Devices) -> Option<&'a Error> {
    let mut needed = trial.steps.iter().map(|step| step.device).chain([trial.candidate.device]);
    needed.find_map(|device| devices[device].health.error())
}
