//! `concat` on the CPU.

use half::{bf16, f16};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType, Element};
use crate::ops::numbers::{dtype, rows_in_a_task};

pub(super) fn concat(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "out")? {
        DType::F16 => join::<f16>(call),
        DType::BF16 => join::<bf16>(call),
        DType::I32 => join::<i32>(call),
        DType::U32 => join::<u32>(call),
        DType::I64 => join::<i64>(call),
        DType::Bool => join::<bool>(call),
        _ => join::<f32>(call),
    }
}

fn join<T: Element + Send + Sync>(call: &mut CpuCall<'_>) -> Result<()> {
    let (a, b) = (call.input::<T>("a")?, call.input::<T>("b")?);
    let [left, right]: [usize; 2] = [call.integer("a_cols")?, call.integer("b_cols")?];
    let task = rows_in_a_task(call, call.integer("rows")?, left + right)?;
    let rows = call.output::<T>("out")?.par_chunks_mut(left + right).enumerate();
    rows.with_min_len(task).for_each(|(row, out)| {
        out[..left].copy_from_slice(&a[row * left..][..left]);
        out[left..].copy_from_slice(&b[row * right..][..right]);
    });
    Ok(())
}
