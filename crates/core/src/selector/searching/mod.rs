//! Proposes the next variant to try, by Bayesian optimisation over each kernel's parameters.

mod portfolio;
mod prior;
mod search;
mod surrogate;

pub(crate) use portfolio::{SearchPortfolio, weighted_effort};
pub(crate) use search::{Domain, Search};
