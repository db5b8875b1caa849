//! Probes: runs of the reference on slightly changed inputs. How far its results move shows how
//! much of a difference rounding can explain.

use super::generate::Input;
use super::{JobData, Pattern, hash_to_unit};
use crate::error::Result;
use crate::host::{Bytes, HostBuffer};
use crate::kernel::operation::Role;
use crate::kernel::{DType, Problem, Value};

/// [`Probe::Reach`] changes one input in this many.
pub(super) const REACH: f64 = 1024.0;

/// The distance of each [`Probe::Scale`], as a fraction of the amplitude. They are unevenly spaced,
/// so that their rounding errors are independent.
pub(super) const STEPS: [f64; 4] = [0.2361, 0.5279, 0.7321, 0.9854];

/// The number of [`Probe::Ladder`]s. For f32, each then reaches about three times as far as the
/// last.
pub(super) const RUNGS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Probe {
    /// The same inputs again.
    Repeat,
    /// Moves each number a little at random, to measure how sensitive the problem is. In odd draws
    /// the move depends on the number's value, so equal numbers move together, as their rounding
    /// errors do. In even draws it depends on the number's position.
    /// A `mirrored` draw moves each number the other way, so one of the two is likely to tip a near
    /// tie.
    Jitter { draw: u64, mirrored: bool },
    /// Changes a few numbers by a lot. If an output element does not change, it has few terms.
    Reach,
    /// Scales all numbers up or down by one of [`STEPS`]. Exact results would lie on a smooth
    /// curve, so any deviation from it is the reference's own rounding. If the reference's result
    /// moves in coarse steps, only a `wide` probe shows them.
    Scale { wide: bool, up: bool, step: usize },
    /// Scales them by amounts that grow from the narrow probes' to the wide ones'. A result that
    /// moves in steps then first moves by only a few of them, which shows their size.
    Ladder { up: bool, rung: usize },
}

/// How far probes move a round's numbers, relative to their magnitudes.
#[derive(Clone, Copy)]
pub(super) struct Amplitudes {
    pub jitter: f64,
    pub narrow: f64,
    pub wide: f64,
}

impl Amplitudes {
    /// `roundoff` is the unit roundoff of the least precise input.
    pub fn new(roundoff: f64, pattern: Option<Pattern>) -> Self {
        // Far above the reference's own noise, but small enough not to swamp data with a large
        // offset.
        let jitter = (256.0 * roundoff).min(2f64.powi(-9));
        // A smaller move would be rounded away when it is stored.
        let least = 4.0 * roundoff;
        Self {
            // Breaking a tie moves a result equally far at any amplitude. Sensitivity is that move
            // divided by the amplitude, so a large amplitude keeps the allowance small.
            jitter: if pattern == Some(Pattern::Ties) { 2f64.powi(-8) } else { jitter }.max(least),
            narrow: (1024.0 * roundoff).min(2f64.powi(-5)),
            wide: if pattern.is_some_and(Pattern::is_shuffled) {
                (64.0 * roundoff).clamp(2f64.powi(-9), 0.125)
            } else {
                0.125
            },
        }
    }

    /// The fraction by which a probe scales all numbers. It is negative for one that scales down.
    pub fn scaling(self, probe: Probe) -> f64 {
        let (up, distance) = match probe {
            Probe::Scale { wide, up, step } => {
                (up, STEPS[step] * if wide { self.wide } else { self.narrow })
            }
            Probe::Ladder { up, rung } => {
                let span = STEPS[0] * self.wide / self.narrow;
                (up, self.narrow * span.powf((rung + 1) as f64 / (RUNGS + 1) as f64))
            }
            Probe::Repeat | Probe::Jitter { .. } | Probe::Reach => return 0.0,
        };
        if up { distance } else { -distance }
    }
}

impl JobData {
    pub(super) fn probed(&self, problem: &Problem, probe: Probe, by: Amplitudes) -> Result<Self> {
        let mut probed = self.clone();
        // An integer too large for an f32 is rounded when it enters a sum of floats, so it is
        // jittered too. It is never scaled: it may hold packed bits, whose results lie on no smooth
        // curve.
        let writes_floats = problem.operation().outputs().all(|arg| problem.dtype(arg).is_float());
        let moves_integers = writes_floats && matches!(probe, Probe::Jitter { .. });
        let is_rounded = |value: f64, dtype: DType| {
            dtype.is_float() || (moves_integers && value.abs() > 1.0 / DType::F32.roundoff())
        };
        let scale = 1.0 + by.scaling(probe);
        let moved = |value: f64, place: u64| match probe {
            Probe::Jitter { draw, mirrored } => {
                let key = if draw % 2 == 1 { value.to_bits() >> 8 } else { place };
                let share = 2.0 * hash_to_unit(key ^ (draw << 56)) - 1.0;
                let share = if mirrored { -share } else { share };
                value * (1.0 + by.jitter * (share + 1f64.copysign(share)) / 2.0)
            }
            _ => value * scale,
        };

        let inputs = if probe == Probe::Repeat { Vec::new() } else { self.inputs(problem)? };
        // Scaling rounds a 16-bit input, and that would pass for the reference's own noise. So if
        // the problem is computed in a wider type, only its wider inputs are scaled.
        let is_short = |dtype: DType| matches!(dtype, DType::F16 | DType::BF16);
        let is_wide = |dtype: DType| dtype.is_float() && !is_short(dtype);
        let spares_short = by.scaling(probe) != 0.0
            && inputs.iter().any(|input| is_wide(input.field.dtype))
            && problem.operation().outputs().all(|arg| is_wide(problem.dtype(arg)));
        for input in &inputs {
            let Input { position, field, stride, numbers, .. } = input;
            if spares_short && is_short(field.dtype) {
                continue;
            }
            let finite = input.values().filter(|value| value.is_finite());
            let greatest = finite.reduce(f64::max).unwrap_or_default();
            let mut bytes = Bytes::copied(&probed.tensors[*position].load()?)?;
            let elements = bytes.chunks_exact_mut(*stride).zip(input.values());
            for (index, (element, value)) in elements.enumerate() {
                let place = (*position as u64) << 48 | (index * stride + field.offset) as u64;
                let changed = match probe {
                    _ if !value.is_finite() => continue,
                    Probe::Reach if field.dtype.is_float() && hash_to_unit(place) * REACH < 1.0 => {
                        // The maximum is large enough to affect any sum, and the reference is known
                        // to handle it.
                        if value == greatest { 0.75 * value } else { greatest }
                    }
                    _ if is_rounded(value, field.dtype) => moved(value, place),
                    _ => continue,
                };
                // A real job's value may be outside its range. Clamping would then move it too far.
                let is_inside = numbers.clamp(value) == value;
                let changed = if is_inside { numbers.clamp(changed) } else { changed };
                field.dtype.store(changed, &mut element[field.offset..]);
            }
            probed.tensors[*position] = HostBuffer::from(bytes);
        }

        for (index, arg) in problem.operation().scalars().iter().enumerate() {
            let is_free = arg.role == Role::Value && arg.is_present(problem.frame());
            if is_free && let Value::Float(value) = &self.scalars[index] {
                let numbers = arg.numbers(problem.frame())?;
                let changed = moved(numbers.dtype.nearest(*value), u64::MAX - index as u64);
                probed.scalars[index] = numbers.value(changed);
                if numbers.clamp(changed) != changed
                    || problem.check_scalars(&probed.scalars).is_err()
                {
                    probed.scalars[index] = self.scalars[index].clone();
                }
            }
        }
        Ok(probed)
    }
}
