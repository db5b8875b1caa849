//! `conv2d` on the CPU: a band of pixels at a time is unfolded into a matrix, and multiplied.

use gemm::Parallelism;
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::matmul::{Matrix, multiply};
use crate::ops::numbers::{fill_floats, floats};

/// One of an image's two axes.
struct Axis {
    input: usize,
    filter: usize,
    stride: usize,
    pad: usize,
}

impl Axis {
    fn new(call: &CpuCall<'_>, [input, filter, stride, pad]: [&str; 4]) -> Result<Self> {
        Ok(Self {
            input: call.integer(input)?,
            filter: call.integer(filter)?,
            stride: call.integer(stride)?,
            pad: call.integer(pad)?,
        })
    }

    fn output(&self) -> usize {
        (self.input + 2 * self.pad - self.filter) / self.stride + 1
    }

    /// What a filter's `tap` covers for an output, unless that is padding.
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap).checked_sub(self.pad).filter(|&at| at < self.input)
    }
}

pub(super) fn unfolded(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, weight, bias) = (floats(call, "x")?, floats(call, "weight")?, floats(call, "bias")?);
    let (down, across) = (
        Axis::new(call, ["h", "r", "stride_h", "pad_h"])?,
        Axis::new(call, ["w", "s", "stride_w", "pad_w"])?,
    );
    let [channels, filters, band]: [usize; 3] =
        [call.integer("c")?, call.integer("k")?, call.integer("PIXELS")?];
    let (width, taps) = (across.output(), down.filter * across.filter);
    let (area, weight) =
        (down.output() * width, Matrix::new(&weight, filters, channels * taps, false));

    let convolve = |image: usize, pixels: std::ops::Range<usize>| {
        let places = Vec::from_iter(pixels.map(|pixel| (pixel / width, pixel % width)));
        let mut terms = Vec::with_capacity(channels * taps * places.len());
        for term in 0..channels * taps {
            let plane = &x[(image * channels + term / taps) * down.input * across.input..];
            let (i, j) = (term % taps / across.filter, term % across.filter);
            terms.extend(places.iter().map(|&(row, col)| {
                let source = down.source(row, i).zip(across.source(col, j));
                source.map_or(0.0, |(row, col)| plane[row * across.input + col])
            }));
        }
        let mut sums = vec![0.0; filters * places.len()];
        multiply(
            weight,
            Matrix::new(&terms, channels * taps, places.len(), false),
            0,
            &mut sums,
            Parallelism::None,
        );
        sums
    };
    fill_floats(call, "out", |out| {
        out.par_chunks_mut(filters * area).enumerate().for_each(|(image, out)| {
            let firsts = (0..area).into_par_iter().step_by(band);
            let bands: Vec<_> =
                firsts.map(|first| convolve(image, first..area.min(first + band))).collect();
            for (filter, out) in out.chunks_mut(area).enumerate() {
                let bias = bias.get(filter).unwrap_or(&0.0);
                for (out, sums) in out.chunks_mut(band).zip(&bands) {
                    let sums = &sums[filter * out.len()..];
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum + bias);
                }
            }
        });
    })
}
