//! `conv2d` on the CPU.

use std::ops::Range;

use gemm::Parallelism;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::matmul::{Matrix, multiply};
use crate::ops::numbers::{fill_floats, floats};
use crate::ops::window::{Axis, Window};

/// A band of pixels at a time is unfolded into a matrix, and multiplied.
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

/// A direct convolution. Once an image is [`Padded`], a filter's every term is a weight times one
/// run of memory, so nothing is unfolded and no weight is packed.
pub(super) fn shifted(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, weight, bias) = (floats(call, "x")?, floats(call, "weight")?, floats(call, "bias")?);
    let window = Window::new(call, ["r", "s"])?;
    let [groups, channels, filters, task] =
        ["groups", "CHANNELS", "M", "FILTERS"].map(|name| call.integer::<usize>(name));
    let (groups, filters, task) = (groups?, filters?, task?);
    let padded = Padded::new(&window, channels?);
    let (terms, area) = (padded.terms.len(), window.output_area());
    fill_floats(call, "out", |out| {
        let items = out.par_chunks_mut(filters * area).zip(x.par_chunks(padded.input_len()));
        items.enumerate().for_each_init(Vec::new, |image, (item, (out, x))| {
            padded.fill(x, image);
            out.par_chunks_mut(task * area).enumerate().for_each(|(index, out)| {
                let first = item % groups * filters + index * task;
                let (weight, bias) = (&weight[first * terms..], bias.get(first..).unwrap_or(&[]));
                pulp::Arch::new().dispatch(Filters { padded: &padded, image, weight, bias, out });
            });
        });
    })
}

/// The vectors of pixels and the filters whose sums are in registers at once. With their operands
/// they take fifteen of AVX2's sixteen.
const VECTORS: usize = 2;
const FILTERS: usize = 6;

/// The most lanes in any vector.
const MAX_LANES: usize = 16;

/// So many terms are taken for each filter in turn, while their pixels stay in the first cache.
const TERM_BLOCK: usize = 288;

/// The layout of one group's channels with their padding. A stride splits each channel into planes,
/// one for each remainder that a tap has, so that neighbouring outputs read neighbouring elements.
///
/// Outputs are computed in rows as wide as a plane's, and the columns past their end are dropped.
struct Padded<'a> {
    window: &'a Window,
    channels: usize,
    /// The remainders of the rows and of the columns in each of a channel's planes.
    phases: Vec<[usize; 2]>,
    height: usize,
    width: usize,
    /// Where each term of the first output is.
    terms: Vec<usize>,
}

impl<'a> Padded<'a> {
    fn new(window: &'a Window, channels: usize) -> Self {
        let axes = [&window.down, &window.across];
        let [height, width] =
            axes.map(|axis| axis.output + (axis.taps - 1) * axis.dilation / axis.stride);
        let (mut phases, mut taps) = (Vec::new(), Vec::new());
        for tap in window.taps() {
            let reach = |axis: usize| tap[axis] * axes[axis].dilation;
            let phase = [0, 1].map(|axis| reach(axis) % axes[axis].stride);
            let [row, col] = [0, 1].map(|axis| reach(axis) / axes[axis].stride);
            let plane = phases.iter().position(|&known| known == phase).unwrap_or(phases.len());
            if plane == phases.len() {
                phases.push(phase);
            }
            taps.push((plane * height + row) * width + col);
        }
        let channel_len = phases.len() * height * width;
        let terms = (0..channels).flat_map(|it| taps.iter().map(move |tap| it * channel_len + tap));
        Self { window, channels, phases, height, width, terms: terms.collect() }
    }

    fn input_len(&self) -> usize {
        self.channels * self.window.input_area()
    }

    /// The padding of `image` is never written, so one buffer serves many images.
    fn fill(&self, x: &[f32], image: &mut Vec<f32>) {
        let (Window { down, across }, plane) = (self.window, self.height * self.width);
        // The last vectors may run past the last plane.
        image.resize(self.channels * self.phases.len() * plane + VECTORS * MAX_LANES, 0.0);
        let planes = Window {
            down: Axis { output: self.height, dilation: 1, ..*down },
            across: Axis { output: self.width, dilation: 1, ..*across },
        };
        let channels = image.par_chunks_mut(self.phases.len() * plane);
        channels.zip(x.par_chunks(self.window.input_area())).for_each(|(channel, x)| {
            for (plane, &phase) in channel.chunks_mut(plane).zip(&self.phases) {
                planes.apply(x, phase, 0, plane, |padded, x| *padded = x);
            }
        });
    }
}

/// Some filters, on one padded image.
struct Filters<'a> {
    padded: &'a Padded<'a>,
    image: &'a [f32],
    weight: &'a [f32],
    bias: &'a [f32],
    out: &'a mut [f32],
}

impl WithSimd for Filters<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let (Padded { window, width, .. }, lanes) = (self.padded, size_of::<S::f32s>() / 4);
        let pixels = (window.down.output - 1) * width + window.across.output;
        let zeros = [simd.splat_f32s(0.0); VECTORS];
        let mut sums = vec![zeros; self.out.len() / window.output_area()];
        for first in (0..pixels).step_by(VECTORS * lanes) {
            sums.fill(zeros);
            self.strip(simd, first, &mut sums);
        }
    }
}

impl Filters<'_> {
    /// Computes [`VECTORS`] of pixels for each filter.
    #[inline(always)]
    fn strip<S: Simd>(&mut self, simd: S, first: usize, sums: &mut [[S::f32s; VECTORS]]) {
        let Padded { window, width, terms, .. } = self.padded;
        let (area, image) = (window.output_area(), &self.image[first..]);
        for (block, places) in terms.chunks(TERM_BLOCK).enumerate() {
            let weights = |filter: usize| &self.weight[filter * terms.len() + block * TERM_BLOCK..];
            let mut done = add_terms::<S, FILTERS>(simd, image, places, weights, sums, 0);
            // Filters usually come in multiples of four.
            done = add_terms::<S, 4>(simd, image, places, weights, sums, done);
            add_terms::<S, 1>(simd, image, places, weights, sums, done);
        }

        let (end, cols) = (first + VECTORS * size_of::<S::f32s>() / 4, window.across.output);
        for row in first / width..end.div_ceil(*width).min(window.down.output) {
            let (start, stop) = (first.max(row * width), end.min(row * width + cols));
            if start >= stop {
                continue;
            }
            for (filter, sums) in sums.iter().enumerate() {
                let sums: &[f32] = &bytemuck::cast_slice(sums)[start - first..stop - first];
                let bias = self.bias.get(filter).unwrap_or(&0.0);
                let out = &mut self.out[filter * area + row * cols + start - row * width..];
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum + bias);
            }
        }
    }
}

/// Adds to each filter's sums its weights times the pixels at these places. It takes `F` filters at
/// a time from `first` on, and returns the first that is left.
#[inline(always)]
fn add_terms<'w, S: Simd, const F: usize>(
    simd: S,
    image: &[f32],
    places: &[usize],
    weights: impl Fn(usize) -> &'w [f32],
    sums: &mut [[S::f32s; VECTORS]],
    mut first: usize,
) -> usize {
    while first + F <= sums.len() {
        let mut rows: [&[f32]; F] = [&[]; F];
        for (filter, row) in rows.iter_mut().enumerate() {
            *row = &weights(first + filter)[..places.len()];
        }
        let mut block = [[simd.splat_f32s(0.0); VECTORS]; F];
        for (term, &place) in places.iter().enumerate() {
            let (pixels, _) =
                S::as_simd_f32s(&image[place..][..VECTORS * size_of::<S::f32s>() / 4]);
            for filter in 0..F {
                let weight = simd.splat_f32s(rows[filter][term]);
                for at in 0..VECTORS {
                    block[filter][at] = simd.mul_add_e_f32s(weight, pixels[at], block[filter][at]);
                }
            }
        }
        for (sums, block) in sums[first..].iter_mut().zip(block) {
            for at in 0..VECTORS {
                sums[at] = simd.add_f32s(sums[at], block[at]);
            }
        }
        first += F;
    }
    first
}
