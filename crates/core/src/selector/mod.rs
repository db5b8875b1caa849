//! Learns which candidate is fastest for each problem, while jobs flow.
//!
//! It is a state machine with no thread, clock or file: samples and trial results go in, and plans
//! and trials come out. Each module imports only from those above it in this list.
//!
//! | Module | Job |
//! |---|---|
//! | [`predicting`] | Estimates the time of a candidate that has not run at a shape. |
//! | [`measuring`] | Keeps each candidate's times, picks the winner, and notices drift. |
//! | [`budgeting`] | Works out what jobs earn for trials, and whether a trial is affordable. |
//! | [`proving`] | Turns a trial's outcome into a verdict, and keeps proofs and quarantines. |
//! | [`archive`] | Finds the earlier searches that a new one can start from. |
//! | [`family`], [`context`] | Hold what is shared across shapes, and across threads. |
//! | [`source`] | Makes the candidates for one problem on one device. |
//! | [`searching`] | Proposes the next variant to try. |
//! | [`tuner`] | Applies all of those to one problem. |
//! | [`learner`] | Keeps a tuner for each problem, and is what the runtime drives. |
//! | `scripted` | Drives the learner with scripted times, for tests and for `kernelyard replay`. |
//!
//! Times are seconds, as `f64`. A "log ratio" is the natural logarithm of a ratio of two times, so
//! 0.01 is about 1%. After a change of a constant, compare the figures of `benches/replay.py`.

mod archive;
mod budgeting;
mod context;
mod family;
mod learner;
mod measuring;
mod predicting;
mod proving;
pub mod scripted;
mod searching;
mod shipped;
mod source;
#[cfg(test)]
mod tests;
mod trial_kind;
mod tuner;

pub use context::Context;
pub use learner::{Effect, Learner};
pub use measuring::duration;
pub use proving::{TrialProgress, TrialResult};
pub use shipped::ShippedSearch;
