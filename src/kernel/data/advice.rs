//! What to tell the author of a kernel that generated data has rejected.

use super::pattern::{Numbers, Pattern, Sign};
use super::recipe::{Recipe, Subject};
use super::seeded::Input;
use super::{Mismatch, Seeded};
use crate::error::Result;
use crate::kernel::Problem;
use crate::kernel::operation::Role;

/// The inputs that are shown, and the values of each.
const SHOWN_INPUTS: usize = 8;
const SHOWN_VALUES: usize = 6;

impl Recipe {
    /// `seeded data`, or such as `seeded data with ties`.
    pub fn describe(self, problem: &Problem) -> String {
        let (pattern, operation) = (self.pattern, problem.operation());
        match (self.subject, pattern) {
            (_, Pattern::Ordinary) => "seeded data".into(),
            (Subject::Scalar(index), _) => {
                let value = match pattern {
                    Pattern::Zeros => "zero",
                    Pattern::Constant => "one",
                    Pattern::Small(_) => "small",
                    Pattern::Large(_, Sign::Negative) => "negative",
                    _ => "large",
                };
                format!("seeded data where `{}` is {value}", operation.scalars()[index].name)
            }
            (Subject::Floats(Some(position)) | Subject::Integers(Some(position)), _) => {
                format!("seeded data with {pattern} in `{}`", operation.tensors()[position].name)
            }
            _ => format!("seeded data with {pattern}"),
        }
    }

    /// The inputs of a round that went wrong, and the line that would rule such data out.
    pub fn advice(self, problem: &Problem, data: &Seeded, at: Option<&Mismatch>) -> Result<String> {
        // That is a fault of its launch or its indices, which no range would mend.
        if self == Self::ORDINARY && at.is_some_and(|mismatch| mismatch.is_unwritten) {
            return Ok(String::new());
        }
        let (inputs, place) = (data.inputs(problem)?, at.map_or(0.0, |mismatch| mismatch.place));
        let tensors = inputs.iter().take(SHOWN_INPUTS).map(|input| excerpt(input, place));
        let scalars = problem.operation().scalars().iter().zip(&data.scalars);
        let scalars = scalars.filter(|(arg, _)| arg.role == Role::Value).map(|(arg, value)| {
            let number = value.as_f64().map(|number| arg.typed.dtype(problem.frame()).show(number));
            format!("`{}` = {}", arg.name, number.unwrap_or_else(|| value.to_string()))
        });
        let shown = Vec::from_iter(tensors.chain(scalars)).join("; ");

        let mut lines = match self.subject {
            Subject::Scalar(index) => {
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
        Ok(match (shown.is_empty(), lines.is_empty()) {
            (true, _) => String::new(),
            (_, true) => format!(". The inputs: {shown}"),
            _ => format!(
                ". The inputs: {shown}. If no real job has such data, give {}. That is a promise \
                 about real jobs, since no proof will then try other data",
                lines.join(" and ")
            ),
        })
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
                let [least, most] = numbers.bounds(last.pattern);
                [least.min(numbers.range[0]), most.max(numbers.range[1])]
            }),
            Pattern::Runs(1..) | Pattern::Ascending(1..) if is_free => Some(numbers.range),
            Pattern::Masked | Pattern::Infinities | Pattern::Nans | Pattern::NansTimesZero => {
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

    fn scalar_line(self, numbers: Numbers) -> String {
        let end = |side: usize| self.narrower().map(|last| numbers.bounds(last.pattern)[side]);
        let [least, most] = numbers.range;
        let bounds = match self.pattern {
            Pattern::Large(1.., Sign::Positive) => [least, end(1).unwrap_or(most).max(most)],
            Pattern::Large(1.., Sign::Negative) => [end(0).unwrap_or(least), most],
            Pattern::Large(0, Sign::Negative) => [0.0, most],
            _ => [least, most],
        };
        range(numbers, bounds)
    }
}

fn range(Numbers { dtype, .. }: Numbers, [least, most]: [f64; 2]) -> String {
    format!("`range = [{}, {}]`", dtype.show(least), dtype.show(most))
}

/// Some of an input from the same share of the way through it as a wrong element, and its bounds.
fn excerpt(input: &Input<'_>, place: f64) -> String {
    let (Numbers { dtype, len, .. }, values) = (input.numbers, input.values());
    let first = ((place * len as f64).round() as usize).min(len.saturating_sub(SHOWN_VALUES));
    let some = values.clone().skip(first).take(SHOWN_VALUES).map(|value| dtype.show(value));
    let (name, path, some) = (&input.arg.name, &input.field.path, Vec::from_iter(some).join(", "));
    if len <= SHOWN_VALUES {
        return format!("`{name}`{path} = [{some}]");
    }
    let [least, most] = [f64::min, f64::max]
        .map(|pick| dtype.show(values.clone().reduce(pick).unwrap_or_default()));
    format!("`{name}`[{first}..]{path} = [{some}, ...], of {len} values from {least} to {most}")
}
