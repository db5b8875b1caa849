//! A Gaussian process over shapes, which predicts how some candidates would do at a new one.
//!
//! It is fitted afresh for each shape, to the nearest observations. One part of every time is
//! shared by all candidates. So a candidate that has run only at distant shapes is predicted by how
//! it compared with the others there.

use super::gaussian::{Cholesky, dot};

/// The prior variances of the three terms in the logarithm of a time.
struct Variances {
    /// A constant offset.
    level: f64,
    /// A linear trend along each axis.
    slope: f64,
    /// A term that only nearby shapes share.
    local: f64,
}

/// For the part that all candidates share. The roofline can be off by a large factor.
const SHARED: Variances = Variances { level: 4.0, slope: 0.3, local: 0.3 };

/// For each candidate's own part. Candidates differ less. With a smaller slope, one that lost at a
/// distant shape would look certain to lose here too, and never get another job.
const PER_CANDIDATE: Variances = Variances { level: 1.0, slope: 0.15, local: 0.3 };

/// The variance of one observation, about 14% of a time. Beside noise, it covers the steps that
/// tiles and alignment put between close shapes.
const NOISE: f64 = 0.02;

/// The local term fades by a quarter over this distance: a size about 30 times as large.
const LENGTH_SCALE: f64 = 3.5;

pub(super) struct Observation {
    pub candidate: usize,
    /// From the shape that is being predicted, in logarithms of extents.
    pub offset: Vec<f64>,
    pub log_time: f64,
}

/// A normal distribution over the log ratio of a time to the roofline's estimate.
#[derive(Clone, Copy)]
pub(crate) struct Prediction {
    pub mean: f64,
    pub deviation: f64,
}

/// A prediction for each candidate. It is empty if nothing has been observed. `axis_weights` has each
/// axis's weight in a squared distance.
pub(super) fn predict(
    observed: &[Observation],
    axis_weights: &[f32],
    candidates: usize,
) -> Vec<Prediction> {
    let Some(first) = observed.first() else { return Vec::new() };
    let covariance = |a: &Observation, b: &Observation| covariance(a, b, axis_weights);
    let average = observed.iter().map(|seen| seen.log_time).sum::<f64>() / observed.len() as f64;
    let factor =
        Cholesky::new(observed.len(), NOISE, |i, j| covariance(&observed[i], &observed[j]));
    let weights = factor.weights(observed.iter().map(|seen| seen.log_time - average).collect());
    let predict_one = |candidate| {
        let here = Observation { candidate, offset: vec![0.0; first.offset.len()], log_time: 0.0 };
        let covariances = Vec::from_iter(observed.iter().map(|seen| covariance(seen, &here)));
        let mean = average + dot(&covariances, &weights);
        let variance = covariance(&here, &here) - factor.explained(covariances);
        Prediction { mean, deviation: variance.max(0.0).sqrt() }
    };
    (0..candidates).map(predict_one).collect()
}

fn covariance(a: &Observation, b: &Observation, axis_weights: &[f32]) -> f64 {
    let axes = a.offset.iter().zip(&b.offset).zip(axis_weights);
    let squared: f64 = axes.map(|((a, b), &weight)| f64::from(weight) * (a - b) * (a - b)).sum();
    let distance = squared.sqrt() / LENGTH_SCALE;
    // Matérn's 3/2 kernel. It is smooth, so a slope among the nearest shapes carries on to this one.
    let (trend, nearness) = (dot(&a.offset, &b.offset), (1.0 + distance) * (-distance).exp());
    let of = |part: Variances| part.level + part.slope * trend + part.local * nearness;
    of(SHARED) + if a.candidate == b.candidate { of(PER_CANDIDATE) } else { 0.0 }
}
