//! `layer_norm` and `rms_norm`, which differ in whether a row's mean is taken off.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn files() -> [KernelFile; 2] {
    [("layer_norm", "true"), ("rms_norm", "false")].map(|(name, centred)| {
        let toml = render!(["kernels.toml"], name = name, centred = centred);
        kernel_file!(
            name,
            &toml,
            ["norm.wgsl", "../combine.wgsl", "../units.wgsl", "../elements.wgsl"],
            [norm]
        )
    })
}
