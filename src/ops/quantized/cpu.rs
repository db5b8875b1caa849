//! `matmul_quantized` on the CPU.

use gemm::Parallelism;
use half::{bf16, f16};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::matmul::{Matrix, multiply};
use crate::ops::numbers::{Float, LANES, add_products, dot, dtype, fill_floats, floats};

/// The bytes in a block of 4-bit weights.
const HALF: usize = LANES / 2;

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
    if weights.is_in_blocks() && weights.bits == 4 {
        // Its terms must be in the order that the weights are decoded in.
        for block in a.to_mut().as_chunks_mut::<LANES>().0 {
            *block = std::array::from_fn(|lane| block[2 * (lane % HALF) + lane / HALF]);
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
    /// Whether its rows are decoded in vectors, [`LANES`] weights at a time.
    fn is_in_blocks(&self) -> bool {
        self.group.is_multiple_of(LANES)
    }

    /// The zero and the scale of a group. The groups of all rows are counted together.
    #[inline(always)]
    fn zero_and_scale(&self, group: usize) -> (f32, f32) {
        let middle = f32::from(1u8 << (self.bits - 1));
        (self.zeros.get(group).map_or(middle, |zero| zero.widened()), self.scales[group].widened())
    }

    /// Calls `take` with the index and the weights of each block of a row. At 4 bits the even
    /// columns come first, which needs no shuffle.
    #[inline(always)]
    fn for_each_block(&self, row: usize, mut take: impl FnMut(usize, &[f32; LANES])) {
        let (groups, blocks) = (self.k / self.group, self.group / LANES);
        let bytes = &self.bytes[row * self.k * self.bits / 8..];
        for group in 0..groups {
            let ((zero, scale), mut weights) =
                (self.zero_and_scale(row * groups + group), [0.0; LANES]);
            for index in group * blocks..(group + 1) * blocks {
                if self.bits == 4 {
                    for (lane, &byte) in bytes.as_chunks::<HALF>().0[index].iter().enumerate() {
                        weights[lane] = ((i32::from(byte) & 15) as f32 - zero) * scale;
                        weights[HALF + lane] = ((i32::from(byte) >> 4) as f32 - zero) * scale;
                    }
                } else {
                    for (lane, &byte) in bytes.as_chunks::<LANES>().0[index].iter().enumerate() {
                        weights[lane] = (f32::from(byte) - zero) * scale;
                    }
                }
                take(index, &weights);
            }
        }
    }

    /// Fills `out` with a row's weights.
    #[inline(always)]
    fn decode(&self, row: usize, out: &mut [f32]) {
        if self.is_in_blocks() {
            let out = out.as_chunks_mut().0;
            return self.for_each_block(
                row,
                #[inline(always)]
                |index, weights| out[index] = *weights,
            );
        }
        let Self { bytes, bits, group, k, .. } = *self;
        for (index, out) in (row * k / group..).zip(out.chunks_mut(group)) {
            let (zero, scale) = self.zero_and_scale(index);
            for (out, bit) in out.iter_mut().zip((index * group * bits..).step_by(bits)) {
                let q = (bytes[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - bits));
                *out = (f32::from(q) - zero) * scale;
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
        let (k, m) = (weights.k, a.len() / weights.k);
        if is_packed {
            let mut decoded = vec![0.0; results.len() / m * k];
            for (row, out) in (first..).zip(decoded.chunks_mut(k)) {
                weights.decode(row, out);
            }
            let left = Matrix::new(&decoded, results.len() / m, k, false);
            multiply(left, Matrix::new(a, k, m, true), 0, results, Parallelism::None);
        } else if m == 1 && weights.is_in_blocks() {
            // Each weight is used once, so it never leaves the registers.
            let a = a.as_chunks().0;
            for (row, result) in (first..).zip(results) {
                let mut sums = [0.0; LANES];
                weights.for_each_block(
                    row,
                    #[inline(always)]
                    |index, block| add_products(&mut sums, block, &a[index]),
                );
                *result = sums.iter().sum();
            }
        } else {
            let mut decoded = vec![0.0; k];
            for (row, results) in (first..).zip(results.chunks_mut(m)) {
                weights.decode(row, &mut decoded);
                for (result, a) in results.iter_mut().zip(a.chunks(k)) {
                    *result = dot(simd, &decoded, a);
                }
            }
        }
    }
}
