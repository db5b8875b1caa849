//! Keeps audits and reviews, which never end, to a small share of the serving time.

/// The share of serving time that goes to audits, and the same again to reviews. Together they
/// stay well below the 1% that is promised once a search has ended.
const UPKEEP_SHARE: f64 = 0.002;

/// The part of the budget that a trial is charged to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BudgetBucket {
    /// Limited only by the budget as a whole.
    Search,
    Audits,
    Reviews,
}

/// The seconds that one problem has saved up for audits and for reviews.
#[derive(Default)]
pub(crate) struct UpkeepFunds {
    pub audits: f64,
    pub reviews: f64,
}

impl UpkeepFunds {
    /// What each bucket gets from this much serving time. Of a tiny budget, it gets a quarter.
    pub fn income(serving: f64, budget: f64) -> f64 {
        serving * UPKEEP_SHARE.min(budget / 4.0)
    }

    pub fn charge(&mut self, bucket: BudgetBucket, cost: f64) {
        match bucket {
            BudgetBucket::Search => {}
            BudgetBucket::Audits => self.audits -= cost,
            BudgetBucket::Reviews => self.reviews -= cost,
        }
    }
}
