//! Holds a new winner to its time in place.
//!
//! A trial repeats a kernel, so its data is in the cache and it has no neighbours. Among real jobs the
//! same kernel may be slower, and one variant more so than another.

use super::lead::DEFAULT_DEVIATION;
use super::samples::{MAX_SAMPLES, Samples};

/// The jobs that are compared with the trials.
const JOBS: usize = 8;

/// Jobs differ from trials if they do so by this log ratio, and by this many standard errors. That is
/// high because a winner's trials are likely to have been lucky.
const MIN_DIFFERENCE: f64 = 0.04;
const DIFFERENCE_ERRORS: f64 = 4.0;

/// Each trial leaves this power of a slowdown, so that a candidate gets another turn in the end.
pub(super) const SLOWDOWN_KEPT: f64 = 0.97;

pub(super) struct Probation {
    /// The candidate that it replaced.
    pub former: Option<usize>,
    /// The time with which it won, and how many samples gave that.
    pub promised: f64,
    pub trial_samples: usize,
    pub jobs: Samples,
}

#[derive(PartialEq)]
pub(super) enum Finding {
    TooFewJobs,
    /// Its jobs take another time than it won with. One more trial shows whether that is so only in
    /// place, or whether its speed has changed.
    Differs,
    /// They do not, or that trial has not come.
    Over,
}

impl Probation {
    pub fn finding(&self) -> Finding {
        let Some(time) = self.jobs.typical().filter(|_| self.jobs.len() >= JOBS) else {
            return Finding::TooFewJobs;
        };
        let error = self.jobs.deviation().unwrap_or(DEFAULT_DEVIATION)
            * (1.0 / self.jobs.len() as f64 + 1.0 / self.trial_samples as f64).sqrt();
        let limit = MIN_DIFFERENCE.max(DIFFERENCE_ERRORS * error);
        if (time / self.promised).ln().abs() > limit && self.jobs.len() < MAX_SAMPLES {
            Finding::Differs
        } else {
            Finding::Over
        }
    }
}
