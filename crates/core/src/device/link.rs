//! The model of how long a transfer between the host and one GPU takes.

use std::time::Duration;

use crate::kernel::ComputeKernel;

/// Typical of PCIe with a staging copy. It is used until a transfer has been timed.
const INITIAL_BYTES_PER_SECOND: f64 = 4e9;
const LATENCY: Duration = Duration::from_micros(20);

/// Wider than the range of real links. They only keep a faulty clock from overflowing a prediction.
const MIN_BYTES_PER_SECOND: f64 = 1e6;
const MAX_BYTES_PER_SECOND: f64 = 1e13;

/// A smaller transfer is mostly latency, so its time says little about bandwidth.
pub const MIN_TIMED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Direction {
    Upload,
    Download,
}

pub struct Link {
    /// Indexed by [`Direction`].
    bytes_per_second: [f64; 2],
}

impl Default for Link {
    fn default() -> Self {
        Self { bytes_per_second: [INITIAL_BYTES_PER_SECOND; 2] }
    }
}

impl Link {
    pub fn predict(&self, bytes: usize, direction: Direction) -> Duration {
        LATENCY + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second[direction as usize])
    }

    /// Moves the estimate halfway to a measurement, on a log scale. It can fall less far than it
    /// can rise, since a slow transfer may only have waited for other work.
    pub fn learn(&mut self, bytes: usize, direction: Direction, time: Duration) {
        let speedup = self.predict(bytes, direction).div_duration_f64(time).clamp(0.25, 16.0);
        let rate = &mut self.bytes_per_second[direction as usize];
        *rate = (*rate * speedup.sqrt()).clamp(MIN_BYTES_PER_SECOND, MAX_BYTES_PER_SECOND);
    }
}

/// What each of a kernel's runs in a trial costs besides its own time. An isolated kernel's tensors
/// go to a helper process and back.
pub fn isolation_seconds(kernel: &ComputeKernel) -> f64 {
    /// There are up to four transfers, and two passes through a socket.
    const BYTES_PER_SECOND: f64 = 5e8;

    if kernel.is_isolated() { kernel.problem().bytes() as f64 / BYTES_PER_SECOND } else { 0.0 }
}

/// What it costs a trial to move data. Besides the transfer, it passes over the data once more, to
/// take a snapshot or to compare. That is priced as a second transfer.
pub fn trial_transfer_seconds(bytes: u64) -> f64 {
    2.0 * bytes as f64 / INITIAL_BYTES_PER_SECOND
}
