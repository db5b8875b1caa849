//! A rough estimate of a job's time, for a device that has not run it yet.

use crate::kernel::{DeviceInfo, DeviceKind, Problem};

/// The time of an untuned kernel on a mid-range device of this kind. It only has to put the devices
/// in order, since the first sample replaces it.
pub(crate) fn estimate(problem: &Problem, device: &DeviceInfo) -> f64 {
    estimate_for_share(problem, device, 1.0)
}

/// The same, if a job does only this share of the work that its problem declares.
pub(crate) fn estimate_for_share(problem: &Problem, device: &DeviceInfo, share: f64) -> f64 {
    /// Keeps sums of estimates from overflowing, whatever `flops_per_element` says.
    const MAX_SECONDS: f64 = 1e6;

    let (launch_seconds, flops_per_second, bytes_per_second) = match device.kind {
        DeviceKind::Cpu => (1e-6, 25e9 * f64::from(device.limits.max_threads), 15e9),
        DeviceKind::DiscreteGpu => (10e-6, 5e12, 400e9),
        DeviceKind::IntegratedGpu => (20e-6, 400e9, 30e9),
        DeviceKind::SoftwareGpu => (30e-6, 1e9, 1e9),
    };
    let work = (problem.flops() / flops_per_second).max(problem.bytes() as f64 / bytes_per_second);
    (launch_seconds + share * work).min(MAX_SECONDS)
}

/// The largest share of its declared work that a job can be doing, given the ratio of its measured
/// time to the estimate. A look-up in a table, for example, reads few of its arguments' bytes.
pub(crate) fn max_share_of_work(ratio_to_estimate: f64) -> f64 {
    /// No device is taken to be faster than this many mid-range ones of its kind.
    const MAX_SPEEDUP: f64 = 32.0;

    (MAX_SPEEDUP * ratio_to_estimate).min(1.0)
}

/// How many times as fast as the others a device must look before it gets its first job.
///
/// It is large for a software GPU, because a load that slows the CPU slows that as much, and its
/// first run includes a compile.
pub(crate) fn handicap(device: &DeviceInfo) -> f64 {
    if device.kind == DeviceKind::SoftwareGpu { 32.0 } else { 1.0 }
}
