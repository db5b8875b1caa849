//! The timings that go from the scheduler to the selector.

use std::sync::Arc;
use std::time::Duration;

use super::DeviceId;
use crate::kernel::ComputeKernel;

/// The time of a job that was served.
pub struct Sample {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    pub time: Duration,
    /// How many jobs it stands for: this one, and the untimed ones before it.
    pub jobs: u32,
}
