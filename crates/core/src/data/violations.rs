//! Checks a real job's data against the `range` and `data` in its signature. Proofs rely on those.

use super::JobData;
use super::generate::Input;
use super::pattern::NumberSpec;
use crate::error::Result;
use crate::kernel::operation::{Data, Role};
use crate::kernel::{Operation, Problem};

impl JobData {
    /// Whether an operation says anything of its jobs' data, so that a proof or an audit reads that
    /// data even where the outputs agree.
    pub fn is_restricted(operation: &Operation) -> bool {
        let mut tensors = operation.tensors().iter();
        tensors.any(|arg| arg.limits.is_some() || arg.data.is_some() || arg.below.is_some())
            || operation.scalars().iter().any(|arg| arg.role == Role::Value && arg.limits.is_some())
    }

    /// The name of each argument that violates its `range` or its `data`, with a description.
    pub fn signature_violations(&self, problem: &Problem) -> Result<Vec<(String, String)>> {
        let mut broken = Vec::new();
        for input in self.inputs(problem)? {
            let violation = outside(input.numbers, input.values()).or_else(|| out_of_order(&input));
            broken.extend(violation.map(|violation| (input.arg.name.clone(), violation)));
        }
        let scalars = problem.operation().scalars().iter().zip(&self.scalars);
        for (arg, value) in scalars.filter(|(arg, _)| arg.role == Role::Value) {
            let violation = outside(arg.numbers(problem.frame())?, value.as_f64().into_iter());
            broken.extend(violation.map(|violation| (arg.name.clone(), violation)));
        }
        Ok(broken)
    }
}

fn outside(numbers: NumberSpec, values: impl Iterator<Item = f64>) -> Option<String> {
    let (NumberSpec { dtype, .. }, [low, high]) = (numbers, numbers.limits?);
    let allowed = dtype.nearest(low)..=dtype.nearest(high);
    let stray = values.map(|value| dtype.nearest(value)).find(|value| !allowed.contains(value))?;
    let [stray, low, high] = [stray, low, high].map(|number| dtype.show(number));
    Some(format!("holds {stray}, outside its range of {low} to {high}"))
}

fn out_of_order(input: &Input<'_>) -> Option<String> {
    let data = input.arg.data.filter(|&data| data != Data::Real)?;
    let mut values = Vec::from_iter(input.exact_values());
    let is_broken = |row: &mut [(f64, i16)]| match data {
        Data::Sorted => !row.is_sorted(),
        _ => {
            row.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
            row.windows(2).any(|pair| pair[0] == pair[1])
        }
    };
    let row = values.chunks_mut(input.numbers.cols).position(is_broken)?;
    let promised = if data == Data::Sorted { "sorted" } else { "distinct" };
    Some(format!("is not {promised} in row {row}, though its `data` says so"))
}
