//! Trial: the selector's runs are attached to a real job and use its inputs, or have data of their
//! own. Either way they write only scratch tensors.
//!
//! A trial is taken from the selector's [`offer`], has its memory set aside by [`reserve`], is turned
//! into tasks by [`expand`], and ends with an [`outcome`].

mod expand;
mod offer;
mod outcome;
mod reserve;

pub use expand::{AttachedJob, expand};
pub use offer::{has_offer, take_offer};
pub use outcome::{abandon, announce, blame, finish_if_done, record, rejection};
pub use reserve::reserve;
