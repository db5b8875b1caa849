//! Rewrites a shader's formulas, so that every GPU gives the same results as the CPU.
//!
//! It needs concrete types, so it runs after the template is expanded. Its output is therefore not
//! part of a kernel's identity.

use std::fmt::Write;

use naga::{BinaryOperator as Binary, MathFunction as Math, UnaryOperator as Unary};
use naga::{ScalarKind, Span};

use super::lanes::Operator;
use super::program::{Program, Step};
use crate::kernel::shader::Fault;

/// `shader` must end with the formulas' function, which has already been validated with these
/// types.
pub(in crate::kernel) fn rewrite(shader: &str) -> Result<String, Fault> {
    let lost = || (Span::UNDEFINED, "its formulas cannot be written out".to_owned());
    let (before, formulas) = shader.split_at(shader.rfind("struct Results_").ok_or_else(lost)?);
    let (results, _) = formulas.split_once("fn formulas_").ok_or_else(lost)?;
    let function = function(&Program::compile(formulas)?).ok_or_else(lost)?;
    Ok([before, include_str!("portable.wgsl"), results, &function].concat())
}

/// Arguments are renamed, since one may hide a function that is called here, such as `select`.
fn function(program: &Program) -> Option<String> {
    let declare = |(name, kind): &(String, _)| format!("argument_{name}: {}, ", type_name(*kind));
    let arguments = String::from_iter(program.arguments.iter().map(declare));
    let mut text = format!("fn formulas_({arguments}) -> Results_ {{\n");
    for (register, (step, &kind)) in program.steps.iter().zip(&program.kinds).enumerate() {
        let expression = match *step {
            Step::Argument(ref name) => format!("argument_{name}"),
            Step::Constant(bits) => literal(bits, kind),
            // Hidden, so that a driver's algebra cannot span two steps, as in `exp(log(x))`.
            Step::Apply(operator @ (Operator::Binary(..) | Operator::Math(..)), operands)
                if kind == ScalarKind::Float =>
            {
                format!("opaque_({})", apply(operator, operands, program)?)
            }
            Step::Apply(operator, operands) => apply(operator, operands, program)?,
        };
        let _ = writeln!(text, "let {} = {expression};", value(register));
    }
    let results = Vec::from_iter(program.results.iter().copied().map(value));
    Some(format!("{text}return Results_({});\n}}\n", results.join(", ")))
}

fn value(register: usize) -> String {
    format!("value{register}_")
}

fn literal(bits: u32, kind: ScalarKind) -> String {
    match kind {
        ScalarKind::Float => format!("{:e}f", f32::from_bits(bits)),
        ScalarKind::Sint => format!("i32({})", bits as i32),
        ScalarKind::Bool => (bits != 0).to_string(),
        _ => format!("{bits}u"),
    }
}

fn apply(operator: Operator, operands: [usize; 3], program: &Program) -> Option<String> {
    use ScalarKind::Float;

    let [a, b, c] = operands.map(value);
    Some(match operator {
        Operator::Unary(Unary::Negate, _) => format!("-{a}"),
        Operator::Unary(..) => format!("!{a}"),
        Operator::Binary(operator, Float) => {
            let [a, b] = float_operands(operator, [operands[0], operands[1]], program);
            binary(operator, true, &a, &b)?
        }
        Operator::Binary(operator, _) => binary(operator, false, &a, &b)?,
        Operator::Math(function, kind) => math(function, kind == Float, [&a, &b, &c]),
        Operator::Select => format!("select({c}, {b}, {a})"),
        Operator::Convert(from, to) => convert(to, from == Float, &a),
    })
}

/// A driver applies algebra that is false for NaN, infinities and rounding: it takes `x - x` and
/// `x * 0` for 0. So this hides each operand that might cancel the other, or be a known number.
fn float_operands(operator: Binary, [a, b]: [usize; 2], program: &Program) -> [String; 2] {
    let may_cancel = matches!(operator, Binary::Add | Binary::Subtract | Binary::Divide);
    let may_be_known = |register: usize| {
        (may_cancel || operator == Binary::Multiply)
            && matches!(
                program.steps[register],
                Step::Constant(_) | Step::Apply(Operator::Select | Operator::Convert(..), _)
            )
    };
    [(a, may_be_known(a)), (b, may_be_known(b) || may_cancel)].map(|(register, is_hidden)| {
        if is_hidden { format!("opaque_({})", value(register)) } else { value(register) }
    })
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

fn math(function: Math, is_float: bool, [a, b, c]: [&str; 3]) -> String {
    let (name, own) = (format!("{function:?}").to_lowercase(), if is_float { "_" } else { "" });
    match function {
        Math::Clamp => format!("min{own}(max{own}({a}, {b}), {c})"),
        Math::Min | Math::Max | Math::Pow => format!("{name}{own}({a}, {b})"),
        Math::Sin | Math::Cos | Math::Tanh => format!("{name}{own}({a})"),
        Math::InverseSqrt => format!("inverseSqrt({a})"),
        _ => format!("{name}({a})"),
    }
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
