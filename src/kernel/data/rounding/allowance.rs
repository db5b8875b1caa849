//! How far rounding may take one element from the reference's.
//!
//! A right kernel gives the exact result for inputs that are each off by a few roundings. So it may
//! be off by as much as the result moves when its inputs do, times how far roundings can build up
//! over its terms. A kernel that loses precision is off by far more: a variance in one pass goes
//! with the square of the offset, and the result's own movement only with the offset.
//!
//! The reference may be the less precise of the two, so its own scatter is allowed as well.

use crate::error::Result;
use crate::kernel::data::agreement::{Rule, typical_size};
use crate::kernel::data::probe::{Amplitudes, Probe, REACH, STEPS};
use crate::kernel::data::{Pattern, Seeded};
use crate::kernel::{DType, Problem};

/// The fewest roundings that are allowed for, and the most. A plain sum that is off by more than
/// those has lost real precision.
const MIN_ROUNDINGS: f64 = 16.0;
const MAX_ROUNDINGS: f64 = (1 << 21) as f64;

/// The roundings to the tensors' own type, where that is coarser than the arithmetic.
const STORED_ROUNDINGS: f64 = 4.0;

/// A value may be off by this many times the reference's scatter, of which there are few samples.
const SCATTERS: f64 = 12.0;

/// Or by this many of the stairs that a rough reference moves in.
const STAIRS: f64 = 2.0;

/// An output's peak counts as no more than this many times its scale, since it may be a mask's.
const MAX_PEAK: f64 = 256.0;

/// An element shows nothing once it may be off by this share of its size.
const VAGUE: f64 = 0.25;

/// A result that a wide probe should move by this share of its size leaves a parabola by its own
/// curvature, as a sine does.
const STEEP: f64 = 0.5;

/// How far the reference strays from a smooth curve: in narrow probes and in wide ones, and in each
/// below the inputs and above them.
type Scatter = [[f64; 2]; 2];

/// One element of an output, and what the probes have shown of it.
#[derive(Default)]
pub(super) struct Element {
    pub index: usize,
    pub got: f64,
    pub wanted: f64,
    /// Whether the candidate left it as it was, and whether the reference did.
    pub is_unwritten: bool,
    pub is_unwanted: bool,
    /// Whether the reference has a NaN in its row.
    pub is_beside_nan: bool,
    /// How far it moves when each input moves by its own size.
    pub sensitivity: f64,
    pub has_many_terms: bool,
    pub scatter: Scatter,
    /// Its values at the steps of one side.
    pub scaled: [f64; STEPS.len()],
    /// How fast it moves as all inputs are scaled a little.
    pub slope: f64,
    /// On each side, its first move in a wide probe that its slope does not explain.
    pub stair: [f64; 2],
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
            Probe::Jitter(_) => {
                // One step of the output's own type is no movement.
                let beyond = distance - 2.0 * dtype.roundoff() * self.wanted.abs().min(f64::MAX);
                self.sensitivity = self.sensitivity.max(beyond / by.jitter);
            }
            Probe::Scale { wide, up, step } => {
                self.scaled[step] = value;
                let stair = &mut self.stair[usize::from(up)];
                if !wide && step + 1 == STEPS.len() {
                    self.slope = self.slope.max(distance / by.narrow);
                } else if wide
                    && *stair == 0.0
                    && distance > 2.0 * self.slope * by.wide * STEPS[step]
                {
                    *stair = distance;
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

/// What is left of four points once a parabola is taken out, scaled to the noise in one of them.
fn third_difference(at: [f64; 4], values: [f64; 4]) -> f64 {
    let weights: [f64; 4] = std::array::from_fn(|own| {
        (0..4).filter(|&other| other != own).map(|other| 1.0 / (at[own] - at[other])).product()
    });
    let sum: f64 =
        weights.iter().zip(values).map(|(weight, value)| weight * (value - values[0])).sum();
    let size = sum.abs() / weights.iter().map(|weight| weight * weight).sum::<f64>().sqrt();
    if size.is_nan() { f64::INFINITY } else { size }
}

/// The medians over a column. Among a million elements, some have barely moved by chance.
pub(super) struct Typical {
    sensitivity: f64,
    scatter: Scatter,
    is_mostly_finite: bool,
    /// The greatest finite size.
    peak: f64,
}

impl Typical {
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
pub(super) enum Excuse {
    Rounding,
    RoughReference,
    /// The reference has no one right answer there.
    Undefined,
}

/// What is known of a round's inputs.
pub(super) struct Conditions {
    /// A job's own data has none.
    pattern: Option<Pattern>,
    pub amplitudes: Amplitudes,
    terms: f64,
    /// No index into an argument is as large.
    indices: f64,
    /// That of the finest float among them.
    roundoff: f64,
    /// The size of a typical one.
    size: f64,
    /// Whether one of them is mostly zeros.
    is_sparse: bool,
    has_infinity: bool,
    has_nan: bool,
}

impl Conditions {
    pub fn new(problem: &Problem, data: &Seeded, pattern: Option<Pattern>) -> Result<Self> {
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

    /// Whether an integer that rounding can tip is left out. Hard data makes near ties by accident,
    /// which prove nothing. Real ties, ordinary data and a job's own are held to every integer.
    pub fn may_tip_integers(&self) -> bool {
        self.pattern.is_some_and(|pattern| !matches!(pattern, Pattern::Ordinary | Pattern::Ties))
    }

    /// Why an element that is outside its tolerance is no fault of the candidate's.
    pub fn excuse(
        &self,
        element: &Element,
        rule: Rule,
        typical: &Typical,
        is_repeatable: bool,
    ) -> Option<Excuse> {
        if element.is_unwritten {
            return None;
        }
        // An index may tip to any other, but a quantity only about as far as the probes moved it.
        let moved = element.sensitivity * self.amplitudes.jitter;
        let is_tipped = !rule.dtype.is_float()
            && self.may_tip_integers()
            && moved > 0.0
            && (element.got - element.wanted).abs() <= (SCATTERS * moved).max(self.indices);
        if !is_repeatable || is_tipped || self.is_undefined(element, typical) {
            return Some(Excuse::Undefined);
        }
        if !rule.dtype.is_float() || rule.tolerance == 0.0 {
            return None;
        }
        let Allowance { moved, least, scatter } = self.allowance(element, rule, typical);
        let error = (element.got - element.wanted).abs();
        if !error.is_finite() {
            // Where anything is right, so is a division of nothing by nothing. But a reference that
            // gives 0 has guarded against that.
            let is_vague = moved.max(scatter) > VAGUE * rule.size(element.wanted).min(f64::MAX);
            return (is_vague && element.wanted != 0.0).then_some(Excuse::Undefined);
        }
        match error {
            _ if error <= moved.max(least) => Some(Excuse::Rounding),
            _ if error <= scatter => Some(Excuse::RoughReference),
            _ => None,
        }
    }

    /// Whether a wrong value here would have been noticed.
    pub fn is_sharp(&self, element: &Element, rule: Rule, typical: &Typical) -> bool {
        let Allowance { moved, least, scatter } = self.allowance(element, rule, typical);
        !self.is_undefined(element, typical)
            && (!rule.dtype.is_float()
                || moved.max(least).max(scatter) < VAGUE * rule.size(element.wanted))
    }

    /// Whether the reference has failed at an element, or gives what another order would not.
    fn is_undefined(&self, element: &Element, typical: &Typical) -> bool {
        let Element { got, wanted, is_beside_nan, .. } = *element;
        // Infinity less infinity is NaN in a compensated sum. A mask is no such accident, if the
        // reference makes sense of it.
        let takes_masks = self.pattern == Some(Pattern::Masked) && typical.is_mostly_finite;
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

    fn allowance(&self, element: &Element, rule: Rule, typical: &Typical) -> Allowance {
        let is_shuffled = self.pattern.is_some_and(Pattern::is_shuffled);
        // Kernels add up in f32 at least, but may keep what they work on in their tensors' type.
        let summed = rule.dtype.roundoff().min(DType::F32.roundoff());
        let stored = rule.dtype.roundoff().min(self.roundoff);
        // A probe changes only floats, so without any it tells nothing of the terms.
        let is_short = !element.has_many_terms && self.roundoff < 1.0;
        let terms = if is_short { self.terms.min(REACH) } else { self.terms };
        let roundings = match is_shuffled {
            // Errors that cancel, and the bias of terms that fall below the sum's last place.
            true => 4.0 * terms.sqrt() + terms * (terms * summed).sqrt() / 4.0,
            false => terms / 2.0,
        };
        let share =
            (roundings.clamp(MIN_ROUNDINGS, MAX_ROUNDINGS) * summed).max(STORED_ROUNDINGS * stored);
        // A tail such as 1 + tanh(x) is as precise as the numbers of order 1 that it is made from,
        // times any factor that the largest results have.
        let tail = match self.pattern {
            _ if is_shuffled => 0.0,
            Some(_) => (2.0 * MIN_ROUNDINGS * summed).max(STORED_ROUNDINGS * stored),
            None => 2.0 * MIN_ROUNDINGS * summed,
        };
        let [narrow, wide] = [0, 1].map(|wide| {
            let [below, above] = [0, 1].map(|up| {
                // A few stairs can lie on a parabola by chance.
                let stair = if wide == 1 { STAIRS / SCATTERS * element.stair[up] } else { 0.0 };
                element.scatter[wide][up].max(typical.scatter[wide][up]).max(stair)
            });
            // At a tie the reference jumps on one side, which is no scatter.
            if self.pattern == Some(Pattern::Ties) { below.min(above) } else { below.max(above) }
        });
        let sensitivity = element.sensitivity.max(typical.sensitivity);
        let slope = sensitivity - SCATTERS * narrow / self.amplitudes.jitter;
        let is_steep = slope * self.amplitudes.wide > STEEP * rule.size(element.wanted);
        let scatter = if is_steep { narrow } else { narrow.max(wide) };
        // No probe moves a zero, yet a kernel that shifts its inputs rounds each like the others.
        let peak = if self.is_sparse { typical.peak.min(MAX_PEAK * rule.scale) } else { 0.0 };
        let leniency = rule.leniency();
        Allowance {
            moved: leniency * share * sensitivity,
            least: leniency
                * (share * rule.size(element.wanted).max(peak))
                    .max(tail * self.size.min(typical.peak.max(1.0))),
            scatter: leniency * SCATTERS * scatter,
        }
    }
}

/// How far an element may be off.
struct Allowance {
    /// By its sensitivity.
    moved: f64,
    /// By its size alone.
    least: f64,
    /// By the reference's own rounding.
    scatter: f64,
}
