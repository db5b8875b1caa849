//! `scatter_add` on the CPU. The terms of each row are added up in order, in f64 if they are floats.

use bytemuck::Pod;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::numbers::{dtype, rows_in_a_task};

pub(super) fn scatter_add(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "x")? {
        DType::F16 => add_rows(call, |sum: f64, x: f16| sum + x.to_f64(), f16::from_f64),
        DType::BF16 => add_rows(call, |sum: f64, x: bf16| sum + x.to_f64(), bf16::from_f64),
        DType::I32 => add_rows(call, i32::wrapping_add, |sum| sum),
        DType::U32 => add_rows(call, u32::wrapping_add, |sum| sum),
        _ => add_rows(call, |sum: f64, x: f32| sum + f64::from(x), |sum| sum as f32),
    }
}

/// Each index with its position, in order of the index.
fn sorted_indices(call: &CpuCall<'_>) -> Result<Vec<(usize, usize)>> {
    fn read<I: Pod + TryInto<usize>>(call: &CpuCall<'_>) -> Result<Vec<(usize, usize)>> {
        let indices = call.input::<I>("indices")?.iter().zip(0..);
        Ok(indices.filter_map(|(&index, at)| Some((index.try_into().ok()?, at))).collect())
    }
    let mut indices = match dtype(call, "indices")? {
        DType::I32 => read::<i32>(call)?,
        DType::I64 => read::<i64>(call)?,
        _ => read::<u32>(call)?,
    };
    indices.par_sort_unstable();
    Ok(indices)
}

fn add_rows<T: Pod + Send + Sync, Sum: Copy + Default>(
    call: &mut CpuCall<'_>,
    add: impl Fn(Sum, T) -> Sum + Sync,
    round: impl Fn(Sum) -> T + Sync,
) -> Result<()> {
    let (x, cols, indices) = (call.input::<T>("x")?, call.integer("cols")?, sorted_indices(call)?);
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
