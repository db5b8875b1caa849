//! What learning may cost.

use std::time::Duration;

/// The share of the time saved by learning that may be spent on more of it. The rest is the
/// user's at once, so that a short run gains too.
const REINVESTED: f64 = 0.25;

/// Device time, for one problem or for all of them.
#[derive(Default, Clone, Copy)]
pub(super) struct Account {
    pub serving: Duration,
    pub learning: Duration,
    /// What the jobs would have taken on top, with the choices that the runtime started with.
    pub saved: Duration,
}

impl Account {
    /// Whether another trial may start. Its cost is booked when it ends, so learning is never
    /// more than one trial over the budget.
    pub fn is_solvent(&self, budget: f64) -> bool {
        let earned = budget * self.serving.as_secs_f64() + REINVESTED * self.saved.as_secs_f64();
        self.learning.as_secs_f64() < earned
    }
}

impl std::ops::AddAssign for Account {
    fn add_assign(&mut self, other: Self) {
        self.serving += other.serving;
        self.learning += other.learning;
        self.saved += other.saved;
    }
}
