//! What was learned, on disk: one JSON file that any number of processes read and add to.

mod file;
mod format;
mod logbook;
mod summary;

pub use format::Profile;
pub use summary::{ProfileCandidate, ProfileEntry, ProfileQuarantine};

pub(crate) use format::{Proof, Saved, ShapeEntry};
pub(crate) use logbook::{Logbook, Page};
