//! `conv2d` on the CPU.

use std::borrow::Cow;

use kernelyard_simd::{Blocking, Floats, Matrix, Scratch, Windows, Winograd, convolve};
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use crate::error::Result;
use crate::kernel::CpuCall;
use crate::ops::numbers::{fill_floats, floats};
use crate::ops::products::{blocking, packed_copy, stored};
use crate::ops::window::{Axis, Window};

/// The reference, which takes the method that suits the shape.
pub(super) fn general(call: &mut CpuCall<'_>) -> Result<()> {
    if call.integer::<u8>("WINOGRAD")? == 1 { winograd(call) } else { unfolded(call) }
}

/// The product of the filters, read in place, with the windows of [`Padded`] images. Only a block of
/// windows at a time is unfolded, into the cache.
pub(super) fn unfolded(call: &mut CpuCall<'_>) -> Result<()> {
    let (convolution, blocking) = (Convolution::new(call)?, blocking(call)?);
    packed_copy(call, "weight", None)?;
    fill_floats(call, "out", |out| convolution.unfolded(blocking, out))
}

/// With 4/9 of the multiplications. Data that does not suit it is unfolded instead.
pub(super) fn winograd(call: &mut CpuCall<'_>) -> Result<()> {
    let convolution = Convolution::new(call)?;
    let (Window { down, across }, blocking) = (&convolution.window, blocking(call)?);
    let winograd = Winograd {
        images: &convolution.x,
        weights: convolution.weight,
        copy: None,
        channels: convolution.channels,
        filters: convolution.filters,
        size: [down.input, across.input],
        padding: [down.pad, across.pad],
    };
    let copy = packed_copy(call, "weight", Some(winograd.packing()))?;
    let winograd = Winograd { copy: copy.as_ref().map(|copy| &copy[..]), ..winograd };
    fill_floats(call, "out", |out| {
        if !winograd.convolve(out, blocking, &|[filter, _], out| convolution.add_bias(filter, out))
        {
            convolution.unfolded(Blocking::default(), out);
        }
    })
}

/// For tensors with their channels last. It unfolds copies that have them first.
pub(super) fn transposing(call: &mut CpuCall<'_>) -> Result<()> {
    let given = Convolution::new(call)?;
    let (Window { down, across }, groups) = (&given.window, given.groups);
    let (area, taps) = (given.window.output_area(), down.taps * across.taps);
    let x = transposed(&given.x, [given.window.input_area(), groups * given.channels]);
    let weight = transposed(&floats(call, "weight")?, [taps, given.channels]);
    let convolution = Convolution { x: x.into(), weight: Floats::F32(&weight), ..given };
    fill_floats(call, "out", |out| {
        convolution.unfolded(Blocking::default(), out);
        let result = transposed(out, [groups * convolution.filters, area]);
        out.copy_from_slice(&result);
    })
}

/// Each of a batch of matrices, transposed.
fn transposed(all: &[f32], [rows, cols]: [usize; 2]) -> Vec<f32> {
    let mut result = vec![0.0; all.len()];
    result.par_chunks_mut(rows.max(1)).enumerate().for_each(|(index, line)| {
        let column = all[index / cols * rows * cols + index % cols..].iter().step_by(cols);
        line.iter_mut().zip(column).for_each(|(to, &from)| *to = from);
    });
    result
}

struct Convolution<'a> {
    x: Cow<'a, [f32]>,
    weight: Floats<'a>,
    bias: Cow<'a, [f32]>,
    window: Window,
    groups: usize,
    /// The channels and the filters in one group.
    channels: usize,
    filters: usize,
}

impl<'a> Convolution<'a> {
    fn new(call: &CpuCall<'a>) -> Result<Self> {
        Ok(Self {
            x: floats(call, "x")?,
            weight: stored(call, "weight")?,
            bias: floats(call, "bias")?,
            window: Window::new(call, ["r", "s"])?,
            groups: call.integer("groups")?,
            channels: call.integer("CHANNELS")?,
            filters: call.integer("M")?,
        })
    }

    fn unfolded(&self, blocking: Blocking, out: &mut [f32]) {
        /// Small images are taken together up to so many pixels, which fills the lanes and reads the
        /// weights less often.
        const PIXELS: usize = 1024;

        let Self { weight, ref window, groups, channels, filters, .. } = *self;
        let padded = Padded::new(window, channels);
        let (terms, area) = (padded.terms.len(), window.output_area());
        // An item is one group of one image.
        let items = if groups == 1 { (PIXELS / area).max(1) } else { 1 };
        out.par_chunks_mut(items * filters * area).enumerate().for_each(|(index, out)| {
            let (first, mut scratch) = (index % groups * filters, Scratch::default());
            let x = &self.x[index * items * padded.input_len()..];
            let windows = Windows {
                images: padded.fill(x, out.len() / (filters * area), &mut scratch),
                terms: &padded.terms,
                height: window.down.output,
                width: window.across.output,
                row_stride: padded.width,
                image_stride: padded.len(),
            };
            let weight = Matrix::strided(weight, first * terms, [filters, terms], terms);
            convolve(weight, windows, out, blocking, &|[filter, _], out| {
                self.add_bias(first + filter, out);
            });
        });
    }

    fn add_bias(&self, filter: usize, out: &mut [f32]) {
        if let Some(bias) = self.bias.get(filter) {
            out.iter_mut().for_each(|out| *out += bias);
        }
    }
}

/// A direct convolution. Once an image is [`Padded`], a filter's every term is a weight times one
/// run of memory, so nothing is unfolded. That suits a group with few filters.
pub(super) fn shifted(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, weight, bias) = (floats(call, "x")?, floats(call, "weight")?, floats(call, "bias")?);
    packed_copy(call, "weight", None)?;
    let window = Window::new(call, ["r", "s"])?;
    let [groups, channels, filters, task] =
        ["groups", "CHANNELS", "M", "FILTERS"].map(|name| call.integer::<usize>(name));
    let (groups, filters, task) = (groups?, filters?, task?);
    let padded = Padded::new(&window, channels?);
    let (terms, area) = (padded.terms.len(), window.output_area());
    fill_floats(call, "out", |out| {
        let items = out.par_chunks_mut(filters * area).zip(x.par_chunks(padded.input_len()));
        items.enumerate().for_each_init(Scratch::default, |scratch, (item, (out, x))| {
            let image = padded.fill(x, 1, scratch);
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

/// The last vectors of pixels may run so far past the last plane.
const SLACK: usize = VECTORS * Windows::SLACK;

/// So many terms are taken for each filter in turn, while their pixels stay in the first cache.
const TERM_BLOCK: usize = 288;

/// The layout of one group's channels with their padding. A stride splits each channel into planes,
/// one for each remainder that a tap has, so that neighbouring outputs read neighbouring elements.
struct Padded<'a> {
    window: &'a Window,
    channels: usize,
    /// The first row and column of the padded channel in each of its planes.
    phases: Vec<[usize; 2]>,
    height: usize,
    width: usize,
    /// Where each term of the first output is.
    terms: Vec<usize>,
}

impl<'a> Padded<'a> {
    fn new(window: &'a Window, channels: usize) -> Self {
        let [down, across] = [&window.down, &window.across].map(Phases::new);
        let phases = down.starts.iter().flat_map(|&i| across.starts.iter().map(move |&j| [i, j]));
        let (phases, height, width) = (Vec::from_iter(phases), down.len, across.len);
        let taps = Vec::from_iter(window.taps().map(|[i, j]| {
            let ((first, row), (second, col)) = (down.place(i), across.place(j));
            ((first * across.starts.len() + second) * height + row) * width + col
        }));
        let (channel_len, mut terms) = (phases.len() * height * width, Vec::new());
        for channel in 0..channels {
            terms.extend(taps.iter().map(|tap| channel * channel_len + tap));
        }
        Self { window, channels, phases, height, width, terms }
    }

    fn input_len(&self) -> usize {
        self.channels * self.window.input_area()
    }

    fn len(&self) -> usize {
        self.channels * self.phases.len() * self.height * self.width
    }

    /// The first `count` images of `x`, and then [`SLACK`].
    fn fill<'b>(&self, x: &[f32], count: usize, scratch: &'b mut Scratch) -> &'b [f32] {
        /// Fewer elements than this are not worth a task of their own.
        const CHUNK: usize = 1 << 14;

        let (Window { down, across }, plane) = (self.window, self.height * self.width);
        let planes = Window {
            down: Axis { output: self.height, dilation: 1, ..*down },
            across: Axis { output: self.width, dilation: 1, ..*across },
        };
        let all = scratch.floats(count * self.len() + SLACK);
        let (images, slack) = all.split_at_mut(count * self.len());
        slack.fill(0.0);
        let (area, channel_len) = (self.window.input_area(), self.phases.len() * plane);
        let channels = images.par_chunks_mut(channel_len).with_min_len(CHUNK.div_ceil(channel_len));
        channels.enumerate().for_each(|(index, channel)| {
            channel.fill(0.0);
            for (plane, &phase) in channel.chunks_mut(plane).zip(&self.phases) {
                planes.apply(&x[index * area..][..area], phase, plane, |padded, x| *padded = x);
            }
        });
        all
    }
}

/// How one axis is split among a channel's planes.
struct Phases<'a> {
    axis: &'a Axis,
    /// The first element of the padded axis that each has. Tap `i` reads the phase `i % starts.len()`.
    starts: Vec<usize>,
    /// The elements in each.
    len: usize,
}

impl<'a> Phases<'a> {
    fn new(axis: &'a Axis) -> Self {
        let reach = |tap: usize| tap * axis.dilation;
        let period = (1..axis.taps).find(|&tap| reach(tap).is_multiple_of(axis.stride));
        let overlap = |period: usize| reach((axis.taps - 1) / period * period) / axis.stride;
        let count = match period {
            // Taps that are far apart take less room with a phase each.
            Some(period) if period * (axis.output + overlap(period)) <= axis.taps * axis.output => {
                period
            }
            _ => axis.taps,
        };
        Self { axis, starts: (0..count).map(reach).collect(), len: axis.output + overlap(count) }
    }

    /// The phase that a tap reads, and where in it the first output's element is.
    fn place(&self, tap: usize) -> (usize, usize) {
        let phase = tap % self.starts.len();
        (phase, (tap - phase) * self.axis.dilation / self.axis.stride)
    }
}

/// Some filters, on one padded image. Outputs are computed in rows as wide as a plane's, and the
/// columns past their end are dropped.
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
