//! `transpose` and `gather` on the CPU.

use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType, Element};
use crate::ops::numbers::{dtype, for_type, rows_in_a_task};

pub(super) fn transpose(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "out")? {
        DType::I64 => turn::<i64>(call),
        DType::Bool => turn::<bool>(call),
        _ => for_type!(turn(call)),
    }
}

pub(super) fn gather(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "out")? {
        DType::I64 => pick::<i64>(call),
        DType::Bool => pick::<bool>(call),
        _ => for_type!(pick(call)),
    }
}

/// A task reads a narrow band of columns, so that each line that it writes stays in cache.
fn turn<T: Element + Send + Sync>(call: &mut CpuCall<'_>) -> Result<()> {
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

fn pick<T: Element + Send + Sync>(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "indices")? {
        DType::I64 => pick_by::<T, i64>(call),
        DType::I32 => pick_by::<T, i32>(call),
        _ => pick_by::<T, u32>(call),
    }
}

/// The device has checked that every index is that of a row.
fn pick_by<T: Element + Send + Sync, I: Element + Sync + Into<i64>>(
    call: &mut CpuCall<'_>,
) -> Result<()> {
    let (table, indices) = (call.input::<T>("table")?, call.input::<I>("indices")?);
    let cols = call.integer("cols")?;
    let task = rows_in_a_task(call, indices.len(), cols)?;
    let rows = call.output::<T>("out")?.par_chunks_mut(cols).zip(indices).with_min_len(task);
    rows.for_each(|(out, &index)| {
        out.copy_from_slice(&table[index.into() as usize * cols..][..cols])
    });
    Ok(())
}
