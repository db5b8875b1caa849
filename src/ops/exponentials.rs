//! The heart of a softmax, which the CPU kernels of softmax and attention share.

use pulp::Simd;

use crate::kernel::exp;

/// Elements summed in f32 before the sum moves to an f64, which keeps a long row accurate.
const SUM_BLOCK: usize = 1024;

/// The largest element. It is never -inf, so that a masked element less it is not NaN.
#[inline(always)]
pub(super) fn peak<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let (vectors, rest) = S::as_simd_f32s(x);
    let mut peaks = simd.splat_f32s(f32::MIN);
    for &vector in vectors {
        peaks = simd.max_f32s(peaks, vector);
    }
    rest.iter().copied().fold(simd.reduce_max_f32s(peaks), f32::max)
}

/// Replaces each element with `exp(x - peak)`, and returns their sum.
#[inline(always)]
pub(super) fn exponentiate<S: Simd>(simd: S, x: &mut [f32], peak: f32) -> f64 {
    let mut sum = 0.0;
    for block in x.chunks_mut(SUM_BLOCK) {
        // The compiler vectorises this loop, but may not reorder a reduction.
        for x in &mut *block {
            *x = exp(*x - peak);
        }
        let (vectors, rest) = S::as_simd_f32s(block);
        let mut sums = simd.splat_f32s(0.0);
        for &vector in vectors {
            sums = simd.add_f32s(sums, vector);
        }
        sum += f64::from(simd.reduce_sum_f32s(sums) + rest.iter().sum::<f32>());
    }
    sum
}
