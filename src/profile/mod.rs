//! The profile: what was learned, in one JSON file that any number of processes read and update.

mod crash;
mod file;
mod journal;
mod sharing;
mod summary;

pub use file::Profile;
pub use summary::{ProfileCandidate, ProfileEntry, ProfileQuarantine};

pub(crate) use journal::{CrashJournal, JournalEntry};
pub(crate) use kernelyard_core::profile::ProfileData;
