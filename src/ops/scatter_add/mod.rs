//! `scatter_add`, whose indices name elements, and `index_add`, whose indices name rows.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn files() -> [KernelFile; 2] {
    ["scatter_add", "index_add"].map(|name| {
        kernel_file!(
            name,
            &render!(["kernels.toml"], name = name),
            ["grouped.wgsl", "../combine.wgsl", "../elements.wgsl"],
            [scatter_add, index_add]
        )
    })
}
