//! Replay: a graph's jobs are one task, with one device and one message to it.
//!
//! A replay is [`cut`] into several tasks only if it must be: for a trial, because it is long, or
//! because no device can take it whole. Each job still has its own route, so learning goes on.

pub mod cut;
pub mod dispatch;
pub mod place;
pub mod retire;
