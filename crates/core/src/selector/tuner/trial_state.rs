//! Which trial a problem is waiting for, and in what way it runs its trials.

use crate::selector::budgeting::BudgetBucket;
use crate::selector::trial_kind::TrialKind;

/// A trial that has been offered, and has not ended.
#[derive(Clone, Copy)]
pub(super) struct PendingTrial {
    pub id: u64,
    pub kind: TrialKind,
    pub bucket: BudgetBucket,
    /// Whether it is a proof that can run only at small shapes.
    pub is_small_only: bool,
}

#[derive(Default)]
pub(crate) struct TrialState {
    pub(super) pending: Option<PendingTrial>,
    /// The trial that was withdrawn when a `tune` call began or ended. It may have started already,
    /// and then its result still counts.
    withdrawn: Option<PendingTrial>,
    /// Whether only audits and reviews are left.
    pub(super) is_settled: bool,
    /// Whether its latest sample was a nearby problem's. Its own jobs may then never come, so its
    /// trials are offered to any nearby problem's.
    pub is_roaming: bool,
    /// The `tune` calls that are under way for the problem.
    tuning_calls: u32,
}

impl TrialState {
    pub fn is_tuning(&self) -> bool {
        self.tuning_calls > 0
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub(super) fn count_tuning_call(&mut self, begins: bool) {
        self.tuning_calls = self.tuning_calls.saturating_add_signed(if begins { 1 } else { -1 });
        self.withdrawn = self.pending.take().or(self.withdrawn);
        self.is_settled = false;
    }

    /// Stops waiting for any trial, and makes the planner look at everything again.
    pub fn reset(&mut self) {
        self.pending = None;
        self.withdrawn = None;
        self.is_settled = false;
    }

    /// Stops waiting for a trial that will not run.
    pub fn cancel(&mut self, id: u64) {
        self.pending.take_if(|pending| pending.id == id);
    }

    /// Takes the trial with this id, if it is still waited for.
    pub(super) fn finish(&mut self, id: u64) -> Option<PendingTrial> {
        self.pending.take_if(|it| it.id == id).or_else(|| self.withdrawn.take_if(|it| it.id == id))
    }
}
