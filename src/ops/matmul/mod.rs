//! `matmul`.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    KernelFile::from_text("matmul/kernels.toml", include_str!("kernels.toml"))
        .source("plain.wgsl", include_str!("plain.wgsl"))
        .source("tiled.wgsl", include_str!("tiled.wgsl"))
        .function("packed", include_str!("cpu.rs"), cpu::packed)
        .function("dots", include_str!("cpu.rs"), cpu::dots)
}
