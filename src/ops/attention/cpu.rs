//! `causal_attention` on the CPU.

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, exp};
use crate::ops::numbers::{dot, fill_floats, first_floats, floats, total};

/// The operation requires no more of a head.
const MAX_DIM: usize = 256;

/// Rows summed in f32 before the sums move to f64, which keeps a long cache accurate.
const SUM_BLOCK: usize = 1024;

pub(super) fn attend(call: &mut CpuCall<'_>) -> Result<()> {
    let [heads, kv_heads, dim, past, task] =
        ["heads", "kv_heads", "dim", "past", "HEADS"].map(|name| call.integer::<usize>(name));
    let (heads, kv_heads, dim, past, task) = (heads?, kv_heads?, dim?, past?, task?);
    let (stride, tokens) = (2 * kv_heads * dim, call.integer::<usize>("tokens")?);
    let (q, kv) = (floats(call, "q")?, first_floats(call, "kv", (past + tokens) * stride)?);
    fill_floats(call, "out", |out| {
        let queries = out.par_chunks_mut(dim).zip(q.par_chunks(dim)).enumerate().with_min_len(task);
        queries.for_each(|(index, (out, q))| {
            let (rows, first) =
                (past + index / heads + 1, index % heads / (heads / kv_heads) * dim);
            pulp::Arch::new().dispatch(Head { q, cache: &kv[first..rows * stride], stride, out });
        });
    })
}

struct Head<'a> {
    q: &'a [f32],
    /// From this head's first key. Its value is half a stride on.
    cache: &'a [f32],
    stride: usize,
    out: &'a mut [f32],
}

impl WithSimd for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { q, cache, stride, out } = self;
        let (scale, mut weights) =
            ((q.len() as f32).sqrt().recip(), vec![0.0; cache.len().div_ceil(stride)]);
        for (score, row) in weights.iter_mut().zip(cache.chunks(stride)) {
            *score = scale * dot(simd, q, &row[..q.len()]);
        }
        let peak = weights.iter().copied().fold(f32::MIN, f32::max);
        for weight in &mut weights {
            *weight = exp(*weight - peak);
        }
        let share = total(&weights, &weights, |weight, _| weight.into()).recip() as f32;
        let mut sums = [0.0; MAX_DIM];
        for (weights, rows) in weights.chunks(SUM_BLOCK).zip(cache.chunks(SUM_BLOCK * stride)) {
            out.fill(0.0);
            for (weight, row) in weights.iter().zip(rows.chunks(stride)) {
                for (out, value) in out.iter_mut().zip(&row[stride / 2..]) {
                    *out += weight * share * value;
                }
            }
            for (sum, out) in sums.iter_mut().zip(&mut *out) {
                *sum += f64::from(*out);
                *out = *sum as f32;
            }
        }
    }
}
