//! Weights of 4 or 8 bits as an operand. Their rows are the lines.

use std::ops::Range;

use pulp::Simd;

use crate::blocked::{STEP, Streamed};
use crate::floats::{Float, Floats, widen, with_floats};
use crate::isa::{Block, Isa, Kernel, LANES, dispatch};
use crate::scratch::Scratch;
use crate::thin::{Decode, Step};
use crate::tile::Ahead;

/// Each weight is `(q − zero) × scale`. At 4 bits, an even column is the low half of its byte.
#[derive(Clone, Copy)]
pub struct Quantized<'a> {
    pub bytes: &'a [u8],
    /// One for each group of each row.
    pub scales: Floats<'a>,
    /// Likewise, or else empty, and then the zero is the middle of the range.
    pub zeros: Floats<'a>,
    pub bits: usize,
    /// The neighbouring columns that share a scale and a zero.
    pub group: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Quantized<'_> {
    /// Whether its weights are decoded in vectors.
    pub(crate) fn is_in_steps(&self) -> bool {
        self.group.is_multiple_of(STEP)
    }

    #[inline(always)]
    fn middle(&self) -> f32 {
        f32::from(1u8 << (self.bits - 1))
    }

    /// Fills `out` with the weights from this one on. Those of all rows are counted together.
    fn decode_each(&self, first: usize, out: &mut [f32]) {
        let mut done = 0;
        while done < out.len() {
            let group = (first + done) / self.group;
            let end = out.len().min((group + 1) * self.group - first);
            let scale = with_floats!(self.scales, |all| all[group].widened());
            let zero = with_floats!(self.zeros, |all| all.get(group).map(|zero| zero.widened()));
            let zero = zero.unwrap_or(self.middle());
            for (out, index) in out[done..end].iter_mut().zip(first + done..) {
                let bit = index * self.bits;
                let q = (self.bytes[bit / 8] >> (bit % 8)) & (u8::MAX >> (8 - self.bits));
                *out = (f32::from(q) - zero) * scale;
            }
            done = end;
        }
    }

    /// Calls `take` with each step of a row's terms. A step takes `BYTES` bytes.
    #[inline(always)]
    fn steps_of<S: Simd, const BYTES: usize>(
        &self,
        isa: Isa<S>,
        row: usize,
        steps: Range<usize>,
        mut take: impl FnMut(usize, &Step),
    ) {
        /// The steps whose scales and zeros are widened at once.
        const AT_ONCE: usize = 4 * LANES;

        let per_group = self.group / STEP;
        let (start, bytes) = (row * (self.cols / STEP), self.bytes.as_chunks::<BYTES>().0);
        let (mut scales, mut zeros) = ([0.0; AT_ONCE], [self.middle(); AT_ONCE]);
        for first in steps.clone().step_by(AT_ONCE) {
            let (at, count) = (start + first, AT_ONCE.min(steps.end - first));
            let (group, mut phase) = (at / per_group, at % per_group);
            let groups = (phase + count).div_ceil(per_group);
            with_floats!(self.scales, |all| widen(isa, &all[group..], &mut scales[..groups]));
            if self.zeros.len() > 0 {
                with_floats!(self.zeros, |all| widen(isa, &all[group..], &mut zeros[..groups]));
            }
            let mut group = 0;
            for (step, bytes) in (first..).zip(&bytes[at..][..count]) {
                let (zero, scale) = (zeros[group % AT_ONCE], scales[group % AT_ONCE]);
                let (low, high) = bytes.split_at(BYTES / 2);
                take(step, &[decode(isa, low, zero, scale), decode(isa, high, zero, scale)]);
                phase += 1;
                if phase == per_group {
                    (group, phase) = (group + 1, 0);
                }
            }
        }
    }
}

/// A block of weights, from 8 bytes at 4 bits, or from 16 at 8.
#[inline(always)]
fn decode<S: Simd>(isa: Isa<S>, bytes: &[u8], zero: f32, scale: f32) -> Block {
    let (mut codes, mut block) = ([0; LANES], [0.0; LANES]);
    if bytes.len() == LANES {
        for lane in 0..LANES {
            codes[lane] = bytes[lane].into();
        }
    } else {
        let words = bytes.as_chunks().0;
        codes = isa.nibbles([u32::from_le_bytes(words[0]), u32::from_le_bytes(words[1])]);
    }
    for lane in 0..LANES {
        block[lane] = (codes[lane].cast_signed() as f32 - zero) * scale;
    }
    block
}

impl Decode for Quantized<'_> {
    #[inline(always)]
    fn steps<S: Simd>(
        &self,
        isa: Isa<S>,
        line: usize,
        steps: Range<usize>,
        take: impl FnMut(usize, &Step),
    ) {
        if self.bits == 4 {
            self.steps_of::<S, { STEP / 2 }>(isa, line, steps, take);
        } else {
            self.steps_of::<S, STEP>(isa, line, steps, take);
        }
    }

    #[inline(always)]
    fn term(&self, line: usize, term: usize) -> f32 {
        let mut weight = [0.0];
        self.decode_each(line * self.cols + term, &mut weight);
        weight[0]
    }
}

impl Streamed for Quantized<'_> {
    fn read<'a>(
        &'a self,
        lines: Range<usize>,
        terms: Range<usize>,
        buffer: &'a mut Scratch,
    ) -> (&'a [f32], usize) {
        let (out, len) = (buffer.floats(lines.len() * terms.len()), terms.len());
        if self.is_in_steps() {
            dispatch(Rows { weights: self, first: lines.start, terms, out });
        } else {
            for (line, out) in lines.zip(out.chunks_mut(len)) {
                self.decode_each(line * self.cols + terms.start, out);
            }
        }
        (out, len)
    }

    fn ahead(&self, lines: Range<usize>, terms: Range<usize>) -> Ahead {
        let bytes = |weights: usize| weights * self.bits / 8;
        let start = bytes(lines.start * self.cols + terms.start);
        Ahead::new(self.bytes, start, lines.len(), bytes(terms.len()), bytes(self.cols))
    }
}

/// Fills `out` with whole steps of the rows from `first` on.
struct Rows<'a> {
    weights: &'a Quantized<'a>,
    first: usize,
    terms: Range<usize>,
    out: &'a mut [f32],
}

impl Kernel for Rows<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        let steps = self.terms.start / STEP..self.terms.end / STEP;
        for (row, out) in (self.first..).zip(self.out.chunks_mut(self.terms.len())) {
            let out: &mut [Step] = bytemuck::cast_slice_mut(out);
            self.weights.steps(
                isa,
                row,
                steps.clone(),
                #[inline(always)]
                |step, weights| out[step - steps.start] = *weights,
            );
        }
    }
}
