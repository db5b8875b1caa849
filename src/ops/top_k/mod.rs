//! `top_k`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "top_k",
        &render!(["kernels.toml"]),
        ["sort.wgsl", "keep.wgsl", "entries.wgsl", "../combine.wgsl", "../elements.wgsl"],
        [top_k]
    )
}
