//! Keeps each candidate's times, decides which one serves, and notices when speeds change.

mod candidates;
mod drift;
mod lead;
mod probation;
mod race;
mod rechecks;
mod record;
mod samples;

pub(crate) use candidates::Candidates;
pub(crate) use lead::Lead;
pub(crate) use race::Race;
pub(crate) use rechecks::Rechecks;
pub(crate) use record::CandidateRecord;
pub(crate) use samples::Samples;
pub use samples::{SPIKE_FACTOR, duration};
