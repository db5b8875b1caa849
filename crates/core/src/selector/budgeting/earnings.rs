//! What served jobs earn for trials: a share of their time, and most of the time that they saved.

use super::account::Account;
use crate::selector::measuring::{CandidateRecord, Lead};

/// The share of the budget that is used. The rest is slack, since the times behind it are
/// estimates.
pub(super) const USABLE_SHARE: f64 = 0.95;

/// The share of the time saved that may go to more trials. The user keeps the rest even mid-search.
const REINVESTED_SHARE: f64 = 0.9;

/// Times are taken this many standard errors on the safe side. The budget is a promise, so noise
/// must almost never overstate it.
pub(super) const SAFETY_ERRORS: f64 = 3.0;

/// What some jobs took, saved and earned. `baseline` is what `frozen` mode would have served them
/// with, if that is another candidate.
///
/// It uses the typical time and not the latest sample, or one spike would count for all the jobs.
pub(crate) fn value_of_jobs(
    jobs: u32,
    served: &CandidateRecord,
    baseline: Option<&CandidateRecord>,
    budget: f64,
    max_trial: f64,
) -> Account {
    let time = served.time().unwrap_or(0.0);
    let (mut saved, mut surely_saved) = (0.0, 0.0);
    if let Some(baseline) = baseline
        && let Some(mut baseline_time) = baseline.expected_time()
    {
        // A prediction that is too low would show a loss at every job, and then no trial could be
        // paid for to correct it. So only the first job can lose against a baseline with no time.
        if baseline.time().is_none() && served.samples.len() > 1 {
            baseline_time = baseline_time.max(time);
        }
        saved = baseline_time - time;
        // A forecast beyond the limit shows only that a run is too long, not by how much.
        if baseline.time().is_none() && baseline.forecast.is_some() {
            baseline_time = baseline_time.min(max_trial);
        }
        let error = Lead::of(baseline, served).map(|lead| lead.error);
        surely_saved = (baseline_time * safe_share(error) - time).max(saved.min(0.0));
    }
    let error = served.deviation().map(|it| it / (served.samples.len() as f64).sqrt());
    // A saving is partly reinvested, but a loss is charged in full.
    let earned = USABLE_SHARE * budget * (time * safe_share(error))
        + surely_saved.min(REINVESTED_SHARE * surely_saved);
    let jobs = f64::from(jobs);
    Account { serving: time * jobs, saved: saved * jobs, earned: earned * jobs, learning: 0.0 }
}

/// The share of a time that can be counted on, given the standard error of its logarithm.
fn safe_share(error: Option<f64>) -> f64 {
    (-SAFETY_ERRORS * error.unwrap_or(0.0)).exp()
}
