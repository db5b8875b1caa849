//! Upper bounds on a run's time, from its size.
//!
//! The declared work is no guide, because a simple kernel may do far more: a scan can sum each
//! prefix afresh. So these allow for a time that grows with the square of the size.

use crate::kernel::{ComputeKernel, DeviceInfo, DeviceKind, Problem};

/// One iteration of a loop in one thread of a GPU, which is about as slow as any device goes.
const ITERATION_SECONDS: f64 = 30e-9;

/// One workgroup with barriers on a software GPU, however few of its threads have work.
const SOFTWARE_WORKGROUP_SECONDS: f64 = 100e-6;

/// The seconds that a kernel could take, however it is written.
pub fn size_bound(kernel: &ComputeKernel, device: &DeviceInfo) -> f64 {
    let is_software = device.kind == DeviceKind::SoftwareGpu;
    let workgroups = if is_software { kernel.workgroups(&[]).unwrap_or(0) } else { 0 };
    (max_iterations(kernel) * ITERATION_SECONDS).max(workgroups as f64 * SOFTWARE_WORKGROUP_SECONDS)
}

/// The most seconds that a kernel takes at one size, given its seconds at another.
pub(super) fn scaled_seconds(seconds: f64, from: &ComputeKernel, to: &ComputeKernel) -> f64 {
    let linear = volume(to.problem()) / volume(from.problem());
    seconds * linear.max(max_iterations(to) / max_iterations(from))
}

/// The iterations of a loop over every axis.
pub(super) fn volume(problem: &Problem) -> f64 {
    // A group's axes may belong to different jobs, so no loop is over them all.
    let axes = if problem.operation().is_group { Vec::new() } else { problem.extents() };
    let product: f64 = axes.iter().map(|&size| size.max(1) as f64).product();
    product.max(problem.flops() / 2.0).max(problem.bytes() as f64 / 8.0).min(f64::MAX.sqrt())
}

/// A user's kernel may loop over one axis twice. Built-in kernels do not.
fn max_iterations(kernel: &ComputeKernel) -> f64 {
    let longest = kernel.problem().extents().into_iter().max().unwrap_or(1).max(1);
    volume(kernel.problem()) * if kernel.template().is_built_in { 1.0 } else { longest as f64 }
}
