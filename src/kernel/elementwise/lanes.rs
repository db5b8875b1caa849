//! WGSL's operators on blocks of 32-bit lanes, in loops that the compiler vectorises.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, cast};
use naga::{BinaryOperator as Binary, MathFunction as Math, Scalar, UnaryOperator as Unary};

use super::long;
use Kind::{Bool, Float, Long, Sint, Uint};

pub(super) const FUNCTIONS: &str = "abs, min, max, clamp, floor, ceil, round, trunc, sqrt, inverseSqrt, fma, exp, expm1, log, log1p, pow, sin, cos, tanh, erf, erfc, isnan, isinf and bitcast";

/// The types that a formula computes in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Float,
    Sint,
    Uint,
    Bool,
    /// An i64, which takes two lanes.
    Long,
}

impl Kind {
    pub fn of(scalar: Scalar) -> Option<Self> {
        Some(match scalar {
            Scalar::F32 => Float,
            Scalar::I32 => Sint,
            Scalar::U32 => Uint,
            Scalar::BOOL => Bool,
            Scalar::I64 => Long,
            _ => return None,
        })
    }

    /// The lanes in one number.
    pub fn lanes(self) -> usize {
        if self == Long { 2 } else { 1 }
    }
}

/// With the kind of its operands. A flag is 0 or 1.
#[derive(Clone, Copy)]
pub(super) enum Operator {
    Unary(Unary, Kind),
    Binary(Binary, Kind),
    Math(Math, Kind),
    Select(Kind),
    Convert(Kind, Kind),
    /// To this kind, from another of 32 bits.
    Bitcast(Kind),
    /// `erfc` of functions.wgsl. On the CPU, its two dozen steps would each be a pass over the lanes.
    Erfc,
    /// `as_bf16_` of functions.wgsl, which a GPU may have as one instruction.
    AsBf16,
}

/// The largest floats that WGSL turns into each integer type.
const MOST_I32: f32 = 2_147_483_520.0;
const MOST_U32: f32 = 4_294_967_040.0;

/// Returns whether there is such an operator.
#[inline(always)]
pub(super) fn apply(operator: Operator, operands: [&[u32]; 3], out: &mut [u32]) -> bool {
    macro_rules! each {
        ($lane:ty, |$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
            map(
                operands,
                out,
                #[inline(always)]
                |$a: $lane, $b: $lane, $c: $lane| $result,
            )
        };
    }
    macro_rules! for_kind {
        ($kind:ident, $($formula:tt)*) => {
            match $kind {
                Float => each!(f32, $($formula)*),
                Sint => each!(i32, $($formula)*),
                _ => each!(u32, $($formula)*),
            }
        };
    }
    match operator {
        Operator::Unary(_, Long)
        | Operator::Binary(_, Long)
        | Operator::Math(_, Long)
        | Operator::Select(Long)
        | Operator::Convert(Long, _)
        | Operator::Convert(_, Long) => return long::apply(operator, operands, out),
        Operator::Select(_) => each!(u32, |flag, a, b| if flag == 0 { b } else { a }),
        Operator::Unary(Unary::Negate, Float) => each!(f32, |a, _, _| -a),
        Operator::Unary(Unary::Negate, _) => each!(i32, |a, _, _| a.wrapping_neg()),
        Operator::Unary(Unary::LogicalNot, _) => each!(u32, |a, _, _| a ^ 1),
        Operator::Unary(Unary::BitwiseNot, _) => each!(u32, |a, _, _| !a),
        Operator::Binary(operator, kind) => match (operator, kind) {
            (Binary::Add, Float) => each!(f32, |a, b, _| a + b),
            (Binary::Subtract, Float) => each!(f32, |a, b, _| a - b),
            (Binary::Multiply, Float) => each!(f32, |a, b, _| a * b),
            (Binary::Divide, Float) => each!(f32, |a, b, _| a / b),
            (Binary::Modulo, Float) => each!(f32, |a, b, _| a % b),
            (Binary::Add, _) => each!(u32, |a, b, _| a.wrapping_add(b)),
            (Binary::Subtract, _) => each!(u32, |a, b, _| a.wrapping_sub(b)),
            (Binary::Multiply, _) => each!(u32, |a, b, _| a.wrapping_mul(b)),
            (Binary::Divide, Sint) => each!(i32, |a, b, _| a.checked_div(b).unwrap_or(a)),
            (Binary::Divide, _) => each!(u32, |a, b, _| a.checked_div(b).unwrap_or(a)),
            (Binary::Modulo, Sint) => each!(i32, |a, b, _| a.checked_rem(b).unwrap_or(0)),
            (Binary::Modulo, _) => each!(u32, |a, b, _| a.checked_rem(b).unwrap_or(0)),
            (Binary::Equal, _) => for_kind!(kind, |a, b, _| u32::from(a == b)),
            (Binary::NotEqual, _) => for_kind!(kind, |a, b, _| u32::from(a != b)),
            (Binary::Less, _) => for_kind!(kind, |a, b, _| u32::from(a < b)),
            (Binary::LessEqual, _) => for_kind!(kind, |a, b, _| u32::from(a <= b)),
            (Binary::Greater, _) => for_kind!(kind, |a, b, _| u32::from(a > b)),
            (Binary::GreaterEqual, _) => for_kind!(kind, |a, b, _| u32::from(a >= b)),
            (Binary::And, _) => each!(u32, |a, b, _| a & b),
            (Binary::InclusiveOr, _) => each!(u32, |a, b, _| a | b),
            (Binary::ExclusiveOr, _) => each!(u32, |a, b, _| a ^ b),
            (Binary::ShiftLeft, _) => each!(u32, |a, b, _| a.wrapping_shl(b)),
            (Binary::ShiftRight, Sint) => each!(i32, |a, b, _| a.wrapping_shr(b as u32)),
            (Binary::ShiftRight, _) => each!(u32, |a, b, _| a.wrapping_shr(b)),
            _ => return false,
        },
        Operator::Math(function, kind) => match (function, kind) {
            (Math::Min, _) => for_kind!(kind, |a, b, _| a.min(b)),
            (Math::Max, _) => for_kind!(kind, |a, b, _| a.max(b)),
            (Math::Clamp, _) => for_kind!(kind, |a, least, most| a.max(least).min(most)),
            (Math::Abs, Float) => each!(f32, |a, _, _| a.abs()),
            (Math::Abs, Sint) => each!(i32, |a, _, _| a.wrapping_abs()),
            (Math::Abs, _) => each!(u32, |a, _, _| a),
            (Math::Floor, _) => each!(f32, |a, _, _| a.floor()),
            (Math::Ceil, _) => each!(f32, |a, _, _| a.ceil()),
            (Math::Round, _) => each!(f32, |a, _, _| a.round_ties_even()),
            (Math::Trunc, _) => each!(f32, |a, _, _| a.trunc()),
            (Math::Sqrt, _) => each!(f32, |a, _, _| a.sqrt()),
            (Math::InverseSqrt, _) => each!(f32, |a, _, _| a.sqrt().recip()),
            // WGSL lets it round twice, and `mul_add` is a slow call where it is no instruction.
            (Math::Fma, _) => each!(f32, |a, b, c| a * b + c),
            (Math::Exp, _) => each!(f32, |a, _, _| exp(a)),
            (Math::Log, _) => each!(f32, |a, _, _| a.ln()),
            (Math::Pow, _) => each!(f32, |a, b, _| a.powf(b)),
            (Math::Sin, _) => each!(f32, |a, _, _| a.sin()),
            (Math::Cos, _) => each!(f32, |a, _, _| a.cos()),
            (Math::Tanh, _) => each!(f32, |a, _, _| a.tanh()),
            _ => return false,
        },
        Operator::Erfc => each!(f32, |a, _, _| erfc(a)),
        Operator::AsBf16 => return false,
        Operator::Convert(Float, Sint) => each!(f32, |a, _, _| a.clamp(f32::MIN, MOST_I32) as i32),
        Operator::Convert(Float, Uint) => each!(f32, |a, _, _| a.clamp(0.0, MOST_U32) as u32),
        Operator::Convert(Float, Bool) => each!(f32, |a, _, _| u32::from(a != 0.0)),
        Operator::Convert(Sint, Float) => each!(i32, |a, _, _| a as f32),
        Operator::Convert(Uint | Bool, Float) => each!(u32, |a, _, _| a as f32),
        Operator::Convert(_, Bool) => each!(u32, |a, _, _| a.min(1)),
        Operator::Convert(..) | Operator::Bitcast(_) => each!(u32, |a, _, _| a),
    }
    true
}

#[inline(always)]
fn map<T: Pod, R: Pod>([a, b, c]: [&[u32]; 3], out: &mut [u32], formula: impl Fn(T, T, T) -> R) {
    for (((out, &a), &b), &c) in out.iter_mut().zip(a).zip(b).zip(c) {
        *out = cast(formula(cast(a), cast(b), cast(c)));
    }
}

#[inline(always)]
fn erfc(x: f32) -> f32 {
    /// That of functions.wgsl, from the highest power down.
    const FIT: [f32; 9] = [
        0.041_941_803,
        -0.143_589_12,
        0.090_559_445,
        0.080_683_574,
        0.084_602_7,
        0.191_415_13,
        0.202_369_64,
        0.226_379_13,
        0.225_637_77,
    ];

    let a = x.abs().clamp(0.0, 11.0);
    let t = 1.0 / (a * 0.4 + 1.0);
    let upper = exp(-a * a) * t * FIT.iter().fold(0.0, |sum, term| sum * t + term);
    if x < 0.0 { 2.0 - upper } else { upper }
}

/// e^x without a branch or a call: 2^n times a series in what is left.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    /// Below this the result is not a normal f32, and above that it is infinite.
    const BOUNDS: [f32; 2] = [-87.3, 89.0];
    /// Adding 1.5 × 2^23 rounds to a whole number, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    /// ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

    let bounded = x.clamp(BOUNDS[0], BOUNDS[1]);
    let rounded = bounded * LOG2_E + ROUND;
    let n = rounded - ROUND;
    let r = bounded - n * LN_2[0] - n * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    // In two factors, since 2^128 is no f32.
    let n = rounded.to_bits().wrapping_sub(ROUND.to_bits()) as i32;
    let power = |n: i32| f32::from_bits((n.wrapping_add(127) as u32) << 23);
    if x < BOUNDS[0] { 0.0 } else { series * power(n >> 1) * power(n - (n >> 1)) }
}
