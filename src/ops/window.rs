//! What the CPU kernels of convolutions and pools share: a window that slides over a plane.

use std::ops::Range;

use crate::error::Result;
use crate::kernel::CpuCall;

/// One of a plane's two axes.
pub(super) struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub pad: usize,
    pub dilation: usize,
}

impl Axis {
    fn new(call: &CpuCall<'_>, names: [&str; 6]) -> Result<Self> {
        let [input, output, taps, stride, pad, dilation] = names.map(|name| call.integer(name));
        Ok(Self {
            input: input?,
            output: output?,
            taps: taps?,
            stride: stride?,
            pad: pad?,
            dilation: dilation?,
        })
    }

    /// The outputs for which a tap covers an element, and not padding.
    pub fn inside(&self, tap: usize) -> Range<usize> {
        let reaching = |at: usize| at.saturating_sub(tap * self.dilation).div_ceil(self.stride);
        reaching(self.pad)..reaching(self.pad + self.input)
    }

    /// The element that a tap covers for one of those outputs.
    pub fn source(&self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.pad
    }
}

pub(super) struct Window {
    pub down: Axis,
    pub across: Axis,
}

impl Window {
    /// `size` has the names of its height and its width. The kernel derives `OUT_H` and `OUT_W`.
    pub fn new(call: &CpuCall<'_>, size: [&str; 2]) -> Result<Self> {
        Ok(Self {
            down: Axis::new(call, ["h", "OUT_H", size[0], "stride_h", "pad_h", "dilation_h"])?,
            across: Axis::new(call, ["w", "OUT_W", size[1], "stride_w", "pad_w", "dilation_w"])?,
        })
    }

    pub fn input_area(&self) -> usize {
        self.down.input * self.across.input
    }

    pub fn output_area(&self) -> usize {
        self.down.output * self.across.output
    }

    /// The row and the column of each tap, in order.
    pub fn taps(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.down.taps).flat_map(|i| (0..self.across.taps).map(move |j| [i, j]))
    }

    /// Updates each of `pixels`, a run of the output from `first` on, with the element of `plane`
    /// that a tap covers for it. A pixel for which that is padding is left alone.
    #[inline(always)]
    pub fn apply<T>(
        &self,
        plane: &[f32],
        [i, j]: [usize; 2],
        first: usize,
        pixels: &mut [T],
        update: impl Fn(&mut T, f32),
    ) {
        let Self { down, across } = self;
        let (rows, cols, width) = (down.inside(i), across.inside(j), across.output);
        let end = first + pixels.len();
        for row in rows.start.max(first / width)..rows.end.min(end.div_ceil(width)) {
            let start = first.max(row * width + cols.start);
            let stop = end.min(row * width + cols.end.min(width));
            if start >= stop {
                continue;
            }
            let at = down.source(row, i) * across.input + across.source(start - row * width, j);
            let pixels = pixels[start - first..stop - first].iter_mut();
            // The first case is apart so that the compiler vectorises it.
            if across.stride == 1 {
                pixels.zip(&plane[at..]).for_each(|(pixel, &x)| update(pixel, x));
            } else {
                pixels.zip(plane[at..].chunks(across.stride)).for_each(|(it, x)| update(it, x[0]));
            }
        }
    }
}
