//! `top_k` on the CPU.

use bytemuck::Pod;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::ops::numbers::{dtype, rows_in_a_task};

/// The candidates of a row are cut back to the best k once there are this many more, or twice k.
const MIN_SPARE: usize = 64;

pub(super) fn top_k(call: &mut CpuCall<'_>) -> Result<()> {
    match dtype(call, "x")? {
        DType::F16 => select(call, |x: f16| float_key(x.to_f32())),
        DType::BF16 => select(call, |x: bf16| float_key(x.to_f32())),
        DType::I32 => select(call, |x: i32| x as u32 ^ (1 << 31)),
        DType::U32 => select(call, |x: u32| x),
        _ => select(call, float_key),
    }
}

/// Orders as the float does. Both zeros get one key, and every NaN the largest.
fn float_key(x: f32) -> u32 {
    let size = x.abs().to_bits();
    if x.is_nan() {
        u32::MAX
    } else if x < 0.0 {
        (1 << 31) - size
    } else {
        (1 << 31) + size
    }
}

fn select<T: Pod + Send + Sync>(
    call: &mut CpuCall<'_>,
    key: impl Fn(T) -> u32 + Sync,
) -> Result<()> {
    let (x, cols, k) = (call.input::<T>("x")?, call.integer("cols")?, call.integer("k")?);
    let task = rows_in_a_task(call, call.integer("rows")?, cols)?;
    let (values, indices) = (call.output::<T>("values")?, call.output::<i64>("indices")?);
    let rows = values.par_chunks_mut(k).zip(indices.par_chunks_mut(k)).zip(x.par_chunks(cols));
    rows.with_min_len(task).for_each_init(Vec::new, |best, ((values, indices), x)| {
        // The best entry is the least: it has the flipped key above the column.
        let mut worst = u64::MAX;
        best.clear();
        for (col, &x) in x.iter().enumerate() {
            let entry = u64::from(!key(x)) << 32 | col as u64;
            if entry < worst {
                best.push(entry);
                if best.len() == k + k.max(MIN_SPARE) {
                    worst = *best.select_nth_unstable(k - 1).1;
                    best.truncate(k);
                }
            }
        }
        best.select_nth_unstable(k - 1);
        best[..k].sort_unstable();
        for ((value, index), &entry) in values.iter_mut().zip(indices).zip(&*best) {
            let col = entry as u32;
            (*value, *index) = (x[col as usize], col.into());
        }
    });
    Ok(())
}
