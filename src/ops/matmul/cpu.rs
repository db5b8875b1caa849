//! `matmul`'s CPU kernels.

use gemm::Parallelism;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;

/// A matrix in a slice, with the distance between its rows and between its columns.
#[derive(Clone, Copy)]
struct Strided<'a> {
    values: &'a [f32],
    row: usize,
    col: usize,
}

impl<'a> Strided<'a> {
    fn new(values: &'a [f32], rows: usize, cols: usize, transposed: bool) -> Self {
        assert_eq!(values.len(), rows * cols);
        let (row, col) = if transposed { (1, rows) } else { (cols, 1) };
        Self { values, row, col }
    }
}

/// The `gemm` crate's packed, cache-blocked product, on bands of rows.
pub(super) fn packed(call: &mut CpuCall<'_>) -> Result<()> {
    let (m, n, k): (usize, usize, usize) =
        (call.integer("m")?, call.integer("n")?, call.integer("k")?);
    let a = Strided::new(call.input("a")?, m, k, call.integer::<u8>("a_t")? == 1);
    let b = Strided::new(call.input("b")?, k, n, call.integer::<u8>("b_t")? == 1);
    let c = call.output::<f32>("c")?;
    if k == 0 {
        c.fill(0.0);
        return Ok(());
    }
    let threads =
        if call.integer::<u8>("NESTED")? == 1 { Parallelism::Rayon(0) } else { Parallelism::None };
    let rows = m.div_ceil(call.integer("BANDS")?);

    assert_eq!(c.len(), m * n);
    c.par_chunks_mut(rows * n).enumerate().for_each(|(band, c)| {
        let first = &a.values[band * rows * a.row..];
        // SAFETY: this band of `c` is borrowed here alone and holds `c.len() / n` whole rows of `n`.
        // `Strided::new` checked that `a` and `b` hold m × k and k × n values, so with their
        // strides every row of the band, term and column lies inside them.
        unsafe {
            #[rustfmt::skip]
            gemm::gemm(
                c.len() / n, n, k,
                c.as_mut_ptr(), 1, n as isize, false,
                first.as_ptr(), a.col as isize, a.row as isize,
                b.values.as_ptr(), b.col as isize, b.row as isize,
                0.0, 1.0, false, false, false, threads,
            );
        }
    });
    Ok(())
}

/// A dot product for each element. With few columns, packing `a` would cost more than it saves.
pub(super) fn dots(call: &mut CpuCall<'_>) -> Result<()> {
    let (m, n, k): (usize, usize, usize) =
        (call.integer("m")?, call.integer("n")?, call.integer("k")?);
    let (a, b, c) = (call.input::<f32>("a")?, call.input::<f32>("b")?, call.output::<f32>("c")?);
    let turned: Vec<f32>;
    let columns = if n == 1 || call.integer::<u8>("b_t")? == 1 {
        b
    } else {
        turned = (0..n).flat_map(|col| b.iter().skip(col).step_by(n).copied()).collect();
        &turned
    };
    let rows = match call.integer("ROWS")? {
        0 => m,
        rows => rows,
    };
    let arch = pulp::Arch::new();
    c.par_chunks_mut(rows * n).enumerate().for_each(|(band, c)| {
        arch.dispatch(Dots { rows: &a[band * rows * k..], columns, c, n, k });
    });
    Ok(())
}

struct Dots<'a> {
    rows: &'a [f32],
    columns: &'a [f32],
    c: &'a mut [f32],
    n: usize,
    k: usize,
}

impl WithSimd for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { rows, columns, c, n, k } = self;
        for (row, c) in c.chunks_mut(n).enumerate() {
            for (col, c) in c.iter_mut().enumerate() {
                *c = dot(simd, &rows[row * k..][..k], &columns[col * k..][..k]);
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    /// Sums kept apart, so that one multiply-add need not wait for the last.
    const SUMS: usize = 4;

    let ((a, a_rest), (b, b_rest)) = (S::as_simd_f32s(a), S::as_simd_f32s(b));
    let ((a, a_few), (b, b_few)) = (a.as_chunks::<SUMS>(), b.as_chunks::<SUMS>());
    let mut sums = [simd.splat_f32s(0.0); SUMS];
    for (a, b) in a.iter().zip(b) {
        for i in 0..SUMS {
            sums[i] = simd.mul_add_e_f32s(a[i], b[i], sums[i]);
        }
    }
    let mut sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    for (&a, &b) in a_few.iter().zip(b_few) {
        sum = simd.mul_add_e_f32s(a, b, sum);
    }
    simd.reduce_sum_f32s(sum) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}
