//! `max_pool2d` and `avg_pool2d`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn files() -> [KernelFile; 2] {
    [("max_pool2d", "max"), ("avg_pool2d", "average")].map(|(name, kind)| {
        let toml = render!(["kernels.toml"], name = name, kind = kind);
        kernel_file!(name, &toml, ["pool.wgsl", "../elements.wgsl"], [max, average])
    })
}
