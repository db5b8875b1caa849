//! Advice for the author of a kernel that has failed on generated data.

use super::generate::Input;
use super::pattern::{NumberSpec, Pattern, Sign};
use super::spec::{DataSpec, PatternTarget};
use super::{JobData, Mismatch};
use crate::error::Result;
use crate::kernel::operation::Role;
use crate::kernel::{Problem, Value};

/// How many inputs are shown, and how many values of each.
const SHOWN_INPUTS: usize = 8;
const SHOWN_VALUES: usize = 6;

impl DataSpec {
    /// Describes the data, as in `seeded data` or `seeded data with ties`.
    pub fn describe(self, problem: &Problem) -> String {
        let (pattern, operation) = (self.pattern, problem.operation());
        match (self.target, pattern) {
            (_, Pattern::Ordinary) => "seeded data".into(),
            (PatternTarget::Scalar(index), _) => {
                let value = match pattern {
                    Pattern::Zeros => "zero",
                    Pattern::Constant => "one",
                    Pattern::Small(_) => "small",
                    Pattern::Large(_, Sign::Negative) => "negative",
                    _ => "large",
                };
                format!("seeded data where `{}` is {value}", operation.scalars()[index].name)
            }
            (
                PatternTarget::Floats(Some(position)) | PatternTarget::Integers(Some(position)),
                _,
            ) => {
                format!("seeded data with {pattern} in `{}`", operation.tensors()[position].name)
            }
            _ => format!("seeded data with {pattern}"),
        }
    }

    /// Shows the inputs of a failed round, and the line of the kernel file that would rule such
    /// data out.
    pub fn advice(
        self,
        problem: &Problem,
        data: &JobData,
        at: Option<&Mismatch>,
    ) -> Result<String> {
        // An unwritten element comes from a wrong launch size or index, which no `range` would fix.
        if self == Self::ORDINARY && at.is_some_and(|mismatch| mismatch.is_unwritten) {
            return Ok(String::new());
        }
        let (inputs, place) = (data.inputs(problem)?, at.map_or(0.0, |mismatch| mismatch.place));
        let tensors = inputs.iter().take(SHOWN_INPUTS).map(|input| excerpt(input, place));
        let scalars = problem.operation().scalars().iter().zip(&data.scalars);
        let scalars = scalars.filter(|(arg, _)| arg.role == Role::Value).map(|(arg, value)| {
            let shown = match *value {
                Value::Float(number) => arg.typed.dtype(problem.frame()).show(number),
                _ => value.to_string(),
            };
            format!("`{}` = {shown}", arg.name)
        });
        let shown = Vec::from_iter(tensors.chain(scalars)).join("; ");

        let mut lines = match self.target {
            PatternTarget::Scalar(index) => {
                let arg = &problem.operation().scalars()[index];
                vec![format!("`{}` {}", arg.name, self.scalar_line(arg.numbers(problem.frame())?))]
            }
            _ => {
                let covered = |input: &&Input<'_>| self.covers(input.position, input.field.dtype);
                let line = |input: &Input<'_>| format!("`{}` {}", input.arg.name, self.line(input));
                Vec::from_iter(inputs.iter().filter(covered).map(line))
            }
        };
        lines.dedup();
        if shown.is_empty() {
            return Ok(String::new());
        }
        if lines.is_empty() {
            return Ok(format!(". The inputs: {shown}"));
        }
        Ok(format!(
            ". The inputs: {shown}. If no real job has such data, give {}. That is a promise \
                 about real jobs, since no proof will then try other data",
            lines.join(" and ")
        ))
    }

    fn line(self, Input { numbers, .. }: &Input<'_>) -> String {
        let is_float = numbers.dtype.is_float();
        let (size, is_free) = (numbers.range[1].abs(), numbers.limits.is_none());
        let bounds = match self.pattern {
            Pattern::Ordinary if !is_float => {
                return "a `range`, or `data = \"sorted\"`, `\"distinct\"` or `\"real\"`".into();
            }
            Pattern::Ties | Pattern::Constant => return "`data = \"distinct\"`".into(),
            Pattern::Large(1.., _) => self.narrower().map(|last| {
                let [low, high] = numbers.bounds(last.pattern);
                [low.min(numbers.range[0]), high.max(numbers.range[1])]
            }),
            Pattern::Runs(1..) | Pattern::Ascending(1..) if is_free => Some(numbers.range),
            Pattern::Outliers => Some([-100.0, 100.0].map(|bound| numbers.clamp(bound))),
            Pattern::Masked(_) | Pattern::Infinities | Pattern::Nans | Pattern::NansTimesZero => {
                Some([-1000.0, 1000.0])
            }
            Pattern::Small(_) | Pattern::Sparse | Pattern::Zeros if is_float => {
                Some([size / 10.0, size])
            }
            Pattern::Sparse | Pattern::Zeros => Some([1.0, size]),
            Pattern::Ordinary | Pattern::Large(0, Sign::Negative) if is_free => Some([0.0, size]),
            _ => None,
        };
        bounds.map_or("`data = \"real\"`".into(), |bounds| range(*numbers, bounds))
    }

    fn scalar_line(self, numbers: NumberSpec) -> String {
        let end = |side: usize| self.narrower().map(|last| numbers.bounds(last.pattern)[side]);
        let [low, high] = numbers.range;
        let bounds = match self.pattern {
            Pattern::Large(1.., Sign::Positive) => [low, end(1).unwrap_or(high).max(high)],
            Pattern::Large(1.., Sign::Negative) => [end(0).unwrap_or(low), high],
            Pattern::Large(0, Sign::Negative) => [0.0, high],
            _ => [low, high],
        };
        range(numbers, bounds)
    }
}

fn range(NumberSpec { dtype, .. }: NumberSpec, [low, high]: [f64; 2]) -> String {
    format!("`range = [{}, {}]`", dtype.show(low), dtype.show(high))
}

/// A few values of an input, and its minimum and maximum. The values are taken at `place`, the
/// relative position of the wrong output element.
fn excerpt(input: &Input<'_>, place: f64) -> String {
    let NumberSpec { dtype, len, .. } = input.numbers;
    let first = ((place * len as f64).round() as usize).min(len.saturating_sub(SHOWN_VALUES));
    let some = input.exact_values().skip(first).take(SHOWN_VALUES);
    let some = some.map(|(value, remainder)| dtype.show_exact(value, remainder));
    let (name, path, some) = (&input.arg.name, &input.field.path, Vec::from_iter(some).join(", "));
    if len <= SHOWN_VALUES {
        return format!("`{name}`{path} = [{some}]");
    }
    let numbers = || input.exact_values().filter(|(value, _)| !value.is_nan());
    let order = |a: &(f64, i16), b: &(f64, i16)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
    let ends =
        [numbers().min_by(order), numbers().max_by(order)].map(|it| it.unwrap_or((f64::NAN, 0)));
    let [low, high] = ends.map(|(value, remainder)| dtype.show_exact(value, remainder));
    format!("`{name}`[{first}..]{path} = [{some}, ...], of {len} values from {low} to {high}")
}
