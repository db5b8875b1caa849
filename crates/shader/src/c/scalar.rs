//! WGSL's operators and conversions on single scalars, as C expressions with no undefined cases.
//!
//! An operand may be repeated in the result, so each must be a variable, a literal or a call.

use naga::{BinaryOperator, Scalar, ScalarKind, UnaryOperator};

pub(super) fn name(scalar: Scalar) -> String {
    match scalar.kind {
        ScalarKind::Bool => "bool".into(),
        ScalarKind::Uint => format!("u{}", bits(scalar)),
        ScalarKind::Sint | ScalarKind::AbstractInt => format!("i{}", bits(scalar)),
        ScalarKind::Float | ScalarKind::AbstractFloat => format!("f{}", bits(scalar)),
    }
}

pub(super) fn bits(scalar: Scalar) -> u32 {
    8 * u32::from(scalar.width)
}

/// The unsigned type in which an integer's arithmetic wraps. C would promote a narrower one to a
/// signed `int`.
pub(super) fn word(scalar: Scalar) -> Scalar {
    Scalar { kind: ScalarKind::Uint, width: scalar.width.max(4) }
}

/// The type to compute in. An `f16` is stored as its bits, and computed as an `f32`.
pub(super) fn computed(scalar: Scalar) -> Scalar {
    if scalar == Scalar::F16 { Scalar::F32 } else { scalar }
}

/// Converts a stored scalar to its [`computed`] type.
pub(super) fn widen(scalar: Scalar, x: &str) -> String {
    if scalar == Scalar::F16 { format!("from_f16({x})") } else { x.into() }
}

/// Converts any C expression to a scalar as it is stored.
pub(super) fn narrow(scalar: Scalar, x: &str) -> String {
    if scalar == Scalar::F16 { format!("to_f16({x})") } else { format!("({})({x})", name(scalar)) }
}

/// A number in a scalar's [`computed`] type.
pub(super) fn number(scalar: Scalar, value: f64) -> String {
    match computed(scalar) {
        Scalar::F32 => format!("({:e}f)", value as f32),
        Scalar::F64 => format!("({value:e})"),
        _ => format!("({}){value}", name(scalar)),
    }
}

pub(super) fn unary(op: UnaryOperator, scalar: Scalar, x: &str) -> String {
    match op {
        UnaryOperator::Negate if scalar.kind == ScalarKind::Float => format!("-{x}"),
        UnaryOperator::Negate => format!("0 - ({}){x}", name(word(scalar))),
        UnaryOperator::LogicalNot => format!("!{x}"),
        UnaryOperator::BitwiseNot => format!("~{x}"),
    }
}

/// `scalar` is the type of `a`.
pub(super) fn binary(op: BinaryOperator, scalar: Scalar, a: &str, b: &str) -> String {
    use BinaryOperator::*;

    let symbol = match op {
        Add => "+",
        Subtract => "-",
        Multiply => "*",
        Divide => "/",
        Modulo => "%",
        Equal => "==",
        NotEqual => "!=",
        Less => "<",
        LessEqual => "<=",
        Greater => ">",
        GreaterEqual => ">=",
        And | LogicalAnd => "&",
        InclusiveOr | LogicalOr => "|",
        ExclusiveOr => "^",
        ShiftLeft => "<<",
        ShiftRight => ">>",
    };
    let (word, top) = (name(word(scalar)), bits(scalar) - 1);
    match (op, scalar.kind) {
        (Modulo, ScalarKind::Float) => format!("fmod({a}, {b})"),
        (Add | Subtract | Multiply, ScalarKind::Sint | ScalarKind::Uint) => {
            format!("({word}){a} {symbol} ({word}){b}")
        }
        // Where C's result is undefined, WGSL's is that of dividing by one.
        (Divide | Modulo, ScalarKind::Uint) => format!("{a} {symbol} ({b} == 0 ? 1 : {b})"),
        (Divide | Modulo, ScalarKind::Sint) => {
            let least = narrow(scalar, &format!("({word})1 << {top}"));
            format!("{a} {symbol} (({b} == 0) | (({a} == {least}) & ({b} == -1)) ? 1 : {b})")
        }
        (ShiftLeft, _) => format!("({word}){a} << ({b} & {top})"),
        (ShiftRight, _) => format!("{a} >> ({b} & {top})"),
        _ => format!("{a} {symbol} {b}"),
    }
}

pub(super) fn min(scalar: Scalar, a: &str, b: &str) -> String {
    if scalar.kind == ScalarKind::Float {
        format!("fmin({a}, {b})")
    } else {
        format!("({b} < {a} ? {b} : {a})")
    }
}

pub(super) fn max(scalar: Scalar, a: &str, b: &str) -> String {
    if scalar.kind == ScalarKind::Float {
        format!("fmax({a}, {b})")
    } else {
        format!("({b} > {a} ? {b} : {a})")
    }
}

pub(super) fn clamp(scalar: Scalar, x: &str, low: f64, high: f64) -> String {
    min(scalar, &max(scalar, x, &number(scalar, low)), &number(scalar, high))
}

/// What to [`narrow`] in order to convert `x`. A float saturates at the nearest integer that both
/// types can hold, and NaN gives 0.
pub(super) fn convert(from: Scalar, to: Scalar, x: &str) -> String {
    match (from.kind, to.kind) {
        (_, ScalarKind::Bool) => format!("{x} != 0"),
        (ScalarKind::Float, ScalarKind::Sint | ScalarKind::Uint) => {
            let (digits, largest) = match from {
                Scalar::F16 => (half::f16::MANTISSA_DIGITS, half::f16::MAX.to_f64()),
                Scalar::F32 => (f32::MANTISSA_DIGITS, f64::MAX),
                _ => (f64::MANTISSA_DIGITS, f64::MAX),
            };
            let is_signed = to.kind == ScalarKind::Sint;
            let size = bits(to) - u32::from(is_signed);
            let (end, step) = (1u128 << size, 1u128 << size.saturating_sub(digits));
            let low = if is_signed { -largest.min(end as f64) } else { 0.0 };
            format!("{x} == {x} ? {} : 0", clamp(from, x, low, largest.min((end - step) as f64)))
        }
        _ => x.into(),
    }
}

/// The bits of a stored scalar, as an unsigned integer of its width.
pub(super) fn to_bits(scalar: Scalar, x: &str) -> String {
    match scalar {
        Scalar::F32 | Scalar::F64 => format!("{}_to_bits({x})", name(scalar)),
        _ => format!("(u{})({x})", bits(scalar)),
    }
}

/// The stored scalar with the low bits of `x`.
pub(super) fn from_bits(scalar: Scalar, x: &str) -> String {
    match scalar {
        Scalar::F32 | Scalar::F64 => {
            format!("{}_from_bits((u{})({x}))", name(scalar), bits(scalar))
        }
        _ => format!("({})({x})", name(scalar)),
    }
}
