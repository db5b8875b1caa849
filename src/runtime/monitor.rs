//! The thread that looks at the devices from time to time, and serves the endpoint.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::keeper::Keeper;
use crate::telemetry::{Endpoint, Health};

const LONGEST_PERIOD: Duration = Duration::from_secs(1);

/// Runs until `stop` is dropped.
pub(super) async fn run(
    keeper: Arc<Keeper>,
    endpoint: Option<Endpoint>,
    mut stop: oneshot::Receiver<()>,
) {
    if let Some(endpoint) = endpoint {
        let keeper = keeper.clone();
        tokio::spawn(endpoint.serve(move || look(&keeper)));
    }
    let period = LONGEST_PERIOD.min(keeper.watchdog / 4);
    look(&keeper);
    while tokio::time::timeout(period, &mut stop).await.is_err() {
        keeper.patrol(period);
        look(&keeper);
    }
    look(&keeper);
}

/// Brings the metrics up to date.
fn look(keeper: &Keeper) -> Health {
    let (calls_in_flight, mut readings) = keeper.driver.readings();
    keeper.complete(&mut readings);
    keeper.driver.metrics.stand(calls_in_flight, readings)
}
