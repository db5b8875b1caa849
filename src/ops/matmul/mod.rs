//! Matrix products. `conv2d` is one too, and shares the tiles and the CPU's product.

mod cpu;

use crate::kernel::KernelFile;

pub(super) use cpu::{Matrix, multiply};

pub(super) fn files() -> [KernelFile; 3] {
    let floats = |name: &str, leading: &str, batch: &str| {
        let toml = with_tiles(include_str!("kernels.toml"))
            .replace("$sizes", include_str!("sizes.toml"))
            .replace("$name", name)
            .replace("$leading", leading)
            .replace("$batch", batch);
        kernel_file!(
            name,
            &toml,
            [
                "plain.wgsl",
                "thin.wgsl",
                "cooperative.wgsl",
                "tiled.wgsl",
                "tiles.wgsl",
                "locate.wgsl",
                "operand.wgsl",
                "result.wgsl",
                "../combine.wgsl"
            ],
            [packed, dots]
        )
    };
    // A sum of integers is exact however long it is.
    let bytes = with_tiles(include_str!("i8.toml")).replace("$product_terms", "K");
    [
        floats("matmul", "", "1"),
        floats("batched_matmul", "'..batch',", "batch"),
        kernel_file!("matmul_i8", &bytes, ["i8.wgsl", "tiles.wgsl", "locate.wgsl"], [bytes]),
    ]
}

/// Fills in the keys of a kernel whose workgroups each take `$whole` sums, or `$split` them.
pub(super) fn with_tiles(toml: &str) -> String {
    toml.replace("$whole", include_str!("whole.toml"))
        .replace("$split", include_str!("split.toml"))
        .replace("$tiles", include_str!("tiles.toml"))
}
