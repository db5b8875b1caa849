//! Which patterns a problem is tested with, in which arguments, and in what order.

use super::pattern::{LARGEST, Level, Pattern, SMALLEST, Sign};
use crate::kernel::operation::{Data, Role};
use crate::kernel::{DType, Problem, TensorArg};

/// Arguments also get hard data one at a time. This is the limit on each of: float tensors, integer
/// tensors and scalars.
const MAX_ALONE: usize = 6;

/// The level at which `exp` overflows, while results still differ from one element to the next.
const MODERATE: Level = 3;

/// The arguments that get a pattern. The others are ordinary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PatternTarget {
    /// Every tensor.
    All,
    /// The floats of the tensor at this position, or of every tensor.
    Floats(Option<usize>),
    Integers(Option<usize>),
    Scalar(usize),
}

/// A kind of generated data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DataSpec {
    pub pattern: Pattern,
    pub(super) target: PatternTarget,
}

impl DataSpec {
    pub const ORDINARY: Self = Self { pattern: Pattern::Ordinary, target: PatternTarget::All };

    /// All the hard data for a problem, as sequences that each grow more extreme step by step. If a
    /// kernel cannot take the end of a sequence, it fails or slows down on the way there.
    pub fn hard_sequences(problem: &Problem) -> Vec<Vec<Self>> {
        use Pattern::{Ascending, Constant, Large, Offset, Runs, Small, Sparse, Ties, Zeros};

        let mut hard_sequences = Vec::new();
        let mut add = |target, patterns: &[Pattern]| {
            hard_sequences
                .push(Vec::from_iter(patterns.iter().map(|&pattern| Self { pattern, target })))
        };
        let large = |first, sign| Vec::from_iter((first..=LARGEST).map(|at| Large(at, sign)));
        let small = Vec::from_iter((1..=SMALLEST).map(Small));
        let masks = [Sign::Negative, Sign::Positive].map(Pattern::Masked);
        let non_finite = [masks[0], Pattern::Infinities, Pattern::Nans];

        let floats = generated(problem, DType::is_float);
        if !floats.is_empty() {
            let (all, mut widening) = (PatternTarget::Floats(None), large(1, Sign::Both));
            let uneven = [Offset(Sign::Positive), Offset(Sign::Negative), Pattern::Outliers];
            widening.splice(MODERATE + 1..MODERATE + 1, uneven);
            widening.splice(MODERATE..MODERATE, [Runs(MODERATE), Ascending(MODERATE)]);
            widening.extend(if floats.len() == 1 { &non_finite[..] } else { &masks[..1] });
            widening.push(masks[1]);
            add(all, &widening);
            add(all, &[&small[..], &[Sparse, Zeros]].concat());
            add(all, &large(0, Sign::Negative));
            add(all, &large(0, Sign::Positive));
        }
        if floats.len() > 1 {
            for &position in floats.iter().take(MAX_ALONE) {
                let alone = PatternTarget::Floats(Some(position));
                add(alone, &[&large(1, Sign::Both)[..LARGEST - 2], &non_finite].concat());
                add(alone, &[&small[..SMALLEST - 1], &[Sparse, Zeros]].concat());
                add(alone, &large(0, Sign::Negative)[..=MODERATE]);
            }
        }

        let integers = generated(problem, |dtype| !dtype.is_float());
        let mut targets = Vec::new();
        if !integers.is_empty() {
            targets.push(PatternTarget::Integers(None));
        }
        if integers.len() > 1 {
            let alone = integers.iter().take(MAX_ALONE);
            targets.extend(alone.map(|&position| PatternTarget::Integers(Some(position))));
        }
        for target in targets {
            add(target, &large(1, Sign::Both));
            if !generated(problem, |dtype| dtype == DType::I64).is_empty() {
                add(target, &[Offset(Sign::Positive), Offset(Sign::Negative)]);
            }
            add(target, &[Sparse, Zeros, Large(0, Sign::Negative)]);
        }
        if !floats.is_empty() || !integers.is_empty() {
            add(PatternTarget::All, &[Ties, Constant]);
            add(PatternTarget::All, &[Runs(0), Ascending(0)]);
        }

        let scalars = problem.operation().scalars().iter().enumerate();
        let free = scalars.filter(|(_, arg)| {
            arg.role == Role::Value
                && arg.is_present(problem.frame())
                && arg.typed.dtype(problem.frame()) != DType::Bool
        });
        if free.clone().any(|(_, arg)| arg.typed.dtype(problem.frame()).is_float()) {
            for &position in floats.iter().take(MAX_ALONE) {
                add(PatternTarget::Floats(Some(position)), &[Pattern::NansTimesZero]);
            }
        }
        for (index, arg) in free.take(MAX_ALONE) {
            let (is_float, negative) =
                (arg.typed.dtype(problem.frame()).is_float(), large(0, Sign::Negative));
            let (up, down) = if is_float { (4, 4) } else { (LARGEST, 0) };
            add(
                PatternTarget::Scalar(index),
                &[&[Constant], &large(1, Sign::Positive)[..up]].concat(),
            );
            add(
                PatternTarget::Scalar(index),
                &[&small[..down], &[Zeros], &negative[..=MODERATE]].concat(),
            );
        }
        hard_sequences
    }

    /// Picks the few specs that are worth running at a larger shape: the most extreme of each kind.
    /// They must come in the order of [`Self::hard_sequences`].
    pub fn essential(specs: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kept: Vec<(Self, Self)> = Vec::new();
        for (kind, spec) in specs.into_iter().filter_map(|each| Some((each.kind()?, each))) {
            match kept.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, narrower)) if spec.is_wider_than(narrower) => *narrower = spec,
                Some(_) => {}
                None => kept.push((kind, spec)),
            }
        }
        kept.into_iter().map(|(_, spec)| spec).collect()
    }

    /// The same arguments, a step nearer to ordinary data.
    pub fn narrower(self) -> Option<Self> {
        Some(Self { pattern: self.pattern.narrower()?, ..self })
    }

    /// Whether a reference may overflow internally on this data, and still give finite results.
    pub fn is_extreme(self) -> bool {
        self.pattern.is_extreme() && matches!(self.target, PatternTarget::Floats(_))
    }

    /// Whether a tensor's numbers of this type get the pattern.
    pub(super) fn covers(self, position: usize, dtype: DType) -> bool {
        match self.target {
            PatternTarget::All => true,
            PatternTarget::Floats(only) => {
                dtype.is_float() && only.is_none_or(|only| only == position)
            }
            PatternTarget::Integers(only) => {
                !dtype.is_float() && only.is_none_or(|only| only == position)
            }
            PatternTarget::Scalar(_) => false,
        }
    }

    /// The key by which [`Self::essential`] groups specs. `None` if this one is never essential.
    fn kind(self) -> Option<Self> {
        use Pattern::{Ascending, Large, Masked, Nans, Offset, Runs, Small, Sparse, Ties};

        let (pattern, target) = match (self.pattern, self.target) {
            _ if self.is_extreme() => return None,
            (pattern @ (Masked(Sign::Negative) | Nans), _) => (pattern, PatternTarget::All),
            (
                _,
                PatternTarget::Scalar(_)
                | PatternTarget::Floats(Some(_))
                | PatternTarget::Integers(Some(_)),
            ) => {
                return None;
            }
            (Large(_, sign), target) => (Large(0, sign), target),
            (Small(_), target) => (Small(0), target),
            (Runs(_), _) => (Runs(0), PatternTarget::All),
            (Ascending(_), _) => (Ascending(0), PatternTarget::All),
            (pattern @ (Offset(Sign::Positive) | Sparse | Ties), target) => (pattern, target),
            _ => return None,
        };
        Some(Self { pattern, target })
    }

    fn is_wider_than(self, other: &Self) -> bool {
        let level = |spec: &Self| match spec.pattern {
            Pattern::Large(level, _) | Pattern::Small(level) => level,
            Pattern::Runs(level) | Pattern::Ascending(level) => level,
            // Masks in one input leave more results finite than masks in all of them.
            Pattern::Masked(_) => usize::from(spec.target != PatternTarget::Floats(None)),
            _ => 0,
        };
        level(&self) > level(other)
    }
}

/// The positions of the generated inputs that have a field of a wanted type.
fn generated(problem: &Problem, is_wanted: impl Fn(DType) -> bool) -> Vec<usize> {
    let has_them = |arg: &TensorArg| {
        arg.typed.layout(problem.frame()).fields.iter().any(|field| is_wanted(field.dtype))
    };
    let inputs = problem.arguments().enumerate().filter(|&(_, (arg, bytes))| {
        arg.access.reads() && bytes > 0 && arg.data != Some(Data::Real) && has_them(arg)
    });
    inputs.map(|(position, _)| position).collect()
}
