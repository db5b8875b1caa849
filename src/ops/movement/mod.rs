//! Operations that only move elements.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn files() -> [KernelFile; 2] {
    [
        kernel_file!(
            "transpose",
            &render!(["transpose.toml"]),
            ["transpose.wgsl", "../elements.wgsl"],
            [transpose]
        ),
        kernel_file!(
            "gather",
            &render!(["gather.toml"]),
            ["gather.wgsl", "../elements.wgsl"],
            [gather]
        ),
    ]
}
