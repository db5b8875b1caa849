//! Rewrites a shader's formulas, so that every GPU gives the same results as the CPU.
//!
//! It needs concrete types, so it runs after the template is expanded. Its output is therefore not
//! part of a kernel's identity.

use std::fmt::Write;

use naga::{BinaryOperator as Binary, Expression, Handle, Literal, MathFunction as Math};
use naga::{ScalarKind, Span, UnaryOperator as Unary};

use crate::kernel::shader::{Fault, read_wgsl};

/// `shader` must end with the formulas' function, which has already been validated with these
/// types.
pub(in crate::kernel) fn rewrite(shader: &str) -> Result<String, Fault> {
    let lost = || (Span::UNDEFINED, "its formulas cannot be written out".to_owned());
    let (before, formulas) = shader.split_at(shader.rfind("struct Results_").ok_or_else(lost)?);
    let (module, info) = read_wgsl(formulas)?;
    let (handle, function) = module.functions.iter().next().ok_or_else(lost)?;
    let is_float = |it: Handle<Expression>| {
        info[handle][it].ty.inner_with(&module.types).scalar_kind() == Some(ScalarKind::Float)
    };
    let value = |it: Handle<Expression>| format!("value{}_", it.index());
    let (results, _) = formulas.split_once("fn formulas_").ok_or_else(lost)?;
    // Arguments are renamed, since one may hide a function that is called here, such as `select`.
    let declare = |(index, argument): (usize, &naga::FunctionArgument)| {
        let kind = module.types[argument.ty].inner.scalar_kind();
        format!("argument{index}_: {}, ", kind.map_or("", type_name))
    };
    let arguments = String::from_iter(function.arguments.iter().enumerate().map(declare));
    let helpers = include_str!("portable.wgsl");
    let mut text = format!("{before}{helpers}{results}fn formulas_({arguments}) -> Results_ {{\n");
    for (own, expression) in function.expressions.iter() {
        let formula = match *expression {
            Expression::Compose { ref components, .. } => {
                let results = Vec::from_iter(components.iter().map(|&it| value(it)));
                return Ok(format!("{text}return Results_({});\n}}\n", results.join(", ")));
            }
            Expression::FunctionArgument(index) => format!("argument{index}_"),
            Expression::Literal(Literal::F32(number)) => format!("{number:e}f"),
            Expression::Literal(Literal::I32(number)) => format!("i32({number})"),
            Expression::Literal(Literal::U32(number)) => format!("{number}u"),
            Expression::Literal(Literal::Bool(flag)) => flag.to_string(),
            Expression::Unary { op: Unary::Negate, expr } => format!("-{}", value(expr)),
            Expression::Unary { expr, .. } => format!("!{}", value(expr)),
            Expression::Binary { op, left, right } => {
                binary(op, is_float(left), &value(left), &value(right)).ok_or_else(lost)?
            }
            Expression::Math { fun, arg, arg1, arg2, .. } => {
                let operands =
                    Vec::from_iter([Some(arg), arg1, arg2].into_iter().flatten().map(value));
                math(fun, is_float(arg), &operands)
            }
            Expression::Select { condition, accept, reject } => {
                format!("select({}, {}, {})", value(reject), value(accept), value(condition))
            }
            Expression::As { expr, target } => convert(target.kind, is_float(expr), &value(expr)),
            _ => return Err(lost()),
        };
        let _ = writeln!(text, "let {} = {formula};", value(own));
    }
    Err(lost())
}

fn binary(operator: Binary, is_float: bool, a: &str, b: &str) -> Option<String> {
    let (sign, compares) = match operator {
        Binary::Modulo if is_float => return Some(format!("remainder_({a}, {b})")),
        Binary::NotEqual => return Some(format!("!({})", binary(Binary::Equal, is_float, a, b)?)),
        Binary::Add => ("+", false),
        Binary::Subtract => ("-", false),
        Binary::Multiply => ("*", false),
        Binary::Divide => ("/", false),
        Binary::Modulo => ("%", false),
        Binary::And => ("&", false),
        Binary::InclusiveOr => ("|", false),
        Binary::Equal => ("==", true),
        Binary::Less => ("<", true),
        Binary::LessEqual => ("<=", true),
        Binary::Greater => (">", true),
        Binary::GreaterEqual => (">=", true),
        _ => return None,
    };
    if compares && is_float {
        Some(format!("are_numbers_({a}, {b}) & (rank_({a}) {sign} rank_({b}))"))
    } else {
        Some(format!("{a} {sign} {b}"))
    }
}

fn math(function: Math, is_float: bool, operands: &[String]) -> String {
    let own = if is_float { "_" } else { "" };
    let name = match (function, operands) {
        (Math::Clamp, [a, least, most]) => {
            return format!("min{own}(max{own}({a}, {least}), {most})");
        }
        (Math::Min | Math::Max | Math::Pow | Math::Sin | Math::Cos | Math::Tanh, _) => {
            format!("{function:?}{own}").to_lowercase()
        }
        (Math::InverseSqrt, _) => "inverseSqrt".into(),
        _ => format!("{function:?}").to_lowercase(),
    };
    format!("{name}({})", operands.join(", "))
}

fn convert(to: ScalarKind, is_float: bool, value: &str) -> String {
    match (to, is_float) {
        (ScalarKind::Bool, true) => format!("size_({value}) != 0u"),
        (ScalarKind::Sint | ScalarKind::Uint, true) => {
            format!("{}(select({value}, 0.0, is_nan_({value})))", type_name(to))
        }
        _ => format!("{}({value})", type_name(to)),
    }
}

fn type_name(kind: ScalarKind) -> &'static str {
    match kind {
        ScalarKind::Float => "f32",
        ScalarKind::Sint => "i32",
        ScalarKind::Bool => "bool",
        _ => "u32",
    }
}
