//! `cumsum` on the CPU. Floats are added up in f64.

use bytemuck::Pod;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::numbers::{dtype, rows_in_a_task};

pub(super) fn cumsum(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "x")? {
        DType::F16 => scan(call, |sum: f64, x: f16| sum + x.to_f64(), f16::from_f64),
        DType::BF16 => scan(call, |sum: f64, x: bf16| sum + x.to_f64(), bf16::from_f64),
        DType::I32 => scan(call, i32::wrapping_add, |sum| sum),
        DType::U32 => scan(call, u32::wrapping_add, |sum| sum),
        DType::I64 => scan(call, i64::wrapping_add, |sum| sum),
        _ => scan(call, |sum: f64, x: f32| sum + f64::from(x), |sum| sum as f32),
    }
}

fn scan<T: Pod + Send + Sync, Sum: Copy + Default>(
    call: &mut CpuCall<'_>,
    add: impl Fn(Sum, T) -> Sum + Sync,
    round: impl Fn(Sum) -> T + Sync,
) -> Result<()> {
    let (x, cols) = (call.input::<T>("x")?, call.integer("cols")?);
    let task = rows_in_a_task(call, call.integer("rows")?, cols)?;
    let rows = call.output::<T>("out")?.par_chunks_mut(cols).zip(x.par_chunks(cols));
    rows.with_min_len(task).for_each(|(out, x)| {
        let mut sum = Sum::default();
        for (out, &x) in out.iter_mut().zip(x) {
            sum = add(sum, x);
            *out = round(sum);
        }
    });
    Ok(())
}
