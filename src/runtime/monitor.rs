//! The thread that looks at the devices from time to time, and serves the endpoint.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::oneshot;

use super::driver::Driver;
use crate::device::Vitals;
use crate::telemetry::{Endpoint, Health};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Monitor {
    pub driver: Arc<Driver>,
    /// Each device's name and vitals.
    pub devices: Vec<(String, Arc<Vitals>)>,
}

impl Monitor {
    /// Runs until `stop` is dropped.
    pub async fn run(self, endpoint: Option<Endpoint>, mut stop: oneshot::Receiver<()>) {
        let monitor = self.clone();
        endpoint.map(|endpoint| tokio::spawn(endpoint.serve(move || monitor.look())));
        loop {
            self.look();
            if tokio::time::timeout(PERIOD, &mut stop).await.is_ok() {
                return drop(self.look());
            }
        }
    }

    fn look(&self) -> Health {
        let (calls_in_flight, mut readings) = self.driver.readings();
        let mut health = Health { can_serve: false, report: String::new() };
        for (reading, (name, vitals)) in readings.iter_mut().zip(&self.devices) {
            reading.busy = vitals.busy_time();
            reading.pooled_bytes = vitals.pooled_bytes.load(Ordering::Relaxed);
            health.can_serve |= reading.lost.is_none();
            health.report +=
                &reading.lost.as_ref().map_or(format!("{name} is up\n"), |why| format!("{why}\n"));
        }
        self.driver.metrics.stand(calls_in_flight, readings);
        health
    }
}
