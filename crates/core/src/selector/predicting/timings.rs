//! One variant's times at many shapes, laid out so that a new shape can scan them quickly.

use std::hash::BuildHasher;
use std::iter::repeat;
use std::ops::Range;

use foldhash::quality::FixedState;
use indexmap::IndexSet;
use smallvec::SmallVec;

/// The rows that a scan takes at a time. Most blocks have no near shape, and are passed over whole.
const BLOCK: usize = 64;

/// The logarithm of each extent.
pub(super) type Position = SmallVec<[f32; 12]>;

pub(super) fn position(extents: &[i64]) -> Position {
    extents.iter().map(|&extent| (extent.unsigned_abs() as f32).ln_1p()).collect()
}

/// A variant's time at one shape.
pub(crate) struct ShapeTiming {
    pub(super) position: Position,
    /// The log ratio of the time to the roofline's estimate.
    log_time: f32,
    is_serving: bool,
}

impl ShapeTiming {
    pub fn new(extents: &[i64], ratio_to_roofline: f64, is_serving: bool) -> Self {
        let log_time = ratio_to_roofline.clamp(1e-12, 1e12).ln() as f32;
        Self { position: position(extents), log_time, is_serving }
    }
}

/// A table with a row for each shape, the oldest first. It is stored by columns.
#[derive(Default)]
pub(super) struct Timings {
    /// A hash of each position.
    keys: IndexSet<u64, FixedState>,
    axes: Vec<Vec<f32>>,
    log_times: Vec<f32>,
    is_serving: Vec<bool>,
}

impl Timings {
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Records a time, in place of any earlier one at that shape. Returns whether the shape is new.
    pub fn insert(&mut self, timing: &ShapeTiming) -> bool {
        // A revision of the operation has changed its extents, so the older shapes say nothing.
        if self.axes.len() != timing.position.len() {
            *self = Self { axes: vec![Vec::new(); timing.position.len()], ..Self::default() };
        }
        let bits = SmallVec::<[u32; 12]>::from_iter(timing.position.iter().map(|it| it.to_bits()));
        let (row, is_new) = self.keys.insert_full(FixedState::default().hash_one(bits));
        if is_new {
            self.axes.iter_mut().zip(&timing.position).for_each(|(axis, &at)| axis.push(at));
            self.log_times.push(timing.log_time);
            self.is_serving.push(timing.is_serving);
        } else {
            (self.log_times[row], self.is_serving[row]) = (timing.log_time, timing.is_serving);
        }
        is_new
    }

    pub fn drop_oldest(&mut self, count: usize) {
        self.keys.drain(..count);
        self.axes.iter_mut().for_each(|axis| _ = axis.drain(..count));
        self.log_times.drain(..count);
        self.is_serving.drain(..count);
    }

    /// The squared distance to the nearest shape, with `penalty` added where the variant lost.
    pub fn distance_to_a_win(&self, here: &[f32], penalty: f32) -> Option<f32> {
        let in_block = |rows: Range<usize>| {
            let mut distances = self.squared_distances(rows.clone(), here, repeat(1.0));
            for (distance, &is_serving) in distances.iter_mut().zip(&self.is_serving[rows]) {
                *distance += if is_serving { 0.0 } else { penalty };
            }
            least(&distances)
        };
        self.blocks().map(in_block).reduce(f32::min)
    }

    /// The offset from `here` and the log ratio of up to `count` shapes, the nearest first. `weights`
    /// has each axis's weight in a squared distance.
    pub fn nearest(&self, here: &[f32], weights: &[f32], count: usize) -> Vec<(Vec<f64>, f64)> {
        if self.axes.len() != here.len() || count == 0 {
            return Vec::new();
        }
        let (mut nearest, mut limit) = (Vec::<(f32, usize)>::new(), f32::INFINITY);
        // The latest come first. If sizes keep growing, those are the nearest, and few others pass.
        for rows in self.blocks().rev() {
            let distances = self.squared_distances(rows.clone(), here, weights.iter().copied());
            if least(&distances) >= limit {
                continue;
            }
            for (row, distance) in rows.zip(distances).rev() {
                if distance < limit {
                    nearest.insert(nearest.partition_point(|it| it.0 <= distance), (distance, row));
                    nearest.truncate(count);
                    limit = nearest.get(count - 1).map_or(limit, |furthest| furthest.0);
                }
            }
        }
        let read = |(_, row): (f32, usize)| {
            let offset = self.axes.iter().zip(here).map(|(axis, here)| f64::from(axis[row] - here));
            (offset.collect(), self.log_times[row].into())
        };
        nearest.into_iter().map(read).collect()
    }

    fn blocks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        (0..self.len()).step_by(BLOCK).map(|first| first..self.len().min(first + BLOCK))
    }

    /// Of one block of rows. Past the last row they are infinite.
    fn squared_distances(
        &self,
        rows: Range<usize>,
        here: &[f32],
        weights: impl Iterator<Item = f32>,
    ) -> [f32; BLOCK] {
        let mut sums = [0.0; BLOCK];
        sums[rows.len()..].fill(f32::INFINITY);
        for ((axis, &here), weight) in self.axes.iter().zip(here).zip(weights) {
            for (sum, there) in sums.iter_mut().zip(&axis[rows.clone()]) {
                *sum += weight * (there - here) * (there - here);
            }
        }
        sums
    }
}

/// Keeps eight separate minima, so that the compiler can vectorise it.
fn least(distances: &[f32; BLOCK]) -> f32 {
    let lower = |a: f32, b: f32| if a < b { a } else { b };
    let mut lanes = [f32::INFINITY; 8];
    for chunk in distances.as_chunks::<8>().0 {
        lanes = std::array::from_fn(|lane| lower(lanes[lane], chunk[lane]));
    }
    lanes.into_iter().fold(f32::INFINITY, lower)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_timings_are_those_of_a_full_sort_after_replacements_and_drops() {
        let (mut timings, mut random) = (Timings::default(), fastrand::Rng::with_seed(0));
        let mut shapes = Vec::from_iter((0..300).map(|at| [1 + 7 * at, random.i64(1..5000)]));
        random.shuffle(&mut shapes);
        for shape in &shapes {
            assert!(timings.insert(&ShapeTiming::new(shape, 1.0, true)));
        }
        timings.drop_oldest(50);
        shapes.drain(..50);
        for shape in &shapes {
            assert!(!timings.insert(&ShapeTiming::new(shape, shape[0] as f64, false)));
        }

        let here = position(&[400, 90]);
        let distance = |shape: &[i64; 2], weights: [f32; 2]| {
            let there = position(shape);
            weights[0] * (there[0] - here[0]).powi(2) + weights[1] * (there[1] - here[1]).powi(2)
        };
        shapes.sort_by(|a, b| distance(a, [3.0, 0.5]).total_cmp(&distance(b, [3.0, 0.5])));
        let found = timings.nearest(&here, &[3.0, 0.5], 9);
        let ratios = Vec::from_iter(found.iter().map(|(_, log)| log.exp().round() as i64));
        assert_eq!(ratios, Vec::from_iter(shapes[..9].iter().map(|shape| shape[0])));

        let least = shapes.iter().map(|it| distance(it, [1.0; 2])).fold(f32::MAX, f32::min);
        assert!((timings.distance_to_a_win(&here, 10.0).unwrap() - (least + 10.0)).abs() < 1e-4);
    }
}
