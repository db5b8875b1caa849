//! What learning may cost.

/// The share of the time surely saved by learning that may be spent on more of it.
const REINVESTED: f64 = 0.9;

/// The share of the budget that is spent, since the times that it is reckoned from are estimates.
const SPENT: f64 = 0.95;

/// Seconds of device time: one problem's, or one device's.
#[derive(Default, Clone, Copy)]
pub(super) struct Account {
    pub serving: f64,
    pub learning: f64,
    /// What the jobs would have taken on top in `frozen` mode. A bad guess makes it negative.
    pub saved: f64,
    /// What learning has been given to spend, by jobs and by earlier processes.
    pub earned: f64,
}

impl Account {
    /// What learning has left to spend. A trial's cost is booked when it ends.
    pub fn balance(&self) -> f64 {
        self.earned - self.learning
    }
}

/// What a job earns, given the least that it took and the least that it saved. A loss counts whole.
pub(super) fn earnings(budget: f64, serving: f64, saved: f64) -> f64 {
    SPENT * budget * serving + saved.min(REINVESTED * saved)
}

impl std::ops::AddAssign for Account {
    fn add_assign(&mut self, other: Self) {
        self.serving += other.serving;
        self.learning += other.learning;
        self.saved += other.saved;
        self.earned += other.earned;
    }
}
