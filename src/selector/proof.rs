//! What a candidate must do before it may serve, and the judging of it.
//!
//! A proof has two rounds, each a run of a reference and a run of the candidate on equal inputs.
//! The first is on seeded data and scalars, since a warm-up's may be too tame to show a fault. The
//! second is on a real job.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::kernel::data::{Outputs, Seeded};
use crate::kernel::{Access, ComputeKernel, DeviceInfo, Problem};
use crate::message::{DeviceId, Step, Trial, TrialOutcome};

/// A miniature keeps each dimension's remainder by this, or by a multiple, so that it is as
/// ragged or as aligned as the problem.
const SMALLEST_MODULUS: i64 = 64;

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    /// It ran, and nothing was compared.
    Timed,
    Agreed,
    /// The candidate is at fault, for this reason.
    Rejected(String),
    /// The trial showed nothing, through no fault of the candidate.
    Inconclusive,
}

/// A kernel on a device.
pub(super) type Runner<'a> = (DeviceId, &'a Arc<ComputeKernel>);

/// Whether the seeded round must be at the exact shape, and not at a miniature. Poison cannot show
/// an element that an update in place has skipped, and nor can a real job that adds zero to it.
pub(super) fn needs_full_size(problem: &Problem) -> bool {
    problem.operation().tensors().iter().any(|arg| arg.access == Access::ReadWrite)
}

/// A proof's steps, for a reference and a candidate. The reference goes first, so that data which
/// neither can take is not held against the candidate.
pub(super) fn steps(
    pair: [Runner<'_>; 2],
    devices: &[DeviceInfo],
    random: &mut fastrand::Rng,
) -> Result<Vec<Step>> {
    let small = miniatures(pair, devices);
    let data = Seeded::new(small[0].problem(), random)?;
    let step = |device, kernel, data| Step { device, kernel, data, runs: 1 };
    let first = pair
        .iter()
        .zip(small)
        .map(|(&(device, _), kernel)| step(device, kernel, Some(data.clone())));
    Ok(first.chain(pair.map(|(device, kernel)| step(device, kernel.clone(), None))).collect())
}

/// The same two compiled kernels, sized for the smallest miniature that admits both.
fn miniatures(pair: [Runner<'_>; 2], devices: &[DeviceInfo]) -> [Arc<ComputeKernel>; 2] {
    let problem = pair[0].1.problem();
    let (extents, mut modulus) = (problem.extents(), SMALLEST_MODULUS);
    loop {
        let smaller = Vec::from_iter(
            extents.iter().map(|&size| size.min(modulus.saturating_add(size % modulus))),
        );
        if smaller == extents || needs_full_size(problem) {
            return pair.map(|(_, kernel)| kernel.clone());
        }
        let small = problem.resized(&smaller).ok();
        let resized = pair.map(|(device, kernel)| {
            let resized =
                kernel.template().at(kernel.point, small.as_ref()?, &devices[device.0]).ok();
            resized.filter(|resized| resized.fingerprint == kernel.fingerprint)
        });
        if let [Some(reference), Some(candidate)] = resized {
            return [Arc::new(reference), Arc::new(candidate)];
        }
        modulus = modulus.saturating_mul(4);
    }
}

/// What a finished trial says of its candidate. This reads every output that was kept.
pub(super) fn judge(outcome: &TrialOutcome) -> Verdict {
    match &outcome.failure {
        Some(failure) => blame(&outcome.trial, failure.step, &failure.error),
        None if outcome.trial.keep_outputs => {
            compare_rounds(outcome).unwrap_or(Verdict::Inconclusive)
        }
        None => Verdict::Timed,
    }
}

/// The verdict when the kernel of this step, or something else, has failed.
fn blame(trial: &Trial, step: Option<usize>, error: &Error) -> Verdict {
    let is_candidates = |step: usize| {
        let (step, candidate) = (&trial.steps[step], trial.candidate());
        (step.device, step.kernel.fingerprint) == (candidate.device, candidate.kernel.fingerprint)
    };
    if step.is_some_and(is_candidates) {
        Verdict::Rejected(error.to_string())
    } else {
        Verdict::Inconclusive
    }
}

fn compare_rounds(outcome: &TrialOutcome) -> Result<Verdict> {
    let mut telling = false;
    for (steps, results) in outcome.trial.steps.chunks(2).zip(outcome.steps.chunks(2)) {
        let problem = steps[0].kernel.problem();
        let wanted = Outputs::load(problem, &results[0].outputs)?;
        if let Some(difference) =
            Outputs::load(problem, &results[1].outputs)?.difference(&wanted)?
        {
            let data = if steps[0].data.is_some() { "seeded data" } else { "a job's data" };
            return Ok(Verdict::Rejected(format!("on {data} for {problem}, {difference}")));
        }
        telling |= *problem == outcome.trial.problem && wanted.are_telling();
    }
    Ok(if telling { Verdict::Agreed } else { Verdict::Inconclusive })
}
