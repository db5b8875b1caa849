//! Literals, and the initializers of a module's constants and private variables.

use naga::{Expression, Handle, Literal, Module, TypeInner};

use super::types::Types;
use super::{Translated, scalar, unsupported, unsupported_case};

/// Initializers are written out in full, so constants made of constants can grow exponentially.
const MAX_PARTS: usize = 1 << 20;

pub(super) fn literal(literal: Literal) -> Translated<String> {
    let cast = |bits: u64| format!("(({}){bits}ul)", scalar::name(literal.scalar()));
    Ok(match literal {
        Literal::Bool(value) => value.to_string(),
        Literal::U32(value) => format!("{value}u"),
        Literal::I32(value @ 0..) => value.to_string(),
        Literal::I32(value) => cast(value as u32 as u64),
        Literal::U16(value) => cast(value.into()),
        Literal::I16(value) => cast(value as u16 as u64),
        Literal::U64(value) => cast(value),
        Literal::I64(value) => cast(value as u64),
        Literal::F16(value) => cast(value.to_bits().into()),
        Literal::F32(value) if value.is_finite() => format!("({value:e}f)"),
        Literal::F64(value) if value.is_finite() => format!("({value:e})"),
        _ => return unsupported(format!("the literal `{literal:?}`")),
    })
}

pub(super) struct Initializers<'a> {
    module: &'a Module,
    parts_left: usize,
}

impl<'a> Initializers<'a> {
    pub fn new(module: &'a Module) -> Self {
        Self { module, parts_left: MAX_PARTS }
    }

    /// The initializer for one of the module's global expressions, which naga has evaluated.
    pub fn of(&mut self, types: &Types<'_>, handle: Handle<Expression>) -> Translated<String> {
        if self.parts_left == 0 {
            return unsupported(format!("constants with over {MAX_PARTS} parts"));
        }
        self.parts_left -= 1;
        let module = self.module;
        let is_vector = |ty| matches!(module.types[ty].inner, TypeInner::Vector { .. });
        match module.global_expressions[handle] {
            Expression::Literal(value) => literal(value),
            Expression::Constant(constant) => self.of(types, module.constants[constant].init),
            Expression::ZeroValue(ty) => Ok(zero(&module.types[ty].inner).into()),
            Expression::Compose { ty, ref components } if !is_vector(ty) => {
                let parts = components.iter().map(|&part| self.of(types, part));
                Ok(types.initializer(&module.types[ty].inner, parts.collect::<Translated<_>>()?))
            }
            _ => Ok(format!("{{{{{}}}}}", self.components(handle)?.join(", "))),
        }
    }

    /// The scalars of a vector, which may be composed of shorter vectors.
    fn components(&self, handle: Handle<Expression>) -> Translated<Vec<String>> {
        Ok(match self.module.global_expressions[handle] {
            Expression::Literal(value) => vec![literal(value)?],
            Expression::Constant(constant) => {
                self.components(self.module.constants[constant].init)?
            }
            Expression::ZeroValue(ty) => {
                vec!["0".into(); self.module.types[ty].inner.components().unwrap_or(1) as usize]
            }
            Expression::Splat { size, value } => {
                vec![self.components(value)?.concat(); size as usize]
            }
            Expression::Compose { ref components, .. } => {
                let parts = components.iter().map(|&part| self.components(part));
                parts.collect::<Translated<Vec<_>>>()?.concat()
            }
            ref other => return unsupported_case("constant expression", other),
        })
    }
}

/// The initializer of a zero value.
pub(super) fn zero(ty: &TypeInner) -> &'static str {
    if matches!(ty, TypeInner::Scalar(_) | TypeInner::Atomic(_)) { "0" } else { "{0}" }
}
