//! Small changes to a round's inputs, on which the reference runs again. How its results move
//! tells how much of a difference rounding can explain.

use super::seeded::{Input, scalar};
use super::{Pattern, Seeded, chance};
use crate::error::Result;
use crate::host::{Bytes, HostBuffer};
use crate::kernel::operation::Role;
use crate::kernel::{DType, Problem, Value};

/// [`Probe::Reach`] changes one input in this many.
pub(super) const REACH: f64 = 1024.0;

/// How far each [`Probe::Scale`] goes, as a share of the farthest. They are uneven, so that their
/// roundings have nothing in common.
pub(super) const STEPS: [f64; 4] = [0.2361, 0.5279, 0.7321, 0.9854];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Probe {
    /// The same inputs again.
    Repeat,
    /// Each number moved a little at random: in odd draws by its value, so that equal ones move
    /// together as their rounding errors do, and otherwise by its place. It shows how sensitive
    /// the problem is.
    Jitter(u64),
    /// A few numbers changed a lot. An output that stays as it was has few terms.
    Reach,
    /// All numbers scaled alike, up or down, by one of [`STEPS`]. True results then lie on a
    /// smooth curve, so what leaves that curve is the reference's own rounding. A reference that
    /// moves in coarse steps shows them only if the probe is `wide`.
    Scale { wide: bool, up: bool, step: usize },
}

/// How far probes move a round's numbers, as shares of their sizes.
#[derive(Clone, Copy)]
pub(super) struct Amplitudes {
    pub jitter: f64,
    pub narrow: f64,
    pub wide: f64,
}

impl Amplitudes {
    /// `roundoff` is that of the coarsest input.
    pub fn new(roundoff: f64, pattern: Option<Pattern>) -> Self {
        // Far above the reference's own noise, but short of where a large offset is lost in it.
        let jitter = (256.0 * roundoff).min(2f64.powi(-9));
        Self {
            // Breaking a tie moves a result as far at any amplitude, so a wide one excuses least.
            jitter: if pattern == Some(Pattern::Ties) { 2f64.powi(-8) } else { jitter },
            narrow: (1024.0 * roundoff).min(2f64.powi(-5)),
            wide: match pattern.is_some_and(Pattern::is_shuffled) {
                true => (64.0 * roundoff).max(2f64.powi(-9)),
                false => 0.125,
            },
        }
    }
}

impl Seeded {
    pub(super) fn probed(&self, problem: &Problem, probe: Probe, by: Amplitudes) -> Result<Self> {
        let mut probed = self.clone();
        // An integer that no f32 holds is rounded too, on its way into a sum of floats. But it may
        // be packed bits, whose results lie on no curve.
        let writes_floats = problem.operation().outputs().all(|arg| problem.dtype(arg).is_float());
        let moves_integers = writes_floats && matches!(probe, Probe::Jitter(_));
        let is_rounded = |value: f64, dtype: DType| {
            dtype.is_float() || (moves_integers && value.abs() > 1.0 / DType::F32.roundoff())
        };
        let moved = |value: f64, place: u64| match probe {
            Probe::Jitter(draw) => {
                let key = if draw % 2 == 1 { value.to_bits() >> 8 } else { place };
                let share = 2.0 * chance(key ^ (draw << 56)) - 1.0;
                value * (1.0 + by.jitter * (share + 1f64.copysign(share)) / 2.0)
            }
            Probe::Scale { wide, up, step } => {
                let farthest = if wide { by.wide } else { by.narrow };
                value * (1.0 + farthest * if up { STEPS[step] } else { -STEPS[step] })
            }
            Probe::Repeat | Probe::Reach => value,
        };

        for input in self.inputs(problem)?.iter().filter(|_| probe != Probe::Repeat) {
            let Input { position, field, stride, numbers, .. } = input;
            let finite = input.values().filter(|value| value.is_finite());
            let greatest = finite.reduce(f64::max).unwrap_or_default();
            let mut bytes = Bytes::copied(&probed.tensors[*position].load()?)?;
            let elements = bytes.chunks_exact_mut(*stride).zip(input.values());
            for (index, (element, value)) in elements.enumerate() {
                let place = (*position as u64) << 48 | (index * stride + field.offset) as u64;
                let changed = match probe {
                    _ if !value.is_finite() => continue,
                    Probe::Reach if field.dtype.is_float() && chance(place) * REACH < 1.0 => {
                        // The greatest weighs in any sum, and is no stranger to the reference.
                        if value == greatest { 0.75 * value } else { greatest }
                    }
                    _ if is_rounded(value, field.dtype) => moved(value, place),
                    _ => continue,
                };
                // A real job may be outside its range, and must then move no further than others.
                let is_inside = numbers.clamp(value) == value;
                let changed = if is_inside { numbers.clamp(changed) } else { changed };
                field.dtype.store(changed, &mut element[field.offset..]);
            }
            probed.tensors[*position] = HostBuffer::from(bytes);
        }

        for (index, arg) in problem.operation().scalars().iter().enumerate() {
            let is_free = arg.role == Role::Value && arg.is_present(problem.frame());
            if let (Value::Float(value), true) = (&self.scalars[index], is_free) {
                let numbers = arg.numbers(problem.frame())?;
                let changed = moved(numbers.dtype.nearest(*value), u64::MAX - index as u64);
                probed.scalars[index] = scalar(changed, numbers.dtype);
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
