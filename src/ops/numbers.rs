//! What the CPU kernels share: one body for each type that `T` can be, and SIMD sums.

use std::borrow::Cow;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use pulp::Simd;

use crate::error::Result;
use crate::kernel::{CpuCall, DType};

/// Calls `$body::<T>(call, ...)` with the Rust type of the job's `T`.
macro_rules! for_type {
    ($body:ident($call:ident $(, $more:expr)*)) => {
        match $call.value("T")?.as_dtype() {
            Some(crate::kernel::DType::F16) => $body::<half::f16>($call $(, $more)*),
            Some(crate::kernel::DType::BF16) => $body::<half::bf16>($call $(, $more)*),
            Some(crate::kernel::DType::I32) => $body::<i32>($call $(, $more)*),
            Some(crate::kernel::DType::U32) => $body::<u32>($call $(, $more)*),
            _ => $body::<f32>($call $(, $more)*),
        }
    };
}
pub(super) use for_type;

/// A tensor of any float type, as f32.
pub(super) fn floats<'a>(call: &CpuCall<'a>, name: &str) -> Result<Cow<'a, [f32]>> {
    Ok(match dtype(call, name)? {
        DType::F16 => call.input::<f16>(name)?.to_f32_vec().into(),
        DType::BF16 => call.input::<bf16>(name)?.to_f32_vec().into(),
        _ => Cow::Borrowed(call.input(name)?),
    })
}

/// Has an output of any float type filled as f32.
pub(super) fn fill_floats(
    call: &mut CpuCall<'_>,
    name: &str,
    fill: impl FnOnce(&mut [f32]),
) -> Result<()> {
    fn narrowed<T>(out: &mut [T], fill: impl FnOnce(&mut [f32]))
    where
        [T]: HalfFloatSliceExt,
    {
        let mut wide = vec![0.0; out.len()];
        fill(&mut wide);
        out.convert_from_f32_slice(&wide);
    }
    match dtype(call, name)? {
        DType::F16 => call.output::<f16>(name).map(|out| narrowed(out, fill)),
        DType::BF16 => call.output::<bf16>(name).map(|out| narrowed(out, fill)),
        _ => call.output(name).map(fill),
    }
}

/// The type of a tensor's elements.
pub(super) fn dtype(call: &CpuCall<'_>, name: &str) -> Result<DType> {
    let problem = call.kernel.problem();
    Ok(problem.dtype(problem.operation().tensor(name)?.1))
}

/// Whole rows of about `CHUNK` elements in all, which is one thread's task. With 0, it is every row.
pub(super) fn rows_in_a_task(call: &CpuCall<'_>, rows: usize, cols: usize) -> Result<usize> {
    let chunk: usize = call.integer("CHUNK")?;
    Ok(if chunk == 0 { rows } else { chunk / cols.max(1) }.max(1))
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    /// Sums kept apart, so that one multiply-add need not wait for the last.
    const SUMS: usize = 4;

    let ((a, a_rest), (b, b_rest)) = (S::as_simd_f32s(a), S::as_simd_f32s(b));
    let ((a, a_few), (b, b_few)) = (a.as_chunks::<SUMS>(), b.as_chunks::<SUMS>());
    let mut sums = [simd.splat_f32s(0.0); SUMS];
    for (a, b) in a.iter().zip(b) {
        for i in 0..SUMS {
            sums[i] = simd.mul_add_e_f32s(a[i], b[i], sums[i]);
        }
    }
    let mut sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    for (&a, &b) in a_few.iter().zip(b_few) {
        sum = simd.mul_add_e_f32s(a, b, sum);
    }
    simd.reduce_sum_f32s(sum) + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// The sum of a term for each pair of elements, in lanes of f64 that the compiler vectorises.
#[inline(always)]
pub(super) fn total<T: Copy>(x: &[T], y: &[T], term: impl Fn(T, T) -> f64) -> f64 {
    const SUMS: usize = 16;

    let ((x, x_rest), (y, y_rest), mut sums) =
        (x.as_chunks::<SUMS>(), y.as_chunks::<SUMS>(), [0.0; SUMS]);
    for (x, y) in x.iter().zip(y) {
        for lane in 0..SUMS {
            sums[lane] += term(x[lane], y[lane]);
        }
    }
    x_rest.iter().zip(y_rest).map(|(&x, &y)| term(x, y)).chain(sums).sum()
}
