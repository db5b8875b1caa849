//! The kernels that a runtime has.
//!
//! Only the [`actor`] changes them: on a caller's request, or when [`watch`] sees an edit that
//! passes [`validate`]. Each change is a [`revision`] of one operation. Any thread may read the
//! [`index`], or [`query`] its [`catalogue`].

mod actor;
mod catalogue;
mod index;
mod query;
mod revision;
mod validate;
mod watch;

pub use query::{KernelCounts, KernelQuery};

pub(crate) use actor::Actor;
pub(crate) use index::Index;
