//! The profile: what was learned, in a file that any number of processes read and update.
//!
//! | Module | Job |
//! |---|---|
//! | [`json`], [`database`] | The two forms of the file. |
//! | [`file`] | The public [`Profile`], which reads and changes either. |
//! | [`store`] | The profile that a runtime has in use. |
//! | [`journal`] | Traces a crash to the trial that was running. |

mod crash;
mod database;
mod fault;
mod file;
mod journal;
mod json;
mod lock;
mod nfs;
mod reservation;
mod sharing;
mod store;
mod summary;
#[cfg(test)]
mod tests;

pub use file::Profile;
pub use summary::{ProfileCandidate, ProfileEntry, ProfileQuarantine};

pub(crate) use journal::{CrashJournal, JournalEntry};
pub(crate) use kernelyard_core::profile::ProfileData;
pub(crate) use store::{NewsScope, OpenProfile, Store};
