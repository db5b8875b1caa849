//! What the CPU kernels of convolutions and pools share: a window that slides over a plane.

use std::ops::Range;

use crate::error::Result;
use crate::kernel::CpuCall;

/// One of a plane's two axes.
#[derive(Clone, Copy)]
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
        reaching(self.pad)..reaching(self.pad + self.input).min(self.output)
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

    /// Updates each of the output's `pixels` with the element of `plane` that a tap covers for it. A
    /// pixel for which that is padding is left alone.
    #[inline(always)]
    pub fn apply<T>(
        &self,
        plane: &[f32],
        [i, j]: [usize; 2],
        pixels: &mut [T],
        update: impl Fn(&mut T, f32),
    ) {
        let Self { down, across } = self;
        let cols = across.inside(j);
        if cols.is_empty() {
            return;
        }
        for row in down.inside(i) {
            let x = &plane[down.source(row, i) * across.input + across.source(cols.start, j)..];
            let pixels = &mut pixels[row * across.output..][cols.clone()];
            // The usual strides are apart so that the compiler vectorises them.
            match across.stride {
                1 => update_every(1, pixels, x, &update),
                2 => update_every(2, pixels, x, &update),
                stride => update_every(stride, pixels, x, &update),
            }
        }
    }
}

#[inline(always)]
fn update_every<T>(stride: usize, pixels: &mut [T], x: &[f32], update: impl Fn(&mut T, f32)) {
    // The last element may end the plane, and so lack a whole stride.
    let whole = pixels.len().min(x.len() / stride);
    for (pixel, x) in pixels.iter_mut().zip(x.chunks_exact(stride)) {
        update(pixel, x[0]);
    }
    if let Some(pixel) = pixels.get_mut(whole) {
        update(pixel, x[whole * stride]);
    }
}
