//! Whether a trial can be paid for, so that learning is never over budget by more than one run.

use super::earnings::SAFETY_ERRORS;
use crate::selector::measuring::Candidates;

/// The expected seconds of a trial's runs on a job.
#[derive(Clone, Copy, Default)]
pub(crate) struct TrialCost {
    pub total: f64,
    pub longest_run: f64,
}

impl TrialCost {
    /// Whether `funds` cover all but its longest run, with `reserve` to spare.
    pub fn is_affordable(self, funds: f64, reserve: f64) -> bool {
        /// A cost is estimated from each kernel's fastest run, so the real one is usually higher.
        const OVERRUN: f64 = 1.25;

        funds > OVERRUN * (self.total - self.longest_run) + reserve
    }
}

/// The seconds to hold back for noise: the most by which one run is likely to be off.
pub(crate) fn noise_reserve(candidates: &Candidates) -> f64 {
    /// In jobs. A rival may be far noisier than the serving candidate, with too few runs to show
    /// it.
    const MIN_RESERVE: f64 = 0.5;
    /// In jobs. Without a cap, a very noisy kernel would seldom get a trial.
    const MAX_RESERVE: f64 = 1.5;

    let deviation = candidates.serving_deviation().unwrap_or(1.0);
    candidates.serving_time() * (SAFETY_ERRORS * deviation).clamp(MIN_RESERVE, MAX_RESERVE)
}

/// A software driver compiles a candidate during its first run, which can put the budget deep in
/// debt. That candidate's next trials may ignore this much of the debt. All others wait.
#[derive(Clone, Copy)]
pub(crate) struct CompileCredit {
    pub candidate: usize,
    pub seconds: f64,
}
