//! The monitor thread: runs the watchdog, updates the devices' metrics and serves the endpoint.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::supervisor::DeviceSupervisor;
use crate::telemetry::{Endpoint, Health};

const MAX_PERIOD: Duration = Duration::from_secs(1);

/// Runs until `stop` is dropped.
pub(super) async fn run(
    supervisor: Arc<DeviceSupervisor>,
    endpoint: Option<Endpoint>,
    mut stop: oneshot::Receiver<()>,
) {
    if let Some(endpoint) = endpoint {
        let supervisor = supervisor.clone();
        tokio::spawn(endpoint.serve(move || update_metrics(&supervisor)));
    }
    let period = MAX_PERIOD.min(supervisor.watchdog / 4);
    update_metrics(&supervisor);
    while tokio::time::timeout(period, &mut stop).await.is_err() {
        supervisor.watchdog_tick(period);
        // The scheduler learns the time only when it runs, and a trial may wait for frames to stop.
        supervisor.driver.send([]);
        update_metrics(&supervisor);
    }
    update_metrics(&supervisor);
}

fn update_metrics(supervisor: &DeviceSupervisor) -> Health {
    let (calls_in_flight, mut readings) = supervisor.driver.readings();
    supervisor.add_actor_status(&mut readings);
    supervisor.driver.metrics.update_devices(calls_in_flight, readings)
}
