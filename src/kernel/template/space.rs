//! The values that a template's parameters can take, never enumerated whole.

use super::Parameter;
use crate::kernel::Value;

/// One value for each parameter, as a number whose digits index their lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Point(pub u64);

impl Point {
    /// The first value of every parameter.
    pub const DEFAULT: Self = Self(0);
}

#[derive(Debug)]
struct Axis {
    name: String,
    values: Vec<Value>,
    /// Each value's place in ascending order, or for words, in the list.
    ranks: Vec<usize>,
    /// What a step along this axis adds to a point.
    stride: u64,
}

impl Axis {
    fn digit(&self, point: Point) -> usize {
        (point.0 / self.stride % self.values.len() as u64) as usize
    }
}

#[derive(Debug)]
pub(crate) struct Space {
    axes: Vec<Axis>,
    len: u64,
}

impl Space {
    /// The space of those of `parameters` that are tuned.
    pub fn new(parameters: &[Parameter]) -> Result<Self, String> {
        let mut space = Self { axes: Vec::new(), len: 1 };
        for Parameter { name, values, .. } in parameters.iter().filter(|parameter| parameter.tuned)
        {
            let distinct =
                std::collections::HashSet::<_>::from_iter(values.iter().map(Value::to_string));
            if values.is_empty() || distinct.len() < values.len() {
                return Err(format!("`{name}` needs at least one value, and none twice"));
            }
            let size = |digit: usize| values[digit].as_f64().unwrap_or(digit as f64);
            let mut sorted = Vec::from_iter((0..values.len()).map(size));
            sorted.sort_by(f64::total_cmp);
            let ranks = (0..values.len())
                .map(|digit| sorted.partition_point(|&other| other < size(digit)))
                .collect();
            space.axes.push(Axis {
                name: name.clone(),
                values: values.clone(),
                ranks,
                stride: space.len,
            });
            space.len = (space.len.checked_mul(values.len() as u64))
                .ok_or("`tune` has more than 2^64 combinations")?;
        }
        Ok(space)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn values(&self, point: Point) -> impl Iterator<Item = (&str, &Value)> {
        self.axes.iter().map(move |axis| (axis.name.as_str(), &axis.values[axis.digit(point)]))
    }

    /// `point` with one parameter changed, if the space has that parameter and value.
    pub fn with(&self, point: Point, name: &str, value: &Value) -> Option<Point> {
        let axis = self.axes.iter().find(|axis| axis.name == name)?;
        let digit = axis.values.iter().position(|listed| {
            listed == value || value.as_dtype().is_some_and(|dtype| *listed == dtype.into())
        })?;
        Some(Point(point.0 - axis.digit(point) as u64 * axis.stride + digit as u64 * axis.stride))
    }

    /// The point with these values and defaults for the rest, if the space has them all.
    pub fn point_of<'a>(
        &self,
        values: impl IntoIterator<Item = (&'a str, &'a Value)>,
    ) -> Option<Point> {
        values
            .into_iter()
            .try_fold(Point::DEFAULT, |point, (name, value)| self.with(point, name, value))
    }

    /// Where each value of `point` lies among its parameter's, from 0 (least) to 1 (greatest).
    pub fn coordinates(&self, point: Point) -> Vec<f64> {
        let place = |axis: &Axis| {
            axis.ranks[axis.digit(point)] as f64 / (axis.values.len() - 1).max(1) as f64
        };
        self.axes.iter().map(place).collect()
    }

    /// `point` with one parameter drawn again.
    pub fn mutate(&self, point: Point, random: &mut fastrand::Rng) -> Point {
        let changed = random.choice(&self.axes).and_then(|axis| {
            self.with(point, &axis.name, &axis.values[random.usize(..axis.values.len())])
        });
        changed.unwrap_or(point)
    }
}
