//! What learning may take of the host's time, while jobs run on the host's cores.
//!
//! Work is charged once it has been measured, and no more of its kind starts until that is paid.

use super::earnings::USABLE_SHARE;

/// The seconds of debt at which work stops. Without this slack, the microseconds that one sample
/// costs would put off the next trial.
const OVERDRAFT: f64 = 2e-3;

/// Work on the host that `frozen` mode would not do. Each kind has its own balance, so that a long
/// compile does not leave new shapes on their references.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostWork {
    /// Choosing a new shape's first kernel from the times at other shapes.
    Prediction,
    /// Planning trials, compiling for them, comparing their outputs and saving their results.
    Search,
}

pub(crate) struct HostBudget {
    budget: f64,
    /// The most that the search may save up.
    max_trial: f64,
    predictions: f64,
    search: f64,
    /// By how many seconds the latest jobs on the host's cores exceed those on GPUs.
    lead_of_host: f64,
    /// When the latest sample came.
    last_sample: f64,
    /// Serving time that the clock has yet to cover, since samples come in batches.
    unmatched_serving: f64,
}

impl HostBudget {
    pub fn new(budget: f64, max_trial: f64) -> Self {
        Self {
            budget,
            max_trial,
            predictions: 0.0,
            search: 0.0,
            lead_of_host: 0.0,
            last_sample: 0.0,
            unmatched_serving: 0.0,
        }
    }

    pub fn allows(&self, work: HostWork) -> bool {
        match work {
            HostWork::Prediction => self.predictions > -OVERDRAFT,
            HostWork::Search => self.search > -OVERDRAFT,
        }
    }

    /// Work beside a GPU's jobs is free, since those leave cores idle.
    pub fn charge(&mut self, work: HostWork, seconds: f64) {
        match work {
            _ if self.lead_of_host <= 0.0 => {}
            HostWork::Prediction => self.predictions -= seconds,
            HostWork::Search => self.search -= seconds,
        }
    }

    /// Takes in a sample that came at `now`, whose jobs took `serving` on their device.
    ///
    /// The budget is a share of the workload's whole time. The devices get that of the jobs, and the
    /// host gets that of the time between them, which for short jobs is the larger part.
    pub fn record_jobs(&mut self, now: f64, serving: f64, is_on_host: bool) {
        /// The jobs have moved once they have run elsewhere for this long.
        const MAX_LEAD: f64 = 0.02;
        /// With no job and no sample for this long, the runtime is idle, and work delays nothing.
        const IDLE_AFTER: f64 = 0.05;

        let lead = self.lead_of_host + if is_on_host { serving } else { -serving };
        self.lead_of_host = lead.clamp(-MAX_LEAD, MAX_LEAD);
        let elapsed = now - std::mem::replace(&mut self.last_sample, now);
        let gap = elapsed - serving - self.unmatched_serving;
        self.unmatched_serving = (-gap).clamp(0.0, self.max_trial);

        self.deposit(USABLE_SHARE * self.budget * gap.clamp(0.0, IDLE_AFTER));
        let free = if self.lead_of_host > 0.0 { (gap - IDLE_AFTER).max(0.0) } else { f64::MAX };
        self.repay(free);
    }

    /// Pays its debts from a device's `balance`, to which jobs have just added `earned`. Returns what
    /// it took.
    pub fn draw_on_device(&mut self, balance: f64, earned: f64) -> f64 {
        /// Of a balance under this, it takes only half of what is earned. Otherwise planning could
        /// take everything, and leave no trial that it plans affordable.
        const KEPT_FOR_TRIALS: f64 = 5e-3;

        self.repay((balance - KEPT_FOR_TRIALS).max(earned / 2.0).max(0.0))
    }

    /// Uses up to this many seconds for its debts, half for each if both are large. Returns how many.
    fn repay(&mut self, seconds: f64) -> f64 {
        let [predictions, search] = [self.predictions, self.search].map(|it| (-it).max(0.0));
        let for_predictions = predictions.min((seconds / 2.0).max(seconds - search));
        let for_search = search.min(seconds - for_predictions);
        self.predictions += for_predictions;
        self.search += for_search;
        for_predictions + for_search
    }

    fn deposit(&mut self, seconds: f64) {
        /// Enough to predict the shapes of a model's first pass.
        const MAX_SAVED_FOR_PREDICTIONS: f64 = 0.05;

        let left = seconds - self.repay(seconds);
        let for_predictions = (MAX_SAVED_FOR_PREDICTIONS - self.predictions).min(left / 2.0);
        self.predictions += for_predictions;
        self.search = self.max_trial.min(self.search + left - for_predictions);
    }
}
