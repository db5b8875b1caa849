//! The surrogate model of a search: a Gaussian process over a template's parameters.
//!
//! It is fitted to the ranks of the times and not to the times, so that a hopeless variant only
//! counts as last and does not distort the rest.

use foldhash::HashMap;

use crate::kernel::Coordinate;
use crate::selector::predicting::{Cholesky, LOGISTIC_SCALE, dot};

/// How fast the covariance of two points falls with the distance between a parameter's values. It
/// is slow, because a search has few points for many parameters.
const DECAY_PER_DISTANCE: f64 = 0.2;

/// A further fall for each parameter that differs at all, since even neighbouring values can behave
/// differently.
const DECAY_PER_DIFFERENCE: f64 = 0.1;

/// The variance of a measurement, where the scores have variance 1. Noise can swap nearby ranks.
const NOISE: f64 = 0.05;

/// Widens the model's uncertainty. The points tried are mostly good ones, so their ranks understate
/// how much the others vary.
const EXPLORATION: f64 = 1.3;

/// Under a budget, a point's score is divided by its predicted time to this power. A slow point
/// both costs more to try and is less likely to win.
const COST_EXPONENT: f64 = 2.0;

pub(super) struct Surrogate {
    points: Vec<Vec<Coordinate>>,
    /// For an axis and a coordinate on it, that axis's factor in the covariance with each point.
    axis_factors: HashMap<(usize, u64), Vec<f64>>,
    cholesky: Cholesky,
    /// They predict a point's score, where lower is better.
    score_weights: Vec<f64>,
    /// They predict the logarithm of a point's time, less the mean of those.
    cost_weights: Vec<f64>,
    best_score: f64,
    exploration: f64,
}

impl Surrogate {
    /// Fits the points tried so far, which are given from the fastest to the slowest.
    pub fn fit(points: Vec<Vec<Coordinate>>) -> Self {
        let count = points.len();
        let score = |rank: usize| normal_quantile((rank as f64 + 0.5) / count as f64);
        let cholesky = Cholesky::new(count, NOISE, |i, j| covariance(&points[i], &points[j]));
        Self {
            points,
            axis_factors: HashMap::default(),
            score_weights: cholesky.weights((0..count).map(score).collect()),
            cholesky,
            cost_weights: vec![0.0; count],
            best_score: score(0),
            exploration: EXPLORATION,
        }
    }

    /// Makes it prefer points that are cheap to try, and explore less. `times` has one for each
    /// point.
    pub fn penalise_cost(&mut self, times: impl Iterator<Item = f64>) {
        self.exploration = 1.0;
        let logarithms = Vec::from_iter(times.map(f64::ln));
        let mean = logarithms.iter().sum::<f64>() / logarithms.len() as f64;
        self.cost_weights = self.cholesky.weights(logarithms.iter().map(|it| it - mean).collect());
    }

    /// By how much a point is expected to beat the best so far.
    pub fn expected_improvement(&mut self, point: &[Coordinate]) -> f64 {
        let covariances = self.covariances(point);
        let mean = dot(&covariances, &self.score_weights);
        self.cost_factor(&covariances)
            * self.improvement(mean, self.cholesky.explained(covariances))
    }

    /// A far cheaper estimate of the same, which takes the uncertainty from the nearest point
    /// alone.
    pub fn rough_improvement(&mut self, point: &[Coordinate]) -> f64 {
        let covariances = self.covariances(point);
        let mean = dot(&covariances, &self.score_weights);
        // That point explains the square of this. Not squaring it allows for the other points.
        let nearest = covariances.iter().copied().fold(0.0, f64::max);
        self.cost_factor(&covariances) * self.improvement(mean, nearest)
    }

    fn cost_factor(&self, covariances: &[f64]) -> f64 {
        (-COST_EXPONENT * dot(covariances, &self.cost_weights)).exp()
    }

    /// The expected improvement of a score with this mean, of whose variance this share is
    /// explained.
    fn improvement(&self, mean: f64, explained: f64) -> f64 {
        let scale = self.exploration * (1.0 - explained).max(1e-4).sqrt() / LOGISTIC_SCALE;
        let lead = (self.best_score - mean) / scale;
        scale * (lead.max(0.0) + (-lead.abs()).exp().ln_1p())
    }

    fn covariances(&mut self, point: &[Coordinate]) -> Vec<f64> {
        let mut covariances = vec![1.0; self.points.len()];
        for (axis, &at) in point.iter().enumerate() {
            let factors = self.axis_factors.entry((axis, at.rank.to_bits())).or_insert_with(|| {
                self.points.iter().map(|known| (-decay(known[axis], at)).exp()).collect()
            });
            for (covariance, factor) in covariances.iter_mut().zip(factors) {
                *covariance *= *factor;
            }
        }
        covariances
    }
}

/// How much one point's time says about another's, from 0 to 1.
pub(super) fn covariance(a: &[Coordinate], b: &[Coordinate]) -> f64 {
    (-a.iter().zip(b).map(|(&a, &b)| decay(a, b)).sum::<f64>()).exp()
}

fn decay(a: Coordinate, b: Coordinate) -> f64 {
    let distance = (a.rank - b.rank).abs() + (a.alignment - b.alignment).abs();
    if a == b { 0.0 } else { DECAY_PER_DISTANCE * distance + DECAY_PER_DIFFERENCE }
}

/// Tukey's approximation.
fn normal_quantile(share: f64) -> f64 {
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}
