//! A Gaussian process over a template's parameters, which says where to look next.

use foldhash::HashMap;

use super::gaussian::{Factor, LOGISTIC_SCALE, dot};
use crate::kernel::Coordinate;

/// How fast two points stop resembling each other: for each parameter, by the distances between
/// their values' ranks and alignments, and by a step if the values differ at all.
const PER_DISTANCE: f64 = 0.2;
const PER_DIFFERENCE: f64 = 0.1;

/// The variance of a measurement, beside a signal of variance 1.
const NOISE: f64 = 0.05;

/// The points tried are mostly good ones, so their ranks understate how far the others scatter.
const DOUBT: f64 = 1.3;

/// The power of its expected time that a point's promise is divided by.
const THRIFT: f64 = 2.0;

/// Fitted to the ranks of times, not the times: a hopeless point is no worse than last.
pub(super) struct Model {
    points: Vec<Vec<Coordinate>>,
    /// For an axis and a coordinate on it, that axis's factor in the covariance with each point.
    likeness: HashMap<(usize, u64), Vec<f64>>,
    factor: Factor,
    weights: Vec<f64>,
    best: f64,
    doubt: f64,
    /// The weights for the logarithm of a time, less the mean of those.
    costs: Vec<f64>,
}

impl Model {
    /// Fits the coordinates of the points tried so far, given from the fastest to the slowest.
    pub fn fit(points: Vec<Vec<Coordinate>>) -> Self {
        let count = points.len() as f64;
        let scores = (0..points.len()).map(|rank| normal_quantile((rank as f64 + 0.5) / count));
        let factor = Factor::new(points.len(), NOISE, |i, j| covariance(&points[i], &points[j]));
        let (weights, best) = (factor.weights(scores.collect()), normal_quantile(0.5 / count));
        let costs = vec![0.0; points.len()];
        Self { points, likeness: HashMap::default(), factor, weights, best, doubt: DOUBT, costs }
    }

    /// From now on, a point that looks slow to try counts for less, and so does a long shot.
    /// There is a time for each point.
    pub fn weigh_costs(&mut self, times: impl Iterator<Item = f64>) {
        self.doubt = 1.0;
        let logarithms = Vec::from_iter(times.map(f64::ln));
        let mean = logarithms.iter().sum::<f64>() / logarithms.len() as f64;
        self.costs = self.factor.weights(logarithms.iter().map(|time| time - mean).collect());
    }

    /// By how much a point is expected to beat the best so far.
    pub fn expected_improvement(&mut self, point: &[Coordinate]) -> f64 {
        let covariances = self.covariances(point);
        self.thrift(&covariances)
            * self.improvement(dot(&covariances, &self.weights), self.factor.explained(covariances))
    }

    /// An estimate of the same that is far cheaper, from what the nearest point alone explains.
    pub fn promise(&mut self, point: &[Coordinate]) -> f64 {
        let covariances = self.covariances(point);
        // The other points explain about half of what that one leaves.
        let nearest = covariances.iter().copied().fold(0.0, f64::max);
        self.thrift(&covariances) * self.improvement(dot(&covariances, &self.weights), nearest)
    }

    fn thrift(&self, covariances: &[f64]) -> f64 {
        (-THRIFT * dot(covariances, &self.costs)).exp()
    }

    fn improvement(&self, mean: f64, explained: f64) -> f64 {
        let scale = self.doubt * (1.0 - explained).max(1e-4).sqrt() / LOGISTIC_SCALE;
        let lead = (self.best - mean) / scale;
        scale * (lead.max(0.0) + (-lead.abs()).exp().ln_1p())
    }

    fn covariances(&mut self, point: &[Coordinate]) -> Vec<f64> {
        let mut covariances = vec![1.0; self.points.len()];
        for (axis, &at) in point.iter().enumerate() {
            let along =
                || self.points.iter().map(|known| (-apart(known[axis], at)).exp()).collect();
            let factors = self.likeness.entry((axis, at.rank.to_bits())).or_insert_with(along);
            covariances
                .iter_mut()
                .zip(factors)
                .for_each(|(covariance, factor)| *covariance *= *factor);
        }
        covariances
    }
}

/// How much one point's time says of another's, from 0 to 1.
pub(super) fn covariance(a: &[Coordinate], b: &[Coordinate]) -> f64 {
    (-a.iter().zip(b).map(|(&a, &b)| apart(a, b)).sum::<f64>()).exp()
}

fn apart(a: Coordinate, b: Coordinate) -> f64 {
    let distance = (a.rank - b.rank).abs() + (a.alignment - b.alignment).abs();
    if a == b { 0.0 } else { PER_DISTANCE * distance + PER_DIFFERENCE }
}

/// Tukey's approximation.
fn normal_quantile(share: f64) -> f64 {
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}
