//! `add`, and its CPU kernel.

use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, KernelFile};

pub(super) fn file() -> KernelFile {
    KernelFile::from_text("add/kernels.toml", include_str!("kernels.toml"))
        .source("plain.wgsl", include_str!("plain.wgsl"))
        .source("strided.wgsl", include_str!("strided.wgsl"))
        .function("simd", include_str!("mod.rs"), simd)
}

fn simd(call: &mut CpuCall<'_>) -> Result<()> {
    let (a, b, out) =
        (call.input::<f32>("a")?, call.input::<f32>("b")?, call.output::<f32>("out")?);
    let chunk = match call.integer("CHUNK")? {
        0 => out.len(),
        elements => elements,
    };
    let arch = pulp::Arch::new();
    out.par_chunks_mut(chunk).zip(a.par_chunks(chunk)).zip(b.par_chunks(chunk)).for_each(
        |((out, a), b)| {
            arch.dispatch(
                #[inline(always)]
                || out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b),
            );
        },
    );
    Ok(())
}
