//! What was learned, on disk: one JSON file that any number of processes read and add to.

mod crash;
mod file;
mod format;
mod logbook;
mod sharing;
mod summary;

pub use format::Profile;
pub use summary::{ProfileCandidate, ProfileEntry, ProfileQuarantine};

pub(crate) use format::{Proof, Saved, ShapeEntry};
pub(crate) use logbook::{Logbook, Page};
