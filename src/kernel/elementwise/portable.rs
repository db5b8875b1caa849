//! Rewrites a shader's formulas, so that every GPU gives the same results as the CPU.
//!
//! It needs concrete types, so it runs after the template is expanded. Its output is therefore not
//! part of a kernel's identity.

use std::fmt::Write;

use naga::{BinaryOperator as Binary, MathFunction as Math, Span, UnaryOperator as Unary};

use super::lanes::{Kind, Operator};
use super::program::{Program, Step};
use crate::kernel::Target;
use crate::kernel::shader::Fault;

/// `shader` must end with the formulas' function, which has already been validated with these
/// types.
pub(in crate::kernel) fn rewrite(shader: &str) -> Result<String, Fault> {
    let (before, formulas) = shader.split_at(shader.rfind("struct Results_").ok_or_else(lost)?);
    let (function, has_longs) = translate(formulas)?;
    let longs = if has_longs { include_str!("long.wgsl") } else { "" };
    Ok([before, include_str!("portable.wgsl"), longs, &function].concat())
}

/// All that a translated function may call, for a shader in which `uniform` is a u32 that is never
/// the largest.
pub(crate) fn library(uniform: &str) -> String {
    [include_str!("portable.wgsl"), include_str!("long.wgsl")]
        .concat()
        .replace("params.ELEMENTS", uniform)
}

/// The formulas' function with the struct that it returns, and whether it computes with an i64.
pub(super) fn translate(formulas: &str) -> Result<(String, bool), Fault> {
    let (results, _) = formulas.split_once("fn formulas_").ok_or_else(lost)?;
    let program = Program::compile(formulas, Target::Gpu)?;
    let function = function(&program).ok_or_else(lost)?;
    let results = results.replace(": bool,", ": u32,").replace(": i64,", ": vec2u,");
    Ok((results + &function, program.kinds.contains(&Kind::Long)))
}

fn lost() -> Fault {
    (Span::UNDEFINED, "its formulas cannot be written out".to_owned())
}

/// Arguments are renamed, since one may hide a function that is called here, such as `select`.
/// A flag goes in and comes out as a `u32`.
fn function(program: &Program) -> Option<String> {
    let declare = |&(ref name, kind): &(String, _)| {
        format!(
            "argument_{name}: {}, ",
            type_name(if kind == Kind::Bool { Kind::Uint } else { kind })
        )
    };
    let arguments = String::from_iter(program.arguments.iter().map(declare));
    let mut text = format!("fn formulas_({arguments}) -> Results_ {{\n");
    for (register, (step, &kind)) in program.steps.iter().zip(&program.kinds).enumerate() {
        let expression = match *step {
            Step::Argument(ref name) if kind == Kind::Bool => format!("argument_{name} != 0u"),
            Step::Argument(ref name) => format!("argument_{name}"),
            Step::Constant(bits) => literal(bits, kind),
            // Hidden, so that a driver's algebra cannot span two steps, as in `exp(log(x))`.
            Step::Apply(operator @ (Operator::Binary(..) | Operator::Math(..)), operands)
                if kind == Kind::Float =>
            {
                format!("opaque_({})", apply(operator, operands, program)?)
            }
            Step::Apply(operator, operands) => apply(operator, operands, program)?,
        };
        let _ = writeln!(text, "let {} = {expression};", value(register));
    }
    let result = |&register: &usize| match program.kinds[register] {
        Kind::Bool => format!("u32({})", value(register)),
        _ => value(register),
    };
    let results = Vec::from_iter(program.results.iter().map(result));
    Some(format!("{text}return Results_({});\n}}\n", results.join(", ")))
}

fn value(register: usize) -> String {
    format!("value{register}_")
}

fn literal(bits: u64, kind: Kind) -> String {
    match kind {
        Kind::Float => format!("{:e}f", f32::from_bits(bits as u32)),
        Kind::Sint => format!("i32({})", bits as i32),
        Kind::Bool => (bits != 0).to_string(),
        Kind::Uint => format!("{bits}u"),
        Kind::Long => format!("vec2({}u, {}u)", bits as u32, bits >> 32),
    }
}

fn apply(operator: Operator, operands: [usize; 3], program: &Program) -> Option<String> {
    use Kind::{Float, Long};

    let [a, b, c] = operands.map(value);
    Some(match operator {
        Operator::Unary(Unary::Negate, Long) => format!("negated_if_({a}, true)"),
        Operator::Unary(Unary::Negate, _) => format!("-{a}"),
        Operator::Unary(Unary::BitwiseNot, _) => format!("~{a}"),
        Operator::Unary(..) => format!("!{a}"),
        Operator::Binary(operator, Float) => {
            let [a, b] = float_operands(operator, [operands[0], operands[1]], program);
            binary(operator, true, &a, &b)?
        }
        Operator::Binary(operator, Long) => long_binary(operator, &a, &b)?,
        Operator::Binary(operator, _) => binary(operator, false, &a, &b)?,
        Operator::Math(Math::Clamp, Long) => format!("long_min_(long_max_({a}, {b}), {c})"),
        Operator::Math(Math::Abs, Long) => format!("long_abs_({a})"),
        Operator::Math(Math::Min, Long) => format!("long_min_({a}, {b})"),
        Operator::Math(Math::Max, Long) => format!("long_max_({a}, {b})"),
        Operator::Math(function, kind) => math(function, kind == Float, [&a, &b, &c]),
        Operator::Select(_) => format!("select({c}, {b}, {a})"),
        Operator::Convert(from, to) => convert(from, to, &a),
        Operator::Bitcast(to) => format!("bitcast<{}>({a})", type_name(to)),
        Operator::AsBf16 => format!("kernelyard_as_bf16({a})"),
        Operator::Erfc => return None,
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
                Step::Constant(_)
                    | Step::Apply(
                        Operator::Select(_)
                            | Operator::Convert(..)
                            | Operator::Bitcast(_)
                            | Operator::AsBf16,
                        _
                    )
            )
    };
    [(a, may_be_known(a)), (b, may_be_known(b) || may_cancel)].map(|(register, is_hidden)| {
        if is_hidden { format!("opaque_({})", value(register)) } else { value(register) }
    })
}

fn binary(operator: Binary, is_float: bool, a: &str, b: &str) -> Option<String> {
    let sign = match operator {
        Binary::Equal if is_float => return Some(format!("kernelyard_equal({a}, {b})")),
        Binary::Less if is_float => return Some(format!("kernelyard_less({a}, {b})")),
        Binary::LessEqual if is_float => return Some(format!("kernelyard_at_most({a}, {b})")),
        Binary::Modulo if is_float => return Some(format!("remainder_({a}, {b})")),
        Binary::NotEqual => return Some(format!("!({})", binary(Binary::Equal, is_float, a, b)?)),
        // A device need not take the count modulo 32.
        Binary::ShiftLeft => return Some(format!("{a} << ({b} & 31u)")),
        Binary::ShiftRight => return Some(format!("{a} >> ({b} & 31u)")),
        Binary::Add => "+",
        Binary::Subtract => "-",
        Binary::Multiply => "*",
        Binary::Divide => "/",
        Binary::Modulo => "%",
        Binary::And => "&",
        Binary::InclusiveOr => "|",
        Binary::ExclusiveOr => "^",
        Binary::Equal => "==",
        Binary::Less => "<",
        Binary::LessEqual => "<=",
        Binary::Greater => return binary(Binary::Less, is_float, b, a),
        Binary::GreaterEqual => return binary(Binary::LessEqual, is_float, b, a),
        _ => return None,
    };
    Some(format!("{a} {sign} {b}"))
}

fn long_binary(operator: Binary, a: &str, b: &str) -> Option<String> {
    let call = |name: &str| format!("long_{name}_({a}, {b})");
    Some(match operator {
        Binary::Add => call("add"),
        Binary::Subtract => call("subtract"),
        Binary::Multiply => call("multiply"),
        Binary::Divide => call("divide"),
        Binary::Modulo => call("modulo"),
        Binary::ShiftLeft => call("shift_left"),
        Binary::ShiftRight => call("shift_right"),
        Binary::Equal => format!("all({a} == {b})"),
        Binary::NotEqual => format!("any({a} != {b})"),
        Binary::Less => call("less"),
        Binary::GreaterEqual => format!("!{}", call("less")),
        Binary::Greater => long_binary(Binary::Less, b, a)?,
        Binary::LessEqual => long_binary(Binary::GreaterEqual, b, a)?,
        _ => binary(operator, false, a, b)?,
    })
}

fn math(function: Math, is_float: bool, [a, b, c]: [&str; 3]) -> String {
    let (name, own) = (format!("{function:?}").to_lowercase(), if is_float { "_" } else { "" });
    match function {
        Math::Clamp => format!("min{own}(max{own}({a}, {b}), {c})"),
        Math::Min | Math::Max | Math::Pow => format!("{name}{own}({a}, {b})"),
        Math::Sin | Math::Cos | Math::Tanh => format!("{name}{own}({a})"),
        Math::Fma => format!("fma({a}, {b}, {c})"),
        Math::InverseSqrt => format!("inverseSqrt({a})"),
        _ => format!("{name}({a})"),
    }
}

fn convert(from: Kind, to: Kind, value: &str) -> String {
    match (from, to) {
        (Kind::Float, Kind::Long) => format!("float_to_long_({value})"),
        (Kind::Sint, Kind::Long) => format!("bitcast<vec2u>(vec2({value}, {value} >> 31u))"),
        (_, Kind::Long) => format!("vec2(u32({value}), 0u)"),
        (Kind::Long, Kind::Float) => format!("long_to_float_({value})"),
        (Kind::Long, Kind::Bool) => format!("any({value} != vec2u())"),
        (Kind::Long, _) => format!("{}({value}.x)", type_name(to)),
        (Kind::Float, Kind::Bool) => format!("size_({value}) != 0u"),
        (Kind::Float, Kind::Sint | Kind::Uint) => {
            format!("{}(select({value}, 0.0, is_nan_({value})))", type_name(to))
        }
        _ => format!("{}({value})", type_name(to)),
    }
}

fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Float => "f32",
        Kind::Sint => "i32",
        Kind::Bool => "bool",
        Kind::Uint => "u32",
        Kind::Long => "vec2u",
    }
}
