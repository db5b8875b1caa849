//! `matmul_quantized` on the CPU.

use gemm::Parallelism;
use half::{bf16, f16};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::matmul::{Matrix, multiply};
use crate::ops::numbers::{Float, dot, dtype, fill_floats, floats};

/// The bytes that are decoded together. A group of the usual size has a whole number of them.
const BLOCK: usize = 16;

pub(super) fn product(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "scales")? {
        DType::F16 => product_of::<f16>(call),
        DType::BF16 => product_of::<bf16>(call),
        _ => product_of::<f32>(call),
    }
}

fn product_of<T: Float>(call: &mut CpuCall<'_>) -> Result<()> {
    let [m, n, k, band, few] = ["m", "n", "k", "ROWS", "FEW"].map(|name| call.integer(name));
    let [m, n, k, band, few]: [usize; 5] = [m?, n?, k?, band?, few?];
    let weights = Weights {
        bytes: call.input("weights")?,
        scales: call.input::<T>("scales")?,
        zeros: call.input::<T>("zeros")?,
        bits: call.integer("bits")?,
        group: call.integer("group")?,
        k,
    };
    let mut a = floats(call, "a")?;
    if k == 0 {
        return fill_floats(call, "c", |c| c.fill(0.0));
    }
    if weights.is_in_halves() {
        for block in a.to_mut().chunks_exact_mut(2 * BLOCK) {
            let own: [f32; 2 * BLOCK] =
                std::array::from_fn(|at| block[2 * (at % BLOCK) + at / BLOCK]);
            block.copy_from_slice(&own);
        }
    }

    // The transpose of `c`, in which a task's results lie together.
    let mut turned = vec![0.0; n * m];
    turned.par_chunks_mut(band * m).enumerate().for_each(|(index, results)| {
        let (weights, a, first, is_packed) = (&weights, &*a, index * band, m > few);
        pulp::Arch::new().dispatch(Band { weights, a, first, results, is_packed });
    });
    fill_floats(call, "c", |c| {
        c.par_chunks_mut(n).enumerate().for_each(|(row, c)| {
            c.iter_mut().zip(turned[row..].iter().step_by(m)).for_each(|(c, sum)| *c = *sum);
        });
    })
}

struct Weights<'a, T> {
    bytes: &'a [u8],
    scales: &'a [T],
    /// Empty if the job has none.
    zeros: &'a [T],
    bits: usize,
    group: usize,
    k: usize,
}

impl<T: Float> Weights<'_, T> {
    /// Whether each [`BLOCK`] is decoded as its low halves and then its high halves, which needs no
    /// shuffle. The terms of `a` must then be put in that order too.
    fn is_in_halves(&self) -> bool {
        self.bits == 4 && self.group.is_multiple_of(2 * BLOCK)
    }

    /// Fills `out` with a row's weights. `buffers` are for its scales and its zeros.
    #[inline(always)]
    fn decode(&self, row: usize, out: &mut [f32], buffers: &mut [Vec<f32>; 2]) {
        let (&Self { bits, group, k, .. }, [scales, zeros]) = (self, buffers);
        let (bytes, groups) = (&self.bytes[row * k * bits / 8..][..k * bits / 8], k / group);
        let scales = T::widened(&self.scales[row * groups..][..groups], scales);
        let zeros =
            T::widened(self.zeros.get(row * groups..(row + 1) * groups).unwrap_or(&[]), zeros);
        let (middle, is_in_halves) = (f32::from(1u8 << (bits - 1)), self.is_in_halves());
        for (index, (out, &scale)) in out.chunks_exact_mut(group).zip(scales).enumerate() {
            let (zero, first) = (zeros.get(index).copied().unwrap_or(middle), index * group);
            let weight = |q: u8| (f32::from(q) - zero) * scale;
            if is_in_halves {
                let blocks = bytes[first / 2..].as_chunks::<BLOCK>().0;
                for (out, &block) in out.as_chunks_mut::<{ 2 * BLOCK }>().0.iter_mut().zip(blocks) {
                    for at in 0..BLOCK {
                        out[at] = weight(block[at] & 15);
                        out[BLOCK + at] = weight(block[at] >> 4);
                    }
                }
            } else if bits == 8 && group.is_multiple_of(BLOCK) {
                let blocks = bytes[first..].as_chunks::<BLOCK>().0;
                for (out, &block) in out.as_chunks_mut::<BLOCK>().0.iter_mut().zip(blocks) {
                    for at in 0..BLOCK {
                        out[at] = weight(block[at]);
                    }
                }
            } else {
                for (out, bit) in out.iter_mut().zip((first * bits..).step_by(bits)) {
                    *out = weight((bytes[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - bits)));
                }
            }
        }
    }
}

/// One task: the products of some rows of the weights, from `first` on, with every row of `a`.
struct Band<'a, T> {
    weights: &'a Weights<'a, T>,
    a: &'a [f32],
    first: usize,
    results: &'a mut [f32],
    is_packed: bool,
}

impl<T: Float> WithSimd for Band<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { weights, a, first, results, is_packed } = self;
        let (k, mut buffers) = (weights.k, [Vec::new(), Vec::new()]);
        let (m, rows) = (a.len() / k, results.len() / (a.len() / k));
        let mut decoded = vec![0.0; if is_packed { rows * k } else { k }];
        if is_packed {
            for (row, out) in (first..).zip(decoded.chunks_mut(k)) {
                weights.decode(row, out, &mut buffers);
            }
            let (left, right) = (Matrix::new(&decoded, rows, k, false), Matrix::new(a, k, m, true));
            return multiply(left, right, 0, results, Parallelism::None);
        }
        for (row, results) in (first..).zip(results.chunks_mut(m)) {
            weights.decode(row, &mut decoded, &mut buffers);
            for (result, a) in results.iter_mut().zip(a.chunks(k)) {
                *result = dot(simd, &decoded, a);
            }
        }
    }
}
