//! An operation: a name and a signature.

use std::fmt;

use serde::Deserialize;

use super::expression::Expression;
use super::schema::{ArgTable, OperationTable};
use super::{DType, Fingerprint, Limits, Value};
use crate::document::Document;
use crate::error::{Error, Result, suggest};

/// How far two f32 results may differ by default: room for a long sum in another order.
const F32_TOLERANCE: f64 = 1e-4;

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

/// A tensor in a signature.
#[derive(Debug)]
#[non_exhaustive]
pub struct TensorArg {
    /// Its name.
    pub name: String,
    /// What the operation does with it.
    pub access: Access,
    /// The type of its elements.
    pub dtype: DType,
    /// How far a float may be from the reference's, relative to the larger of its own size and
    /// the tensor's typical size.
    pub(crate) tolerance: f64,
    /// For each axis, an index into the operation's dimensions.
    pub(super) axes: Vec<usize>,
    /// Whether the first dimension stands for any number of leading axes.
    pub(super) folds: bool,
    /// The scalar that swaps the last two axes.
    pub(super) transposed_if: Option<usize>,
}

/// A scalar in a signature.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScalarArg {
    /// Its name.
    pub name: String,
    /// Its type.
    pub dtype: DType,
    /// Its value where a job gives none.
    pub default: Option<Value>,
}

impl ScalarArg {
    /// Whether kernels are proven and timed for each of its values.
    pub(super) fn is_mode(&self) -> bool {
        self.dtype != DType::F32
    }

    /// The value that a job runs with.
    pub(crate) fn resolve(&self, given: Option<&Value>) -> Result<Value> {
        match given.or(self.default.as_ref()) {
            Some(value) => value.cast(self.dtype).map_err(|e| e.at(format!("`{}`", self.name))),
            None => Err(Error::call(format!("the argument `{}` is missing", self.name))),
        }
    }
}

/// What to compute: a name, and arguments with their access, type and symbolic shape.
pub struct Operation {
    name: String,
    tensors: Vec<TensorArg>,
    scalars: Vec<ScalarArg>,
    dimensions: Vec<String>,
    pub(super) flops_per_element: Expression,
    pub(super) fingerprint: Fingerprint,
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

    /// The tensor argument called `name`, with its position among [`Self::tensors`].
    pub fn tensor(&self, name: &str) -> Result<(usize, &TensorArg)> {
        self.tensors.iter().enumerate().find(|(_, arg)| arg.name == name).ok_or_else(|| {
            let hint = suggest(name, self.tensors.iter().map(|arg| arg.name.as_str()));
            Error::call(format!("there is no tensor argument `{name}`{hint}"))
        })
    }

    /// The names whose values tell one problem from another: dimensions, then modes.
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        keys(&self.dimensions, &self.scalars)
    }

    pub(super) fn parse(table: &OperationTable, file: &Document) -> Result<Self> {
        let (mut tensors, mut scalars, mut dimensions) = (Vec::new(), Vec::new(), Vec::new());
        let at = |arg: &ArgTable| format!("{}: `{}`", file.place(arg.name.span()), arg.name);
        for arg in table.args.iter().filter(|arg| arg.shape.is_none()) {
            scalars.push(parse_scalar(arg).map_err(|e| Error::kernel(e).at(at(arg)))?);
        }
        // The outputs' dimensions are listed first, which gives matmul its customary m, n, k.
        for arg in table.args.iter().filter(|arg| arg.access.is_some_and(Access::writes)) {
            axes(arg.shape.as_deref().unwrap_or_default(), &mut dimensions);
        }
        for arg in table.args.iter().filter(|arg| arg.shape.is_some()) {
            let tensor = parse_tensor(arg, &scalars, &mut dimensions);
            tensors.push(tensor.map_err(|e| Error::kernel(e).at(at(arg)))?);
        }

        let fail = |message: String| file.error(table.name.span(), message);
        let args = table.args.iter().map(|arg| arg.name.get_ref());
        check_names(args.chain(&dimensions).map(String::as_str)).map_err(fail)?;
        if table.name.get_ref().is_empty() {
            return Err(fail("the operation's name is empty".into()));
        }
        if !tensors.iter().any(|arg| arg.access.writes()) {
            return Err(fail("the operation writes no tensor".into()));
        }

        let known: Vec<&str> = keys(&dimensions, &scalars).collect();
        let flops_per_element = match &table.flops_per_element {
            Some(text) => Expression::parse(&text.to_string(), file.place(text.span()), &known)?,
            None => Expression::parse("1", file.place(table.name.span()), &known)?,
        };
        let name = table.name.to_string();
        let fingerprint = Fingerprint::of(&format!("{name}{tensors:?}{scalars:?}{dimensions:?}"));
        Ok(Self { name, tensors, scalars, dimensions, flops_per_element, fingerprint })
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").field("name", &self.name).finish_non_exhaustive()
    }
}

fn keys<'a>(dimensions: &'a [String], scalars: &'a [ScalarArg]) -> impl Iterator<Item = &'a str> {
    let modes = scalars.iter().filter(|arg| arg.is_mode()).map(|arg| &arg.name);
    dimensions.iter().chain(modes).map(String::as_str)
}

/// Checks that `names` can all stand in one expression, beside the device limits.
pub(super) fn check_names<'a>(names: impl Iterator<Item = &'a str>) -> Result<(), String> {
    let mut seen: std::collections::HashSet<_> = Limits::NONE.named().map(|(name, _)| name).into();
    for name in names {
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        if !starts_well || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(format!(
                "`{name}` is not a name: use a letter, then letters, digits and `_`"
            ));
        }
        if !seen.insert(name) {
            return Err(format!("the name `{name}` is used twice"));
        }
    }
    Ok(())
}

fn parse_scalar(arg: &ArgTable) -> Result<ScalarArg, String> {
    if arg.access.is_some() || arg.transposed_if.is_some() || arg.compare.is_some() {
        return Err("a tensor needs a `shape`".into());
    }
    let default = arg.default.as_ref().map(|value| value.cast(arg.dtype)).transpose();
    let default = default.map_err(|error| error.to_string())?;
    Ok(ScalarArg { name: arg.name.to_string(), dtype: arg.dtype, default })
}

fn parse_tensor(
    arg: &ArgTable,
    scalars: &[ScalarArg],
    dimensions: &mut Vec<String>,
) -> Result<TensorArg, String> {
    let access = arg.access.ok_or("a tensor needs `access`: `read`, `write` or `read_write`")?;
    if arg.dtype == DType::Bool || arg.default.is_some() {
        return Err("only a scalar can be a `bool` or have a `default`".into());
    }
    let tolerance = arg.compare.as_ref().map_or(F32_TOLERANCE, |compare| compare.tolerance);
    if !(0.0..1.0).contains(&tolerance) {
        return Err(format!("the tolerance is {tolerance}; it must be at least 0 and under 1"));
    }

    let shape = arg.shape.as_deref().unwrap_or_default();
    let folds = shape.first().is_some_and(|entry| entry.starts_with(".."));
    let axes = axes(shape, dimensions);

    let flag = |name: &String| {
        let is_flag = |scalar: &ScalarArg| scalar.name == *name && scalar.dtype == DType::Bool;
        match scalars.iter().position(is_flag) {
            None => Err(format!("`transposed_if` names `{name}`, which is no `bool` scalar")),
            Some(_) if axes.len() < 2 + usize::from(folds) => {
                Err("`transposed_if` needs two axes to swap".into())
            }
            Some(index) => Ok(index),
        }
    };
    let transposed_if = arg.transposed_if.as_ref().map(flag).transpose()?;
    let (name, dtype) = (arg.name.to_string(), arg.dtype);
    Ok(TensorArg { name, access, dtype, tolerance, axes, folds, transposed_if })
}

/// The position among `dimensions` of each name in a shape. New names are added.
fn axes(shape: &[String], dimensions: &mut Vec<String>) -> Vec<usize> {
    let position = |(axis, entry): (usize, &String)| {
        let name = entry.strip_prefix("..").filter(|_| axis == 0).unwrap_or(entry);
        dimensions.iter().position(|known| known == name).unwrap_or_else(|| {
            dimensions.push(name.into());
            dimensions.len() - 1
        })
    };
    shape.iter().enumerate().map(position).collect()
}
