//! `rope`, the rotary position embedding.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "rope",
        &render!(["kernels.toml"]),
        ["rope.wgsl", "angle.wgsl", "../elements.wgsl"],
        [rope]
    )
}
