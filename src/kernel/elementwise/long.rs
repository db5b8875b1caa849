//! WGSL's operators on blocks of i64, each of which takes two lanes. long.wgsl has them for GPUs.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use naga::{BinaryOperator as Binary, MathFunction as Math, UnaryOperator as Unary};

use super::lanes::Kind::{Bool, Float, Long, Sint, Uint};
use super::lanes::Operator;

/// Returns whether there is such an operator.
#[inline(always)]
pub(super) fn apply(operator: Operator, [a, b, c]: [&[u32]; 3], out: &mut [u32]) -> bool {
    let (singles, pairs) = (|| longs(a), || longs(a).zip(longs(b)));
    let (words, shifts) = (|| a.iter().copied(), || longs(a).zip(b.iter().copied()));
    match operator {
        Operator::Select(_) => {
            let choices = words().zip(longs(b).zip(longs(c)));
            put(out, choices, |(flag, (b, c))| if flag == 0 { c } else { b })
        }
        Operator::Unary(Unary::Negate, _) => put(out, singles(), i64::wrapping_neg),
        Operator::Unary(Unary::BitwiseNot, _) => put(out, singles(), |a| !a),
        Operator::Binary(operator, _) => match operator {
            Binary::Add => put(out, pairs(), |(a, b)| a.wrapping_add(b)),
            Binary::Subtract => put(out, pairs(), |(a, b)| a.wrapping_sub(b)),
            Binary::Multiply => put(out, pairs(), |(a, b)| a.wrapping_mul(b)),
            Binary::Divide => put(out, pairs(), |(a, b)| a.checked_div(b).unwrap_or(a)),
            Binary::Modulo => put(out, pairs(), |(a, b)| a.checked_rem(b).unwrap_or(0)),
            Binary::Equal => put(out, pairs(), |(a, b)| u32::from(a == b)),
            Binary::NotEqual => put(out, pairs(), |(a, b)| u32::from(a != b)),
            Binary::Less => put(out, pairs(), |(a, b)| u32::from(a < b)),
            Binary::LessEqual => put(out, pairs(), |(a, b)| u32::from(a <= b)),
            Binary::Greater => put(out, pairs(), |(a, b)| u32::from(a > b)),
            Binary::GreaterEqual => put(out, pairs(), |(a, b)| u32::from(a >= b)),
            Binary::And => put(out, pairs(), |(a, b)| a & b),
            Binary::InclusiveOr => put(out, pairs(), |(a, b)| a | b),
            Binary::ExclusiveOr => put(out, pairs(), |(a, b)| a ^ b),
            Binary::ShiftLeft => put(out, shifts(), |(a, by)| a.wrapping_shl(by)),
            Binary::ShiftRight => put(out, shifts(), |(a, by)| a.wrapping_shr(by)),
            _ => return false,
        },
        Operator::Math(Math::Min, _) => put(out, pairs(), |(a, b)| a.min(b)),
        Operator::Math(Math::Max, _) => put(out, pairs(), |(a, b)| a.max(b)),
        Operator::Math(Math::Clamp, _) => {
            put(out, pairs().zip(longs(c)), |((a, least), most)| a.max(least).min(most))
        }
        Operator::Math(Math::Abs, _) => put(out, singles(), i64::wrapping_abs),
        Operator::Convert(Long, Long) => put(out, singles(), |a| a),
        Operator::Convert(Long, Float) => put(out, singles(), |a| a as f32),
        Operator::Convert(Long, Sint | Uint) => put(out, singles(), |a| a as u32),
        Operator::Convert(Long, Bool) => put(out, singles(), |a| u32::from(a != 0)),
        Operator::Convert(Float, _) => put(out, words(), |a| f32::from_bits(a) as i64),
        Operator::Convert(Sint, _) => put(out, words(), |a| i64::from(a as i32)),
        Operator::Convert(..) => put(out, words(), i64::from),
        _ => return false,
    }
    true
}

#[inline(always)]
fn longs(lanes: &[u32]) -> impl Iterator<Item = i64> {
    lanes.as_chunks::<2>().0.iter().map(|&pair| cast(pair))
}

/// Fills the lanes with a result for each of the operands.
#[inline(always)]
fn put<T, R: Pod>(out: &mut [u32], operands: impl Iterator<Item = T>, formula: impl Fn(T) -> R) {
    let places = cast_slice_mut::<u32, u8>(out).chunks_exact_mut(size_of::<R>());
    for (place, operands) in places.zip(operands) {
        place.copy_from_slice(cast_slice(&[formula(operands)]));
    }
}
