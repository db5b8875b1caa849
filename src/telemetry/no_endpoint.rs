//! Stands in for the endpoint in a build without it.

use super::metrics::Health;
use super::sink::SharedRecorder;
use crate::error::{Error, Result};

pub(crate) enum Endpoint {}

impl Endpoint {
    pub fn bind(_address: &str) -> Result<Self> {
        Err(Error::config("`metrics.listen` needs kernelyard's `prometheus` feature"))
    }

    pub fn recorder(&self) -> SharedRecorder {
        match *self {}
    }

    pub async fn serve(self, _update_metrics: impl Fn() -> Health) {
        match self {}
    }
}
