//! What the selector has done, and what that has cost and gained.

use std::time::Duration;

use serde::Serialize;

use super::selection::seconds;

/// Totals since the runtime started. The device times exclude the time spent in `tune`.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Statistics {
    /// How often each candidate served, the most often first.
    pub choices: Vec<ChoiceCount>,
    /// Device time in jobs.
    #[serde(rename = "serving_seconds", serialize_with = "seconds")]
    pub serving_time: Duration,
    /// Device time in trials and audits.
    #[serde(rename = "learning_seconds", serialize_with = "seconds")]
    pub learning_time: Duration,
    /// How much longer the jobs would have taken in `frozen` mode. `learning_time` is not
    /// subtracted.
    #[serde(rename = "saved_seconds", serialize_with = "seconds")]
    pub saved_time: Duration,
    /// The host's time in the selector: modelling, planning and comparing outputs.
    #[serde(rename = "selector_seconds", serialize_with = "seconds")]
    pub selector_time: Duration,
    /// Finished trials, including proofs and audits.
    pub trials: u64,
    /// How many of the trials were audits.
    pub audits: u64,
    /// Changes of the candidate that serves a problem on a device.
    pub switches: u64,
    /// Changes of speed that affected a whole device.
    pub device_drifts: u64,
    /// Changes of speed that affected only the serving candidate.
    pub candidate_drifts: u64,
    /// The typical factor between a job's measured and predicted times, as a geometric mean. 1
    /// means that every prediction was exact.
    pub prediction_error: Option<f64>,
    /// The same for the first job of each problem whose time was predicted from other shapes.
    pub new_shape_prediction_error: Option<f64>,
    /// How many problems the selector is tracking.
    pub problems: usize,
}

/// One entry of [`Statistics::choices`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ChoiceCount {
    /// The variant, as `operation/kernel` and its parameters.
    pub candidate: String,
    /// The device's name.
    pub device: String,
    /// The jobs that it has served, at any shape.
    pub jobs: u64,
}
