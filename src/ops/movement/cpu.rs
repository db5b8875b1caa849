//! `transpose` and `gather` on the CPU.

use bytemuck::Pod;
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::numbers::{for_type, rows_in_a_task};

pub(super) fn transpose(call: &mut CpuCall<'_>) -> Result<()> {
    for_type!(turn(call))
}

pub(super) fn gather(call: &mut CpuCall<'_>) -> Result<()> {
    for_type!(pick(call))
}

/// A task reads a narrow band of columns, so that each line that it writes stays in cache.
fn turn<T: Pod + Send + Sync>(call: &mut CpuCall<'_>) -> Result<()> {
    let [rows, cols, band]: [usize; 3] =
        [call.integer("rows")?, call.integer("cols")?, call.integer("BAND")?];
    let x = call.input::<T>("x")?;
    call.output::<T>("out")?.par_chunks_mut(band * rows).enumerate().for_each(|(index, out)| {
        for (row, x) in x.chunks_exact(cols).enumerate() {
            out[row..]
                .iter_mut()
                .step_by(rows)
                .zip(&x[index * band..])
                .for_each(|(out, x)| *out = *x);
        }
    });
    Ok(())
}

fn pick<T: Pod + Send + Sync>(call: &mut CpuCall<'_>) -> Result<()> {
    let (table, indices) = (call.input::<T>("table")?, call.input::<u32>("indices")?);
    let cols = call.integer("cols")?;
    let task = rows_in_a_task(call, indices.len(), cols)?;
    let rows = call.output::<T>("out")?.par_chunks_mut(cols).zip(indices).with_min_len(task);
    rows.for_each(|(out, &index)| match table.chunks_exact(cols).nth(index as usize) {
        Some(row) => out.copy_from_slice(row),
        None => out.fill(T::zeroed()),
    });
    Ok(())
}
