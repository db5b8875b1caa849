//! `conv2d` on the CPU: a band of pixels at a time is unfolded into a matrix, and multiplied.

use std::ops::Range;

use gemm::Parallelism;
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::matmul::{Matrix, multiply};
use crate::ops::numbers::{fill_floats, floats};
use crate::ops::window::Window;

pub(super) fn unfolded(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, weight, bias) = (floats(call, "x")?, floats(call, "weight")?, floats(call, "bias")?);
    let window = Window::new(call, ["r", "s"])?;
    let [groups, channels, filters, terms, band] =
        ["groups", "CHANNELS", "M", "K", "PIXELS"].map(|name| call.integer::<usize>(name));
    let (groups, channels, filters, terms, band) = (groups?, channels?, filters?, terms?, band?);
    let (plane, area) = (window.input_area(), window.output_area());

    // An item is one group of one image.
    let convolve = |item: usize, pixels: Range<usize>| {
        let mut unfolded = vec![0.0; terms * pixels.len()];
        let mut rows = unfolded.chunks_mut(pixels.len());
        for channel in 0..channels {
            let x = &x[(item * channels + channel) * plane..][..plane];
            for (tap, row) in window.taps().zip(&mut rows) {
                window.apply(x, tap, pixels.start, row, |term, x| *term = x);
            }
        }
        let weight = &weight[item % groups * filters * terms..][..filters * terms];
        let mut sums = vec![0.0; filters * pixels.len()];
        multiply(
            Matrix::new(weight, filters, terms, false),
            Matrix::new(&unfolded, terms, pixels.len(), false),
            0,
            &mut sums,
            Parallelism::None,
        );
        sums
    };
    fill_floats(call, "out", |out| {
        out.par_chunks_mut(filters * area).enumerate().for_each(|(item, out)| {
            let firsts = (0..area).into_par_iter().step_by(band);
            let bands: Vec<_> =
                firsts.map(|first| convolve(item, first..area.min(first + band))).collect();
            for (filter, out) in out.chunks_mut(area).enumerate() {
                let bias = bias.get(item % groups * filters + filter).unwrap_or(&0.0);
                for (out, sums) in out.chunks_mut(band).zip(&bands) {
                    let sums = &sums[filter * out.len()..];
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum + bias);
                }
            }
        });
    })
}
