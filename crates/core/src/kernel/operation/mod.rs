//! An operation: a name and a signature.

mod bucket;
mod call;
mod identity;
mod indices;
mod parse;
mod problem;
mod revision;
mod signature;
mod views;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;

use super::dtype::Layout;
use super::expression::{Expression, Scope};
use super::texture::{Format, Sampler};
use super::{DType, Fingerprint, Value};
use crate::error::{Error, Result, suggest};

pub(super) use call::either;
pub use call::{Call, Scalars, TensorSpec};
pub use problem::Problem;

/// What an operation does with a tensor. Jobs are ordered by it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Access {
    /// Only reads it.
    Read,
    /// Writes every element, and assumes nothing about what was there.
    Write,
    /// Updates it in place.
    ReadWrite,
}

impl Access {
    /// Whether the tensor's values matter to the job.
    pub fn reads(self) -> bool {
        self != Self::Write
    }

    /// Whether the job changes the tensor.
    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// What a scalar means to the selector.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Each of its values is a separate problem, which is timed and proven by itself.
    Mode,
    /// It is treated as a dimension.
    Size,
    /// It is not part of the problem, so it does not affect the choice of kernel.
    Value,
}

/// A property of an input's values. Generated data has it, and real jobs must have it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Data {
    /// In ascending order along the last axis.
    Sorted,
    /// With no two equal along the last axis.
    Distinct,
    /// It cannot be generated, so tests take it from a real job.
    Real,
}

/// A type, as a kernel file names it.
#[derive(Debug, Clone)]
pub enum Typed {
    Fixed(Arc<Layout>),
    /// Whichever type is in this slot.
    Variable(usize),
}

impl Typed {
    pub fn dtype(&self, frame: &[Value]) -> DType {
        match self {
            Self::Fixed(layout) => layout.dtype,
            Self::Variable(slot) => frame[*slot].as_dtype().expect("the slot was declared a type"),
        }
    }

    pub fn layout(&self, frame: &[Value]) -> Arc<Layout> {
        match self {
            Self::Fixed(layout) => layout.clone(),
            Self::Variable(_) => Arc::new(self.dtype(frame).into()),
        }
    }
}

#[derive(Debug)]
enum Axis {
    Dimension(usize),
    Formula(Expression),
}

/// How an output is compared with the reference's.
#[derive(Debug, Default)]
pub struct Compare {
    pub tolerance: Option<Expression>,
    pub scale: Option<Expression>,
    pub min_scale: Option<Expression>,
    pub count: Option<Count>,
    pub any_order: bool,
    pub outliers: f64,
}

/// How many rows of an output are valid. The rest are not compared.
#[derive(Debug)]
pub enum Count {
    /// The first element of the tensor argument at this position.
    Tensor(usize),
    Formula(Expression),
}

/// A tensor in a signature.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorArg {
    /// Its name.
    pub name: String,
    /// What the operation does with it.
    pub access: Access,
    /// The types that its elements may have.
    pub dtypes: Vec<DType>,
    #[doc(hidden)]
    pub typed: Typed,
    /// If it is optional, the slot that says whether a call has it.
    pub(super) presence: Option<usize>,
    /// Whether it is broadcast to the shape that the other arguments give it.
    #[doc(hidden)]
    pub broadcasts: bool,
    axes: Vec<Axis>,
    /// Whether the first dimension stands for any number of leading axes.
    folds: bool,
    /// The slot of the flag that swaps the last two axes.
    transposed_if: Option<usize>,
    #[doc(hidden)]
    pub compare: Compare,
    /// The bounds of ordinary generated data.
    #[doc(hidden)]
    pub range: Option<[Expression; 2]>,
    /// The bounds of hard generated data, and of real jobs' data.
    #[doc(hidden)]
    pub limits: Option<[Expression; 2]>,
    #[doc(hidden)]
    pub data: Option<Data>,
    /// If its values are indices, their exclusive upper bound.
    #[doc(hidden)]
    pub below: Option<Expression>,
    /// Set if a shader may take it as a texture.
    #[doc(hidden)]
    pub format: Option<Format>,
}

impl TensorArg {
    /// Whether a job may leave it out.
    pub fn is_optional(&self) -> bool {
        self.presence.is_some()
    }

    /// Checks that the caller's struct has the same layout as the shader's.
    ///
    /// `numbers` has an entry for each number in the caller's struct: the name of the top-level
    /// member that contains it, its offset in bytes, and its type.
    pub fn check_fields(&self, numbers: &[(String, usize, DType)]) -> Result<()> {
        match &self.typed {
            Typed::Fixed(layout) => layout.check_fields(numbers).map_err(Error::call),
            Typed::Variable(_) => Ok(()),
        }
    }

    /// Whether it is an input that could hold indices, and whose generated values may repeat.
    #[doc(hidden)]
    pub fn may_repeat(&self) -> bool {
        let is_index = |dtype: &DType| matches!(dtype, DType::I32 | DType::U32 | DType::I64);
        self.access == Access::Read && self.data.is_none() && self.dtypes.iter().all(is_index)
    }

    pub(super) fn is_present(&self, frame: &[Value]) -> bool {
        self.presence.is_none_or(|slot| frame[slot] == Value::Bool(true))
    }

    /// Its format and the number of its axes, if a shader may take it as a texture.
    pub(super) fn texture(&self) -> Option<(Format, usize)> {
        Some((self.format?, self.axes.len()))
    }

    /// The length of its last axis, where the signature gives a number.
    pub(super) fn constant_row(&self) -> Option<usize> {
        match self.axes.last()? {
            Axis::Formula(formula) if formula.slots().next().is_none() => {
                formula.count(&[], "").ok()
            }
            _ => None,
        }
    }

    /// Its axes, in the order that the tensor is stored.
    fn stored_axes(&self, frame: &[Value]) -> impl Iterator<Item = &Axis> + use<'_> {
        let swapped = self.transposed_if.is_some_and(|slot| frame[slot] == Value::Bool(true));
        let (kept, last_two) = self.axes.split_at(self.axes.len() - if swapped { 2 } else { 0 });
        kept.iter().chain(last_two.iter().rev())
    }
}

/// A scalar in a signature.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScalarArg {
    /// Its name.
    pub name: String,
    /// Its value where a job gives none.
    pub default: Option<Value>,
    /// In place of `default`, an expression that gives it from the job's other arguments.
    default_formula: Option<Expression>,
    #[doc(hidden)]
    pub typed: Typed,
    #[doc(hidden)]
    pub role: Role,
    /// See [`TensorArg::range`].
    #[doc(hidden)]
    pub range: Option<[Expression; 2]>,
    #[doc(hidden)]
    pub limits: Option<[Expression; 2]>,
    /// If it is a `value` that a later revision added, the slot that says whether it differs from
    /// its default.
    pub(super) presence: Option<usize>,
}

impl ScalarArg {
    /// Whether a problem's jobs may give it a value other than its default.
    #[doc(hidden)]
    pub fn is_present(&self, frame: &[Value]) -> bool {
        self.presence.is_none_or(|slot| frame[slot] == Value::Bool(true))
    }

    fn default_formula_text(&self) -> Option<&str> {
        self.default_formula.as_ref().map(|formula| formula.text.as_str())
    }

    fn is_default(&self, value: &Value) -> bool {
        match (self.default.as_ref().and_then(Value::as_f64), value.as_f64()) {
            // A caller may give the default as an f32.
            (Some(default), Some(number)) => [default, (default as f32).into()].contains(&number),
            _ => self.default.as_ref() == Some(value),
        }
    }
}

/// A name that stands for one of several types.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct TypeVariable {
    pub slot: usize,
    pub choices: Vec<DType>,
    /// If a revision split it off from another variable, that one's slot.
    pub follows: Option<usize>,
}

impl TypeVariable {
    /// Its type where a call does not determine it.
    pub fn default(&self, frame: &[Value]) -> Value {
        self.follows.map_or(self.choices[0].into(), |slot| frame[slot].clone())
    }
}

/// What to compute: a name, and arguments with their access, type and symbolic shape.
pub struct Operation {
    name: String,
    tensors: Vec<TensorArg>,
    scalars: Vec<ScalarArg>,
    pub(super) samplers: Vec<(String, Sampler)>,
    dimensions: Vec<String>,
    pub(super) types: Vec<TypeVariable>,
    /// The dimensions, the scalars, the types, then each `has_NAME`.
    pub(super) scope: Scope,
    requirements: Vec<Expression>,
    /// The positions of some of a problem's extents, each with the size that a job is tuned at.
    buckets: Vec<(usize, Expression)>,
    pub(super) flops_per_element: Expression,
    /// Whether it is given by formulas, so that its inputs are broadcast to its outputs' shape.
    #[doc(hidden)]
    pub is_elementwise: bool,
    /// Whether the runtime made it from a group of a graph's jobs.
    pub(crate) is_group: bool,
    /// Identifies all that a proof depends on.
    #[doc(hidden)]
    pub fingerprint: Fingerprint,
    /// Its signature at each earlier revision.
    earlier: Vec<Operation>,
}

impl Operation {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its tensor arguments.
    pub fn tensors(&self) -> &[TensorArg] {
        &self.tensors
    }

    /// Its scalar arguments.
    pub fn scalars(&self) -> &[ScalarArg] {
        &self.scalars
    }

    /// The names in its shapes.
    pub fn dimensions(&self) -> &[String] {
        &self.dimensions
    }

    /// Every name that [`Problem::new`] takes: dimensions, scalars, type variables, and `has_NAME`
    /// for each optional tensor.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.scope.names()
    }

    /// The tensor argument called `name`, with its position among [`Self::tensors`].
    pub fn tensor(&self, name: &str) -> Result<(usize, &TensorArg)> {
        self.tensors.iter().enumerate().find(|(_, arg)| arg.name == name).ok_or_else(|| {
            let hint = suggest(name, self.tensors.iter().map(|arg| arg.name.as_str()));
            Error::call(format!("there is no tensor argument `{name}`{hint}"))
        })
    }

    #[doc(hidden)]
    pub fn outputs(&self) -> impl Iterator<Item = &TensorArg> {
        self.tensors.iter().filter(|arg| arg.access.writes())
    }

    /// Whether both have the same definition, as when an unchanged file is read again.
    #[doc(hidden)]
    pub fn is_same_as(&self, other: &Self) -> bool {
        let rest = |op: &Self| {
            let earlier = Vec::from_iter(op.earlier.iter().map(|earlier| earlier.fingerprint));
            let tensors = op.tensors.iter().map(|arg| &arg.limits);
            let limits = Vec::from_iter(tensors.chain(op.scalars.iter().map(|arg| &arg.limits)));
            let below = Vec::from_iter(op.tensors.iter().map(|arg| (&arg.below, arg.broadcasts)));
            let defaults = Vec::from_iter(op.scalars.iter().map(ScalarArg::default_formula_text));
            let rules = (&op.flops_per_element, &op.requirements, &op.buckets);
            format!("{:?}", (rules, earlier, limits, below, defaults))
        };
        self.fingerprint == other.fingerprint
            && self.is_elementwise == other.is_elementwise
            && rest(self) == rest(other)
    }

    fn type_at(&self, slot: usize) -> Option<&TypeVariable> {
        self.types.iter().find(|variable| variable.slot == slot)
    }

    /// Each slot of a `has_NAME`.
    fn presences(&self) -> impl Iterator<Item = usize> {
        let tensors = self.tensors.iter().filter_map(|arg| arg.presence);
        tensors.chain(self.scalars.iter().filter_map(|arg| arg.presence))
    }

    #[doc(hidden)]
    pub fn scalar_slots(&self) -> Range<usize> {
        self.dimensions.len()..self.dimensions.len() + self.scalars.len()
    }

    fn scalar_at(&self, slot: usize) -> Option<&ScalarArg> {
        self.scalars.get(slot.checked_sub(self.dimensions.len())?)
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("name", &self.name).finish_non_exhaustive()
    }
}
