//! A convolution with 3 by 3 filters by Winograd's F(2×2, 3×3), in which a tile of 2 by 2 outputs
//! takes 16 multiplications for each channel, and not 36.
//!
//! The 4 by 4 pixels under a tile are transformed into 16 *points*, and so is each filter. Each point
//! then has a product of tiles by filters, over the channels. Channels or filters are in the lanes
//! throughout, so no transform needs a shuffle.
//!
//! The points mix terms that only cancel later. So an infinity may become NaN, and a huge value may
//! swamp an output that multiplies it by zero. Such outputs are found, and summed directly.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pulp::Simd;
use rayon::prelude::*;

use crate::blocked::{Blocking, Parts, threads_for};
use crate::isa::{Block, Isa, Kernel, LANES, dispatch};
use crate::output::{Finish, Output};
use crate::scratch::Scratch;
use crate::tile::{Ahead, STRIP, Strip};
use crate::transpose::transpose;

const TAPS: usize = 9;
const POINTS: usize = 16;

/// A tile's points may be so many times as large as an output, or as a typical output if that is
/// larger. Ordinary data gives about 30, and at this limit rounding costs about 1e-5 of the output.
const MAX_CANCELLATION: f32 = 256.0;

/// A direct sum takes about as long as so many other outputs.
const DIRECT_COST: usize = 32;

/// Filters of 3 by 3, which move over each image a pixel at a time.
#[derive(Clone, Copy)]
pub struct Winograd<'a> {
    pub images: &'a [f32],
    pub weights: &'a [f32],
    pub channels: usize,
    pub filters: usize,
    /// An image's height and width, and the zeros at each end of those axes.
    pub size: [usize; 2],
    pub padding: [usize; 2],
}

impl Winograd<'_> {
    /// Fills `out` as [`convolve`](crate::convolve) does. The streamed lines are tiles, the packed
    /// ones are filters, and the terms are channels.
    ///
    /// Returns false, with `out` unfinished, if so many outputs need a direct sum that another
    /// method would be faster.
    #[must_use]
    pub fn convolve(self, out: &mut [f32], blocking: Blocking, finish: Finish<'_>) -> bool {
        if out.is_empty() {
            return true;
        }
        let ([height, width], [down, across]) = (self.output_size(), self.tiles());
        let count = out.len() / (self.filters * height * width);
        assert!(self.channels > 0 && out.len() == count * self.filters * height * width);
        let threads = threads_for(out.len().saturating_mul(4 * self.channels));
        let bands = Parts::new(count * down, 1, blocking.streamed / across, 1);
        let filters =
            Parts::new(self.filters, LANES, blocking.packed, threads.div_ceil(bands.count));
        let channels = Parts::new(self.channels, LANES, blocking.terms, 1);
        let (typical, has_given_up) = (self.typical_output(count), AtomicBool::new(false));
        let output = Output::new(out, [self.filters, height * width], finish).transposed();
        bands.each(threads, |rows| {
            if has_given_up.load(Relaxed) {
                return;
            }
            let (band, mut scratch) = (Band::new(self, rows, channels), Scratch::default());
            let tiles = band.transformed(&mut scratch);
            filters.each(threads, |filters| {
                let (mut sums, mut results) = (Scratch::default(), Scratch::default());
                let (pixels, width) = (band.pixels(), filters.len().div_ceil(LANES));
                let sums = band.multiply(tiles, &filters, &mut sums);
                let results = results.blocks(pixels.len() * width);
                let has_given_up = &has_given_up;
                dispatch(Results {
                    band: &band,
                    filters: &filters,
                    sums,
                    typical,
                    results,
                    has_given_up,
                });
                // SAFETY: parts do not overlap, and this task alone has this pair of them.
                unsafe { output.write([pixels, filters], results.as_flattened(), width * LANES) };
            });
        });
        !has_given_up.into_inner()
    }

    fn output_size(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.size[axis] + 2 * self.padding[axis] - 2)
    }

    fn tiles(&self) -> [usize; 2] {
        self.output_size().map(|len| len.div_ceil(2))
    }

    /// The pixels of all images' outputs are counted together.
    fn direct_sum(&self, pixel: usize, filter: usize) -> f32 {
        let ([height, width], [out_height, out_width]) = (self.size, self.output_size());
        let (line, col) = (pixel / out_width, pixel % out_width);
        let (image, row) = (line / out_height, line % out_height);
        let places: [usize; TAPS] = std::array::from_fn(|tap| {
            let row = (row + tap / 3).wrapping_sub(self.padding[0]);
            let col = (col + tap % 3).wrapping_sub(self.padding[1]);
            if row < height && col < width { row * width + col } else { usize::MAX }
        });
        let weights = &self.weights.as_chunks::<TAPS>().0[filter * self.channels..];
        let planes = self.images.chunks(height * width).skip(image * self.channels);
        let mut sums = [0.0; TAPS];
        for (weights, plane) in weights[..self.channels].iter().zip(planes) {
            for ((sum, &weight), &place) in sums.iter_mut().zip(weights).zip(&places) {
                *sum += f64::from(weight) * f64::from(*plane.get(place).unwrap_or(&0.0));
            }
        }
        sums.iter().sum::<f64>() as f32
    }

    /// A magnitude that most outputs exceed. One that is too low only costs time, so it is among the
    /// lowest of a sample.
    fn typical_output(&self, count: usize) -> f32 {
        const SAMPLES: usize = 15;
        const RANK: usize = 2;
        /// Irrational steps spread the sample evenly over any number of pixels and filters.
        const STEPS: [f64; 2] = [0.754_877_666_246_693, 0.569_840_290_998_053];

        let lens = [count * self.output_size().iter().product::<usize>(), self.filters];
        let mut sample: [f32; SAMPLES] = std::array::from_fn(|index| {
            let at = |axis: usize| ((index + 1) as f64 * STEPS[axis]).fract() * lens[axis] as f64;
            self.direct_sum(at(0) as usize, at(1) as usize).abs()
        });
        sample.sort_by(f32::total_cmp);
        if sample[RANK].is_finite() { sample[RANK] } else { 0.0 }
    }
}

/// Some rows of tiles, which may span images.
struct Band<'a> {
    of: Winograd<'a>,
    rows: Range<usize>,
    tiles: usize,
    channels: Parts,
    /// The blocks that the longest part of the channels takes.
    depth: usize,
}

/// The distance between points that take so many blocks each. It is odd, so that the points of one
/// tile are in different sets of the cache.
fn point_stride(blocks: usize) -> usize {
    blocks | 1
}

impl<'a> Band<'a> {
    fn new(of: Winograd<'a>, rows: Range<usize>, channels: Parts) -> Self {
        let (tiles, depth) = (rows.len() * of.tiles()[1], channels.get(0).len().div_ceil(LANES));
        Self { of, rows, tiles, channels, depth }
    }

    /// The first output of a row of tiles, with all images' counted together.
    fn first_pixel(&self, row: usize) -> usize {
        let ([height, width], down) = (self.of.output_size(), self.of.tiles()[0]);
        (row / down * height + row % down * 2) * width
    }

    fn pixels(&self) -> Range<usize> {
        self.first_pixel(self.rows.start)..self.first_pixel(self.rows.end)
    }

    /// For each part of the channels, each point and each tile, those channels.
    fn transformed<'b>(&self, scratch: &'b mut Scratch) -> &'b [Block] {
        let len = POINTS * point_stride(self.tiles * self.depth);
        let all = scratch.blocks(self.channels.count * len);
        all.par_chunks_mut(len).enumerate().for_each(|(part, points)| {
            dispatch(Tiles { band: self, channels: self.channels.get(part), points });
        });
        all
    }

    /// For each point and each tile, the sums of these filters.
    fn multiply<'b>(
        &self,
        tiles: &[Block],
        filters: &Range<usize>,
        scratch: &'b mut Scratch,
    ) -> &'b [Block] {
        let (of, width, stride) = (&self.of, filters.len().div_ceil(LANES), self.depth * LANES);
        let sums = scratch.blocks(POINTS * point_stride(self.tiles * width));
        let mut scratch = Scratch::default();
        for (part, tiles) in tiles.chunks(tiles.len() / self.channels.count).enumerate() {
            let channels = self.channels.get(part);
            let (terms, next) = (channels.len(), filters.start * of.channels + channels.end);
            let points = scratch.blocks(POINTS * point_stride(terms * width));
            dispatch(Filters { of, filters, channels, points });
            for (point, sums) in sums.chunks_mut(point_stride(self.tiles * width)).enumerate() {
                let lines = tiles[point * (tiles.len() / POINTS)..].as_flattened();
                let panels = &points[point * (points.len() / POINTS)..][..terms * width];
                for (strip, sums) in
                    sums[..self.tiles * width].chunks_mut(STRIP * width).enumerate()
                {
                    // Each point's first three strips ask for the next weights of a few filters.
                    let start = (next + point * width * of.channels) * TAPS + strip * 3 * terms;
                    let runs = if strip < 3 && part + 1 < self.channels.count { width } else { 0 };
                    let ahead = Ahead::new(of.weights, start, runs, 3 * terms, of.channels * TAPS);
                    let (lines, is_first) = (&lines[strip * STRIP * stride..], part == 0);
                    dispatch(Strip { lines, stride, terms, panels, sums, is_first, ahead });
                }
            }
        }
        sums
    }
}

/// Puts up to [`LANES`] runs of `values`, which are `stride` apart, in the lanes of `blocks`.
fn interleave(values: &[f32], runs: usize, stride: usize, blocks: &mut [Block]) {
    if runs < LANES {
        blocks.fill([0.0; LANES]);
    }
    if !blocks.is_empty() {
        transpose((values, stride), [runs, blocks.len()], (blocks.as_flattened_mut(), LANES));
    }
}

/// Transforms some channels of a band's tiles.
struct Tiles<'a> {
    band: &'a Band<'a>,
    channels: Range<usize>,
    points: &'a mut [Block],
}

impl Kernel for Tiles<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        let Band { of, rows, depth, .. } = self.band;
        let ([height, width], [down, across], [top, left]) = (of.size, of.tiles(), of.padding);
        let (stride, mut scratch) = (self.points.len() / POINTS, Scratch::default());
        for image in rows.start / down..rows.end.div_ceil(down) {
            let own = rows.start.saturating_sub(image * down)..down.min(rows.end - image * down);
            let [first, end] =
                [2 * own.start, 2 * own.end + 2].map(|row| row.saturating_sub(top).min(height));
            let pixels = scratch.blocks((end - first) * width);
            for (block, channel) in self.channels.clone().step_by(LANES).enumerate() {
                let x = &of.images[((image * of.channels + channel) * height + first) * width..];
                interleave(x, LANES.min(self.channels.end - channel), height * width, pixels);
                for row in own.clone() {
                    let lines: [&[Block]; 4] = std::array::from_fn(|line| {
                        let line = (2 * row + line).wrapping_sub(top);
                        if line < height { &pixels[(line - first) * width..][..width] } else { &[] }
                    });
                    for col in 0..across {
                        let at = ((image * down + row - rows.start) * across + col) * depth + block;
                        let (col, out) = ((2 * col).wrapping_sub(left), &mut self.points[at..]);
                        let a = line_points(isa, lines[0], col);
                        let b = line_points(isa, lines[1], col);
                        let c = line_points(isa, lines[2], col);
                        let d = line_points(isa, lines[3], col);
                        for j in 0..4 {
                            let points = pixel_points(isa, [&a[j], &b[j], &c[j], &d[j]]);
                            for i in 0..4 {
                                out[(4 * i + j) * stride] = points[i];
                            }
                        }
                    }
                }
            }
        }
    }
}

/// The points of four pixels from `col` on. Those outside the line are padding.
#[inline(always)]
fn line_points<S: Simd>(isa: Isa<S>, line: &[Block], col: usize) -> [Block; 4] {
    let mut pixels = [&[0.0; LANES]; 4];
    for (at, pixel) in pixels.iter_mut().enumerate() {
        *pixel = line.get(col.wrapping_add(at)).unwrap_or(pixel);
    }
    pixel_points(isa, pixels)
}

#[inline(always)]
fn pixel_points<S: Simd>(isa: Isa<S>, [a, b, c, d]: [&Block; 4]) -> [Block; 4] {
    [isa.minus(a, c), isa.plus(b, c), isa.minus(c, b), isa.minus(b, d)]
}

/// The middle two are twice their usual value. [`outputs`] halves their sums, which is less work.
#[inline(always)]
fn weight_points<S: Simd>(isa: Isa<S>, [a, b, c]: [&Block; 3]) -> [Block; 4] {
    let ends = isa.plus(a, c);
    [*a, isa.plus(&ends, b), isa.minus(&ends, b), *c]
}

#[inline(always)]
fn outputs<S: Simd>(isa: Isa<S>, [a, b, c, d]: [&Block; 4]) -> [Block; 2] {
    let (mut first, mut second) = (*a, isa.minus(&isa.splat(0.0), d));
    isa.add_product(&mut first, &isa.plus(b, c), &isa.splat(0.5));
    isa.add_product(&mut second, &isa.minus(b, c), &isa.splat(0.5));
    [first, second]
}

/// The total size of what [`outputs`] adds up.
#[inline(always)]
fn magnitude<S: Simd>(isa: Isa<S>, [a, b, c, d]: [&Block; 4]) -> Block {
    let mut total = isa.plus(&isa.abs(a), &isa.abs(d));
    isa.add_product(&mut total, &isa.plus(&isa.abs(b), &isa.abs(c)), &isa.splat(0.5));
    total
}

/// Transforms some channels of some filters into panels for each point.
struct Filters<'a> {
    of: &'a Winograd<'a>,
    filters: &'a Range<usize>,
    channels: Range<usize>,
    points: &'a mut [Block],
}

impl Kernel for Filters<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        let Self { of, filters, channels, points } = self;
        let (stride, mut scratch) = (points.len() / POINTS, Scratch::default());
        let taps = scratch.blocks(channels.len() * TAPS);
        for (panel, filter) in filters.clone().step_by(LANES).enumerate() {
            let weights = &of.weights[(filter * of.channels + channels.start) * TAPS..];
            interleave(weights, LANES.min(filters.end - filter), of.channels * TAPS, taps);
            for (term, taps) in taps.as_chunks::<TAPS>().0.iter().enumerate() {
                let out = &mut points[panel * channels.len() + term..];
                let a = weight_points(isa, [&taps[0], &taps[1], &taps[2]]);
                let b = weight_points(isa, [&taps[3], &taps[4], &taps[5]]);
                let c = weight_points(isa, [&taps[6], &taps[7], &taps[8]]);
                for j in 0..4 {
                    let points = weight_points(isa, [&a[j], &b[j], &c[j]]);
                    for i in 0..4 {
                        out[(4 * i + j) * stride] = points[i];
                    }
                }
            }
        }
    }
}

/// Turns the sums of a band's points into its outputs.
struct Results<'a> {
    band: &'a Band<'a>,
    filters: &'a Range<usize>,
    sums: &'a [Block],
    typical: f32,
    /// For each pixel, the filters.
    results: &'a mut [Block],
    has_given_up: &'a AtomicBool,
}

impl Kernel for Results<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        let Self { band, filters, sums, typical, results, has_given_up } = self;
        let ([_, width], [_, across]) = (band.of.output_size(), band.of.tiles());
        let (panels, stride) = (filters.len().div_ceil(LANES), sums.len() / POINTS);
        let (first, mut doubtful) = (band.pixels().start, Vec::new());
        for (index, row) in band.rows.clone().enumerate() {
            let (top, end) = (band.first_pixel(row) - first, band.first_pixel(row + 1) - first);
            for col in 0..across {
                for panel in 0..panels {
                    let sums = &sums[(index * across + col) * panels + panel..];
                    let (tile, sizes) = tile_outputs(isa, sums, stride);
                    let is_ordinary = are_accurate(&sizes, &[0.0; LANES], typical);
                    for (at, values) in tile.as_flattened().iter().enumerate() {
                        let (start, col) = (top + at / 2 * width, 2 * col + at % 2);
                        if start < end && col < width {
                            results[(start + col) * panels + panel] = *values;
                            if !is_ordinary && !are_accurate(&sizes, values, typical) {
                                doubtful.push((start + col, panel, sizes));
                            }
                        }
                    }
                }
            }
        }

        let mut allowed = (band.pixels().len() * filters.len()).div_ceil(DIRECT_COST);
        for (pixel, panel, sizes) in doubtful {
            let lanes = results[pixel * panels + panel].iter_mut().zip(sizes);
            for ((value, size), filter) in lanes.zip(filters.start + panel * LANES..filters.end) {
                if is_accurate(size, *value, typical) {
                    continue;
                }
                if allowed == 0 {
                    return has_given_up.store(true, Relaxed);
                }
                *value = band.of.direct_sum(first + pixel, filter);
                allowed -= 1;
            }
        }
    }
}

/// A tile's outputs, and the total size of the points that they come from.
#[inline(always)]
fn tile_outputs<S: Simd>(isa: Isa<S>, sums: &[Block], stride: usize) -> ([[Block; 2]; 2], Block) {
    let (mut cols, mut sizes) = ([[[0.0; LANES]; 2]; 4], [[0.0; LANES]; 4]);
    for j in 0..4 {
        let col = &sums[j * stride..];
        let points = [&col[0], &col[4 * stride], &col[8 * stride], &col[12 * stride]];
        (cols[j], sizes[j]) = (outputs(isa, points), magnitude(isa, points));
    }
    let [a, b, c, d] = &cols;
    let upper = outputs(isa, [&a[0], &b[0], &c[0], &d[0]]);
    let lower = outputs(isa, [&a[1], &b[1], &c[1], &d[1]]);
    ([upper, lower], magnitude(isa, [&sizes[0], &sizes[1], &sizes[2], &sizes[3]]))
}

/// Whether an output can be trusted, given the total size of its tile's points. It cannot if that is
/// infinite or NaN.
#[inline(always)]
fn is_accurate(size: f32, value: f32, typical: f32) -> bool {
    (size <= f32::MAX) & (size * MAX_CANCELLATION.recip() <= value.abs().max(typical))
}

#[inline(always)]
fn are_accurate(sizes: &Block, values: &Block, typical: f32) -> bool {
    let mut all = true;
    for lane in 0..LANES {
        all &= is_accurate(sizes[lane], values[lane], typical);
    }
    all
}
