//! The matrix products' CPU kernels.

use std::borrow::Cow;

use gemm::Parallelism;
use half::{bf16, f16};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType, exp};
use crate::ops::numbers::{Float, dtype, fill_floats, floats, rows_in_a_task};

/// A matrix in a slice, with the distance between its rows and between its columns.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Matrix<'a, T = f32> {
    values: &'a [T],
    rows: usize,
    cols: usize,
    row: usize,
    col: usize,
}

impl<'a, T: Copy> Matrix<'a, T> {
    pub fn new(values: &'a [T], rows: usize, cols: usize, transposed: bool) -> Self {
        assert_eq!(values.len(), rows * cols);
        let (row, col) = if transposed { (1, rows) } else { (cols, 1) };
        Self { values, rows, cols, row, col }
    }

    /// Rows that start `stride` elements apart.
    pub fn with_stride(values: &'a [T], rows: usize, cols: usize, stride: usize) -> Self {
        let len = if rows == 0 { 0 } else { (rows - 1) * stride + cols };
        Self { values: &values[..len], rows, cols, row: stride, col: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows, row: self.col, col: self.row, ..self }
    }

    /// Its elements, row after row.
    fn by_rows(self) -> Cow<'a, [T]> {
        if (self.col == 1 || self.cols == 1) && (self.row == self.cols || self.rows == 1) {
            return self.values.into();
        }
        let row = |row| (0..self.cols).map(move |col| self.values[row * self.row + col * self.col]);
        (0..self.rows).flat_map(row).collect()
    }
}

/// Fills `c` with the rows of a × b from `first` on, by the `gemm` crate's packed, blocked product.
pub(in crate::ops) fn multiply(
    a: Matrix<'_>,
    b: Matrix<'_>,
    first: usize,
    c: &mut [f32],
    threads: Parallelism,
) {
    let (m, n, k) = (c.len() / b.cols, b.cols, a.cols);
    assert!(first + m <= a.rows && k == b.rows);
    if k == 0 {
        return c.fill(0.0);
    }
    // SAFETY: `c` is borrowed here alone and holds `m` whole rows of `n`. Their constructors checked
    // that `a` and `b` hold all their elements, and the assertion that these rows are among `a`'s.
    unsafe {
        #[rustfmt::skip]
        gemm::gemm(
            m, n, k,
            c.as_mut_ptr(), 1, n as isize, false,
            a.values[first * a.row..].as_ptr(), a.col as isize, a.row as isize,
            b.values.as_ptr(), b.col as isize, b.row as isize,
            0.0, 1.0, false, false, false, threads,
        );
    }
}

pub(super) fn packed(call: &mut CpuCall<'_>) -> Result<()> {
    let threads = if flag(call, "NESTED")? { Parallelism::Rayon(0) } else { Parallelism::None };
    let bands = call.integer("BANDS")?;
    let (a, b) = (floats(call, "a")?, floats(call, "b")?);
    each_product(call, &a, &b, |a, b, c| {
        let rows = a.rows.div_ceil(bands);
        let bands = c.par_chunks_mut(rows * b.cols).enumerate();
        bands.for_each(|(band, c)| multiply(a, b, band * rows, c, threads));
    })
}

/// A dot product for each element. With few columns or few rows, packing would cost more than it saves.
pub(super) fn dots(call: &mut CpuCall<'_>) -> Result<()> {
    let [m, n, _] = sizes(call)?;
    match dtype(call, if m >= n { "a" } else { "b" })? {
        DType::F16 => dots_of::<f16>(call),
        DType::BF16 => dots_of::<bf16>(call),
        _ => dots_of::<f32>(call),
    }
}

/// `T` is the type of the longer operand, which is read as it is stored.
fn dots_of<T: Float>(call: &mut CpuCall<'_>) -> Result<()> {
    let ([m, n, _], task) = (sizes(call)?, call.integer("ROWS")?);
    let tall = |a: Matrix<'_, T>, b: Matrix<'_>, c: &mut [f32]| {
        let (rows, columns, n, k) = (a.by_rows(), b.transposed().by_rows(), b.cols, a.cols);
        let task = if task == 0 { a.rows } else { task };
        c.par_chunks_mut(task * n).zip(rows.par_chunks(task * k)).for_each(|(c, rows)| {
            pulp::Arch::new().dispatch(Dots { rows, columns: &columns, c, k });
        });
    };
    if m >= n {
        let (a, b) = (call.input("a")?, floats(call, "b")?);
        return each_product(call, a, &b, tall);
    }
    let (a, b) = (floats(call, "a")?, call.input::<T>("b")?);
    each_product(call, &a, b, |a, b, c| {
        let mut turned = vec![0.0; c.len()];
        tall(b.transposed(), a.transposed(), &mut turned);
        c.copy_from_slice(&Matrix::new(&turned, a.rows, b.cols, true).by_rows());
    })
}

pub(super) fn bytes(call: &mut CpuCall<'_>) -> Result<()> {
    let [m, n, k] = sizes(call)?;
    let rows = Matrix::new(call.input::<i8>("a")?, m, k, flag(call, "a_t")?).by_rows();
    let columns = Matrix::new(call.input::<i8>("b")?, n, k, !flag(call, "b_t")?).by_rows();
    let task = rows_in_a_task(call, m, n * k)?;
    call.output::<i32>("c")?.par_chunks_mut(n).enumerate().with_min_len(task).for_each(
        |(row, c)| {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    for (col, c) in c.iter_mut().enumerate() {
                        let terms = rows[row * k..][..k].iter().zip(&columns[col * k..][..k]);
                        *c = terms
                            .fold(0, |sum, (&a, &b)| sum.wrapping_add(i32::from(a) * i32::from(b)));
                    }
                },
            );
        },
    );
    Ok(())
}

/// Has each product of the batch computed, and adds the bias, the activation and the residual.
fn each_product<A: Float, B: Float>(
    call: &mut CpuCall<'_>,
    a: &[A],
    b: &[B],
    product: impl Fn(Matrix<'_, A>, Matrix<'_, B>, &mut [f32]) + Sync,
) -> Result<()> {
    /// Fewer elements than this are not worth a task of their own.
    const CHUNK: usize = 1 << 15;

    let [m, n, k] = sizes(call)?;
    let (bias, residual) = (floats(call, "bias")?, floats(call, "residual")?);
    let (a_t, b_t, relu, gelu) =
        (flag(call, "a_t")?, flag(call, "b_t")?, flag(call, "relu")?, flag(call, "gelu")?);
    fill_floats(call, "c", |c| {
        c.par_chunks_mut(m * n).enumerate().for_each(|(item, c)| {
            let a = Matrix::new(&a[item * m * k..][..m * k], m, k, a_t);
            product(a, Matrix::new(&b[item * k * n..][..k * n], k, n, b_t), c);
        });
        if bias.is_empty() && residual.is_empty() && !relu && !gelu {
            return;
        }
        c.par_chunks_mut(n).enumerate().with_min_len(CHUNK.div_ceil(n)).for_each(|(row, c)| {
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    c.iter_mut().zip(&*bias).for_each(|(c, bias)| *c += bias);
                    if relu {
                        c.iter_mut().for_each(|c| *c = if *c < 0.0 { 0.0 } else { *c });
                    } else if gelu {
                        c.iter_mut().for_each(|c| {
                            *c /= 1.0 + exp(-1.595_769 * *c * (1.0 + 0.044715 * *c * *c))
                        });
                    }
                    let residual = residual.get(row * n..).unwrap_or_default();
                    c.iter_mut().zip(residual).for_each(|(c, residual)| *c += residual);
                },
            );
        });
    })
}

fn sizes(call: &CpuCall<'_>) -> Result<[usize; 3]> {
    Ok([call.integer("m")?, call.integer("n")?, call.integer("k")?])
}

fn flag(call: &CpuCall<'_>, name: &str) -> Result<bool> {
    Ok(call.integer::<u8>(name)? == 1)
}

struct Dots<'a, T> {
    rows: &'a [T],
    columns: &'a [f32],
    c: &'a mut [f32],
    k: usize,
}

impl<T: Float> WithSimd for Dots<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { rows, columns, c, k } = self;
        for (c, row) in c.chunks_mut(columns.len() / k).zip(rows.chunks(k)) {
            for (c, column) in c.iter_mut().zip(columns.chunks(k)) {
                *c = T::dot(simd, row, column);
            }
        }
    }
}
