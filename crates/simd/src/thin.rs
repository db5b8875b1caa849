//! The product of a long operand with a few vectors. Each element of the long one is used as soon as
//! it is loaded and widened, so the product runs at the speed of memory.

use std::ops::Range;

use pulp::Simd;

use crate::blocked::{Parts, STEP, Streamed, threads_for};
use crate::floats::{Float, Floats, with_floats};
use crate::isa::{Block, Isa, Kernel, LANES, dispatch, prefetch};
use crate::matrix::Matrix;
use crate::output::Output;
use crate::quantized::Quantized;
use crate::scratch::Scratch;

/// [`STEP`] neighbouring terms of a line.
pub type Step = [Block; 2];

/// The most terms that one lane adds up before its sum moves to another, which keeps a long sum
/// accurate.
const SUM_BLOCK: usize = 1024;

/// Loading an element from memory takes about as long as this many multiplications in a blocked
/// product.
const LOAD_COST: usize = 4;

/// An operand whose lines run along memory.
pub trait Decode {
    /// Calls `take` with the index and the terms of each of these steps.
    fn steps<S: Simd>(
        &self,
        isa: Isa<S>,
        line: usize,
        steps: Range<usize>,
        take: impl FnMut(usize, &Step),
    );

    fn term(&self, line: usize, term: usize) -> f32;
}

#[derive(Clone, Copy)]
pub enum Long<'a> {
    Floats(Matrix<'a>),
    /// It must be in steps.
    Quantized(Quantized<'a>),
}

/// The product has a row for each of `few`'s, and a column for each of `long`'s. A task takes about
/// `task` of those, and if that is all of them, one thread does all.
pub fn multiply(few: Matrix<'_>, long: Long<'_>, task: usize, output: Output<'_>) {
    /// The sums of so many lines stay in the first cache. Lines that run across memory are always
    /// taken in long runs.
    const MAX_RUN: usize = 2048;

    let (count, is_along) = match long {
        Long::Floats(matrix) => (matrix.rows, matrix.is_by_rows),
        Long::Quantized(weights) => (weights.rows, true),
    };
    let mut buffer = Scratch::default();
    let (values, stride) = few.read(0..few.rows, 0..few.cols, &mut buffer);
    let vectors = &Vec::from_iter((0..few.rows).map(|row| &values[row * stride..][..few.cols]));
    let work = count.saturating_mul(few.cols * LOAD_COST * few.rows);
    let threads = if task >= count { 1 } else { threads_for(work) };
    let max_lines = if is_along { task.min(MAX_RUN) } else { MAX_RUN };
    let parts = Parts::new(count, if is_along { 1 } else { LANES }, max_lines, threads);
    parts.each(threads, |lines| {
        let (mut scratch, first) = (Scratch::default(), lines.start);
        let sums = scratch.floats(vectors.len() * lines.len());
        match long {
            Long::Quantized(long) => dispatch(Dots { long, first, vectors, sums }),
            Long::Floats(Matrix { values, stride, is_by_rows, .. }) => {
                with_floats!(values, |values| {
                    let long = Runs { values, stride };
                    if is_by_rows {
                        dispatch(Dots { long, first, vectors, sums });
                    } else {
                        dispatch(Sweeps { long, first, vectors, sums });
                    }
                })
            }
        }
        // SAFETY: parts do not overlap, and this task alone has this one.
        unsafe { output.write([0..vectors.len(), lines.clone()], sums, lines.len()) };
    });
}

/// Runs of floats that start `stride` apart.
struct Runs<'a, T> {
    values: &'a [T],
    stride: usize,
}

impl<T: Float> Decode for Runs<'_, T> {
    #[inline(always)]
    fn steps<S: Simd>(
        &self,
        isa: Isa<S>,
        line: usize,
        steps: Range<usize>,
        mut take: impl FnMut(usize, &Step),
    ) {
        let blocks = self.values[line * self.stride..].as_chunks::<LANES>().0;
        for (step, [low, high]) in steps.clone().zip(&blocks.as_chunks().0[steps]) {
            take(step, &[T::widen_block(isa, low), T::widen_block(isa, high)]);
        }
    }

    #[inline(always)]
    fn term(&self, line: usize, term: usize) -> f32 {
        self.values[line * self.stride + term].widened()
    }
}

/// A dot product of each vector with each of the lines from `first` on.
struct Dots<'a, D> {
    long: D,
    first: usize,
    vectors: &'a [&'a [f32]],
    /// A row for each vector.
    sums: &'a mut [f32],
}

impl<D: Decode> Kernel for Dots<'_, D> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        /// The vectors whose sums fit in registers.
        const AT_ONCE: usize = 4;

        let Self { long, first, vectors, sums } = self;
        let count = sums.len() / vectors.len();
        for at in 0..count {
            for (index, some) in vectors.chunks(AT_ONCE).enumerate() {
                let (line, out) = (first + at, &mut sums[index * AT_ONCE * count + at..]);
                match *some {
                    [a] => dots(isa, &long, line, [a], out, count),
                    [a, b] => dots(isa, &long, line, [a, b], out, count),
                    [a, b, c] => dots(isa, &long, line, [a, b, c], out, count),
                    _ => dots(isa, &long, line, [some[0], some[1], some[2], some[3]], out, count),
                }
            }
        }
    }
}

/// Writes a line's dot product with each vector to `out`, `stride` apart.
#[inline(always)]
fn dots<S: Simd, const COUNT: usize>(
    isa: Isa<S>,
    long: &impl Decode,
    line: usize,
    vectors: [&[f32]; COUNT],
    out: &mut [f32],
    stride: usize,
) {
    let terms = vectors[0].len();
    let (steps, mut totals) = (terms / STEP, [0.0; COUNT]);
    let mut stepped: [&[Step]; COUNT] = [&[]; COUNT];
    for at in 0..COUNT {
        stepped[at] = &vectors[at].as_chunks().0.as_chunks().0[..steps];
    }
    for first in (0..steps).step_by(SUM_BLOCK) {
        // With few vectors each has two sums, so that one addition need not wait for the last.
        let (mut sums, second) = ([[isa.splat(0.0); 2]; COUNT], usize::from(COUNT <= 2));
        long.steps(
            isa,
            line,
            first..steps.min(first + SUM_BLOCK),
            #[inline(always)]
            |step, [low, high]| {
                for at in 0..COUNT {
                    isa.add_product(&mut sums[at][0], low, &stepped[at][step][0]);
                    isa.add_product(&mut sums[at][second], high, &stepped[at][step][1]);
                }
            },
        );
        for at in 0..COUNT {
            let [mut low, high] = sums[at];
            isa.add(&mut low, &high);
            totals[at] += f64::from(isa.total(&low));
        }
    }
    for at in 0..COUNT {
        let mut rest = 0.0;
        for (term, value) in vectors[at].iter().enumerate().skip(steps * STEP) {
            rest += long.term(line, term) * value;
        }
        out[at * stride] = totals[at] as f32 + rest;
    }
}

/// The same for lines that run across memory: each term of all of them is a run, which is scaled
/// and added to the sums.
struct Sweeps<'a, T> {
    long: Runs<'a, T>,
    first: usize,
    vectors: &'a [&'a [f32]],
    sums: &'a mut [f32],
}

impl<T: Float> Kernel for Sweeps<'_, T> {
    #[inline(always)]
    fn run<S: Simd>(self, isa: Isa<S>) {
        /// The runs that are added between a load and a store of the sums.
        const AT_ONCE: usize = 8;

        let (terms, mut scratch) = (self.vectors[0].len(), Scratch::default());
        let partial = scratch.floats(self.sums.len());
        self.sums.fill(0.0);
        for first in (0..terms).step_by(SUM_BLOCK) {
            let (mut term, end) = (first, terms.min(first + SUM_BLOCK));
            partial.fill(0.0);
            while term < end {
                term += match end - term {
                    AT_ONCE.. => self.sweep::<S, AT_ONCE>(isa, term, partial),
                    _ => self.sweep::<S, 1>(isa, term, partial),
                };
            }
            for (sum, partial) in self.sums.iter_mut().zip(&*partial) {
                *sum += partial;
            }
        }
    }
}

impl<T: Float> Sweeps<'_, T> {
    /// Adds `TERMS` terms from `term` on, and returns their number.
    #[inline(always)]
    fn sweep<S: Simd, const TERMS: usize>(
        &self,
        isa: Isa<S>,
        term: usize,
        sums: &mut [f32],
    ) -> usize {
        let (Runs { values, stride }, count) = (&self.long, sums.len() / self.vectors.len());
        let mut runs: [&[T]; TERMS] = [&[]; TERMS];
        for (at, run) in runs.iter_mut().enumerate() {
            *run = &values[(term + at) * stride + self.first..][..count];
        }
        for (vector, sums) in self.vectors.iter().zip(sums.chunks_mut(count)) {
            let mut factors = [0.0; TERMS];
            factors.copy_from_slice(&vector[term..][..TERMS]);
            let (blocks, rest) = sums[..count].as_chunks_mut::<LANES>();
            for (index, block) in blocks.iter_mut().enumerate() {
                let mut sum = *block;
                for at in 0..TERMS {
                    let terms = &runs[at].as_chunks().0[index];
                    prefetch(terms.as_ptr().wrapping_add(TERMS * stride));
                    isa.add_product(&mut sum, &isa.splat(factors[at]), &T::widen_block(isa, terms));
                }
                *block = sum;
            }
            for (sum, line) in rest.iter_mut().zip(blocks.len() * LANES..) {
                for at in 0..TERMS {
                    *sum += factors[at] * runs[at][line].widened();
                }
            }
        }
        TERMS
    }
}
