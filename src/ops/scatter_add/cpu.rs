//! `scatter_add` and `index_add` on the CPU. Terms are added up in order, in f64 if they are floats.

use bytemuck::Pod;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::numbers::{dtype, rows_in_a_task};

/// The row of `table` that each row of `x` goes to, and the length of those rows.
type Targets = (Vec<usize>, usize);

pub(super) fn index_add(call: &mut CpuCall<'_>) -> Result<()> {
    let targets = (indices(call)?, call.integer("cols")?);
    add(call, targets)
}

/// Each element counts as a row.
pub(super) fn scatter_add(call: &mut CpuCall<'_>) -> Result<()> {
    let (n, cols): (usize, usize) = (call.integer("n")?, call.integer("cols")?);
    let targets = indices(call)?.into_iter().enumerate().map(|(at, col)| at / n * cols + col);
    add(call, (targets.collect(), 1))
}

fn add(call: &mut CpuCall<'_>, to: Targets) -> Result<()> {
    match dtype(call, "x")? {
        DType::F16 => add_rows(call, to, |sum: f64, x: f16| sum + x.to_f64(), f16::from_f64),
        DType::BF16 => add_rows(call, to, |sum: f64, x: bf16| sum + x.to_f64(), bf16::from_f64),
        DType::I32 => add_rows(call, to, i32::wrapping_add, |sum| sum),
        DType::U32 => add_rows(call, to, u32::wrapping_add, |sum| sum),
        _ => add_rows(call, to, |sum: f64, x: f32| sum + f64::from(x), |sum| sum as f32),
    }
}

/// The runtime has checked that they are in range.
fn indices(call: &CpuCall<'_>) -> Result<Vec<usize>> {
    fn read<I: Pod + Into<i64>>(call: &CpuCall<'_>) -> Result<Vec<usize>> {
        Ok(call.input::<I>("indices")?.iter().map(|&index| index.into() as usize).collect())
    }
    match dtype(call, "indices")? {
        DType::I32 => read::<i32>(call),
        DType::I64 => read::<i64>(call),
        _ => read::<u32>(call),
    }
}

fn add_rows<T: Pod + Send + Sync, Sum: Copy + Default>(
    call: &mut CpuCall<'_>,
    (targets, cols): Targets,
    add: impl Fn(Sum, T) -> Sum + Sync,
    round: impl Fn(Sum) -> T + Sync,
) -> Result<()> {
    let (x, mut indices) = (call.input::<T>("x")?, Vec::from_iter(targets.into_iter().zip(0..)));
    indices.par_sort_unstable();
    let (mut rows, mut next_row) = (call.output::<T>("table")?.chunks_mut(cols), 0);
    let groups = Vec::from_iter(indices.chunk_by(|a, b| a.0 == b.0).map_while(|group| {
        let skipped = group[0].0 - std::mem::replace(&mut next_row, group[0].0 + 1);
        Some((rows.nth(skipped)?, group))
    }));
    let task = rows_in_a_task(call, groups.len(), x.len() / groups.len().max(1))?;
    groups.into_par_iter().with_min_len(task).for_each_init(Vec::new, |sums, (row, group)| {
        sums.clear();
        sums.extend(row.iter().map(|&old| add(Sum::default(), old)));
        for &(_, at) in group {
            sums.iter_mut().zip(&x[at * cols..]).for_each(|(sum, &x)| *sum = add(*sum, x));
        }
        row.iter_mut().zip(&*sums).for_each(|(new, &sum)| *new = round(sum));
    });
    Ok(())
}
