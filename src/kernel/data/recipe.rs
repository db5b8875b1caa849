//! Which patterns a problem is tested with, in which arguments, and in what order.

use super::pattern::{LARGEST, Level, Pattern, SMALLEST, Sign};
use crate::kernel::operation::{Data, Role};
use crate::kernel::{DType, Problem, TensorArg};

/// This many tensors of floats and of integers, and this many scalars, are also made hard alone.
const MAX_ALONE: usize = 6;

/// The step at which `exp` overflows, and results still differ from one element to the next.
const MODERATE: Level = 3;

/// The arguments that get a pattern. The others are ordinary.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Subject {
    /// Every tensor.
    All,
    /// The floats of the tensor at this position, or of every tensor.
    Floats(Option<usize>),
    Integers(Option<usize>),
    Scalar(usize),
}

/// A kind of generated data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Recipe {
    pub pattern: Pattern,
    pub(super) subject: Subject,
}

impl Recipe {
    pub const ORDINARY: Self = Self { pattern: Pattern::Ordinary, subject: Subject::All };

    /// All the hard data for a problem. Each list widens step by step, so that a kernel which
    /// cannot take its end shows that by failing or slowing down on the way.
    pub fn ladders(problem: &Problem) -> Vec<Vec<Self>> {
        use Pattern::{Ascending, Constant, Large, Offset, Runs, Small, Sparse, Ties, Zeros};

        let mut ladders = Vec::new();
        let mut add = |subject, patterns: &[Pattern]| {
            ladders.push(Vec::from_iter(patterns.iter().map(|&pattern| Self { pattern, subject })))
        };
        let large = |first, sign| Vec::from_iter((first..=LARGEST).map(|at| Large(at, sign)));
        let small = Vec::from_iter((1..=SMALLEST).map(Small));
        let non_finite = [Pattern::Masked, Pattern::Infinities, Pattern::Nans];

        let floats = generated(problem, DType::is_float);
        if !floats.is_empty() {
            let (all, mut widening) = (Subject::Floats(None), large(1, Sign::Both));
            let offsets = [Offset(Sign::Positive), Offset(Sign::Negative)];
            widening.splice(MODERATE + 1..MODERATE + 1, offsets);
            widening.splice(MODERATE..MODERATE, [Runs(MODERATE), Ascending(MODERATE)]);
            widening.extend(non_finite.iter().filter(|_| floats.len() == 1));
            add(all, &widening);
            add(all, &[&small[..], &[Sparse, Zeros]].concat());
            add(all, &large(0, Sign::Negative));
            add(all, &large(0, Sign::Positive));
        }
        for &position in floats.iter().take(if floats.len() > 1 { MAX_ALONE } else { 0 }) {
            let alone = Subject::Floats(Some(position));
            add(alone, &[&large(1, Sign::Both)[..LARGEST - 2], &non_finite].concat());
            add(alone, &[&small[..SMALLEST - 1], &[Sparse, Zeros]].concat());
            add(alone, &large(0, Sign::Negative)[..=MODERATE]);
        }

        let integers = generated(problem, |dtype| !dtype.is_float());
        let alone = integers.iter().take(if integers.len() > 1 { MAX_ALONE } else { 0 });
        let all = (!integers.is_empty()).then_some(None);
        for subject in all.into_iter().chain(alone.copied().map(Some)).map(Subject::Integers) {
            add(subject, &large(1, Sign::Both));
            add(subject, &[Sparse, Zeros, Large(0, Sign::Negative)]);
        }
        if !floats.is_empty() || !integers.is_empty() {
            add(Subject::All, &[Ties, Constant]);
            add(Subject::All, &[Runs(0), Ascending(0)]);
        }

        let scalars = problem.operation().scalars().iter().enumerate();
        let free = scalars.filter(|(_, arg)| {
            arg.role == Role::Value
                && arg.is_present(problem.frame())
                && arg.typed.dtype(problem.frame()) != DType::Bool
        });
        if free.clone().any(|(_, arg)| arg.typed.dtype(problem.frame()).is_float()) {
            for &position in floats.iter().take(MAX_ALONE) {
                add(Subject::Floats(Some(position)), &[Pattern::NansTimesZero]);
            }
        }
        for (index, arg) in free.take(MAX_ALONE) {
            let (is_float, negative) =
                (arg.typed.dtype(problem.frame()).is_float(), large(0, Sign::Negative));
            let (up, down) = if is_float { (4, 4) } else { (LARGEST, 0) };
            add(Subject::Scalar(index), &[&[Constant], &large(1, Sign::Positive)[..up]].concat());
            add(
                Subject::Scalar(index),
                &[&small[..down], &[Zeros], &negative[..=MODERATE]].concat(),
            );
        }
        ladders
    }

    /// Of some recipes in the order of [`Self::ladders`], the few that are worth a run at a larger
    /// shape: the widest of each kind.
    pub fn essential(recipes: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut kept: Vec<(Self, Self)> = Vec::new();
        for (kind, recipe) in recipes.into_iter().filter_map(|each| Some((each.kind()?, each))) {
            match kept.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, narrower)) if recipe.is_wider_than(narrower) => *narrower = recipe,
                Some(_) => {}
                None => kept.push((kind, recipe)),
            }
        }
        kept.into_iter().map(|(_, recipe)| recipe).collect()
    }

    /// The same arguments, a step nearer to ordinary data.
    pub fn narrower(self) -> Option<Self> {
        Some(Self { pattern: self.pattern.narrower()?, ..self })
    }

    /// Whether a reference may overflow inside on this data, and yet give finite results.
    pub fn is_extreme(self) -> bool {
        self.pattern.is_extreme() && matches!(self.subject, Subject::Floats(_))
    }

    /// Whether a tensor's numbers of this type get the pattern.
    pub(super) fn covers(self, position: usize, dtype: DType) -> bool {
        match self.subject {
            Subject::All => true,
            Subject::Floats(only) => dtype.is_float() && only.is_none_or(|only| only == position),
            Subject::Integers(only) => {
                !dtype.is_float() && only.is_none_or(|only| only == position)
            }
            Subject::Scalar(_) => false,
        }
    }

    /// What it shares with the recipes that can stand in for it, unless it is not essential.
    fn kind(self) -> Option<Self> {
        use Pattern::{Ascending, Large, Masked, Nans, Offset, Runs, Small, Sparse, Ties};

        let (pattern, subject) = match (self.pattern, self.subject) {
            _ if self.is_extreme() => return None,
            (pattern @ (Masked | Nans), _) => (pattern, Subject::All),
            (_, Subject::Scalar(_) | Subject::Floats(Some(_)) | Subject::Integers(Some(_))) => {
                return None;
            }
            (Large(_, sign), subject) => (Large(0, sign), subject),
            (Small(_), subject) => (Small(0), subject),
            (Runs(_), _) => (Runs(0), Subject::All),
            (Ascending(_), _) => (Ascending(0), Subject::All),
            (pattern @ (Offset(Sign::Positive) | Sparse | Ties), subject) => (pattern, subject),
            _ => return None,
        };
        Some(Self { pattern, subject })
    }

    fn is_wider_than(self, other: &Self) -> bool {
        let level = |recipe: &Self| match recipe.pattern {
            Pattern::Large(level, _) | Pattern::Small(level) => level,
            Pattern::Runs(level) | Pattern::Ascending(level) => level,
            _ => 0,
        };
        level(&self) > level(other)
    }
}

/// The positions of the inputs that are generated, and that hold such numbers.
fn generated(problem: &Problem, is_wanted: impl Fn(DType) -> bool) -> Vec<usize> {
    let has_them = |arg: &TensorArg| {
        arg.typed.layout(problem.frame()).fields.iter().any(|field| is_wanted(field.dtype))
    };
    let inputs = problem.arguments().enumerate().filter(|&(_, (arg, bytes))| {
        arg.access.reads() && bytes > 0 && arg.data != Some(Data::Real) && has_them(arg)
    });
    inputs.map(|(position, _)| position).collect()
}
