//! Problems in which some arguments are strided views, which the kernel reads in place.
//!
//! A problem has only the kind of each such view. A job's own offsets, sizes and strides follow its
//! scalars, in the order of the arguments.

use std::ops::Range;
use std::sync::Arc;

use super::{Problem, TensorArg};
use crate::kernel::Value;
use crate::view::{Axis, View, ViewKind};

impl TensorArg {
    /// The entries of its shape in the signature.
    #[doc(hidden)]
    pub fn rank(&self) -> usize {
        self.axes.len()
    }

    /// Whether its first entry stands for any number of axes.
    #[doc(hidden)]
    pub fn folds(&self) -> bool {
        self.folds
    }

    /// Whether its shape is `[]` or `[1]`.
    #[doc(hidden)]
    pub fn is_one_element(&self) -> bool {
        self.rank() == 0 || (self.rank() == 1 && self.constant_row() == Some(1))
    }

    /// A view of this argument as a kernel sees it, with its folded axes merged where they can be.
    #[doc(hidden)]
    pub fn as_seen(&self, view: View) -> View {
        if self.folds { view.merged_before(self.rank() - 1) } else { view }.normalised()
    }
}

impl Problem {
    /// The same problem, with a view of this kind as the argument at `position`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_view(mut self, position: usize, kind: ViewKind) -> Self {
        let mut kinds = Vec::from_iter(self.view_kinds());
        kinds.insert(kinds.partition_point(|&(earlier, _)| earlier < position), (position, kind));
        self.views = Some(Arc::from(kinds));
        self
    }

    /// The same problem, with every argument contiguous.
    #[doc(hidden)]
    #[must_use]
    pub fn without_views(mut self) -> Self {
        self.views = None;
        self
    }

    /// The position and the kind of each argument that is a strided view.
    #[doc(hidden)]
    pub fn view_kinds(&self) -> impl Iterator<Item = (usize, ViewKind)> {
        self.views.as_deref().unwrap_or_default().iter().copied()
    }

    #[doc(hidden)]
    pub fn view_kind(&self, position: usize) -> Option<ViewKind> {
        self.view_kinds().find(|&(own, _)| own == position).map(|(_, kind)| kind)
    }

    /// The position of each strided argument, and where its [`View::values`] are in a job's scalars.
    pub(crate) fn view_ranges(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut end = self.operation().scalars().len();
        self.view_kinds().map(move |(position, kind)| {
            let start = end;
            end += 1 + 2 * kind.rank;
            (position, start..end)
        })
    }

    /// The view that a job with these scalars has at `position`, if that argument is strided.
    pub(crate) fn view(&self, position: usize, scalars: &[Value]) -> Option<View> {
        let (_, range) = self.view_ranges().find(|(own, _)| *own == position)?;
        let (offset, axes) = scalars.get(range)?.split_first()?;
        let number = |value: &Value| value.as_i64().unwrap_or_default();
        let axis = |[size, stride]: &[Value; 2]| Axis {
            size: number(size) as usize,
            stride: number(stride) as isize,
        };
        let axes = axes.as_chunks().0.iter().rev().map(axis).collect();
        Some(View { offset: number(offset) as usize, axes })
    }

    /// The name of the flag that swaps an argument's last two axes, and its value.
    #[doc(hidden)]
    pub fn transposed_if(&self, arg: &TensorArg) -> Option<(&str, bool)> {
        let slot = arg.transposed_if?;
        Some((self.operation().scope.name(slot), self.frame()[slot] == Value::Bool(true)))
    }

    /// ` x=view(2,broadcast)` for each strided argument.
    pub(super) fn describe_views(&self) -> String {
        let name = |position: usize| &self.operation().tensors()[position].name;
        self.view_kinds().map(|(position, kind)| format!(" {}={kind}", name(position))).collect()
    }
}

impl View {
    /// Its offset, and then the size and the stride of each axis from the last to the first.
    pub fn values(&self) -> impl Iterator<Item = Value> {
        let pair = |axis: &Axis| [axis.size.into(), Value::Int(axis.stride as i64)];
        [self.offset.into()].into_iter().chain(self.axes.iter().rev().flat_map(pair))
    }
}
