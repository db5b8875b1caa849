//! `softmax`, and its logarithm.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn files() -> [KernelFile; 2] {
    [("softmax", "false"), ("log_softmax", "true")].map(|(name, log)| {
        let toml = render!(["kernels.toml"], name = name, log = log);
        kernel_file!(name, &toml, ["plain.wgsl", "online.wgsl", "../elements.wgsl"], [scalar, simd])
    })
}
