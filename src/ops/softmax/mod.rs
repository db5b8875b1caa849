//! `softmax`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "softmax",
        &render!(["kernels.toml"]),
        ["plain.wgsl", "online.wgsl", "../elements.wgsl"],
        [scalar, simd]
    )
}
