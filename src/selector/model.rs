//! A Gaussian process over a template's parameters, which says where to look next.

/// How fast two points stop resembling each other: for each parameter, by the distance between
/// their values' ranks, and by a step if the values differ at all.
const PER_DISTANCE: f64 = 0.2;
const PER_DIFFERENCE: f64 = 0.1;

/// The variance of a measurement, beside a signal of variance 1.
const NOISE: f64 = 0.01;

/// A logistic distribution of scale σ / 1.702 is within 1% of a normal one, and has a closed form.
const LOGISTIC_SCALE: f64 = 1.702;

/// Fitted to the ranks of times, not the times: a hopeless point is no worse than last.
pub(super) struct Model {
    points: Vec<Vec<f64>>,
    /// The rows of the Cholesky factor of the points' covariance.
    factor: Vec<Vec<f64>>,
    /// The points' scores, solved through the factor.
    solved: Vec<f64>,
    best: f64,
}

impl Model {
    /// Fits the coordinates of the points tried so far, given from the fastest to the slowest.
    pub fn fit(ranked: Vec<Vec<f64>>) -> Self {
        let count = ranked.len() as f64;
        let scores: Vec<f64> =
            (0..ranked.len()).map(|rank| normal_quantile((rank as f64 + 0.5) / count)).collect();
        let mut model = Self {
            points: Vec::new(),
            factor: Vec::new(),
            solved: Vec::new(),
            best: normal_quantile(0.5 / count),
        };
        for point in ranked {
            let mut row = model.project(&point);
            row.push((1.0 + NOISE - dot(&row, &row)).max(NOISE).sqrt());
            model.factor.push(row);
            model.points.push(point);
        }
        model.solved = model.solve(scores);
        model
    }

    /// By how much a point is expected to beat the best so far.
    pub fn expected_improvement(&self, point: &[f64]) -> f64 {
        let projected = self.project(point);
        let mean = dot(&projected, &self.solved);
        let scale = (1.0 - dot(&projected, &projected)).max(1e-4).sqrt() / LOGISTIC_SCALE;
        scale * ((self.best - mean) / scale).exp().ln_1p()
    }

    fn project(&self, point: &[f64]) -> Vec<f64> {
        self.solve(self.points.iter().map(|known| covariance(known, point)).collect())
    }

    /// Forward substitution.
    fn solve(&self, mut vector: Vec<f64>) -> Vec<f64> {
        for (i, row) in self.factor.iter().enumerate() {
            vector[i] = (vector[i] - dot(&row[..i], &vector[..i])) / row[i];
        }
        vector
    }
}

fn covariance(a: &[f64], b: &[f64]) -> f64 {
    let apart = |(a, b): (&f64, &f64)| {
        if a == b { 0.0 } else { PER_DISTANCE * (a - b).abs() + PER_DIFFERENCE }
    };
    (-a.iter().zip(b).map(apart).sum::<f64>()).exp()
}

/// Tukey's approximation.
fn normal_quantile(share: f64) -> f64 {
    4.91 * (share.powf(0.14) - (1.0 - share).powf(0.14))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
