//! The running totals of the budget.

/// Seconds of device time, for one problem or for one device.
#[derive(Default, Clone, Copy)]
pub struct Account {
    /// Spent on jobs.
    pub serving: f64,
    /// Spent on trials. A trial is charged when it ends.
    pub learning: f64,
    /// How much longer the jobs would have taken in `frozen` mode. A bad choice makes it negative.
    pub saved: f64,
    /// What trials may spend in all, from jobs and from earlier processes.
    pub earned: f64,
}

impl Account {
    /// Starts with the balance that an earlier process left. At most one trial's worth is carried
    /// over, since that is as much as a process may exceed its budget by.
    pub fn carried_over(balance: f64, max_trial: f64) -> Self {
        Self { earned: balance.min(max_trial), ..Self::default() }
    }

    /// What trials have left to spend.
    pub fn balance(&self) -> f64 {
        self.earned - self.learning
    }
}

impl std::ops::AddAssign for Account {
    fn add_assign(&mut self, other: Self) {
        self.serving += other.serving;
        self.learning += other.learning;
        self.saved += other.saved;
        self.earned += other.earned;
    }
}
