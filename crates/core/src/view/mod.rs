//! Where a view's elements lie in its tensor.

mod copy;
mod kind;
mod overlap;
#[cfg(test)]
mod tests;

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

pub use kind::{Rows, ViewKind};

/// The most axes whose strides a kernel can read.
pub const MAX_AXES: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    /// The distance from one element to the next along it, in elements.
    pub stride: isize,
}

impl Axis {
    /// An axis that adds nothing to a view.
    pub const SINGLE: Self = Self { size: 1, stride: 0 };

    /// The distance from its first element to its last.
    fn reach(self) -> isize {
        self.size.saturating_sub(1) as isize * self.stride
    }
}

/// The element at an index lies at `offset`, plus each part of the index times its axis's stride.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    pub offset: usize,
    /// The outermost first.
    pub axes: SmallVec<[Axis; 4]>,
}

impl View {
    /// Elements in row-major order, with no gaps.
    pub fn contiguous(offset: usize, shape: &[usize]) -> Self {
        let (mut axes, mut stride) = (SmallVec::new(), 1);
        for &size in shape.iter().rev() {
            axes.push(Axis { size, stride });
            stride = stride.saturating_mul(size as isize);
        }
        axes.reverse();
        Self { offset, axes }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    pub fn is_contiguous(&self) -> bool {
        self.len() <= 1 || matches!(self.merged().axes[..], [Axis { stride: 1, .. }])
    }

    /// Whether it shows some element more than once.
    pub fn is_broadcast(&self) -> bool {
        self.axes.iter().any(|axis| axis.size > 1 && axis.stride == 0)
    }

    /// From the first element in memory to the last.
    pub fn span(&self) -> Range<usize> {
        if self.len() == 0 {
            return self.offset..self.offset;
        }
        let reaches = || self.axes.iter().map(|axis| axis.reach());
        let before: isize = reaches().filter(|&reach| reach < 0).sum();
        let after: isize = reaches().filter(|&reach| reach > 0).sum();
        self.offset - before.unsigned_abs()..self.offset + after.unsigned_abs() + 1
    }

    /// The same elements in the same order, in the fewest axes. There is at least one.
    pub fn merged(&self) -> Self {
        let mut axes = SmallVec::<[Axis; 4]>::new();
        for &inner in self.axes.iter().filter(|axis| axis.size != 1) {
            match axes.last_mut() {
                Some(outer) if outer.stride == inner.stride * inner.size as isize => {
                    *outer = Axis { size: outer.size * inner.size, stride: inner.stride }
                }
                _ => axes.push(inner),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { size: 1, stride: 1 });
        }
        Self { offset: self.offset, axes }
    }

    /// The same, but its last `kept` axes stay as they are.
    pub fn merged_before(&self, kept: usize) -> Self {
        let (leading, kept) = self.axes.split_at(self.axes.len() - kept);
        let mut view = Self { offset: self.offset, axes: leading.into() }.merged();
        view.axes.extend_from_slice(kept);
        view
    }

    /// Gives each axis of one element a fixed stride, so that it does not change the view's kind.
    pub fn normalised(mut self) -> Self {
        for (place, axis) in self.axes.iter_mut().rev().enumerate() {
            if axis.size == 1 {
                axis.stride = (place == 0).into();
            }
        }
        self
    }

    /// A range of one axis. The range must be within the axis.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        let moved = range.start as isize * self.axes[axis].stride;
        self.offset = self.offset.saturating_add_signed(moved);
        self.axes[axis].size = range.len();
        self
    }

    /// Every `step`th element of one axis. A negative step goes back from the last. It is not 0.
    pub fn step_by(mut self, axis: usize, step: isize) -> Self {
        let old = self.axes[axis];
        let size = old.size.div_ceil(step.unsigned_abs());
        if step < 0 {
            self.offset = self.offset.saturating_add_signed(old.reach());
        }
        // A step past the axis's end could overflow, and is never taken.
        self.axes[axis] = Axis { size, stride: if size > 1 { old.stride * step } else { 0 } };
        self
    }

    /// Repeats it to fill a shape, by NumPy's rule. `None` if that rule does not allow it.
    pub fn broadcast_to(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.axes.len())?;
        let own = std::iter::repeat_n(&Axis::SINGLE, added).chain(&self.axes);
        let axes = own.zip(shape).map(|(&own, &size)| match own.size {
            1 => Some(Axis { size, stride: 0 }),
            same if same == size => Some(own),
            _ => None,
        });
        Some(Self { offset: self.offset, axes: axes.collect::<Option<_>>()? })
    }

    /// The same elements in a shape that holds as many. `None` if no strides can give that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        if self.is_contiguous() {
            return Some(Self::contiguous(self.offset, shape));
        }
        let mut left = self.merged().axes;
        let mut axes: SmallVec<[Axis; 4]> = smallvec![Axis::SINGLE; shape.len()];
        for (axis, &size) in axes.iter_mut().zip(shape).rev().filter(|&(_, &size)| size > 1) {
            let old = left.pop().filter(|old| old.size.is_multiple_of(size))?;
            *axis = Axis { size, stride: old.stride };
            if old.size > size {
                left.push(Axis { size: old.size / size, stride: old.stride * size as isize });
            }
        }
        Some(Self { offset: self.offset, axes })
    }

    /// The bytes of its elements, each of which has `size`, in the fewest axes.
    pub fn in_bytes(&self, size: usize) -> Self {
        let scaled = |axis: &Axis| Axis { stride: axis.stride * size as isize, ..*axis };
        let axes = self.axes.iter().map(scaled).chain([Axis { size, stride: 1 }]);
        Self { offset: self.offset * size, axes: axes.collect() }.merged()
    }

    /// The inverse of [`Self::in_bytes`]. `None` unless it consists of whole, aligned elements.
    pub fn in_elements(&self, size: usize) -> Option<Self> {
        let (row, outer) = self.axes.split_last()?;
        let sizes = outer.iter().map(|axis| axis.stride.unsigned_abs());
        if row.stride != 1 || sizes.chain([self.offset, row.size]).any(|it| it % size != 0) {
            return None;
        }
        let scaled = |axis: &Axis| Axis { stride: axis.stride / size as isize, ..*axis };
        let axes = outer.iter().map(scaled).chain([Axis { size: row.size / size, stride: 1 }]);
        Some(Self { offset: self.offset / size, axes: axes.collect() }.merged())
    }
}

/// The shape that both of these broadcast to, by NumPy's rule.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}
