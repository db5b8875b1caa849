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
    /// How long it took to compile.
    pub compile_time: Duration,
    /// The bytes of source in all of its passes, after expansion.
    pub source_bytes: usize,
    /// The most workgroup memory that one of its passes takes.
    pub workgroup_bytes: u32,
    /// Warnings from compiling it and from binding its variables.
    pub warnings: Vec<String>,
    /// How often it has been found in the cache.
    pub hits: u64,
}

impl Kernel {
    /// A record whose compile statistics are still zero.
    #[doc(hidden)]
    pub fn new(compute_kernel: &ComputeKernel, device: &str) -> Self {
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
    /// The cached kernels, the most recently used first.
    pub kernels: Vec<Kernel>,
    /// The maximum number of cached kernels.
    pub capacity: usize,
    /// Uses of a kernel that was already cached.
    pub hits: u64,
    /// Uses that needed a compile.
    pub misses: u64,
    /// Kernels that were evicted to make room.
    pub evictions: u64,
}
