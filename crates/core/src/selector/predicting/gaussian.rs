//! The linear algebra of Gaussian processes, for the model over shapes and the one over parameters.

/// The Cholesky factor of a covariance matrix, as its rows.
pub(crate) struct Cholesky(Vec<Vec<f64>>);

impl Cholesky {
    /// `covariance(i, j)` is asked for `j <= i`, and `noise` is added where they are equal.
    pub fn new(len: usize, noise: f64, covariance: impl Fn(usize, usize) -> f64) -> Self {
        let mut factor = Self(Vec::with_capacity(len));
        for i in 0..len {
            let mut row = factor.solve((0..i).map(|j| covariance(i, j)).collect());
            row.push((covariance(i, i) + noise - dot(&row, &row)).max(noise).sqrt());
            factor.0.push(row);
        }
        factor
    }

    /// Forward substitution.
    pub fn solve(&self, mut vector: Vec<f64>) -> Vec<f64> {
        for (i, row) in self.0.iter().enumerate() {
            vector[i] = (vector[i] - dot(&row[..i], &vector[..i])) / row[i];
        }
        vector
    }

    /// Weights whose dot product with a point's covariances gives the predicted mean there.
    pub fn weights(&self, observed: Vec<f64>) -> Vec<f64> {
        let mut vector = self.solve(observed);
        for (i, row) in self.0.iter().enumerate().rev() {
            let weight = vector[i] / row[i];
            vector.iter_mut().zip(&row[..i]).for_each(|(earlier, part)| *earlier -= weight * part);
            vector[i] = weight;
        }
        vector
    }

    /// How much of a point's variance the observations explain.
    pub fn explained(&self, covariances: Vec<f64>) -> f64 {
        let projected = self.solve(covariances);
        dot(&projected, &projected)
    }
}

/// Keeps four separate sums, so that the compiler can vectorise it.
pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<4>(), b.as_chunks::<4>(), [0.0; 4]);
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}

/// Subtracts the mean from some values, and returns it.
pub(crate) fn centre(values: &mut [f64]) -> f64 {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    values.iter_mut().for_each(|value| *value -= mean);
    mean
}

/// A logistic distribution of scale σ / 1.702 is within 1% of a normal one, and has a closed form.
pub(crate) const LOGISTIC_SCALE: f64 = 1.702;

/// The chance that a normal variable is under this many standard deviations.
pub(crate) fn normal_cdf(deviations: f64) -> f64 {
    1.0 / (1.0 + (-LOGISTIC_SCALE * deviations).exp())
}
