//! Matching a call's values and tensors against a signature.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::problem::Frame;
use super::{Axis, Operation, Problem, Role, TensorArg, Typed};
use crate::error::{Error, Result, suggest};

use crate::kernel::{DType, Value};

/// A job's scalars, in the signature's order. The [values](crate::view::View::values) of each view
/// that its kernel reads in place follow them.
pub type Scalars = SmallVec<[Value; 2]>;

/// The shape and the type of a tensor in a call.
#[derive(Clone, Copy)]
pub struct TensorSpec<'a> {
    pub shape: &'a [usize],
    pub dtype: DType,
}

/// Where a variable's value came from.
#[derive(Clone, Copy)]
enum Origin<'a> {
    Nowhere,
    Named,
    /// From `axes`, which are some of the axes in the `shape` of the argument `arg`.
    Tensor {
        axes: &'a [usize],
        arg: &'a str,
        shape: &'a [usize],
    },
}

/// The values that one call gives to an operation's variables.
pub struct Call<'a> {
    operation: &'a Arc<Operation>,
    frame: Frame,
    origins: SmallVec<[Origin<'a>; 6]>,
}

impl<'a> Call<'a> {
    /// `tensors` are in the signature's order. An output may be `None` if the other arguments
    /// determine its shape.
    pub fn new(
        operation: &'a Arc<Operation>,
        values: &[(&str, Value)],
        tensors: &[Option<TensorSpec<'a>>],
    ) -> Result<Self> {
        let frame = Problem::example_frame(operation);
        let mut call = Self { operation, origins: smallvec![Origin::Nowhere; frame.len()], frame };
        for (position, arg) in operation.tensors.iter().enumerate() {
            if let Some(slot) = arg.presence {
                call.frame[slot] = tensors.get(position).is_some_and(Option::is_some).into();
            }
        }
        for slot in operation.scalars.iter().filter_map(|arg| arg.presence) {
            call.frame[slot] = false.into();
        }
        for (name, value) in values {
            call.name(name, value)?;
        }

        let given =
            || operation.tensors.iter().zip(tensors).filter_map(|(arg, &t)| Some((arg, t?)));
        given().try_for_each(|(arg, tensor)| call.fit_type(arg, tensor))?;
        for variable in &operation.types {
            if matches!(call.origins[variable.slot], Origin::Nowhere) {
                call.frame[variable.slot] = variable.default(&call.frame);
            }
        }
        call.cast_scalars()?;
        given().try_for_each(|(arg, tensor)| call.fit_dimensions(arg, tensor.shape))?;
        call.check_dimensions()?;
        call.compute_defaults()?;
        let shapes = given().try_for_each(|(arg, tensor)| call.check_formulas(arg, tensor.shape));
        // If a requirement is broken too, it is the cause: the expected shape means nothing.
        shapes.map_err(|error| operation.check_problem(&call.frame).err().unwrap_or(error))?;
        Ok(call)
    }

    pub fn problem(&self) -> Result<Problem> {
        Problem::validate(self.operation, self.frame.clone())
    }

    /// Every scalar, checked against the requirements that depend on the job.
    pub fn scalars(&self) -> Result<Scalars> {
        self.check_scalars_given(|_| true)?;
        self.operation.check_job(&self.frame)?;
        Ok(self.frame[self.operation.scalar_slots()].into())
    }

    /// The shape and the type that `arg` must have.
    pub fn expected(&self, arg: &TensorArg) -> Result<(Vec<usize>, DType)> {
        let mut shape = Vec::new();
        for axis in arg.stored_axes(&self.frame) {
            match axis {
                Axis::Dimension(slot) => match self.origins[*slot] {
                    Origin::Tensor { axes, .. }
                        if arg.folds && shape.is_empty() && std::ptr::eq(axis, &arg.axes[0]) =>
                    {
                        shape.extend(axes)
                    }
                    Origin::Nowhere => return Err(self.missing_dimension(*slot)),
                    _ => shape.push(axis.length(&self.frame)?),
                },
                Axis::Formula(_) => shape.push(axis.length(&self.frame)?),
            }
        }
        Ok((shape, arg.typed.dtype(&self.frame)))
    }

    /// For each axis of [`Self::expected`], whether it follows from one that `varies`. That is asked
    /// of an argument's name and an axis of its tensor.
    pub fn varying_axes(&self, arg: &TensorArg, varies: impl Fn(&str, usize) -> bool) -> Vec<bool> {
        let of_slot = |slot: usize| match self.origins[slot] {
            Origin::Tensor { axes, arg, shape } if !axes.is_empty() => {
                let first = (axes.as_ptr().addr() - shape.as_ptr().addr()) / size_of::<usize>();
                Vec::from_iter((first..first + axes.len()).map(|axis| varies(arg, axis)))
            }
            _ => Vec::new(),
        };
        let mut all = Vec::new();
        for axis in arg.stored_axes(&self.frame) {
            match axis {
                Axis::Dimension(slot)
                    if arg.folds
                        && std::ptr::eq(axis, &arg.axes[0])
                        && matches!(self.origins[*slot], Origin::Tensor { .. }) =>
                {
                    all.extend(of_slot(*slot))
                }
                Axis::Dimension(slot) => all.push(of_slot(*slot).contains(&true)),
                Axis::Formula(formula) => {
                    all.push(formula.slots().any(|it| of_slot(it).contains(&true)))
                }
            }
        }
        all
    }

    fn name(&mut self, name: &str, value: &Value) -> Result<()> {
        let operation = self.operation;
        let slot = operation.scope.slot(name).ok_or_else(|| {
            let hint = suggest(name, operation.scope.names());
            Error::call(format!("there is no dimension or scalar `{name}`{hint}"))
        })?;
        if matches!(std::mem::replace(&mut self.origins[slot], Origin::Named), Origin::Named) {
            return Err(Error::call(format!("`{name}` is given twice")));
        }
        let refuse = |rule: &str| {
            let quote = if matches!(value, Value::Text(_)) { "\"" } else { "" };
            Error::call(format!("`{name}` is {quote}{value}{quote}, but {rule}"))
        };
        self.frame[slot] = if slot < operation.dimensions.len() {
            match *value {
                Value::Int(size @ 0..) => size.into(),
                // A size may be written as 1e6. One that is too large for an i64 saturates, and
                // then fails the limit on a tensor's size.
                Value::Float(size @ 0.0..) if size.fract() == 0.0 => (size as i64).into(),
                _ => return Err(refuse("a size is a whole number from 0")),
            }
        } else if let Some(variable) = operation.type_at(slot) {
            let dtype = value.as_dtype().filter(|dtype| variable.choices.contains(dtype));
            dtype.ok_or_else(|| refuse(&format!("must be {}", either(&variable.choices))))?.into()
        } else if operation.scalar_slots().contains(&slot) {
            value.clone()
        } else {
            value.cast(DType::Bool).map_err(|_| refuse("must be `true` or `false`"))?
        };
        Ok(())
    }

    fn fit_type(
        &mut self,
        arg: &'a TensorArg,
        TensorSpec { shape, dtype }: TensorSpec<'a>,
    ) -> Result<()> {
        let refuse =
            |rule: String| Err(Error::call(format!("`{}` holds {dtype}, but {rule}", arg.name)));
        if !arg.dtypes.contains(&dtype) {
            return refuse(format!("must hold {}", either(&arg.dtypes)));
        }
        let Typed::Variable(slot) = arg.typed else { return Ok(()) };
        let (variable, known) = (self.operation.scope.name(slot), arg.typed.dtype(&self.frame));
        match self.origins[slot] {
            Origin::Nowhere => {
                self.frame[slot] = dtype.into();
                self.origins[slot] = Origin::Tensor { axes: &[], arg: &arg.name, shape };
                Ok(())
            }
            _ if known == dtype => Ok(()),
            Origin::Named => refuse(format!("its type `{variable}` is given as {known}")),
            Origin::Tensor { arg, .. } => {
                refuse(format!("`{arg}` holds {known}, and both are of the type `{variable}`"))
            }
        }
    }

    fn cast_scalars(&mut self) -> Result<()> {
        self.check_scalars_given(|role| role != Role::Value)?;
        for (slot, arg) in self.operation.scalar_slots().zip(&self.operation.scalars) {
            let cast = self.frame[slot].cast(arg.typed.dtype(&self.frame));
            self.frame[slot] = cast.map_err(|error| error.at(format!("`{}`", arg.name)))?;
            if let Some(presence) = arg.presence
                && !arg.is_default(&self.frame[slot])
            {
                self.frame[presence] = true.into();
            }
        }
        Ok(())
    }

    /// Evaluates, in order, the default of each scalar that has an expression for it and was not
    /// given.
    fn compute_defaults(&mut self) -> Result<()> {
        for (slot, arg) in self.operation.scalar_slots().zip(&self.operation.scalars) {
            if let (Some(formula), Origin::Nowhere) = (&arg.default_formula, self.origins[slot]) {
                let value = formula.value(&self.frame).map_err(Error::call)?;
                let cast = value.cast(arg.typed.dtype(&self.frame));
                self.frame[slot] = cast.map_err(|error| error.at(format!("`{}`", arg.name)))?;
            }
        }
        Ok(())
    }

    fn check_scalars_given(&self, needed: impl Fn(Role) -> bool) -> Result<()> {
        for (slot, arg) in self.operation.scalar_slots().zip(&self.operation.scalars) {
            if needed(arg.role)
                && arg.default.is_none()
                && arg.default_formula.is_none()
                && matches!(self.origins[slot], Origin::Nowhere)
            {
                return Err(Error::call(format!("the argument `{}` is missing", arg.name)));
            }
        }
        Ok(())
    }

    fn fit_dimensions(&mut self, arg: &'a TensorArg, shape: &'a [usize]) -> Result<()> {
        let single = arg.axes.len() - usize::from(arg.folds);
        if shape.len() < single || (!arg.folds && shape.len() > single) {
            let (name, symbolic) = (&arg.name, self.symbolic(arg));
            return Err(Error::call(format!(
                "`{name}` has the shape {shape:?}, but must be {symbolic}"
            )));
        }
        for (axis, axes) in arg.stored_axes(&self.frame).zip(parts(arg, shape)) {
            let &Axis::Dimension(slot) = axis else { continue };
            let length = Value::from(axes.iter().product::<usize>());
            let other = match self.origins[slot] {
                Origin::Named if self.frame[slot] != length => {
                    format!("the value {}", self.frame[slot])
                }
                Origin::Tensor { axes: first, arg, shape } if first != axes => {
                    format!("`{arg}` of shape {shape:?}")
                }
                Origin::Tensor { .. } => continue,
                Origin::Named | Origin::Nowhere => {
                    (self.frame[slot], self.origins[slot]) =
                        (length, Origin::Tensor { axes, arg: &arg.name, shape });
                    continue;
                }
            };
            let (name, symbolic, dimension) =
                (&arg.name, self.symbolic(arg), &self.operation.dimensions[slot]);
            return Err(Error::call(format!(
                "`{name}` has the shape {shape:?} as {symbolic}, which disagrees on `{dimension}` with {other}"
            )));
        }
        Ok(())
    }

    /// Fails if a dimension has no value. If only omitted tensors use it, it is set to 0.
    fn check_dimensions(&mut self) -> Result<()> {
        for slot in 0..self.operation.dimensions.len() {
            if matches!(self.origins[slot], Origin::Nowhere) {
                let present =
                    self.operation.tensors.iter().filter(|arg| arg.is_present(&self.frame));
                if present
                    .flat_map(|arg| &arg.axes)
                    .any(|axis| matches!(axis, &Axis::Dimension(used) if used == slot))
                {
                    return Err(self.missing_dimension(slot));
                }
                self.frame[slot] = Value::Int(0);
            }
        }
        Ok(())
    }

    fn check_formulas(&self, arg: &TensorArg, shape: &[usize]) -> Result<()> {
        for (axis, axes) in arg.stored_axes(&self.frame).zip(parts(arg, shape)) {
            if matches!(axis, Axis::Formula(_)) && axes != [axis.length(&self.frame)?] {
                let (name, symbolic, expected) =
                    (&arg.name, self.symbolic(arg), self.expected(arg)?.0);
                return Err(Error::call(format!(
                    "`{name}` has the shape {shape:?}, but must be {symbolic}, which is {expected:?}"
                )));
            }
        }
        Ok(())
    }

    fn missing_dimension(&self, slot: usize) -> Error {
        Error::call(format!("the dimension `{}` is missing", self.operation.dimensions[slot]))
    }

    fn symbolic(&self, arg: &TensorArg) -> String {
        self.operation.symbolic(arg, &self.frame)
    }
}

/// Splits a shape into the axes that each entry of the signature stands for. Its rank must be
/// right.
fn parts<'s>(arg: &TensorArg, shape: &'s [usize]) -> impl Iterator<Item = &'s [usize]> + use<'s> {
    let (leading, rest) = shape.split_at(shape.len() + usize::from(arg.folds) - arg.axes.len());
    let folded = if arg.folds { Some(leading) } else { None };
    folded.into_iter().chain(rest.chunks(1))
}

/// `f32`, or `f32 or f16`.
pub(crate) fn either(dtypes: &[DType]) -> String {
    Vec::from_iter(dtypes.iter().map(DType::to_string)).join(" or ")
}
