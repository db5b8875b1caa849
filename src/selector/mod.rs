//! The selector actor, which drives the core's selector and saves what it learns.

mod actor;
mod saver;

pub(crate) use actor::{Actor, Channels};
