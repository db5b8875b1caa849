//! What the runtime tells Prometheus.

#[cfg(feature = "prometheus")]
mod endpoint;
mod metrics;

#[cfg(feature = "prometheus")]
pub(crate) use endpoint::serve;
pub(crate) use metrics::{Metrics, SharedRecorder};

#[cfg(not(feature = "prometheus"))]
pub(crate) fn serve(_address: &str) -> crate::error::Result<SharedRecorder> {
    Err(crate::error::Error::config("`metrics.listen` needs kernelyard's `prometheus` feature"))
}
