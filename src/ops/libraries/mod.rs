//! Kernels that call vendors' libraries. Each file adds them to one built-in operation.

#[cfg(test)]
mod tests;

use crate::kernel::{DeviceInfo, KernelFile};

/// The files for the libraries that these devices can call, whether or not those are installed.
pub(crate) fn files(devices: &[DeviceInfo]) -> Vec<KernelFile> {
    let can_call = |name: &str| {
        devices.iter().flat_map(|device| &device.vendor_libraries).any(|it| it.name() == name)
    };
    let file = |name: &str, toml: &str| {
        KernelFile::built_in(&format!("(built-in {name})"), toml)
            .source("../elements.wgsl", include_str!("../elements.wgsl"))
    };
    let mut files = Vec::new();
    if can_call("cuBLASLt") {
        for (name, batch) in [("matmul", "1"), ("batched_matmul", "batch")] {
            let toml = render!(["matmul.toml", "tf32.toml"], name = name, batch = batch);
            files.push(
                file(&format!("{name} on cuBLASLt"), &toml)
                    .source("activate.wgsl", include_str!("activate.wgsl"))
                    .source("../activation.wgsl", include_str!("../activation.wgsl"))
                    .source("../matmul/result.wgsl", include_str!("../matmul/result.wgsl")),
            );
        }
        files.push(file("matmul_i8 on cuBLASLt", include_str!("matmul_i8.toml")));
    }
    if can_call("cuDNN") {
        for name in super::conv2d::NAMES {
            let toml = render!(["conv2d.toml", "tf32.toml"], name = name);
            let conv2d = file(&format!("{name} on cuDNN"), &toml);
            files.push(conv2d.source("bias.wgsl", include_str!("bias.wgsl")));
        }
        let attention = file("attention on cuDNN", &render!(["attention.toml"]));
        files.push(attention.source("mend.wgsl", include_str!("mend.wgsl")));
    }
    files
}
