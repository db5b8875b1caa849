//! The norms on the CPU.

use kernelyard_simd::vectorized;
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::numbers::{fill_floats, floats, rows_in_a_task, total};

pub(super) fn norm(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, weight, bias) = (floats(call, "x")?, floats(call, "weight")?, floats(call, "bias")?);
    let (cols, eps, is_centred) =
        (call.integer("cols")?, call.float("eps")?, call.integer::<u8>("CENTRED")? == 1);
    let task = rows_in_a_task(call, x.len() / cols, cols)?;
    fill_floats(call, "out", |out| {
        out.par_chunks_mut(cols).zip(x.par_chunks(cols)).with_min_len(task).for_each(|(out, x)| {
            vectorized(
                #[inline(always)]
                || {
                    let mean =
                        if is_centred { total(x, x, |x, _| x.into()) / cols as f64 } else { 0.0 };
                    let variance = total(x, x, |x, _| (f64::from(x) - mean).powi(2)) / cols as f64;
                    let scale = (variance + eps).sqrt().recip();
                    out.iter_mut()
                        .zip(x)
                        .for_each(|(out, &x)| *out = ((f64::from(x) - mean) * scale) as f32);
                    // One that is left out is empty.
                    out.iter_mut().zip(&*weight).for_each(|(out, weight)| *out *= weight);
                    out.iter_mut().zip(&*bias).for_each(|(out, bias)| *out += bias);
                },
            );
        });
    })
}
