//! What the runtime tells of itself: metrics, their endpoint, and a trace.

mod catalogue;
#[cfg_attr(not(feature = "prometheus"), path = "no_endpoint.rs")]
mod endpoint;
mod metrics;
mod sink;
mod trace;

pub(crate) use endpoint::Endpoint;
pub(crate) use metrics::{Metrics, Outcome};
use sink::SharedRecorder;
pub(crate) use trace::Trace;

/// The answer to `/healthz`.
#[cfg_attr(not(feature = "prometheus"), expect(dead_code))]
pub(crate) struct Health {
    pub can_serve: bool,
    pub report: String,
}
