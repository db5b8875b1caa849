//! A Gaussian process over shapes, which says how some candidates would do at a new one.
//!
//! It is fitted afresh for each shape, to the nearest observations. A part of every time is shared
//! by all candidates, so one that has run only far away is judged by how it compared there.

use super::gaussian::{Factor, dot};

/// The variance in the logarithm of a time that comes from a level, from a slope along each axis,
/// and from what is local.
struct Variances {
    level: f64,
    slope: f64,
    local: f64,
}

const SHARED: Variances = Variances { level: 4.0, slope: 0.3, local: 0.3 };
const OWN: Variances = Variances { level: 1.0, slope: 0.03, local: 0.3 };
const NOISE: f64 = 0.005;

/// The distance, in logarithms of extents, over which what is local fades by a factor of e.
const REACH: f64 = 3.0;

pub(super) struct Observation {
    pub candidate: usize,
    /// From the shape in question.
    pub offset: Vec<f64>,
    pub log_time: f64,
}

/// The logarithm of a time.
#[derive(Clone, Copy)]
pub(super) struct Forecast {
    pub mean: f64,
    pub deviation: f64,
}

/// A forecast for each candidate, or none where nothing has been observed.
pub(super) fn forecast(observed: &[Observation], candidates: usize) -> Vec<Forecast> {
    let Some(first) = observed.first() else { return Vec::new() };
    let centre = observed.iter().map(|seen| seen.log_time).sum::<f64>() / observed.len() as f64;
    let factor = Factor::new(observed.len(), NOISE, |i, j| covariance(&observed[i], &observed[j]));
    let weights = factor.weights(observed.iter().map(|seen| seen.log_time - centre).collect());
    let forecast = |candidate| {
        let here = Observation { candidate, offset: vec![0.0; first.offset.len()], log_time: 0.0 };
        let covariances = Vec::from_iter(observed.iter().map(|seen| covariance(seen, &here)));
        let mean = centre + dot(&covariances, &weights);
        Forecast {
            mean,
            deviation: (covariance(&here, &here) - factor.explained(covariances)).max(0.0).sqrt(),
        }
    };
    (0..candidates).map(forecast).collect()
}

fn covariance(a: &Observation, b: &Observation) -> f64 {
    let squared: f64 = a.offset.iter().zip(&b.offset).map(|(a, b)| (a - b) * (a - b)).sum();
    let (along, nearness) = (dot(&a.offset, &b.offset), (-squared.sqrt() / REACH).exp());
    let of = |part: Variances| part.level + part.slope * along + part.local * nearness;
    of(SHARED) + if a.candidate == b.candidate { of(OWN) } else { 0.0 }
}
