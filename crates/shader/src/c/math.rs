//! WGSL's numeric built-in functions.

use naga::{BinaryOperator, Expression, Handle, MathFunction as Math, Scalar, ScalarKind};
use naga::{TypeInner, UnaryOperator};

use super::expression::{bitcast, each};
use super::function::{FunctionWriter, Scalars};
use super::scalar::{self, clamp, max, min, narrow, number};
use super::text::join;
use super::{Translated, unsupported, unsupported_case};

impl FunctionWriter<'_, '_> {
    pub fn math(
        &mut self,
        handle: Handle<Expression>,
        function: Math,
        arguments: &[Handle<Expression>],
    ) -> Translated {
        let operands =
            arguments.iter().map(|&it| self.operand(it)).collect::<Translated<Vec<_>>>()?;
        let (x, y, z) =
            (&operands[0], &operands[1 % operands.len()], &operands[2 % operands.len()]);
        let (ty, one) = (x.ty, number(x.ty, 1.0));
        let results = match function {
            Math::Modf | Math::Frexp => return self.split(handle, function, x),
            Math::Dot => vec![dot(x, y)],
            Math::Length => vec![length(x)],
            Math::Distance => vec![length(&Scalars {
                ty,
                all: each(&[x], |at| format!("({} - {})", x.at(at), y.at(at))),
            })],
            Math::Normalize => {
                let scale = self.temporary(ty, &format!("rsqrt({})", dot(x, x)));
                each(&[x], |at| format!("{} * {scale}", x.at(at)))
            }
            Math::Cross => each(&[x], |at| {
                format!("{} * {} - {} * {}", x.at(at + 1), y.at(at + 2), x.at(at + 2), y.at(at + 1))
            }),
            Math::FaceForward => {
                let cosine = self.temporary(ty, &dot(y, z));
                each(&[x], |at| format!("{cosine} < 0 ? {0} : -{0}", x.at(at)))
            }
            Math::Reflect => {
                let cosine = self.temporary(ty, &dot(x, y));
                each(&[x], |at| format!("{} - 2 * {cosine} * {}", x.at(at), y.at(at)))
            }
            Math::Refract => {
                let (cosine, ratio) = (self.temporary(ty, &dot(x, y)), z.at(0));
                let k = self.temporary(
                    ty,
                    &format!("{one} - {ratio} * {ratio} * ({one} - {cosine} * {cosine})"),
                );
                let bend = self.temporary(ty, &format!("{ratio} * {cosine} + sqrt({k})"));
                each(&[x], |at| {
                    format!("{k} < 0 ? 0 : {ratio} * {} - {bend} * {}", x.at(at), y.at(at))
                })
            }
            Math::Transpose => {
                let columns = self.ty(arguments[0]).components().unwrap_or(1) as usize;
                each(&[x], |at| x.at(at % columns * (x.all.len() / columns) + at / columns).into())
            }
            Math::Determinant => vec![determinant(x, &Vec::from_iter(0..x.all.len().isqrt()))],
            _ => match packing(function, x) {
                Some(results) => results,
                None => {
                    let component = |at| {
                        let operands =
                            [0, 1, 2, 3].map(|which| operands[which % operands.len()].at(at));
                        self.componentwise(function, ty, operands)
                    };
                    (0..x.all.len()).map(component).collect::<Translated<_>>()?
                }
            },
        };
        self.define_computed(handle, &results)
    }

    fn componentwise(
        &mut self,
        function: Math,
        ty: Scalar,
        operands: [&str; 4],
    ) -> Translated<String> {
        let ([x, y, z, _], one) = (operands, number(ty, 1.0));
        Ok(match function {
            Math::Abs if ty.kind == ScalarKind::Float => format!("fabs({x})"),
            Math::Abs => format!("{x} < 0 ? {} : {x}", scalar::unary(UnaryOperator::Negate, ty, x)),
            Math::Min => min(ty, x, y),
            Math::Max => max(ty, x, y),
            Math::Clamp => min(ty, &max(ty, x, y), z),
            Math::Saturate => clamp(ty, x, 0.0, 1.0),
            Math::Sign => format!("{x} > 0 ? {one} : {x} < 0 ? -{one} : {x}"),
            Math::Fract => format!("{x} - floor({x})"),
            Math::Radians => format!("{x} * {}", number(ty, 1f64.to_radians())),
            Math::Degrees => format!("{x} * {}", number(ty, 1f64.to_degrees())),
            Math::Step => format!("{x} <= {y} ? {one} : 0"),
            Math::Mix => format!("{x} * ({one} - {z}) + {y} * {z}"),
            Math::SmoothStep => {
                let t =
                    self.temporary(ty, &clamp(ty, &format!("({z} - {x}) / ({y} - {x})"), 0.0, 1.0));
                format!("{t} * {t} * (3 - 2 * {t})")
            }
            Math::Dot4I8Packed => format!("dot4_i8({x}, {y}, 0)"),
            Math::Dot4U8Packed => format!("dot4_u8({x}, {y}, 0)"),
            Math::QuantizeToF16 => format!("from_f16(to_f16({x}))"),
            _ => match c_function(function) {
                Some(name) => {
                    format!("{name}({})", operands[..function.argument_count()].join(", "))
                }
                None => self.bitwise(function, ty, operands)?,
            },
        })
    }

    fn bitwise(
        &mut self,
        function: Math,
        ty: Scalar,
        [x, y, z, w]: [&str; 4],
    ) -> Translated<String> {
        let word = scalar::word(ty);
        let (name, bits, word_bits) = (scalar::name(word), scalar::bits(ty), scalar::bits(word));
        let extend = |x: &str| format!("({name}){}", scalar::to_bits(ty, x));
        let (unsigned, spare) = (extend(x), word_bits - bits);
        let trailing_zeros = format!("count_ones_{name}(~{unsigned} & ({unsigned} - 1))");
        let mut field = |offset: &str, count: &str| {
            let offset = self.temporary(Scalar::U32, &format!("clamp_index({offset}, {bits})"));
            (
                self.temporary(Scalar::U32, &format!("clamp_index({count}, {bits} - {offset})")),
                offset,
            )
        };
        Ok(match function {
            Math::CountOneBits => format!("count_ones_{name}({unsigned})"),
            Math::CountLeadingZeros => format!("leading_zeros_{name}({unsigned}) - {spare}"),
            Math::CountTrailingZeros => format!("clamp_index({trailing_zeros}, {bits})"),
            Math::ReverseBits => format!("reverse_{name}({unsigned}) >> {spare}"),
            Math::FirstTrailingBit => format!("{x} == 0 ? -1 : (i32){trailing_zeros}"),
            Math::FirstLeadingBit => {
                let digits = extend(&format!("{x} < 0 ? ~{x} : {x}"));
                format!("{} - (i32)leading_zeros_{name}({digits})", word_bits - 1)
            }
            Math::ExtractBits => {
                let (count, offset) = field(y, z);
                let at_top = narrow(ty, &format!("{unsigned} << ({bits} - {offset} - {count})"));
                format!("{count} == 0 ? 0 : {at_top} >> ({bits} - {count})")
            }
            Math::InsertBits => {
                let (count, offset) = field(z, w);
                let mask = format!("(~({name})0 >> ({word_bits} - {count}) << {offset})");
                format!(
                    "{count} == 0 ? {unsigned} : ({unsigned} & ~{mask}) | ({} << {offset} & {mask})",
                    extend(y)
                )
            }
            _ => return unsupported_case("function", &function),
        })
    }

    /// `modf` and `frexp`, which return a struct of two parts.
    fn split(&mut self, handle: Handle<Expression>, function: Math, x: &Scalars) -> Translated {
        let whole = self.ty(handle);
        let TypeInner::Struct { members, .. } = whole else {
            return unsupported("this `modf` or `frexp`");
        };
        let mut parts = [Vec::new(), Vec::new()];
        for value in &x.all {
            let other =
                self.temporary(if function == Math::Modf { x.ty } else { Scalar::I32 }, "0");
            let name = if function == Math::Modf { "modf" } else { "frexp" };
            parts[0].push(self.temporary(x.ty, &format!("{name}({value}, &{other})")));
            parts[1].push(other);
        }
        let member = |(member, part): (&naga::StructMember, Vec<String>)| {
            let ty = &self.module.types[member.ty].inner;
            let stored = part.iter().map(|value| narrow(ty.scalar().unwrap_or(x.ty), value));
            self.types.initializer_from_scalars(ty, &Vec::from_iter(stored))
        };
        let initializer =
            self.types.initializer(whole, members.iter().zip(parts).map(member).collect());
        self.define(handle, &initializer).map(drop)
    }
}

/// The function of C, or of the prelude, that takes the same arguments.
fn c_function(function: Math) -> Option<&'static str> {
    Some(match function {
        Math::Sin => "wgsl_sin",
        Math::Cos => "wgsl_cos",
        Math::Tan => "wgsl_tan",
        Math::Exp => "wgsl_exp",
        Math::Log => "wgsl_log",
        Math::Log2 => "wgsl_log2",
        Math::Pow => "wgsl_pow",
        Math::Exp2 => "exp2",
        Math::Sinh => "sinh",
        Math::Cosh => "cosh",
        Math::Tanh => "tanh",
        Math::Asin => "asin",
        Math::Acos => "acos",
        Math::Atan => "atan",
        Math::Atan2 => "atan2",
        Math::Asinh => "asinh",
        Math::Acosh => "acosh",
        Math::Atanh => "atanh",
        Math::Ceil => "ceil",
        Math::Floor => "floor",
        Math::Round => "rint",
        Math::Trunc => "trunc",
        Math::Ldexp => "ldexp",
        Math::Fma => "fma",
        Math::Sqrt => "sqrt",
        Math::InverseSqrt => "rsqrt",
        _ => return None,
    })
}

fn dot(x: &Scalars, y: &Scalars) -> String {
    join(each(&[x], |at| scalar::binary(BinaryOperator::Multiply, x.ty, x.at(at), y.at(at))), " + ")
}

fn length(x: &Scalars) -> String {
    if x.all.len() == 1 { format!("fabs({})", x.at(0)) } else { format!("sqrt({})", dot(x, x)) }
}

/// The determinant of these rows of a square matrix's last columns, by cofactors.
fn determinant(matrix: &Scalars, rows: &[usize]) -> String {
    let size = matrix.all.len().isqrt();
    let element = |row| matrix.at((size - rows.len()) * size + row);
    if let &[row] = rows {
        return element(row).into();
    }
    let term = |(at, &row): (usize, &usize)| {
        let minor = determinant(matrix, &[&rows[..at], &rows[at + 1..]].concat());
        format!(" {} {} * {minor}", ["+", "-"][at % 2], element(row))
    };
    format!("({})", String::from_iter(rows.iter().enumerate().map(term)))
}

/// The functions that pack a vector into a `u32`, or unpack one.
fn packing(function: Math, x: &Scalars) -> Option<Vec<String>> {
    let pack = |field: &dyn Fn(&str) -> String| {
        let bits = 32 / x.all.len();
        let placed =
            |at| format!("((u32)({}) & {}u) << {}", field(x.at(at)), (1u64 << bits) - 1, at * bits);
        vec![join(each(&[x], placed), " | ")]
    };
    let pack_normalized = |low, scale| {
        pack(&|x| format!("(i32)floor(0.5f + {scale} * {})", clamp(Scalar::F32, x, low, 1.0)))
    };
    let unpack = |ty: &str, bits: usize| {
        let field =
            |at| format!("(({ty})({} << {}) >> {})", x.at(0), 32 - bits - at * bits, 32 - bits);
        Vec::from_iter((0..32 / bits).map(field))
    };
    let unpack_normalized = |ty, bits, scale: u32| {
        Vec::from_iter(
            unpack(ty, bits).iter().map(|field| format!("fmax((f32){field} / {scale}, -1.0f)")),
        )
    };
    Some(match function {
        Math::Pack4x8snorm => pack_normalized(-1.0, 127),
        Math::Pack4x8unorm => pack_normalized(0.0, 255),
        Math::Pack2x16snorm => pack_normalized(-1.0, 32767),
        Math::Pack2x16unorm => pack_normalized(0.0, 65535),
        Math::Pack2x16float => pack(&|x| narrow(Scalar::F16, x)),
        Math::Pack4xI8 | Math::Pack4xU8 => pack(&|x| x.into()),
        Math::Pack4xI8Clamp => pack(&|x| clamp(Scalar::I32, x, -128.0, 127.0)),
        Math::Pack4xU8Clamp => pack(&|x| min(Scalar::U32, x, "255u")),
        Math::Unpack4x8snorm => unpack_normalized("i32", 8, 127),
        Math::Unpack4x8unorm => unpack_normalized("u32", 8, 255),
        Math::Unpack2x16snorm => unpack_normalized("i32", 16, 32767),
        Math::Unpack2x16unorm => unpack_normalized("u32", 16, 65535),
        Math::Unpack2x16float => {
            bitcast(x, Scalar::F16).iter().map(|half| scalar::widen(Scalar::F16, half)).collect()
        }
        Math::Unpack4xI8 => unpack("i32", 8),
        Math::Unpack4xU8 => unpack("u32", 8),
        _ => return None,
    })
}
