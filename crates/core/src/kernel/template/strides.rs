//! The `strides` key: the arguments that a kernel takes as strided views, and the names that it gets.

use std::ops::Range;

use toml::Spanned;

use super::KernelTemplate;
use crate::document::Document;
use crate::error::{Error, Result};
use crate::kernel::expression::{Known, Scope};
use crate::kernel::{CodeKind, Operation, Problem, Value};
use crate::view::{Axis, MAX_AXES, Rows, View, ViewKind};

/// The names that follow from a view's kind, and so can be compiled in.
const OF_KIND: [&str; 6] = ["rank", "contiguous", "dense_rows", "broadcast", "reversed", "aligned"];

/// An argument whose strides a kernel reads.
#[derive(Debug)]
pub(crate) struct StridedArg {
    pub position: usize,
    max_rank: usize,
    /// Those of its [`stride_names`].
    pub slots: Range<usize>,
}

/// The names that a kernel gets for an argument: [`View::values`], and then those of its kind.
pub fn stride_names(arg: &str, max_rank: usize) -> impl Iterator<Item = (String, Known)> {
    let axes = (0..max_rank).flat_map(|axis| [format!("size_{axis}"), format!("stride_{axis}")]);
    let of_job = ["offset".to_owned()].into_iter().chain(axes).map(|it| (it, Known::PerJob));
    let all = of_job.chain(OF_KIND.map(|it| (it.to_owned(), Known::Early)));
    all.map(move |(suffix, known)| (format!("{arg}_{suffix}"), known))
}

impl StridedArg {
    /// Reads one entry of `strides`, and declares its names.
    pub(super) fn parse(
        (name, max_rank): (&String, &Spanned<usize>),
        operation: &Operation,
        scope: &mut Scope,
        file: &Document,
    ) -> Result<Self> {
        let fail = |why: String| file.error(max_rank.span(), format!("`strides`: {why}"));
        let (position, arg) = operation.tensor(name).map_err(|error| fail(error.to_string()))?;
        let (max_rank, min_rank) = (*max_rank.get_ref(), arg.rank().max(1));
        if !(min_rank..=MAX_AXES).contains(&max_rank) {
            return Err(fail(format!(
                "`{name}` takes {min_rank} to {MAX_AXES} axes, not {max_rank}"
            )));
        }
        if arg.below.is_some() {
            return Err(fail(format!("`{name}` has `below`, so it is always made contiguous")));
        }
        let first = scope.names().len();
        for (name, known) in stride_names(name, max_rank) {
            if operation.tensors().iter().any(|arg| arg.name == name) {
                return Err(fail(format!("the name `{name}` is used twice")));
            }
            scope.declare(&name, known).map_err(fail)?;
        }
        Ok(Self { position, max_rank, slots: first..scope.names().len() })
    }

    /// A value for each of its names. The offset and the strides are those of a contiguous tensor,
    /// until a job with a view gives its own.
    pub(super) fn values(
        &self,
        operation: &Operation,
        frame: &[Value],
        kind: Option<ViewKind>,
    ) -> Vec<Value> {
        let arg = &operation.tensors()[self.position];
        let mut view = View::contiguous(0, &arg.shape(frame).unwrap_or_default()).normalised();
        let (is_contiguous, dtype) = (kind.is_none(), arg.typed.dtype(frame));
        let kind = kind.unwrap_or_else(|| ViewKind {
            rank: arg.rank(),
            is_broadcast: false,
            ..ViewKind::of(&view, dtype)
        });
        while view.axes.len() < self.max_rank {
            view.axes.insert(0, Axis::SINGLE);
        }
        let flags = [
            is_contiguous,
            kind.rows != Rows::Strided,
            kind.is_broadcast,
            kind.is_reversed,
            kind.rows == Rows::Aligned,
        ];
        view.values().chain([kind.rank.into()]).chain(flags.map(Value::from)).collect()
    }
}

impl KernelTemplate {
    /// The position of each argument whose strides it reads, and the most axes that it takes there.
    #[doc(hidden)]
    pub fn strides(&self) -> impl Iterator<Item = (usize, usize)> {
        self.strides.iter().map(|arg| (arg.position, arg.max_rank))
    }

    /// Whether a slot is of a name that `strides` gives, and that is the same for every contiguous
    /// tensor. Only whether it is aligned can differ.
    pub(super) fn is_fixed_if_contiguous(&self, slot: usize) -> bool {
        self.strides.iter().any(|arg| (arg.slots.start..arg.slots.end - 1).contains(&slot))
    }

    /// Fails if it cannot read one of a problem's views.
    pub(super) fn check_views(&self, problem: &Problem) -> Result<()> {
        for (position, kind) in problem.view_kinds() {
            let why = match self.strides.iter().find(|arg| arg.position == position) {
                None => "it does not read the strides of",
                Some(arg) if kind.rank > arg.max_rank => "it does not read enough axes of",
                // A shader's positions have 32 bits, and no proof can try such a view.
                _ if kind.is_huge
                    && (self.code_kind() == CodeKind::Shader || !self.is_reference) =>
                {
                    "it cannot reach all of"
                }
                _ => continue,
            };
            return Err(Error::call(format!(
                "{why} `{}`",
                self.operation.tensors()[position].name
            )));
        }
        Ok(())
    }
}
