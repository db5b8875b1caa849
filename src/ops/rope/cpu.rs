//! `rope` on the CPU.

use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::numbers::{fill_floats, floats, rows_in_a_task};

pub(super) fn rope(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, frequencies) = (floats(call, "x")?, call.input::<f32>("frequencies")?);
    let [tokens, heads, dim, past] =
        ["tokens", "heads", "dim", "past"].map(|name| call.integer::<usize>(name));
    let (tokens, heads, dim, past) = (tokens?, heads?, dim?, past?);
    let (pairs, is_interleaved) = (frequencies.len(), call.integer::<u8>("interleaved")? == 1);
    let task = rows_in_a_task(call, x.len() / (heads * dim), heads * dim)?;
    fill_floats(call, "out", |out| {
        let rows = out.par_chunks_mut(heads * dim).zip(x.par_chunks(heads * dim));
        rows.enumerate().with_min_len(task).for_each(|(token, (out, x))| {
            let position = (past + token % tokens) as f64;
            let angles = frequencies.iter().map(|&it| (position * f64::from(it)).sin_cos());
            let angles = Vec::from_iter(angles.map(|(sin, cos)| (sin as f32, cos as f32)));
            out.copy_from_slice(x);
            for head in out.chunks_mut(dim) {
                if is_interleaved {
                    let (head, _) = head.as_chunks_mut();
                    head.iter_mut().zip(&angles).for_each(|([a, b], &by)| turn(a, b, by));
                } else {
                    let (a, b) = head.split_at_mut(pairs);
                    a.iter_mut().zip(b).zip(&angles).for_each(|((a, b), &by)| turn(a, b, by));
                }
            }
        });
    })
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, (sin, cos): (f32, f32)) {
    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
}
