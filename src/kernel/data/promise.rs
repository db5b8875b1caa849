//! Whether a real job keeps to what its signature says of the data, which proofs have relied on.

use super::Seeded;
use super::pattern::Numbers;
use super::seeded::Input;
use crate::error::Result;
use crate::kernel::Problem;
use crate::kernel::operation::{Data, Role};

impl Seeded {
    /// Each argument that is not as its `range` or its `data` says, and how.
    pub fn broken_promises(&self, problem: &Problem) -> Result<Vec<(String, String)>> {
        let mut broken = Vec::new();
        for input in self.inputs(problem)? {
            let complaint = outside(input.numbers, input.values()).or_else(|| out_of_order(&input));
            broken.extend(complaint.map(|complaint| (input.arg.name.clone(), complaint)));
        }
        let scalars = problem.operation().scalars().iter().zip(&self.scalars);
        for (arg, value) in scalars.filter(|(arg, _)| arg.role == Role::Value) {
            let complaint = outside(arg.numbers(problem.frame())?, value.as_f64().into_iter());
            broken.extend(complaint.map(|complaint| (arg.name.clone(), complaint)));
        }
        Ok(broken)
    }
}

fn outside(numbers: Numbers, values: impl Iterator<Item = f64>) -> Option<String> {
    let (Numbers { dtype, .. }, [least, most]) = (numbers, numbers.limits?);
    let allowed = dtype.nearest(least)..=dtype.nearest(most);
    let stray = values.map(|value| dtype.nearest(value)).find(|value| !allowed.contains(value))?;
    let [stray, least, most] = [stray, least, most].map(|number| dtype.show(number));
    Some(format!("holds {stray}, outside its range of {least} to {most}"))
}

fn out_of_order(input: &Input<'_>) -> Option<String> {
    let data = input.arg.data.filter(|&data| data != Data::Real)?;
    let mut values = Vec::from_iter(input.values());
    let is_broken = |row: &mut [f64]| match data {
        Data::Sorted => !row.is_sorted(),
        _ => {
            row.sort_unstable_by(f64::total_cmp);
            row.windows(2).any(|pair| pair[0] == pair[1])
        }
    };
    let row = values.chunks_mut(input.numbers.cols).position(is_broken)?;
    let promised = if data == Data::Sorted { "sorted" } else { "distinct" };
    Some(format!("is not {promised} in row {row}, though its `data` says so"))
}
