//! `scatter_add`, the reverse of `gather`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "scatter_add",
        &render!(["kernels.toml"]),
        ["grouped.wgsl", "../combine.wgsl", "../elements.wgsl"],
        [scatter_add]
    )
}
