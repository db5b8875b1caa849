//! The pools on the CPU. Each tap of the window is applied to a whole plane in turn.

use kernelyard_simd::{Scratch, vectorized};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::numbers::{fill_floats, floats, rows_in_a_task};
use crate::ops::window::{Axis, Window};

pub(super) fn max(call: &mut CpuCall<'_>) -> Result<()> {
    let unchanged = |len| Axis { input: len, output: len, taps: 1, stride: 1, pad: 0, dilation: 1 };
    each_plane(call, |window, x, out| {
        let Window { down, across } = window;
        // Going down and then across takes the sum of the sides in taps, and not their product.
        if down.taps + across.taps >= down.taps.saturating_mul(across.taps) {
            return maxima(window, x, out);
        }
        let mut scratch = Scratch::default();
        let rows = scratch.floats(down.output * across.input);
        maxima(&Window { down: *down, across: unchanged(across.input) }, x, rows);
        maxima(&Window { down: unchanged(down.output), across: *across }, rows, out);
    })
}

fn maxima(window: &Window, x: &[f32], out: &mut [f32]) {
    out.fill(f32::NEG_INFINITY);
    vectorized(
        #[inline(always)]
        || {
            for tap in window.taps() {
                window.apply(x, tap, out, |max, x| {
                    *max = if x > *max || x.is_nan() { x } else { *max };
                });
            }
        },
    );
}

pub(super) fn average(call: &mut CpuCall<'_>) -> Result<()> {
    let counts_padding = call.integer::<u8>("count_include_pad")? == 1;
    let counted = |axis: &Axis, output: usize| {
        let (first, margin) = (output * axis.stride, if counts_padding { 0 } else { axis.pad });
        ((first + axis.taps).min(axis.input + 2 * axis.pad - margin) - first.max(margin)) as f64
    };
    each_plane(call, |window, x, out| {
        let mut sums = vec![0.0; out.len()];
        for tap in window.taps() {
            window.apply(x, tap, &mut sums, |sum, x| *sum += f64::from(x));
        }
        let width = window.across.output;
        for (row, (out, sums)) in out.chunks_mut(width).zip(sums.chunks(width)).enumerate() {
            let height = counted(&window.down, row);
            for (col, (out, sum)) in out.iter_mut().zip(sums).enumerate() {
                *out = (sum / (height * counted(&window.across, col))) as f32;
            }
        }
    })
}

fn each_plane(
    call: &mut CpuCall<'_>,
    pool: impl Fn(&Window, &[f32], &mut [f32]) + Sync,
) -> Result<()> {
    let (x, window) = (floats(call, "x")?, Window::new(call, ["kernel_h", "kernel_w"])?);
    let task = rows_in_a_task(call, call.integer("planes")?, window.input_area())?;
    fill_floats(call, "out", |out| {
        let planes = out.par_chunks_mut(window.output_area());
        let planes = planes.zip(x.par_chunks(window.input_area())).with_min_len(task);
        planes.for_each(|(out, x)| pool(&window, x, out));
    })
}
