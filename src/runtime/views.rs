//! Views: tensors that share another's memory.

use std::ops::{Bound, RangeBounds};

use super::graph::{Recorder, ViewOperation};
use super::{Symbol, Tensor};
use crate::error::{Error, Result};
use crate::kernel::tensor_bytes;
use crate::view::View;

impl Tensor {
    /// A view of the same elements in another shape.
    ///
    /// It never copies. So it fails if it would join axes that are not evenly spaced in memory, as
    /// after [`Self::permute`]. Reshape a [`Self::contiguous`] copy then.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        if self.trace().is_some() {
            return self.reshape_to(&Vec::from_iter(shape.as_ref().iter().map(|&it| it.into())));
        }
        let (shape, own) = (shape.as_ref(), self.shape());
        if tensor_bytes(shape, self.dtype())? != self.bytes() {
            return Err(Error::call(format!(
                "the shape {shape:?} holds another number of elements than {own:?}"
            )));
        }
        let view = self.view().reshape(shape).ok_or_else(|| {
            Error::call(format!(
                "this view of shape {own:?} cannot become {shape:?} without a copy; \
                 reshape its `contiguous()`"
            ))
        })?;
        Ok(self.with_view(view, self.dtype()))
    }

    /// [`Self::reshape`], to a shape that may change between a graph's calls. See [`Self::sizes`].
    pub fn reshape_to(&self, sizes: &[Symbol]) -> Result<Self> {
        self.derive(ViewOperation::Reshape(sizes.into()))
    }

    /// A view of `len` indices from `start` on, along one axis. In a graph, either may be a
    /// [`Symbol`].
    pub fn narrow(
        &self,
        axis: usize,
        start: impl Into<Symbol>,
        len: impl Into<Symbol>,
    ) -> Result<Self> {
        self.derive(ViewOperation::Narrow(axis, start.into(), len.into()))
    }

    /// A view of a range along the first axis.
    pub fn rows(&self, rows: impl RangeBounds<usize>) -> Result<Self> {
        if self.trace().is_none() && self.shape().is_empty() {
            return Err(Error::call("a tensor with no axes has no rows"));
        }
        self.slice(0, rows)
    }

    /// A view of a range along one axis.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => Some(end.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => None,
        };
        if self.trace().is_some() {
            let end = end.map(Symbol::from).or(self.sizes().into_iter().nth(axis));
            return self.narrow(axis, start, end.unwrap_or(start.into()) - start);
        }
        let size = self.axis_size(axis)?;
        let end = end.unwrap_or(size);
        if start > end || end > size {
            return Err(Error::call(format!(
                "the indices {start}..{end} are not among the {size} of axis {axis}"
            )));
        }
        Ok(self.with_view(self.view().slice(axis, start..end), self.dtype()))
    }

    /// A view of every `step`th element along one axis. A negative step goes back from the last
    /// element, so -1 reverses the axis.
    pub fn step_by(&self, axis: usize, step: isize) -> Result<Self> {
        if self.trace().is_some() {
            return self.derive(ViewOperation::StepBy(axis, step));
        }
        self.axis_size(axis)?;
        if step == 0 {
            return Err(Error::call("a step cannot be 0"));
        }
        Ok(self.with_view(self.view().step_by(axis, step), self.dtype()))
    }

    /// A view with the axes in another order: its axis `i` is this tensor's axis `axes[i]`.
    pub fn permute(&self, axes: impl AsRef<[usize]>) -> Result<Self> {
        if self.trace().is_some() {
            return self.derive(ViewOperation::Permute(axes.as_ref().into()));
        }
        let (axes, own) = (axes.as_ref(), self.view());
        let rank = own.axes.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::call(format!(
                "{axes:?} does not list each axis of the shape {:?} once",
                self.shape()
            )));
        }
        let axes = axes.iter().map(|&axis| own.axes[axis]).collect();
        Ok(self.with_view(View { axes, ..own }, self.dtype()))
    }

    /// A view that repeats the elements to fill a shape, by NumPy's rule: axes are added at the
    /// front, and an axis of one element can have any length. If it repeats any element, it can be
    /// read but not written.
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        if self.trace().is_some() {
            return self.broadcast_to_sizes(&Vec::from_iter(shape.iter().map(|&it| it.into())));
        }
        tensor_bytes(shape, self.dtype())?;
        let view = self.view().broadcast_to(shape).ok_or_else(|| {
            Error::call(format!("the shape {:?} does not broadcast to {shape:?}", self.shape()))
        })?;
        Ok(self.with_view(view, self.dtype()))
    }

    /// [`Self::broadcast_to`], to a shape that may change between a graph's calls.
    pub fn broadcast_to_sizes(&self, sizes: &[Symbol]) -> Result<Self> {
        self.derive(ViewOperation::BroadcastTo(sizes.into()))
    }

    /// A view that a recording takes down, if it depends on a call.
    fn derive(&self, operation: ViewOperation) -> Result<Self> {
        let is_fixed = self.trace().is_none() && operation.is_fixed();
        if !is_fixed && let Some(recorder) = Recorder::of(self.runtime()) {
            return recorder.view(self, operation);
        }
        self.check_usable(self.runtime())?;
        operation.apply(self, |symbol| symbol.example(None))
    }

    fn axis_size(&self, axis: usize) -> Result<usize> {
        let size = self.shape().get(axis).copied();
        size.ok_or_else(|| Error::call(format!("the shape {:?} has no axis {axis}", self.shape())))
    }
}
