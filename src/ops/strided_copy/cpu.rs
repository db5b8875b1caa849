//! `strided_copy` on the CPU.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};
use crate::view::View;

pub(super) fn rows(call: &mut CpuCall<'_>) -> Result<()> {
    if call.value("T")?.as_dtype() == Some(DType::U8) {
        copy::<u8>(call)
    } else {
        copy::<u32>(call)
    }
}

fn copy<T: Pod>(call: &mut CpuCall<'_>) -> Result<()> {
    let (n, chunk, size) = (call.integer("n")?, call.integer("CHUNK")?, size_of::<T>());
    let x: &[u8] = cast_slice(call.input::<T>("x")?);
    let out: &mut [u8] = cast_slice_mut(call.output::<T>("out")?);
    let gather = |from: &View, to: &mut [u8]| {
        if chunk == 0 || n <= chunk {
            return from.gather(size, 0, x, to);
        }
        let tasks = to.par_chunks_mut(chunk * size).enumerate();
        tasks.for_each(|(task, to)| from.gather(size, task * chunk, x, to));
    };
    match (call.view(0), call.view(1)) {
        (from, None) => gather(&from.unwrap_or_else(|| View::contiguous(0, &[n])), out),
        (None, Some(to)) => to.scatter(size, x, out),
        (Some(from), Some(to)) => {
            let mut elements = vec![0; n * size];
            gather(&from, &mut elements);
            to.scatter(size, &elements, out);
        }
    }
    Ok(())
}
