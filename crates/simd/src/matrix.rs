//! A matrix of floats as an operand. Its rows are the lines.

use std::ops::Range;

use pulp::Simd;

use crate::blocked::{Packed, Streamed};
use crate::floats::{Float, Floats, widen, with_floats};
use crate::isa::{Block, Isa, Kernel, LANES, dispatch, prefetch};
use crate::scratch::Scratch;
use crate::tile::{Ahead, STRIP};
use crate::transpose::transpose;

/// A matrix in a slice. Either its rows or its columns run along memory.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) values: Floats<'a>,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// The distance between the rows if they run along memory, and else between the columns.
    pub(crate) stride: usize,
    pub(crate) is_by_rows: bool,
}

impl<'a> Matrix<'a> {
    /// Its first row starts at the element `start`, and each other `stride` after the last.
    pub fn strided(values: Floats<'a>, start: usize, shape: [usize; 2], stride: usize) -> Self {
        let ([rows, cols], values) = (shape, values.skip(start));
        assert!(rows == 0 || (rows - 1) * stride + cols <= values.len());
        Self { values, rows, cols, stride, is_by_rows: true }
    }

    pub fn new(values: &'a [f32], shape: [usize; 2]) -> Self {
        Self::strided(Floats::F32(values), 0, shape, shape[1])
    }

    pub fn transposed(self) -> Self {
        let (rows, cols) = (self.cols, self.rows);
        // A column with no gaps becomes a row that runs along memory.
        if rows == 1 && self.is_by_rows && self.stride == 1 {
            return Self { rows, cols, stride: cols, ..self };
        }
        Self { rows, cols, is_by_rows: !self.is_by_rows, ..self }
    }

    /// A rectangle as it is stored, in f32, and the distance between its runs.
    fn stored<'b>(
        &'b self,
        runs: Range<usize>,
        within: Range<usize>,
        buffer: &'b mut Scratch,
    ) -> (&'b [f32], usize) {
        if within.is_empty() {
            return (&[], 0);
        }
        let (values, len) =
            (self.values.skip(runs.start * self.stride + within.start), within.len());
        if let Floats::F32(values) = values {
            return (values, self.stride);
        }
        let out = buffer.floats(runs.len() * len);
        dispatch(Widen { values, stride: self.stride, len, out });
        (out, len)
    }
}

impl Streamed for Matrix<'_> {
    /// Lines that run across memory share their cache lines.
    fn lines_at_once(&self) -> usize {
        if self.is_by_rows { STRIP } else { 8 * STRIP }
    }

    fn read<'a>(
        &'a self,
        lines: Range<usize>,
        terms: Range<usize>,
        buffer: &'a mut Scratch,
    ) -> (&'a [f32], usize) {
        if self.is_by_rows {
            return self.stored(lines, terms, buffer);
        }
        let (shape, mut wide) = ([terms.len(), lines.len()], Scratch::default());
        let out = buffer.floats(shape[0] * shape[1]);
        if !out.is_empty() {
            transpose(self.stored(terms, lines, &mut wide), shape, (out, shape[0]));
        }
        (out, shape[0])
    }

    fn ahead(&self, lines: Range<usize>, terms: Range<usize>) -> Ahead {
        let (runs, within) = if self.is_by_rows { (lines, terms) } else { (terms, lines) };
        let start = runs.start * self.stride + within.start;
        with_floats!(self.values, |all| Ahead::new(
            all,
            start,
            runs.len(),
            within.len(),
            self.stride
        ))
    }
}

impl Packed for Matrix<'_> {
    fn pack(&self, lines: Range<usize>, terms: Range<usize>, panels: &mut [Block]) {
        // What was there might be subnormal, which slows some processors.
        if !lines.len().is_multiple_of(LANES) {
            panels[lines.len() / LANES * terms.len()..].fill([0.0; LANES]);
        }
        if !self.is_by_rows {
            let values = self.values.skip(terms.start * self.stride + lines.start);
            return dispatch(Spread { values, stride: self.stride, lines: lines.len(), panels });
        }
        let mut wide = Scratch::default();
        for (first, panel) in lines.clone().step_by(LANES).zip(panels.chunks_mut(terms.len())) {
            let some = first..lines.end.min(first + LANES);
            let (shape, to) = ([some.len(), terms.len()], (panel.as_flattened_mut(), LANES));
            transpose(self.stored(some, terms.clone(), &mut wide), shape, to);
        }
    }
}

/// Fills `out` with runs of `len` values, which are `stride` apart.
struct Widen<'a> {
    values: Floats<'a>,
    stride: usize,
    len: usize,
    out: &'a mut [f32],
}

impl Kernel for Widen<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        for (run, out) in self.out.chunks_mut(self.len).enumerate() {
            with_floats!(self.values, |values| widen(isa, &values[run * self.stride..], out));
        }
    }
}

/// Packs lines that run across memory, so that each term of all of them is one run.
struct Spread<'a> {
    values: Floats<'a>,
    stride: usize,
    lines: usize,
    panels: &'a mut [Block],
}

impl Kernel for Spread<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        with_floats!(self.values, |values| self.spread(isa, values));
    }
}

impl Spread<'_> {
    #[inline(always)]
    fn spread<S: Simd, T: Float>(self, isa: Isa<S>, values: &[T]) {
        /// The runs are too short for the processor to foresee, so each is asked for this early.
        const TERMS_AHEAD: usize = 8;

        let terms = self.panels.len() / self.lines.div_ceil(LANES);
        for term in 0..terms {
            let (blocks, rest) = values[term * self.stride..][..self.lines].as_chunks();
            for (panel, block) in blocks.iter().enumerate() {
                prefetch(block.as_ptr().wrapping_add(TERMS_AHEAD * self.stride));
                self.panels[panel * terms + term] = T::widen_block(isa, block);
            }
            if !rest.is_empty() {
                widen(isa, rest, &mut self.panels[blocks.len() * terms + term][..rest.len()]);
            }
        }
    }
}
