//! A guess at a job's seconds, for a device that has not run it yet.

use crate::kernel::{DeviceInfo, DeviceKind, Problem};

/// A roofline for an untuned kernel on a middling device of this kind. It only has to order the
/// devices: the first sample replaces it.
pub(super) fn guess(problem: &Problem, device: &DeviceInfo) -> f64 {
    let (launch_seconds, flops_per_second, bytes_per_second) = match device.kind {
        DeviceKind::Cpu => (1e-6, 25e9 * f64::from(device.limits.max_threads), 15e9),
        DeviceKind::DiscreteGpu => (10e-6, 5e12, 400e9),
        DeviceKind::IntegratedGpu => (20e-6, 400e9, 30e9),
        DeviceKind::SoftwareGpu => (30e-6, 1e9, 1e9),
    };
    let work = (problem.flops() / flops_per_second).max(problem.bytes() as f64 / bytes_per_second);
    /// Keeps sums of guesses from overflowing, whatever `flops_per_element` says.
    const LONGEST_SECONDS: f64 = 1e6;
    (launch_seconds + work).min(LONGEST_SECONDS)
}
