//! The surrogate model of a search: a Gaussian process over a template's parameters.
//!
//! It is fitted to the ranks of the times and not to the times, so that a hopeless variant only
//! counts as last and does not distort the rest.
//!
//! What each earlier search predicts is a further input, with a linear effect on the score. The fit
//! learns the size of each effect, so a search counts as far as it explains the times so far.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::kernel::{Coordinate, Point, Space};
use crate::selector::predicting::{Cholesky, LOGISTIC_SCALE, centre, dot};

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

/// The variance of an earlier search's weight. The weights start equal, with a sum of 1, and this
/// lets a few trials move one to 0 or to 1.
const WEIGHT_VARIANCE: f64 = 0.2;

pub(super) struct Surrogate {
    known: KnownPoints,
    features: Vec<Feature>,
    cholesky: Cholesky,
    /// They predict a point's score, where lower is better.
    score_weights: Vec<f64>,
    /// They predict the logarithm of a point's time, less the mean of those.
    cost_weights: Vec<f64>,
    best_score: f64,
    exploration: f64,
}

/// The scores that one earlier search predicts.
struct Feature {
    predictor: Predictor,
    /// Their mean over the points tried. It is subtracted, because those points' own scores have a
    /// mean of 0 however good they all are.
    mean: f64,
    at_known: Vec<f64>,
}

impl Surrogate {
    /// Fits the points tried so far, which are given from the fastest to the slowest.
    pub fn fit(space: &Space, ranked: &[Point], earlier: Vec<Predictor>) -> Self {
        let known = KnownPoints::new(space, ranked);
        let features = Vec::from_iter(earlier.into_iter().map(|mut predictor| {
            let mut at_known = Vec::from_iter(known.points.iter().map(|it| predictor.score(it)));
            Feature { predictor, mean: centre(&mut at_known), at_known }
        }));
        let cholesky = known.cholesky(|i, j| {
            features.iter().map(|it| WEIGHT_VARIANCE * it.at_known[i] * it.at_known[j]).sum()
        });
        let mut scores = rank_scores(ranked.len());
        let best_score = scores[0];
        for Feature { at_known, .. } in &features {
            for (score, predicted) in scores.iter_mut().zip(at_known) {
                *score -= predicted / features.len() as f64;
            }
        }
        Self {
            known,
            features,
            score_weights: cholesky.weights(scores),
            cholesky,
            cost_weights: vec![0.0; ranked.len()],
            best_score,
            exploration: EXPLORATION,
        }
    }

    /// Makes it prefer points that are cheap to try, and explore less. `times` has one for each
    /// point.
    pub fn penalise_cost(&mut self, times: impl Iterator<Item = f64>) {
        self.exploration = 1.0;
        let mut logarithms = Vec::from_iter(times.map(f64::ln));
        centre(&mut logarithms);
        self.cost_weights = self.cholesky.weights(logarithms);
    }

    /// By how much a point is expected to beat the best so far.
    pub fn expected_improvement(&mut self, point: &[Coordinate]) -> f64 {
        let mut covariances = self.known.covariances(point);
        let (mean, variance) = self.add_features(point, &mut covariances);
        self.cost_factor(&covariances)
            * self.improvement(mean, variance - self.cholesky.explained(covariances))
    }

    /// A far cheaper estimate of the same, which takes the uncertainty from the nearest point
    /// alone.
    pub fn rough_improvement(&mut self, point: &[Coordinate]) -> f64 {
        let mut covariances = self.known.covariances(point);
        // That point explains the square of this. Not squaring it allows for the other points.
        let nearest = covariances.iter().copied().fold(0.0, f64::max);
        let (mean, _) = self.add_features(point, &mut covariances);
        self.cost_factor(&covariances) * self.improvement(mean, 1.0 - nearest)
    }

    /// Adds the earlier searches' part to a point's covariances. Returns its predicted score, and
    /// that score's variance before any point is observed.
    fn add_features(&mut self, point: &[Coordinate], covariances: &mut [f64]) -> (f64, f64) {
        let (mut score, mut variance, count) = (0.0, 1.0, self.features.len() as f64);
        for Feature { predictor, mean, at_known } in &mut self.features {
            let here = predictor.score(point) - *mean;
            score += here / count;
            variance += WEIGHT_VARIANCE * here * here;
            for (covariance, there) in covariances.iter_mut().zip(at_known) {
                *covariance += WEIGHT_VARIANCE * here * *there;
            }
        }
        (score + dot(covariances, &self.score_weights), variance)
    }

    fn cost_factor(&self, covariances: &[f64]) -> f64 {
        (-COST_EXPONENT * dot(covariances, &self.cost_weights)).exp()
    }

    /// The expected improvement of a score with this mean and variance.
    fn improvement(&self, mean: f64, variance: f64) -> f64 {
        let scale = self.exploration * variance.max(1e-4).sqrt() / LOGISTIC_SCALE;
        let lead = (self.best_score - mean) / scale;
        scale * (lead.max(0.0) + (-lead.abs()).exp().ln_1p())
    }
}

/// Predicts scores from a search that has been fitted.
pub(super) struct Predictor {
    pub known: KnownPoints,
    pub weights: Vec<f64>,
}

impl Predictor {
    pub fn score(&mut self, point: &[Coordinate]) -> f64 {
        dot(&self.known.covariances(point), &self.weights)
    }
}

/// The points that a search has tried.
pub(super) struct KnownPoints {
    points: Vec<Vec<Coordinate>>,
    /// Each row has one axis's factor in the covariance with each point. The first has only ones.
    factors: Vec<Vec<f64>>,
    /// The row for an axis and a coordinate on it.
    rows: HashMap<(usize, u64), usize>,
}

impl KnownPoints {
    pub fn new(space: &Space, points: &[Point]) -> Self {
        let factors = vec![vec![1.0; points.len()]];
        let points = points.iter().map(|&point| space.coordinates(point)).collect();
        Self { points, factors, rows: HashMap::default() }
    }

    /// Factors their covariances, with `extra(i, j)` added to each.
    pub fn cholesky(&self, extra: impl Fn(usize, usize) -> f64) -> Cholesky {
        let Self { points, .. } = self;
        Cholesky::new(points.len(), NOISE, |i, j| covariance(&points[i], &points[j]) + extra(i, j))
    }

    /// A search spends most of its time here, so each pass multiplies in four axes.
    fn covariances(&mut self, point: &[Coordinate]) -> Vec<f64> {
        let rows = point.iter().enumerate().map(|(axis, &at)| self.row(axis, at));
        let (rows, len) = (SmallVec::<[usize; 16]>::from_iter(rows), self.points.len());
        let mut covariances = vec![1.0; len];
        for group in rows.chunks(4) {
            let row = |index: usize| &self.factors[group.get(index).copied().unwrap_or(0)][..len];
            let (a, b, c, d) = (row(0), row(1), row(2), row(3));
            for (i, product) in (0..len).zip(&mut covariances) {
                *product = *product * a[i] * b[i] * c[i] * d[i];
            }
        }
        covariances
    }

    fn row(&mut self, axis: usize, at: Coordinate) -> usize {
        let Self { points, factors, rows } = self;
        *rows.entry((axis, at.rank.to_bits())).or_insert_with(|| {
            factors.push(points.iter().map(|known| (-decay(known[axis], at)).exp()).collect());
            factors.len() - 1
        })
    }
}

/// The scores of this many points, from the fastest to the slowest. They are normally distributed.
pub(super) fn rank_scores(count: usize) -> Vec<f64> {
    (0..count).map(|rank| normal_quantile((rank as f64 + 0.5) / count as f64)).collect()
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
