//! The kernels that a runtime has.
//!
//! The [`actor`] alone changes them, each time by a [`revision`] of one operation, at a caller's
//! word or when [`watch`] sees an edit that [`vet`] allows. Any thread reads the [`index`], or makes
//! a [`query`] of its [`catalogue`].

mod actor;
mod catalogue;
mod index;
mod query;
mod revision;
mod vet;
mod watch;

pub use query::{KernelCounts, KernelQuery};

pub(crate) use actor::Actor;
pub(crate) use index::Index;
