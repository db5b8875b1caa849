//! `softmax` on the CPU.

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, exp};
use crate::ops::numbers::{fill_floats, floats};

/// Fewer elements than this are not worth a task of their own.
const SCALAR_CHUNK: usize = 8192;

/// Elements summed in f32 before the sum moves to an f64, which keeps a long row accurate.
const SUM_BLOCK: usize = 1024;

pub(super) fn scalar(call: &mut CpuCall<'_>) -> Result<()> {
    each_row(call, SCALAR_CHUNK, |x, out| {
        let peak = x.iter().copied().fold(f32::MIN, f32::max);
        out.iter_mut().zip(x).for_each(|(out, x)| *out = (x - peak).exp());
        let sum = out.iter().copied().map(f64::from).sum::<f64>() as f32;
        out.iter_mut().for_each(|out| *out /= sum);
    })
}

pub(super) fn simd(call: &mut CpuCall<'_>) -> Result<()> {
    let arch = pulp::Arch::new();
    let chunk = match call.integer("CHUNK")? {
        0 => usize::MAX,
        elements => elements,
    };
    each_row(call, chunk, |x, out| arch.dispatch(Row { x, out }))
}

/// Gives each task whole rows, of about `chunk` elements in all.
fn each_row(
    call: &mut CpuCall<'_>,
    chunk: usize,
    row: impl Fn(&[f32], &mut [f32]) + Sync,
) -> Result<()> {
    let (x, cols) = (floats(call, "x")?, call.integer::<usize>("cols")?);
    let chunk = (chunk.min(x.len()) / cols).max(1) * cols;
    fill_floats(call, "out", |out| {
        out.par_chunks_mut(chunk).zip(x.par_chunks(chunk)).for_each(|(out, x)| {
            out.chunks_mut(cols).zip(x.chunks(cols)).for_each(|(out, x)| row(x, out));
        });
    })
}

struct Row<'a> {
    x: &'a [f32],
    out: &'a mut [f32],
}

impl WithSimd for Row<'_> {
    type Output = ();

    /// The compiler vectorises the loops over elements, but may not reorder a reduction.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { x, out } = self;
        let (vectors, rest) = S::as_simd_f32s(x);
        let mut peaks = simd.splat_f32s(f32::MIN);
        for &vector in vectors {
            peaks = simd.max_f32s(peaks, vector);
        }
        let peak = rest.iter().copied().fold(simd.reduce_max_f32s(peaks), f32::max);

        let mut sum = 0.0;
        for (out, x) in out.chunks_mut(SUM_BLOCK).zip(x.chunks(SUM_BLOCK)) {
            for (out, x) in out.iter_mut().zip(x) {
                *out = exp(x - peak);
            }
            let (vectors, rest) = S::as_simd_f32s(out);
            let mut sums = simd.splat_f32s(0.0);
            for &vector in vectors {
                sums = simd.add_f32s(sums, vector);
            }
            sum += f64::from(simd.reduce_sum_f32s(sums) + rest.iter().sum::<f32>());
        }
        let scale = (1.0 / sum) as f32;
        for out in out {
            *out *= scale;
        }
    }
}
