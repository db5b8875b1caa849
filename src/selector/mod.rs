//! Learns which candidate is fastest for each problem, while jobs flow.
//!
//! [`learner`] is the pure core: samples and verdicts in, plans and trials out. It keeps a
//! [`study`] for each problem, which has a [`lane`] for each device, which has a [`search`] for
//! each kernel. What holds across shapes is in a [`family`]. [`actor`] connects the core to the
//! rest of the runtime, and [`bench`] to a table of times.

mod actor;
mod agenda;
#[cfg(feature = "cli")]
pub(crate) mod bench;
mod budget;
mod contest;
mod context;
mod drift;
mod explain;
mod family;
mod gaussian;
mod lane;
mod learner;
mod model;
mod prior;
mod record;
mod samples;
mod saving;
mod search;
mod shapes;
#[cfg(test)]
mod simulation;
mod study;
#[cfg(all(test, feature = "cli"))]
mod tests;
mod trials;
mod verdict;

pub(crate) use actor::{Actor, Links};
pub(crate) use context::Context;
