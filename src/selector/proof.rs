//! What a candidate must do before it may serve, and the judging of it.
//!
//! A proof has two rounds, each a run of a reference and a run of the candidate on equal inputs.
//! The first is on seeded data and scalars, since a warm-up's may be too tame to show a fault. The
//! second is on a real job.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::host::Bytes;
use crate::kernel::{
    Access, ComputeKernel, DType, DeviceInfo, Problem, ScalarArg, TensorArg, Value,
};
use crate::message::{DeviceId, POISON, Seeded, Step, Trial, TrialOutcome};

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
    let data = seeded(small[0].problem(), random)?;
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
    let mut modulus = SMALLEST_MODULUS;
    loop {
        let small = problem.shrunk(|size| size.min(modulus + size % modulus));
        if small == *problem || needs_full_size(problem) {
            return pair.map(|(_, kernel)| kernel.clone());
        }
        let resized = pair.map(|(device, kernel)| {
            let resized =
                kernel.template().at(kernel.point, &small, &devices[device.0].limits).ok();
            resized.filter(|resized| resized.fingerprint == kernel.fingerprint)
        });
        if let [Some(reference), Some(candidate)] = resized {
            return [Arc::new(reference), Arc::new(candidate)];
        }
        modulus *= 4;
    }
}

fn seeded(problem: &Problem, random: &mut fastrand::Rng) -> Result<Seeded> {
    let fill = |arg: &TensorArg| {
        let mut bytes = Bytes::zeroed(problem.bytes_of(arg))?;
        bytemuck::cast_slice_mut::<u8, u32>(&mut bytes).fill_with(|| match arg.dtype {
            DType::F32 => (2.0 * random.f32() - 1.0).to_bits(),
            DType::I32 => random.i32(-100..=100) as u32,
            DType::U32 | DType::Bool => random.u32(..=100),
        });
        Ok(bytes.into())
    };
    let tensors = problem.operation().tensors().iter().map(fill).collect::<Result<_>>()?;
    // Between 0 and 1, which suits a scale, a rate and a decay alike.
    let scalar = |arg: &ScalarArg| match problem.get(&arg.name) {
        Some(mode) => Value::Int(mode).cast(arg.dtype),
        None => Ok(Value::from(0.25 + 0.5 * random.f32())),
    };
    let scalars = problem.operation().scalars().iter().map(scalar).collect::<Result<_>>()?;
    Ok(Seeded { tensors, scalars })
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
pub(super) fn blame(trial: &Trial, step: Option<usize>, error: &Error) -> Verdict {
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
        let written = problem.operation().tensors().iter().filter(|arg| arg.access.writes());
        let exact = *problem == outcome.trial.problem;
        for ((arg, wanted), got) in written.zip(&results[0].outputs).zip(&results[1].outputs) {
            let (got, wanted) = (got.load()?, wanted.load()?);
            let (got, wanted) = (bytemuck::cast_slice(&got), bytemuck::cast_slice(&wanted));
            if let Some(difference) = first_difference(got, wanted, arg.dtype, arg.tolerance) {
                let data = if steps[0].data.is_some() { "seeded data" } else { "a job's data" };
                return Ok(Verdict::Rejected(format!(
                    "on {data} for {problem}, `{}`{difference}",
                    arg.name
                )));
            }
            telling |= exact && wanted.iter().any(|&word| is_telling(word, arg.dtype));
        }
    }
    Ok(if telling { Verdict::Agreed } else { Verdict::Inconclusive })
}

/// Nearly any kernel turns zeros into zeros and NaN into NaN, so agreeing on those proves nothing.
fn is_telling(word: u32, dtype: DType) -> bool {
    if dtype == DType::F32 { f32::from_bits(word).is_normal() } else { word != 0 && word != POISON }
}

/// Where `got` first disagrees with `wanted`. Integers must be equal. A float may be off by
/// `tolerance` times the larger of its own size and the typical size in `wanted`.
fn first_difference(got: &[u32], wanted: &[u32], dtype: DType, tolerance: f64) -> Option<String> {
    if got == wanted {
        return None;
    }
    let float = |word: u32| f64::from(f32::from_bits(word));
    let typical = typical_size(wanted);
    let agree = |(&got, &wanted): (&u32, &u32)| {
        let (a, b) = (float(got), float(wanted));
        let near = b.is_finite() && (a - b).abs() <= tolerance * b.abs().max(typical);
        got == wanted
            || (dtype == DType::F32 && got != POISON && (near || (a.is_nan() && b.is_nan())))
    };
    let index = got.iter().zip(wanted).position(|pair| !agree(pair))?;
    let show = |word: u32| match dtype {
        _ if word == POISON => "unwritten".into(),
        DType::F32 => format!("{:?}", f32::from_bits(word)),
        DType::I32 => (word as i32).to_string(),
        DType::U32 | DType::Bool => word.to_string(),
    };
    Some(format!(
        "[{index}] is {} where the reference's is {}",
        show(got[index]),
        show(wanted[index])
    ))
}

/// The median size of the finite, non-zero floats, to within a factor of two. A mean would let a
/// few huge values, such as a mask's, excuse any error in the rest.
fn typical_size(words: &[u32]) -> f64 {
    let mut by_exponent = [0usize; 256];
    words.iter().for_each(|word| by_exponent[(word >> 23) as u8 as usize] += 1);
    let normal = &by_exponent[1..255];
    let mut to_skip = normal.iter().sum::<usize>() / 2;
    let median = normal
        .iter()
        .position(|&count| to_skip.checked_sub(count).map(|left| to_skip = left).is_none());
    median.map_or(f32::MIN_POSITIVE.into(), |index| 2f64.powi(index as i32 - 125))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn difference(got: &[f32], wanted: &[f32]) -> Option<String> {
        first_difference(bytemuck::cast_slice(got), bytemuck::cast_slice(wanted), DType::F32, 1e-4)
    }

    #[test]
    fn a_value_near_zero_is_judged_by_the_typical_size() {
        assert_eq!(difference(&[100.001, -100.0, 0.002], &[100.0, -100.0, -0.001]), None);
        assert_eq!(
            difference(&[100.0, -100.0, 0.5], &[100.0, -100.0, 0.25]).unwrap(),
            "[2] is 0.5 where the reference's is 0.25"
        );
    }

    #[test]
    fn a_few_huge_values_excuse_no_error_in_the_rest() {
        assert!(difference(&[1e30, 1.0, 2.5, 3.0], &[1e30, 1.0, 2.0, 3.0]).is_some());
    }

    #[test]
    fn nan_and_infinity_agree_with_themselves_alone() {
        let (nan, infinity) = (f32::NAN, f32::INFINITY);
        assert_eq!(difference(&[-nan, infinity, 1.0], &[nan, infinity, 1.0]), None);
        for (got, wanted) in
            [(nan, 1.0), (1.0, nan), (-infinity, infinity), (1.0, infinity), (infinity, 1.0)]
        {
            assert!(difference(&[got], &[wanted]).is_some(), "{got} for {wanted}");
        }
    }

    #[test]
    fn an_unwritten_element_is_no_nan() {
        let message = difference(&[f32::from_bits(POISON)], &[f32::NAN]).unwrap();
        assert_eq!(message, "[0] is unwritten where the reference's is NaN");
    }

    #[test]
    fn integers_must_be_equal() {
        assert!(first_difference(&[1_000_000_001], &[1_000_000_000], DType::U32, 1e-4).is_some());
    }
}
