//! Operations that only move elements.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn files() -> [KernelFile; 2] {
    [
        kernel_file!("transpose", include_str!("transpose.toml"), ["transpose.wgsl"], [transpose]),
        kernel_file!("gather", include_str!("gather.toml"), ["gather.wgsl"], [gather]),
    ]
}
