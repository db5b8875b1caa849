//! What is known of a kernel once it is compiled.

use std::time::Duration;

use super::ComputeKernel;

/// A [`ComputeKernel`] compiled for one device. That device's actor owns the handle.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Kernel {
    /// What was compiled. Other shapes may share it.
    pub compute_kernel: ComputeKernel,
    /// The name of the device.
    pub device: String,
    /// How long its compile took, whenever that was.
    pub compile_time: Duration,
    /// The bytes of source in all of its passes, after expansion.
    pub source_bytes: usize,
    /// The most workgroup memory that one of its passes takes.
    pub workgroup_bytes: u32,
    /// What the compiler, and the binding of its variables, found odd.
    pub warnings: Vec<String>,
    /// How often it has been found in the cache.
    pub hits: u64,
}

impl Kernel {
    /// With what is known before any compile.
    pub(crate) fn new(compute_kernel: &ComputeKernel, device: &str) -> Self {
        Self {
            compute_kernel: compute_kernel.clone(),
            device: device.into(),
            compile_time: Duration::ZERO,
            source_bytes: 0,
            workgroup_bytes: 0,
            warnings: compute_kernel.template().warnings(),
            hits: 0,
        }
    }
}

/// One device's compiled kernels, at one moment.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct KernelCache {
    /// What it holds, the most recently used first.
    pub kernels: Vec<Kernel>,
    /// The most that it holds.
    pub capacity: usize,
    /// Uses of a kernel that it held.
    pub hits: u64,
    /// Compiles.
    pub misses: u64,
    /// Kernels that it has let go to make room.
    pub evictions: u64,
}
