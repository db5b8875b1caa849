//! Causal attention over a cache of keys and values.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "causal_attention",
        &render!(["kernels.toml"]),
        ["online.wgsl", "../combine.wgsl"],
        [attend]
    )
}
