//! Works out what jobs earn for trials, and whether a trial or the host's work can be paid for.

mod account;
mod buckets;
mod cost;
mod earnings;
mod host;

pub use account::Account;
pub(crate) use buckets::{BudgetBucket, UpkeepFunds};
pub(crate) use cost::{CompileCredit, TrialCost, noise_reserve};
pub(crate) use earnings::value_of_jobs;
pub(crate) use host::{HostBudget, HostWork};
