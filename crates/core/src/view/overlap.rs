//! Whether two views of one tensor share an element.
//!
//! They do if some index of each gives the same position. That is a linear equation in bounded
//! integers, which a search solves quickly because each stride exceeds most of those below it.

use std::collections::BTreeMap;

use super::View;

/// The search gives up after this many steps, which take a few milliseconds.
const MAX_STEPS: usize = 1 << 20;

/// One unknown of the equation, and what the search needs to know of those after it.
struct Term {
    stride: usize,
    max_index: usize,
    /// The largest sum of the later terms.
    rest: usize,
    /// Every sum of this term and the later ones is a multiple of it.
    divisor: usize,
}

impl View {
    /// It is also true in the rare case that this cannot be ruled out quickly.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.span(), other.span());
        if own.start.max(others.start) >= own.end.min(others.end) {
            return false;
        }
        // One view is walked up from its first element, and the other down from its last. They
        // overlap if the two walks can add up to the distance between those.
        let mut max_indices = BTreeMap::<usize, usize>::new();
        for axis in self.axes.iter().chain(&other.axes).filter(|axis| axis.reach() != 0) {
            *max_indices.entry(axis.stride.unsigned_abs()).or_default() += axis.size - 1;
        }
        let (mut terms, mut rest, mut divisor) = (Vec::new(), 0, 0);
        for (stride, max_index) in max_indices {
            divisor = gcd(divisor, stride);
            terms.push(Term { stride, max_index, rest, divisor });
            rest += stride * max_index;
        }
        terms.reverse();
        can_sum_to(others.end - 1 - own.start, &terms, &mut 0)
    }
}

fn can_sum_to(sum: usize, terms: &[Term], steps: &mut usize) -> bool {
    let Some((term, later)) = terms.split_first() else { return sum == 0 };
    *steps += 1;
    if *steps > MAX_STEPS {
        return true;
    }
    let min_index = sum.saturating_sub(term.rest).div_ceil(term.stride);
    let mut indices = min_index..=term.max_index.min(sum / term.stride);
    sum.is_multiple_of(term.divisor)
        && indices.any(|index| can_sum_to(sum - index * term.stride, later, steps))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
