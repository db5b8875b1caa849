//! The kinds of view. Kernels are chosen and proven for each kind, and not for each offset or stride.

use std::fmt;

use fastrand::Rng;

use super::{Axis, View};
use crate::kernel::DType;

/// How the elements along a view's last axis lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rows {
    Strided,
    /// Next to each other.
    Dense,
    /// Next to each other, and each row starts at a whole vector.
    Aligned,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ViewKind {
    pub rank: usize,
    pub rows: Rows,
    /// Whether it has a stride of 0.
    pub is_broadcast: bool,
    /// Whether it has a negative stride.
    pub is_reversed: bool,
    /// Whether its positions overflow an `i32`.
    pub is_huge: bool,
}

/// The elements in a vector: at least four, and a multiple of 16 bytes.
fn vector_len(dtype: DType) -> usize {
    16 >> dtype.size().trailing_zeros().min(2)
}

impl ViewKind {
    /// The view must be [normalised](View::normalised).
    pub fn of(view: &View, dtype: DType) -> Self {
        let rows = match view.axes.split_last() {
            Some((Axis { stride: 1, .. }, outer)) => {
                let strides = outer.iter().map(|axis| axis.stride.unsigned_abs());
                let mut starts = strides.chain([view.offset]);
                let is_aligned = starts.all(|start| start.is_multiple_of(vector_len(dtype)));
                if is_aligned { Rows::Aligned } else { Rows::Dense }
            }
            Some(_) => Rows::Strided,
            None => Rows::Aligned,
        };
        Self {
            rank: view.axes.len(),
            rows,
            is_broadcast: view.is_broadcast(),
            is_reversed: view.axes.iter().any(|axis| axis.stride < 0),
            is_huge: view.span().end > i32::MAX as usize,
        }
    }

    /// A random kind with this many axes. A view that is written cannot be broadcast.
    pub fn draw(rank: usize, is_written: bool, random: &mut Rng) -> Self {
        let rows = [Rows::Strided, Rows::Dense, Rows::Aligned];
        Self {
            rank,
            rows: if rank == 1 { Rows::Strided } else { rows[random.usize(..rows.len())] },
            is_broadcast: !is_written && random.u8(..3) == 0,
            is_reversed: random.u8(..3) == 0,
            is_huge: false,
        }
    }

    /// A random view of this kind. If the shape has too few axes, its first is split into several.
    ///
    /// The axes lie in memory in a random order, with small gaps.
    pub fn draw_view(self, shape: &[usize], dtype: DType, random: &mut Rng) -> View {
        /// Enough to start anywhere in a vector, and past the first.
        const MAX_OFFSET: usize = 40;

        let unit = if self.rows == Rows::Aligned { vector_len(dtype) } else { 1 };
        let mut sizes = factors(shape[0], self.rank + 1 - shape.len(), unit, random);
        sizes.extend(&shape[1..]);
        let mut view = View::contiguous(0, &sizes);

        let last = self.rank - 1;
        let has_dense_rows = self.rows != Rows::Strided;
        let mut order = Vec::from_iter(0..if has_dense_rows { last } else { self.rank });
        let mut pick = |is_wanted: bool, among: &mut Vec<usize>| {
            random.shuffle(among);
            if is_wanted && !among.is_empty() {
                1 + random.usize(..among.len().div_ceil(2))
            } else {
                0
            }
        };
        let broadcast = pick(self.is_broadcast, &mut order);
        for axis in order.drain(..broadcast) {
            view.axes[axis].stride = 0;
        }
        let reversed = pick(self.is_reversed, &mut order);
        let reversed = order[..reversed].to_vec();
        random.shuffle(&mut order);

        let mut filled = if has_dense_rows { sizes[last].max(1) } else { 1 + random.usize(..2) };
        for axis in order {
            // A gap is a small part of its stride, so that the tensor is not far larger than the view.
            let gap =
                random.usize(..=(filled / 4).min(3)) + usize::from(filled == 1 && axis == last);
            let stride = (filled + gap).next_multiple_of(unit);
            view.axes[axis].stride = stride as isize;
            filled = stride * sizes[axis].max(1);
        }
        view.offset = random.usize(..=MAX_OFFSET / unit) * unit;
        reversed.into_iter().fold(view, |view, axis| view.step_by(axis, -1)).normalised()
    }
}

/// `count` numbers whose product is `product`. Where it can be, the last is a multiple of `unit`
/// three times in four.
fn factors(mut product: usize, count: usize, unit: usize, random: &mut Rng) -> Vec<usize> {
    let mut factors = vec![1; count];
    if product.is_multiple_of(unit) && random.u8(..4) > 0 {
        (factors[count - 1], product) = (unit, product / unit);
    }
    let mut prime = 2;
    while prime * prime <= product {
        if product.is_multiple_of(prime) {
            factors[random.usize(..count)] *= prime;
            product /= prime;
        } else {
            prime += 1;
        }
    }
    factors[random.usize(..count)] *= product;
    factors
}

/// `view(2,dense_rows,broadcast)`. Profiles are keyed by this text.
impl fmt::Display for ViewKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [
            (self.rows == Rows::Dense, ",dense_rows"),
            (self.rows == Rows::Aligned, ",aligned"),
            (self.is_broadcast, ",broadcast"),
            (self.is_reversed, ",reversed"),
            (self.is_huge, ",huge"),
        ];
        let words = words.into_iter().filter(|&(holds, _)| holds).map(|(_, word)| word);
        write!(f, "view({}{})", self.rank, String::from_iter(words))
    }
}
