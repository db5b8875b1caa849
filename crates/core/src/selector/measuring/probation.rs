//! Holds a new winner to its time in place.
//!
//! A trial repeats a kernel, so its data is in the cache and it has no neighbours. Among real jobs the
//! same kernel may be slower, and one variant more so than another.

use super::candidates::Candidates;
use super::lead::{DEFAULT_DEVIATION, MARGIN};
use super::samples::Samples;

/// The jobs whose times end a probation.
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

impl Probation {
    pub fn has_ended(&self) -> bool {
        self.jobs.len() >= JOBS
    }

    /// If the jobs took another time than the trials, ranks the winner by the jobs', now and in its
    /// later trials. Returns the former winner if that is then the faster.
    pub fn judge(self, candidates: &mut Candidates) -> Option<usize> {
        let (winner, time) = (candidates.serving?, self.jobs.typical()?);
        let error = self.jobs.deviation().unwrap_or(DEFAULT_DEVIATION)
            * (1.0 / self.jobs.len() as f64 + 1.0 / self.trial_samples as f64).sqrt();
        if (time / self.promised).ln().abs() < MIN_DIFFERENCE.max(DIFFERENCE_ERRORS * error) {
            return None;
        }
        let record = &mut candidates[winner];
        record.slowdown_in_place = (record.slowdown_in_place * time / self.promised).max(1.0);
        record.samples = self.jobs;
        self.former.filter(|&former| {
            candidates[former].may_serve()
                && (time / candidates[former].ranking_time()).ln() > MARGIN
        })
    }
}
