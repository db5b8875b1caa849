//! `cumsum`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "cumsum",
        &render!(["kernels.toml"]),
        ["scan.wgsl", "../combine.wgsl", "../elements.wgsl"],
        [cumsum]
    )
}
