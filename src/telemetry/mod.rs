//! Metrics, their HTTP endpoint, and traces.

mod catalogue;
#[cfg_attr(not(feature = "prometheus"), path = "no_endpoint.rs")]
mod endpoint;
mod metrics;
mod sink;
mod trace;

pub(crate) use endpoint::Endpoint;
pub(crate) use metrics::{Health, Metrics, Outcome};
pub(crate) use trace::Trace;
