//! `conv2d`, and `conv2d_nhwc`, whose tensors have their channels last.

mod cpu;

use crate::kernel::KernelFile;

pub(super) const NAMES: [&str; 2] = ["conv2d", "conv2d_nhwc"];

pub(super) fn file(name: &str) -> KernelFile {
    let toml = render!(
        [
            "kernels.toml",
            "sizes.toml",
            "../matmul/whole.toml",
            "../matmul/split.toml",
            "../matmul/tiles.toml",
            "../matmul/blocking.toml"
        ],
        name = name
    );
    kernel_file!(
        name,
        &toml,
        [
            "direct.wgsl",
            "implicit.wgsl",
            "depthwise.wgsl",
            "../elements.wgsl",
            "../matmul/tiles.wgsl",
            "../matmul/locate.wgsl",
            "../matmul/operand.wgsl"
        ],
        [general, unfolded, winograd, shifted, transposing]
    )
}
