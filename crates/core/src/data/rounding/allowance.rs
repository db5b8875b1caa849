//! How far rounding may take one element from the reference's.
//!
//! A correct kernel gives the exact result for inputs that are each off by a few roundings. So its
//! error may be the result's sensitivity to its inputs, times the rounding error that can build up
//! over its terms. A numerically unstable kernel is off by far more. For example, the error of a
//! one-pass variance grows with the square of the data's offset, while the sensitivity grows only
//! linearly.
//!
//! The reference may be the less precise of the two, so its own noise (*scatter*) is allowed as
//! well.

use crate::data::agreement::{AgreementRule, typical_size};
use crate::data::pattern::Sign;
use crate::data::probe::{Amplitudes, Probe, REACH, STEPS};
use crate::data::{JobData, Pattern};
use crate::error::Result;
use crate::kernel::{DType, Problem};

/// The bounds on the number of roundings that are allowed for. A plain sum that is off by more than
/// the maximum has lost real precision.
const MIN_ROUNDINGS: f64 = 16.0;
const MAX_ROUNDINGS: f64 = (1 << 21) as f64;

/// The roundings allowed for storing in the tensors' type, if that is less precise than the
/// arithmetic.
const STORED_ROUNDINGS: f64 = 4.0;

/// A value may be off by this many times the reference's scatter. The factor is large because
/// scatter is estimated from few samples.
const SCATTERS: f64 = 12.0;

/// If the reference's result moves in coarse steps (*stairs*), a value may be off by this many of
/// them.
const STAIRS: f64 = 2.0;

/// A move is a stair if it is this many times as fast as any shorter probe's.
const JUMP: f64 = 2.5;

/// Just below 1 an f32 moves in stairs of 2⁻²⁴, and a GPU's `log` may be off by this many there. So
/// many are allowed only for stairs that small, relative to the inputs.
const LOG_STAIRS: f64 = 8.0;

/// An output's peak is capped at this many times its scale, since the peak may be a mask value.
const MAX_PEAK: f64 = 256.0;

/// An element is inconclusive if its allowance reaches this fraction of its magnitude.
const INCONCLUSIVE: f64 = 0.25;

/// If a wide probe should move a result by this fraction of its magnitude, its scatter is ignored.
/// The deviation from a parabola may then be real curvature, as in a sine.
const STEEP: f64 = 0.5;

/// A result stands in for infinity if it is at least the largest f16, which is the smallest sentinel
/// in common use, and at least this many times the inputs' typical size.
const MIN_SENTINEL: f64 = 65_504.0;
const MIN_SENTINEL_RATIO: f64 = 256.0;

/// How far the reference deviates from a smooth curve, indexed by `[wide][up]` of [`Probe::Scale`].
type Scatter = [[f64; 2]; 2];

/// One element of an output, and what the probes have shown of it.
#[derive(Default)]
pub(super) struct Element {
    pub index: usize,
    pub got: f64,
    pub wanted: f64,
    /// The [remainders](DType::remainder) of those two.
    pub remainders: [i16; 2],
    /// Whether the candidate left it unwritten.
    pub is_unwritten: bool,
    pub is_unwritten_by_reference: bool,
    /// Whether the reference has a NaN in its row.
    pub is_beside_nan: bool,
    /// Its change, divided by the relative change of the inputs.
    pub sensitivity: f64,
    /// How near the candidate's value the reference's has come when its inputs were jittered.
    pub nearest_miss: Option<f64>,
    pub has_many_terms: bool,
    pub scatter: Scatter,
    /// Its value at each of [`STEPS`], in the direction that is being probed.
    pub scaled: [f64; STEPS.len()],
    /// As all inputs are scaled down, and up.
    pub stairs: [Stairs; 2],
}

/// Finds the steps in which a result moves, from probes that each reach farther than the last.
#[derive(Default)]
pub(super) struct Stairs {
    /// The fastest that it has moved so far.
    slope: f64,
    /// The last move that was far faster than that. A smooth move over many stairs is not.
    height: f64,
}

impl Stairs {
    fn observe(&mut self, distance: f64, scaling: f64) {
        let slope = distance / scaling.abs();
        if slope > JUMP * self.slope {
            self.height = distance;
        }
        self.slope = self.slope.max(slope);
    }
}

impl Element {
    pub fn observe(&mut self, probe: Probe, value: f64, dtype: DType, by: Amplitudes) {
        let distance = match (value - self.wanted).abs() {
            _ if value == self.wanted || (value.is_nan() && self.wanted.is_nan()) => 0.0,
            distance if distance.is_nan() => f64::INFINITY,
            distance => distance,
        };
        match probe {
            Probe::Repeat => self.scatter[0] = self.scatter[0].map(|it| it.max(distance)),
            Probe::Reach => self.has_many_terms = distance > 0.0,
            Probe::Jitter { .. } => {
                let miss = (value - self.got).abs();
                self.nearest_miss = Some(self.nearest_miss.map_or(miss, |least| least.min(miss)));
                // A change of one unit in the last place does not count as movement.
                let beyond = distance - 2.0 * dtype.roundoff() * self.wanted.abs().min(f64::MAX);
                self.sensitivity = self.sensitivity.max(beyond / by.jitter);
            }
            Probe::Ladder { up, .. } => {
                self.stairs[usize::from(up)].observe(distance, by.scaling(probe));
            }
            Probe::Scale { wide, up, step } => {
                self.scaled[step] = value;
                let stairs = &mut self.stairs[usize::from(up)];
                if wide {
                    stairs.observe(distance, by.scaling(probe));
                } else {
                    stairs.slope = distance / by.scaling(probe).abs();
                }
                if step + 1 == STEPS.len() && self.wanted.is_finite() {
                    let ([a, b, c, _], [w, x, y, z]) = (STEPS, self.scaled);
                    let near = third_difference([0.0, a, b, c], [self.wanted, w, x, y]);
                    let scatter = &mut self.scatter[usize::from(wide)][usize::from(up)];
                    *scatter = scatter.max(near).max(third_difference(STEPS, [w, x, y, z]));
                }
            }
        }
    }
}

/// The residual of four points after fitting a parabola, scaled to estimate the noise in one point.
fn third_difference(at: [f64; 4], values: [f64; 4]) -> f64 {
    let weights: [f64; 4] = std::array::from_fn(|own| {
        (0..4).filter(|&other| other != own).map(|other| 1.0 / (at[own] - at[other])).product()
    });
    let sum: f64 =
        weights.iter().zip(values).map(|(weight, value)| weight * (value - values[0])).sum();
    let size = sum.abs() / weights.iter().map(|weight| weight * weight).sum::<f64>().sqrt();
    if size.is_nan() { f64::INFINITY } else { size }
}

/// Medians over a column. They are a floor for each element's own estimates, because among a
/// million elements some barely move by chance.
pub(super) struct ColumnStats {
    sensitivity: f64,
    scatter: Scatter,
    is_mostly_finite: bool,
    /// The largest finite magnitude.
    peak: f64,
}

impl ColumnStats {
    pub fn of(sample: &[Element]) -> Self {
        let finite = Vec::from_iter(sample.iter().filter(|element| element.wanted.is_finite()));
        let median = |measure: &dyn Fn(&Element) -> f64| {
            let mut all = Vec::from_iter(finite.iter().map(|element| measure(element)));
            all.sort_unstable_by(f64::total_cmp);
            all.get(all.len().saturating_sub(1) / 2).copied().unwrap_or_default()
        };
        Self {
            sensitivity: median(&|element| element.sensitivity),
            scatter: [0, 1].map(|wide| [0, 1].map(|up| median(&|it| it.scatter[wide][up]))),
            is_mostly_finite: 3 * finite.len() > 2 * sample.len(),
            peak: finite.iter().map(|element| element.wanted.abs()).fold(0.0, f64::max),
        }
    }
}

#[derive(PartialEq)]
pub(super) enum Explanation {
    Rounding,
    RoughReference,
    /// The element has no single correct value.
    Undefined,
}

/// What is known of a round's inputs.
pub(super) struct InputStats {
    /// `None` for a real job's data.
    pattern: Option<Pattern>,
    pub amplitudes: Amplitudes,
    terms: f64,
    /// An upper bound on any index into an argument.
    indices: f64,
    /// The unit roundoff of the most precise float input, or 1 if there is none.
    roundoff: f64,
    /// The largest median magnitude of any float input.
    size: f64,
    /// Whether some float input is mostly zeros.
    is_sparse: bool,
    has_infinity: bool,
    has_nan: bool,
}

impl InputStats {
    pub fn new(problem: &Problem, data: &JobData, pattern: Option<Pattern>) -> Result<Self> {
        let mut floats = data.inputs(problem)?;
        floats.retain(|input| input.field.dtype.is_float());
        let roundoffs = || floats.iter().map(|input| input.field.dtype.roundoff());
        let any = |test: fn(f64) -> bool| {
            floats.iter().any(|input| input.values().any(test))
                || data.scalars.iter().any(|value| value.as_f64().is_some_and(test))
        };
        let sizes = floats.iter().map(|input| typical_size(input.values()));
        let usual = DType::F32.roundoff();
        Ok(Self {
            pattern,
            amplitudes: Amplitudes::new(roundoffs().reduce(f64::max).unwrap_or(usual), pattern),
            terms: problem.terms(),
            indices: problem.bytes() as f64,
            roundoff: roundoffs().reduce(f64::min).unwrap_or(1.0),
            size: sizes.fold(0.0, f64::max),
            is_sparse: floats.iter().any(|input| {
                input.values().map(|value| if value == 0.0 { 1 } else { -1 }).sum::<i64>() > 0
            }),
            has_infinity: any(f64::is_infinite),
            has_nan: any(f64::is_nan),
        })
    }

    /// Whether an output may jump because rounding has flipped a near tie. Hard data makes near
    /// ties by accident, and they prove nothing. With exact ties, ordinary data or a real job's
    /// data, no jump is allowed.
    pub fn may_flip_ties(&self) -> bool {
        self.pattern.is_some_and(|pattern| !matches!(pattern, Pattern::Ordinary | Pattern::Ties))
    }

    /// Why an element may be outside its tolerance although the candidate is correct. `None` if it
    /// may not.
    pub fn explain(
        &self,
        element: &Element,
        rule: AgreementRule,
        typical: &ColumnStats,
        is_repeatable: bool,
    ) -> Option<Explanation> {
        if element.is_unwritten {
            return None;
        }
        // A flipped index may become any other index. Any other integer may move only about as far
        // as the probes moved it.
        let propagated = element.sensitivity * self.amplitudes.jitter;
        let is_flipped = !rule.dtype.is_float()
            && self.may_flip_ties()
            && propagated > 0.0
            && (element.got - element.wanted).abs() <= (SCATTERS * propagated).max(self.indices);
        if !is_repeatable || is_flipped || self.is_undefined(element, typical) {
            return Some(Explanation::Undefined);
        }
        if !rule.dtype.is_float() || rule.tolerance == 0.0 {
            return None;
        }
        // A float may jump only to a value that the reference gives on nearly the same inputs, as
        // when a softmax of huge scores picks the runner-up.
        let is_runner_up = self.may_flip_ties()
            && element.wanted.is_finite()
            && element
                .nearest_miss
                .is_some_and(|it| it <= rule.tolerance * rule.size(element.wanted));
        if is_runner_up || self.is_sentinel_for_sentinel(element) {
            return Some(Explanation::Undefined);
        }
        let Allowance { propagated, floor, scatter } = self.allowance(element, rule, typical);
        let error = (element.got - element.wanted).abs();
        if !error.is_finite() {
            // If the allowance is so wide that any value would pass, 0/0 passes too. The exception
            // is a reference that gives 0, since it has guarded against that division.
            let is_inconclusive =
                propagated.max(scatter) > INCONCLUSIVE * rule.size(element.wanted).min(f64::MAX);
            return if is_inconclusive && element.wanted != 0.0 {
                Some(Explanation::Undefined)
            } else {
                None
            };
        }
        if error <= propagated.max(floor) {
            Some(Explanation::Rounding)
        } else if error <= scatter {
            Some(Explanation::RoughReference)
        } else {
            None
        }
    }

    /// Whether a wrong value here would have been noticed.
    pub fn is_conclusive(
        &self,
        element: &Element,
        rule: AgreementRule,
        typical: &ColumnStats,
    ) -> bool {
        let Allowance { propagated, floor, scatter } = self.allowance(element, rule, typical);
        !self.is_undefined(element, typical)
            && (!rule.dtype.is_float()
                || propagated.max(floor).max(scatter) < INCONCLUSIVE * rule.size(element.wanted))
    }

    /// Whether the reference's own value is unreliable: it has overflowed or produced a NaN, or
    /// another order of operations would give a different result.
    fn is_undefined(&self, element: &Element, typical: &ColumnStats) -> bool {
        let Element { got, wanted, is_beside_nan, .. } = *element;
        // A compensated sum turns an infinity into NaN, so that is usually allowed. It is not
        // allowed for masks of -inf, if the reference handles them.
        let takes_masks =
            self.pattern == Some(Pattern::Masked(Sign::Negative)) && typical.is_mostly_finite;
        match self.pattern {
            Some(Pattern::Ordinary) => false,
            // Either kernel may skip what it would multiply by zero.
            Some(Pattern::NansTimesZero) if !wanted.is_finite() => true,
            _ if is_beside_nan && !self.has_nan => true,
            _ if wanted.is_nan() => got.is_infinite(),
            _ if wanted.is_infinite() => {
                !(self.has_infinity || self.has_nan) || (got.is_nan() && !takes_masks)
            }
            _ => false,
        }
    }

    /// Whether the reference has started a maximum at a sentinel and met only masks, and the
    /// candidate gives infinity or another sentinel. Single infinities get no such allowance, so a
    /// proof still finds a kernel that fails to replace them.
    fn is_sentinel_for_sentinel(&self, element: &Element) -> bool {
        let Element { got, wanted, sensitivity, .. } = *element;
        let least = MIN_SENTINEL.max(MIN_SENTINEL_RATIO * self.size);
        self.has_infinity
            && matches!(self.pattern, None | Some(Pattern::Masked(_)))
            && sensitivity == 0.0
            && (least..f64::INFINITY).contains(&wanted.abs())
            && got * wanted.signum() >= least
    }

    fn allowance(
        &self,
        element: &Element,
        rule: AgreementRule,
        typical: &ColumnStats,
    ) -> Allowance {
        let is_shuffled = self.pattern.is_some_and(Pattern::is_shuffled);
        // Kernels add up in f32 at least, but may keep what they work on in their tensors' type.
        let summed = rule.dtype.roundoff().min(DType::F32.roundoff());
        let stored = rule.dtype.roundoff().min(self.roundoff);
        // `Probe::Reach` changes only floats. With no float input, it says nothing about the
        // number of terms.
        let is_short = !element.has_many_terms && self.roundoff < 1.0;
        let terms = if is_short { self.terms.min(REACH) } else { self.terms };
        let roundings = if is_shuffled {
            // Errors that cancel, and the bias of terms that fall below the sum's last place.
            4.0 * terms.sqrt() + terms * (terms * summed).sqrt() / 4.0
        } else {
            terms / 2.0
        };
        let share =
            (roundings.clamp(MIN_ROUNDINGS, MAX_ROUNDINGS) * summed).max(STORED_ROUNDINGS * stored);
        // A result that nearly cancels, such as 1 + tanh(x), is only as precise as its terms of
        // order 1, times any factor that the largest results have.
        let tail = match self.pattern {
            _ if is_shuffled => 0.0,
            Some(_) => (2.0 * MIN_ROUNDINGS * summed).max(STORED_ROUNDINGS * stored),
            None => 2.0 * MIN_ROUNDINGS * summed,
        };
        let [narrow, wide] = [0, 1].map(|wide| {
            let [below, above] = [0, 1].map(|up| {
                // A few stairs can lie on a parabola by chance.
                let stair = if wide == 1 { element.stairs[up].height } else { 0.0 };
                let stairs = (STAIRS * stair).max(LOG_STAIRS * stair.min(2.0 * summed * self.size));
                element.scatter[wide][up].max(typical.scatter[wide][up]).max(stairs / SCATTERS)
            });
            // At a tie the reference jumps on one side, which is no scatter.
            if self.pattern == Some(Pattern::Ties) { below.min(above) } else { below.max(above) }
        });
        let sensitivity = element.sensitivity.max(typical.sensitivity);
        let slope = sensitivity - SCATTERS * narrow / self.amplitudes.jitter;
        let is_steep = slope * self.amplitudes.wide > STEEP * rule.size(element.wanted);
        let scatter = if is_steep { narrow } else { narrow.max(wide) };
        // Probes cannot move a zero, but a kernel that shifts its inputs rounds zeros like any
        // other value. So with sparse inputs, the output's peak sets the floor.
        let peak = if self.is_sparse { typical.peak.min(MAX_PEAK * rule.scale) } else { 0.0 };
        let leniency = rule.leniency();
        Allowance {
            propagated: leniency * share * sensitivity,
            floor: leniency
                * (share * rule.size(element.wanted).max(peak))
                    .max(tail * self.size.min(typical.peak.max(1.0))),
            scatter: leniency * SCATTERS * scatter,
        }
    }
}

/// How far an element may be off.
struct Allowance {
    /// From the inputs' rounding, times the element's sensitivity.
    propagated: f64,
    /// From its magnitude alone.
    floor: f64,
    /// From the reference's own rounding.
    scatter: f64,
}
