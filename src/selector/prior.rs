//! A guess at a job's seconds, for a device that has not run it yet.

use crate::kernel::{DeviceInfo, DeviceKind, Problem};

/// A roofline for an untuned kernel on a middling device of this kind. It only has to order the
/// devices: the first sample replaces it.
pub(super) fn guess(problem: &Problem, device: &DeviceInfo) -> f64 {
    guess_for_share(problem, device, 1.0)
}

/// The most of a problem's work that its jobs can be doing, if one takes this share of its guess.
/// A look-up in a table, for one, touches few of its arguments' bytes.
pub(super) fn share_of_work(share_of_guess: f64) -> f64 {
    /// No device is faster than this many middling ones of its kind.
    const FASTEST: f64 = 32.0;

    (FASTEST * share_of_guess).min(1.0)
}

pub(super) fn guess_for_share(problem: &Problem, device: &DeviceInfo, share: f64) -> f64 {
    let (launch_seconds, flops_per_second, bytes_per_second) = match device.kind {
        DeviceKind::Cpu => (1e-6, 25e9 * f64::from(device.limits.max_threads), 15e9),
        DeviceKind::DiscreteGpu => (10e-6, 5e12, 400e9),
        DeviceKind::IntegratedGpu => (20e-6, 400e9, 30e9),
        DeviceKind::SoftwareGpu => (30e-6, 1e9, 1e9),
    };
    let work = (problem.flops() / flops_per_second).max(problem.bytes() as f64 / bytes_per_second);
    /// Keeps sums of guesses from overflowing, whatever `flops_per_element` says.
    const LONGEST_SECONDS: f64 = 1e6;
    (launch_seconds + share * work).min(LONGEST_SECONDS)
}

/// How many times as fast a device must look before it gets its first job. A load that slows the CPU
/// slows a software GPU as much, and that one's first run includes a compile.
pub(super) fn handicap(device: &DeviceInfo) -> f64 {
    if device.kind == DeviceKind::SoftwareGpu { 32.0 } else { 1.0 }
}
