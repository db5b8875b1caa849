//! `softmax` and `log_softmax` on the CPU.

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::exponentials::{exponentiate, peak};
use crate::ops::numbers::{fill_floats, floats};

/// Fewer elements than this are not worth a task of their own.
const SCALAR_CHUNK: usize = 8192;

pub(super) fn scalar(call: &mut CpuCall<'_>) -> Result<()> {
    each_row(call, SCALAR_CHUNK, |x, out| {
        let peak = x.iter().copied().fold(f32::MIN, f32::max);
        out.iter_mut().zip(x).for_each(|(out, x)| *out = (x - peak).exp());
        let sum = out.iter().copied().map(f64::from).sum::<f64>() as f32;
        out.iter_mut().for_each(|out| *out /= sum);
    })
}

pub(super) fn simd(call: &mut CpuCall<'_>) -> Result<()> {
    let (arch, is_log) = (pulp::Arch::new(), call.integer::<u8>("LOG")? == 1);
    let chunk = match call.integer("CHUNK")? {
        0 => usize::MAX,
        elements => elements,
    };
    each_row(call, chunk, |x, out| arch.dispatch(Row { x, out, is_log }))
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
    is_log: bool,
}

impl WithSimd for Row<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { x, out, is_log } = self;
        let peak = peak(simd, x);
        out.copy_from_slice(x);
        let sum = exponentiate(simd, out, peak);
        if is_log {
            let log = sum.ln() as f32;
            for (out, x) in out.iter_mut().zip(x) {
                *out = x - peak - log;
            }
        } else {
            let scale = (1.0 / sum) as f32;
            for out in out {
                *out *= scale;
            }
        }
    }
}
