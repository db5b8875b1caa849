//! Turns a trial's outcome into a verdict, and remembers which variants are proven or quarantined.
//!
//! The comparisons themselves are in [`crate::proof`].

mod evaluate;
mod proofs;
mod quarantine;
mod result;

pub use evaluate::{StagedTrial, TrialProgress};
pub(crate) use proofs::{Coverage, ProofStore, ReferenceKeys};
pub(crate) use quarantine::QuarantineTable;
pub use result::TrialResult;
