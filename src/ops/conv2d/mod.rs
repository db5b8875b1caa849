//! `conv2d`.

mod cpu;

use super::matmul::with_tiles;
use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!(
        "conv2d",
        &with_tiles(include_str!("kernels.toml")).replace("$sizes", include_str!("sizes.toml")),
        [
            "direct.wgsl",
            "implicit.wgsl",
            "../matmul/tiles.wgsl",
            "../matmul/locate.wgsl",
            "../matmul/operand.wgsl"
        ],
        [unfolded]
    )
}
