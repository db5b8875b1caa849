//! Expressions. Vectors and matrices are computed one scalar at a time, as a GPU does.

use naga::{
    BinaryOperator, Expression, Handle, MathFunction, RelationalFunction, Scalar, TypeInner,
};

use super::function::{Evaluated, FunctionWriter, Scalars};
use super::memory::Pointer;
use super::text::join;
use super::{Translated, constants, scalar, unsupported_case};

impl FunctionWriter<'_, '_> {
    /// Evaluates an expression whose operands have been evaluated.
    pub fn evaluate(&mut self, handle: Handle<Expression>) -> Translated {
        if self.is_evaluated(handle) {
            return Ok(());
        }
        let evaluated = match self.function.expressions[handle] {
            Expression::Literal(value) => Evaluated::Value(constants::literal(value)?),
            Expression::Constant(constant) => Evaluated::Value(format!("k{}", constant.index())),
            Expression::FunctionArgument(at) if self.ty(handle).pointer_space().is_some() => {
                Evaluated::Pointer(Pointer::private(format!("(*a{at})")))
            }
            Expression::FunctionArgument(at) => Evaluated::Value(format!("a{at}")),
            Expression::LocalVariable(variable) => {
                Evaluated::Pointer(Pointer::private(format!("v{}", variable.index())))
            }
            Expression::GlobalVariable(variable) => Evaluated::Pointer(self.global(variable)?),
            _ => return self.compute(handle),
        };
        self.record(handle, evaluated);
        Ok(())
    }

    fn compute(&mut self, handle: Handle<Expression>) -> Translated {
        match self.function.expressions[handle] {
            Expression::ZeroValue(_) => {
                self.define(handle, constants::zero(self.ty(handle))).map(drop)
            }
            Expression::Compose { ref components, .. } => self.compose(handle, components),
            Expression::Splat { size, value } => {
                self.define_stored(handle, &vec![self.value(value)?; size as usize])
            }
            Expression::Swizzle { size, vector, pattern } => {
                let vector = self.stored(vector)?;
                self.define_stored(
                    handle,
                    &pattern.map(|at| vector.at(at as usize).into())[..size as usize],
                )
            }
            Expression::Access { base, index } => self.access(handle, base, &self.value(index)?),
            Expression::AccessIndex { base, index } => self.access_constant(handle, base, index),
            Expression::Load { pointer } => self.load(handle, pointer),
            Expression::ArrayLength(array) => {
                self.define(handle, &format!("{} + 1", self.pointer(array)?.last)).map(drop)
            }
            Expression::Unary { op, expr } => {
                let x = self.operand(expr)?;
                self.define_computed(handle, &each(&[&x], |at| scalar::unary(op, x.ty, x.at(at))))
            }
            Expression::Binary { op, left, right } => {
                self.define_computed(handle, &self.binary(op, left, right)?)
            }
            Expression::Select { condition, accept, reject } => {
                let (c, a, b) =
                    (self.stored(condition)?, self.stored(accept)?, self.stored(reject)?);
                let select = |at| format!("{} ? {} : {}", c.at(at), a.at(at), b.at(at));
                self.define_stored(
                    handle,
                    &each(&[&a], |at| format!("({})({})", scalar::name(a.ty), select(at))),
                )
            }
            Expression::Relational { fun: RelationalFunction::All, argument } => {
                self.define_computed(handle, &[self.stored(argument)?.all.join(" & ")])
            }
            Expression::Relational { fun: RelationalFunction::Any, argument } => {
                self.define_computed(handle, &[self.stored(argument)?.all.join(" | ")])
            }
            Expression::Math { fun, arg, arg1, arg2, arg3 } => self.math(
                handle,
                fun,
                &Vec::from_iter([Some(arg), arg1, arg2, arg3].into_iter().flatten()),
            ),
            Expression::As { expr, target } => {
                let x = self.operand(expr)?;
                self.define_computed(
                    handle,
                    &each(&[&x], |at| scalar::convert(x.ty, target, x.at(at))),
                )
            }
            Expression::Bitcast { expr, .. } => {
                self.define_stored(handle, &bitcast(&self.stored(expr)?, self.scalar_type(handle)?))
            }
            Expression::CooperativeLoad { role, data, .. } => {
                self.load_fragment(handle, role, data)
            }
            Expression::CooperativeMultiplyAdd { a, b, c } => self.multiply_add(handle, [a, b, c]),
            ref other => unsupported_case("expression", other),
        }
    }

    fn compose(&mut self, handle: Handle<Expression>, parts: &[Handle<Expression>]) -> Translated {
        if let TypeInner::Vector { .. } = self.ty(handle) {
            let parts = parts.iter().map(|&part| Ok(self.stored(part)?.all));
            return self.define_stored(handle, &parts.collect::<Translated<Vec<_>>>()?.concat());
        }
        let parts = parts.iter().map(|&part| self.value(part)).collect::<Translated<_>>()?;
        self.define(handle, &self.types.initializer(self.ty(handle), parts)).map(drop)
    }

    fn binary(
        &self,
        op: BinaryOperator,
        left: Handle<Expression>,
        right: Handle<Expression>,
    ) -> Translated<Vec<String>> {
        use TypeInner::{CooperativeMatrix, Matrix, Vector};

        let (a, b) = (self.operand(left)?, self.operand(right)?);
        Ok(match (op, self.ty(left), self.ty(right)) {
            (BinaryOperator::Multiply, &Matrix { columns, .. }, Matrix { .. } | Vector { .. }) => {
                product(&a, &b, columns as usize)
            }
            (BinaryOperator::Multiply, &Vector { size, .. }, Matrix { .. }) => {
                product(&a, &b, size as usize)
            }
            (BinaryOperator::Multiply, CooperativeMatrix { .. }, CooperativeMatrix { .. }) => {
                return super::unsupported("`*` of two cooperative matrices");
            }
            _ => each(&[&a, &b], |at| {
                let fused = if op == BinaryOperator::Add {
                    self.plus_dot4(a.at(at), right, at)
                } else {
                    None
                };
                fused.unwrap_or_else(|| scalar::binary(op, a.ty, a.at(at), b.at(at)))
            }),
        })
    }

    /// `sum + term[at]` as one instruction, if that component is a packed dot product. CUDA's
    /// compiler does not fuse them.
    fn plus_dot4(&self, sum: &str, term: Handle<Expression>, at: usize) -> Option<String> {
        match self.function.expressions[term] {
            Expression::Compose { ty, ref components }
                if self.module.types[ty].inner.components() == Some(components.len() as u32) =>
            {
                self.plus_dot4(sum, *components.get(at)?, 0)
            }
            Expression::Math { fun, arg, arg1, .. } => {
                let name = match fun {
                    MathFunction::Dot4I8Packed => "dot4_i8",
                    MathFunction::Dot4U8Packed => "dot4_u8",
                    _ => return None,
                };
                Some(format!(
                    "{name}({}, {}, {sum})",
                    self.value(arg).ok()?,
                    self.value(arg1?).ok()?
                ))
            }
            _ => None,
        }
    }
}

/// One result for each component of the longest operand.
pub(super) fn each(operands: &[&Scalars], result: impl FnMut(usize) -> String) -> Vec<String> {
    (0..operands.iter().map(|operand| operand.all.len()).max().unwrap_or(0)).map(result).collect()
}

/// A matrix product, in which each result is a sum of this many terms.
fn product(a: &Scalars, b: &Scalars, terms: usize) -> Vec<String> {
    let (rows, columns) = (a.all.len() / terms, b.all.len() / terms);
    let sum = |at| {
        let term = |k| format!("{} * {}", a.at(k * rows + at % rows), b.at(at / rows * terms + k));
        join((0..terms).map(term), " + ")
    };
    (0..rows * columns).map(sum).collect()
}

/// Reinterprets scalars as those of another width. The first has the lowest bits.
pub(super) fn bitcast(from: &Scalars, to: Scalar) -> Vec<String> {
    let (from_bits, to_bits) = (scalar::bits(from.ty) as usize, scalar::bits(to) as usize);
    let bits = |at| scalar::to_bits(from.ty, from.at(at));
    let result = |at: usize| {
        let (first, shift) = (at * to_bits / from_bits, at * to_bits % from_bits);
        if to_bits <= from_bits {
            return format!("{} >> {shift}", bits(first));
        }
        let part = |part| format!("(u{to_bits}){} << {}", bits(first + part), part * from_bits);
        join((0..to_bits / from_bits).map(part), " | ")
    };
    (0..from.all.len() * from_bits / to_bits).map(|at| scalar::from_bits(to, &result(at))).collect()
}
