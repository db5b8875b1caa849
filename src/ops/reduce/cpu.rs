//! The reductions on the CPU. Sums are in f64, and their pieces are added in order.

use std::cmp::Reverse;

use bytemuck::Pod;
use half::{bf16, f16};
use kernelyard_simd::vectorized;
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType, Element};
use crate::ops::numbers::{dtype, for_type, rows_in_a_task, total};

/// The most elements in a piece of a row. So many 32-bit integers add up exactly in an f64.
const PIECE: usize = 1 << 16;

trait Number: Pod + Send + Sync + Into<f64> {
    /// A sum of sums, which for integers wraps.
    fn sum(pieces: impl Iterator<Item = f64>, divisor: f64) -> Self;
}

macro_rules! numbers {
    ($($number:ty: |$pieces:ident, $divisor:pat_param| $sum:expr;)*) => {$(
        impl Number for $number {
            fn sum($pieces: impl Iterator<Item = f64>, $divisor: f64) -> Self {
                $sum
            }
        }
    )*};
}
numbers! {
    f32: |pieces, divisor| (pieces.fold(0.0, |sum, piece| sum + piece) / divisor) as f32;
    f16: |pieces, divisor| f16::from_f32(f32::sum(pieces, divisor));
    bf16: |pieces, divisor| bf16::from_f32(f32::sum(pieces, divisor));
    i32: |pieces, _| pieces.fold(0, |sum, piece| sum.wrapping_add(piece as i64 as i32));
    u32: |pieces, divisor| i32::sum(pieces, divisor) as u32;
}

pub(super) fn reduce(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "x")? {
        DType::I64 => reduce_exactly(call, i64::wrapping_add),
        DType::Bool => reduce_exactly(call, |a: bool, b| a | b),
        _ => for_type!(reduce_as(call)),
    }
}

/// `sum`, `max` and `argmax`, for the types that do not go through an f64.
fn reduce_exactly<T: Element + Ord + Default + Send + Sync>(
    call: &mut CpuCall<'_>,
    add: impl Fn(T, T) -> T + Copy + Send + Sync,
) -> Result<()> {
    let (kind, [lines, length]) =
        (call.value("KIND")?.to_string(), [call.integer("LINES")?, call.integer("LENGTH")?]);
    let (x, task) = (call.input::<T>("x")?, rows_in_a_task(call, lines, length)?);
    let piece = rows_in_a_task(call, usize::MAX, 1)?;
    let row = |index: usize| x[index * length..][..length].par_iter().copied().with_min_len(piece);
    if kind == "argmax" {
        let out = call.output::<u32>("out")?.par_iter_mut().enumerate().with_min_len(task);
        out.for_each(|(index, out)| {
            let first = row(index).enumerate().min_by_key(|&(at, value)| (Reverse(value), at));
            *out = first.map_or(0, |(at, _)| at as u32);
        });
        return Ok(());
    }
    let out = call.output::<T>("out")?.par_iter_mut().enumerate().with_min_len(task);
    out.for_each(|(index, out)| {
        let result = if kind == "sum" { row(index).reduce_with(add) } else { row(index).max() };
        *out = result.unwrap_or_default();
    });
    Ok(())
}

fn reduce_as<T: Number>(call: &mut CpuCall<'_>) -> Result<()> {
    let (kind, [lines, length]) =
        (call.value("KIND")?.to_string(), [call.integer("LINES")?, call.integer("LENGTH")?]);
    let x = call.input::<T>("x")?;
    let y =
        if matches!(&*kind, "dot" | "correlation" | "mse" | "mae") { call.input("y")? } else { x };
    let (task, pieces) =
        (rows_in_a_task(call, lines, length)?, rows_in_a_task(call, usize::MAX, PIECE)?);
    let row = |index: usize| Row {
        x: &x[index * length..][..length],
        y: &y[index * length..][..length],
        pieces,
    };

    if kind == "argmax" {
        let out = call.output::<u32>("out")?.par_iter_mut().enumerate().with_min_len(task);
        out.for_each(|(index, out)| *out = row(index).argmax() as u32);
        return Ok(());
    }
    let count = length as f64;
    call.output::<T>("out")?.par_iter_mut().enumerate().with_min_len(task).for_each(
        |(index, out)| {
            let row = row(index);
            *out = match &*kind {
                "sum" => T::sum(row.totals(|x, _| x), 1.0),
                "mean" => T::sum(row.totals(|x, _| x), count),
                "dot" => T::sum(row.totals(|x, y| x * y), 1.0),
                "mse" => T::sum(row.totals(|x, y| (x - y) * (x - y)), count),
                "mae" => T::sum(row.totals(|x, y| (x - y).abs()), count),
                "max" => row.x[row.argmax()],
                _ => {
                    let a = row.totals(|x, _| x).sum::<f64>() / count;
                    let b = row.totals(|_, y| y).sum::<f64>() / count;
                    let xx: f64 = row.totals(|x, _| (x - a) * (x - a)).sum();
                    let yy: f64 = row.totals(|_, y| (y - b) * (y - b)).sum();
                    T::sum(row.totals(|x, y| (x - a) * (y - b)), (xx * yy).sqrt())
                }
            };
        },
    );
    Ok(())
}

struct Row<'a, T> {
    x: &'a [T],
    y: &'a [T],
    /// The fewest in one thread's task.
    pieces: usize,
}

impl<T: Number> Row<'_, T> {
    fn each_piece<R: Send>(
        &self,
        work: impl Fn(usize, &[T], &[T]) -> R + Sync,
    ) -> impl Iterator<Item = R> {
        let run = |(index, (x, y))| {
            vectorized(
                #[inline(always)]
                || work(index * PIECE, x, y),
            )
        };
        let pieces = self.x.par_chunks(PIECE).zip(self.y.par_chunks(PIECE)).enumerate();
        let (short, long) = match self.x.len() <= PIECE {
            true => (Some(run((0, (self.x, self.y)))), Vec::new()),
            false => (None, pieces.with_min_len(self.pieces).map(run).collect()),
        };
        short.into_iter().chain(long)
    }

    fn totals(&self, term: impl Fn(f64, f64) -> f64 + Sync) -> impl Iterator<Item = f64> {
        self.each_piece(
            #[inline(always)]
            move |_, x, y| total(x, y, |x, y| term(x.into(), y.into())),
        )
    }

    /// The first of the largest, where NaN is larger than any number.
    fn argmax(&self) -> usize {
        let key = |value: T| {
            let value: f64 = value.into();
            let size = value.abs().to_bits() as i64;
            if value.is_nan() {
                i64::MAX
            } else if value < 0.0 {
                -size
            } else {
                size
            }
        };
        let peaks = self.each_piece(
            #[inline(always)]
            |start, x, _| {
                let peak = x.iter().map(|&value| key(value)).max();
                (
                    peak,
                    Reverse(
                        start + x.iter().take_while(|&&value| Some(key(value)) != peak).count(),
                    ),
                )
            },
        );
        peaks.max().map_or(0, |(_, Reverse(index))| index)
    }
}
