//! `concat`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "concat",
        include_str!("kernels.toml"),
        ["concat.wgsl", "../elements.wgsl"],
        [concat]
    )
}
