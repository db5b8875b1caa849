//! The windows of a convolution as an operand, so that they are never unfolded in full.

use std::ops::Range;

use pulp::Simd;

use crate::blocked::Packed;
use crate::isa::{Block, Isa, Kernel, LANES, dispatch};

/// Images in which the neighbouring outputs of a row read neighbouring elements, and every term is
/// at a fixed distance from its output's first. Each output is a line.
#[derive(Clone, Copy)]
pub struct Windows<'a> {
    /// It goes on for at least [`Self::SLACK`] elements after the last that is a term.
    pub images: &'a [f32],
    /// Where each term of the first output is.
    pub terms: &'a [usize],
    /// The outputs of one image.
    pub height: usize,
    pub width: usize,
    /// How far apart the terms of neighbouring rows of outputs are, and those of neighbouring images.
    pub row_stride: usize,
    pub image_stride: usize,
}

impl Windows<'_> {
    pub const SLACK: usize = LANES;
}

impl Packed for Windows<'_> {
    fn pack(&self, lines: Range<usize>, terms: Range<usize>, panels: &mut [Block]) {
        let terms = &self.terms[terms];
        for (first, panel) in lines.clone().step_by(LANES).zip(panels.chunks_mut(terms.len())) {
            let (mut runs, mut count) = ([Run::default(); LANES], 0);
            let mut line = first;
            while line < lines.end.min(first + LANES) {
                let (row, col) = (line / self.width, line % self.width);
                let image = row / self.height * self.image_stride;
                let start = image + row % self.height * self.row_stride + col;
                let run = Run { start, lane: line - first };
                if count == 0 || runs[count - 1].start + run.lane != start + runs[count - 1].lane {
                    runs[count] = run;
                    count += 1;
                }
                line += self.width - col;
            }
            dispatch(Gather { images: self.images, terms, runs: &runs[..count], panel });
        }
    }
}

/// Outputs whose terms are neighbours, from this lane of a panel on.
#[derive(Clone, Copy, Default)]
struct Run {
    start: usize,
    lane: usize,
}

struct Gather<'a> {
    images: &'a [f32],
    terms: &'a [usize],
    runs: &'a [Run],
    panel: &'a mut [Block],
}

impl Kernel for Gather<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: Isa<S>) {
        match *self.runs {
            [a] => self.copy(&[a]),
            [a, b] => self.copy(&[a, b]),
            [a, b, c] => self.copy(&[a, b, c]),
            _ => {
                let runs = self.runs;
                self.copy(runs)
            }
        }
    }
}

impl Gather<'_> {
    /// Each run is copied as a whole block, and the next run overwrites the excess.
    #[inline(always)]
    fn copy(self, runs: &[Run]) {
        let Some((&last, terms)) = self.terms.split_last() else { return };
        let panel = self.panel.as_flattened_mut();
        for (index, &term) in terms.iter().enumerate() {
            let out = &mut panel[index * LANES..][..2 * LANES];
            for run in runs {
                let from = &self.images[term + run.start..term + run.start + LANES];
                out[run.lane % LANES..][..LANES].copy_from_slice(from);
            }
        }
        for run in runs {
            let out = &mut panel[terms.len() * LANES + run.lane..];
            out.copy_from_slice(&self.images[last + run.start..][..LANES - run.lane]);
        }
    }
}
