//! An operation as text.

use std::fmt;

use super::{Access, Axis, Operation, Problem, TensorArg, Typed};
use crate::kernel::Value;

impl Operation {
    /// A tensor's shape as its file gives it, such as `[..rows, cols]`.
    pub(super) fn symbolic(&self, arg: &TensorArg, frame: &[Value]) -> String {
        let names = arg.stored_axes(frame).map(|axis| match axis {
            Axis::Dimension(slot) => self.dimensions[*slot].as_str(),
            Axis::Formula(formula) => &formula.text,
        });
        format!("[{}{}]", if arg.folds { ".." } else { "" }, Vec::from_iter(names).join(", "))
    }
}

/// Its signature: `scale<T: f32, f16>(x: T[..n], out: write T[..n], factor: f32 = 1.0)`. A `?`
/// marks an optional tensor, and a `±` marks an output that has its own tolerance.
impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frame = Problem::example_frame(self);
        let type_name = |typed: &Typed| match typed {
            Typed::Fixed(layout) => layout.dtype.to_string(),
            Typed::Variable(slot) => self.scope.name(*slot).into(),
        };
        let tensors = self.tensors.iter().map(|arg| {
            let access = match arg.access {
                Access::Read => "",
                Access::Write => "write ",
                Access::ReadWrite => "read_write ",
            };
            let (mark, shape) =
                (if arg.is_optional() { "?" } else { "" }, self.symbolic(arg, &frame));
            let tolerance =
                arg.compare.tolerance.as_ref().map(|share| format!(" ±({})", share.text));
            format!(
                "{}{mark}: {access}{}{shape}{}",
                arg.name,
                type_name(&arg.typed),
                tolerance.unwrap_or_default()
            )
        });
        let scalars = self.scalars.iter().map(|arg| {
            let default = arg.default.as_ref().map(|value| match *value {
                Value::Float(number) if number == f64::from(number as f32) => {
                    format!(" = {:?}", number as f32)
                }
                _ => format!(" = {value}"),
            });
            let default = default.or(arg.default_formula_text().map(|text| format!(" = {text}")));
            format!("{}: {}{}", arg.name, type_name(&arg.typed), default.unwrap_or_default())
        });
        f.write_str(&self.name)?;
        for variable in &self.types {
            let choices = Vec::from_iter(variable.choices.iter().map(ToString::to_string));
            write!(f, "<{}: {}>", self.scope.name(variable.slot), choices.join(", "))?;
        }
        write!(f, "({})", Vec::from_iter(tensors.chain(scalars)).join(", "))
    }
}
