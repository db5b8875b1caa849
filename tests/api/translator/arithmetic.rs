//! Operators, conversions and built-in functions, above all where C would mean something else.

use kernelyard::{Feature, f16};

use super::{Program, WORDS};

/// What an expression should give.
#[derive(Clone, Copy, Debug)]
enum Answer {
    U(u32),
    I(i32),
    /// An f32, to the bit.
    F(f32),
    /// An f32, to well within the error of a wrong formula.
    Near(f64),
}
use Answer::{F, I, Near, U};

/// `u(1)`, `i(1)` and `f(1)` hide a number from naga. Each case runs twice: with the numbers hidden
/// from the device's compiler too, and with them in its sight, where it would exploit undefined
/// behaviour.
#[track_caller]
fn check(needs: Option<Feature>, cases: &[(&str, Answer)]) {
    let lines = cases
        .iter()
        .enumerate()
        .map(|(at, (case, _))| format!("out[first + {at}] = bitcast<u32>({case});\n"));
    let source = format!(
        "{} {WORDS}
        var<private> zero: u32;
        fn u(v: u32) -> u32 {{ return v ^ zero; }}
        fn i(v: i32) -> i32 {{ return v ^ i32(zero); }}
        fn f(v: f32) -> f32 {{ return bitcast<f32>(u(bitcast<u32>(v))); }}
        fn infinity() -> f32 {{ return bitcast<f32>(u(0x7f800000)); }}
        fn nan() -> f32 {{ return bitcast<f32>(u(0x7fc00000)); }}
        fn is_nan(v: f32) -> u32 {{ return u32((bitcast<u32>(v) & 0x7fffffff) > 0x7f800000); }}
        fn v3(a: f32, b: f32, c: f32) -> vec3f {{ return vec3(f(a), f(b), f(c)); }}
        fn m23() -> mat2x3f {{ return mat2x3(v3(1, 2, 3), v3(5, 7, 11)); }}
        const MIN = i32(-2147483648);
        fn cases(first: u32) {{ {} }}
        @compute @workgroup_size(1) fn main() {{ cases(0); zero = x[0]; cases({}); }}",
        match needs {
            None => "enable wgpu_int16;",
            Some(Feature::F16) => "enable f16;",
            Some(Feature::F64) => "enable wgpu_f64;",
            _ => "",
        },
        String::from_iter(lines),
        cases.len(),
    );
    Program { needs, ..Program::new(source) }.check_with(2 * cases.len(), |at, word| {
        let ((case, answer), float) = (cases[at % cases.len()], f32::from_bits(word));
        let is_right = match answer {
            U(answer) => word == answer,
            I(answer) => word as i32 == answer,
            F(answer) => word == answer.to_bits(),
            Near(answer) => (f64::from(float) - answer).abs() <= 2e-5 * answer.abs().max(0.1),
        };
        (!is_right).then(|| format!("{at}: {case} is {word:#x} ({float:e}), not {answer:?}"))
    });
}

#[test]
fn integers_wrap_and_every_division_and_shift_is_defined() {
    check(
        None,
        &[
            ("i(2147483647) + i(2)", I(i32::MIN + 1)),
            ("u32(i(2147483647) + 1 > i(2147483647))", U(0)),
            ("i(MIN) - i(3)", I(i32::MAX - 2)),
            ("i(123456789) * i(-987)", I(123456789i32.wrapping_mul(-987))),
            ("i(1073741824) * 4 / 4", I(0)),
            ("-i(MIN)", I(i32::MIN)),
            ("u32(abs(i(MIN)) < 0)", U(1)),
            ("abs(i(-7))", I(7)),
            ("abs(u(4000000000))", U(4000000000)),
            ("u(3) - u(5)", U(u32::MAX - 1)),
            ("i(-7) / i(2)", I(-3)),
            ("i(-7) % i(2)", I(-1)),
            ("i(7) % i(-4)", I(3)),
            ("i(-7) / i(0)", I(-7)),
            ("i(-7) % i(0)", I(0)),
            ("u(9) / u(0)", U(9)),
            ("u(9) % u(0)", U(0)),
            ("i(MIN) / i(-1)", I(i32::MIN)),
            ("i(MIN) % i(-1)", I(0)),
            ("i(9) / i(-1)", I(-9)),
            ("(vec2(i(8), i(9)) / vec2(i(2), i(0))).y", I(9)),
            ("(u(100) % vec2(u(7), u(30))).y", U(10)),
            ("u(3) << u(33)", U(6)),
            ("i(-3) << u(31)", I(i32::MIN)),
            ("u(0x80000000) >> u(63)", U(1)),
            ("i(-64) >> u(35)", I(-8)),
            ("dot(vec2(i(2147483647), i(5)), vec2(i(2), i(3)))", I(13)),
            ("min(u(4000000000), u(5))", U(5)),
            ("max(i(-4), i(3))", I(3)),
            ("clamp(i(5), i(9), i(2))", I(2)),
            ("sign(i(-9))", I(-1)),
            ("(~u(5) & u(0xff)) | u(0x100)", U(0x1fa)),
        ],
    );
}

#[test]
fn conversions_saturate_and_bitcasts_keep_bits() {
    check(
        None,
        &[
            ("i32(f(-2.9))", I(-2)),
            ("i32(f(3e9))", I(2147483520)),
            ("i32(f(-3e9))", I(i32::MIN)),
            ("i32(infinity())", I(2147483520)),
            ("i32(nan())", I(0)),
            ("u32(f(-5))", U(0)),
            ("u32(f(3e9))", U(3000000000)),
            ("u32(f(1e20))", U(4294967040)),
            ("f32(u(4294967295))", F(4294967296.0)),
            ("f32(i(-16777217))", F(-16777216.0)),
            ("u32(i(-2))", U(u32::MAX - 1)),
            ("u32(bool(u(256)))", U(1)),
            ("u32(bool(f(0.25)))", U(1)),
            ("u32(bool(f(-0.0)))", U(0)),
            ("f32(u(3) > 2)", F(1.0)),
            ("vec3i(v3(1.5, -2.5, 1e30)).y", I(-2)),
            ("bitcast<vec2f>(vec2(u(1), u(0xc0400000))).y", F(-3.0)),
            ("f(1e-45)", F(1e-45)),
            ("f(-3.40282346e38)", F(f32::MIN)),
        ],
    );
}

#[test]
fn bit_functions_handle_empty_and_oversized_fields() {
    check(
        None,
        &[
            ("countOneBits(i(-2))", I(31)),
            ("countLeadingZeros(u(0))", U(32)),
            ("countLeadingZeros(i(0x1234))", I(19)),
            ("countTrailingZeros(u(0))", U(32)),
            ("countTrailingZeros(i(-48))", I(4)),
            ("firstLeadingBit(u(0))", U(u32::MAX)),
            ("firstLeadingBit(u(0x80000001))", U(31)),
            ("firstLeadingBit(i(-1))", I(-1)),
            ("firstLeadingBit(i(-300))", I(8)),
            ("firstTrailingBit(u(0))", U(u32::MAX)),
            ("firstTrailingBit(i(MIN))", I(31)),
            ("reverseBits(u(0x12345679))", U(0x12345679u32.reverse_bits())),
            ("extractBits(u(0xabcdef12), u(8), u(12))", U(0xdef)),
            ("extractBits(i(0x0bcdef12), u(8), u(12))", I(0xdef - 0x1000)),
            ("extractBits(u(0xabcdef12), u(28), u(12))", U(0xa)),
            ("extractBits(u(0xabcdef12), u(0), u(32))", U(0xabcdef12)),
            ("extractBits(i(-1), u(40), u(3))", I(0)),
            ("insertBits(u(0xabcdef12), u(0x777), u(4), u(8))", U(0xabcde772)),
            ("insertBits(u(1), u(0x87654321), u(0), u(99))", U(0x87654321)),
            ("insertBits(vec2(i(1), i(-9)), vec2(i(0)), u(32), u(5)).y", I(-9)),
            ("dot4I8Packed(u(0x80ff027f), u(0x80037f05))", I(16384 - 3 + 254 + 635)),
            ("dot4U8Packed(u(0x80ff027f), u(0x80037f05))", U(16384 + 765 + 254 + 635)),
        ],
    );
}

#[test]
fn packing_rounds_and_clamps() {
    check(
        None,
        &[
            ("pack4x8snorm(vec4(v3(-2, 0.3, -0.3), 1))", U(0x7fda2681)),
            ("pack4x8unorm(vec4(v3(-2, 0.25, 7), 0.1))", U(0x1aff4000)),
            ("pack2x16snorm(vec2(f(-0.25), 3))", U(0x7fffe000)),
            ("pack2x16unorm(vec2(f(0.25), 3))", U(0xffff4000)),
            ("pack2x16float(vec2(f(1.5), -2))", U(0xc0003e00)),
            ("pack4xI8(vec4(i(-1), 2, 300, -128))", U(0x802c02ff)),
            ("pack4xU8(vec4(u(257), 2, 3, 255))", U(0xff030201)),
            ("pack4xI8Clamp(vec4(i(-300), -2, 300, 5))", U(0x057ffe80)),
            ("pack4xU8Clamp(vec4(u(4000000000), 2, 256, 5))", U(0x05ff02ff)),
            ("unpack4x8snorm(u(0x7f80da01)).y", Near(-38.0 / 127.0)),
            ("unpack4x8snorm(u(0x7f80da01)).z", F(-1.0)),
            ("unpack4x8unorm(u(0xc880da01)).w", Near(200.0 / 255.0)),
            ("unpack2x16snorm(u(0xe0000001)).y", Near(-8192.0 / 32767.0)),
            ("unpack2x16unorm(u(0x0001e000)).x", Near(57344.0 / 65535.0)),
            ("unpack2x16float(u(0xc0003e00)).y", F(-2.0)),
            ("unpack4xI8(u(0x01fe0304)).z", I(-2)),
            ("unpack4xU8(u(0x01fe0304)).z", U(254)),
            ("quantizeToF16(f(0.1))", F(f16::from_f32(0.1).to_f32())),
        ],
    );
}

#[test]
fn float_functions_match_the_host() {
    let v = 0.7f64;
    check(
        None,
        &[
            ("sin(f(0.7))", Near(v.sin())),
            ("cos(f(0.7))", Near(v.cos())),
            ("tan(f(0.7))", Near(v.tan())),
            ("asin(f(0.7))", Near(v.asin())),
            ("acos(f(0.7))", Near(v.acos())),
            ("atan(f(0.7))", Near(v.atan())),
            ("atan2(f(0.7), f(-2))", Near(v.atan2(-2.0))),
            ("sinh(f(0.7))", Near(v.sinh())),
            ("cosh(f(0.7))", Near(v.cosh())),
            ("tanh(f(0.7))", Near(v.tanh())),
            ("asinh(f(0.7))", Near(v.asinh())),
            ("acosh(f(1.7))", Near(1.7f64.acosh())),
            ("atanh(f(0.7))", Near(v.atanh())),
            ("exp(f(0.7))", Near(v.exp())),
            ("exp2(f(0.7))", Near(v.exp2())),
            ("log(f(0.7))", Near(v.ln())),
            ("log2(f(0.7))", Near(v.log2())),
            ("pow(f(0.7), f(-2.5))", Near(v.powf(-2.5))),
            ("sqrt(f(0.7))", Near(v.sqrt())),
            ("inverseSqrt(f(0.7))", Near(1.0 / v.sqrt())),
            ("degrees(f(0.7))", Near(v.to_degrees())),
            ("radians(f(70))", Near(70f64.to_radians())),
            ("f(3e38) / f(2e38)", Near(1.5)),
            ("f(-7.5) % f(2)", F(-1.5)),
            ("round(f(2.5))", F(2.0)),
            ("round(f(-3.5))", F(-4.0)),
            ("floor(f(-2.25))", F(-3.0)),
            ("ceil(f(-2.25))", F(-2.0)),
            ("trunc(f(-2.75))", F(-2.0)),
            ("fract(f(-2.25))", F(0.75)),
            ("modf(vec2(f(1), f(-2.25))).fract.y", F(-0.25)),
            ("modf(f(-2.25)).whole", F(-2.0)),
            ("frexp(f(-40)).fract", F(-0.625)),
            ("frexp(v3(1, 2, -40)).exp.z", I(6)),
            ("ldexp(f(3), i(-2))", F(0.75)),
            ("fma(f(3), f(5), f(-1))", F(14.0)),
            ("sign(f(-0.1))", F(-1.0)),
            ("saturate(f(1.5))", F(1.0)),
            ("clamp(f(-9), f(-2), f(5))", F(-2.0)),
            ("step(f(2), f(2)) + 2 * step(f(2), f(1))", F(1.0)),
            ("mix(v3(0, 2, 0), v3(0, 10, 0), f(0.25)).y", F(4.0)),
            ("smoothstep(f(1), f(5), f(2))", Near(0.15625)),
        ],
    );
}

#[test]
fn nan_infinities_and_negative_zero_survive() {
    check(
        None,
        &[
            ("f(1) / f(0)", F(f32::INFINITY)),
            ("f(-1) / infinity()", F(-0.0)),
            ("-f(0)", F(-0.0)),
            ("exp(-infinity())", F(0.0)),
            ("exp(f(200))", F(f32::INFINITY)),
            ("log(f(0))", F(f32::NEG_INFINITY)),
            ("sqrt(infinity())", F(f32::INFINITY)),
            ("tanh(f(500))", Near(1.0)),
            ("is_nan(infinity() - infinity())", U(1)),
            ("is_nan(infinity() * 0)", U(1)),
            ("is_nan(sqrt(f(-1)))", U(1)),
            ("u32(nan() == nan()) + 2 * u32(nan() != nan()) + 4 * u32(nan() >= 0)", U(2)),
            ("max(nan(), f(3))", F(3.0)),
        ],
    );
}

#[test]
fn vectors_and_matrices_keep_their_orientation() {
    check(
        None,
        &[
            ("(m23() * vec2(f(10), 1)).z", F(41.0)),
            ("(v3(100, 10, 1) * m23()).y", F(581.0)),
            ("(m23() * mat3x2(vec2(f(1), 0), vec2(f(2), 3), vec2(f(-1), 4)))[2].y", F(26.0)),
            ("transpose(m23())[2].x", F(3.0)),
            ("(2 * m23() - m23() * 5 + m23())[1][u(2)]", F(-22.0)),
            ("determinant(mat2x2(f(1), 2, 3, 5))", F(-1.0)),
            ("determinant(mat3x3(v3(2, 0, 1), v3(1, 3, 2), v3(1, 1, 4)))", F(18.0)),
            ("determinant(mat4x4(f(1), 0, 2, -1, 3, 0, 0, 5, 2, 1, 4, -3, 1, 0, 5, 0))", F(30.0)),
            ("dot(cross(v3(1, 2, 3), v3(5, 7, 11)), vec3(100, 10, 1))", F(137.0)),
            ("length(v3(2, -3, 6))", Near(7.0)),
            ("length(f(-3e30))", F(3e30)),
            ("distance(v3(3, -2, 7), v3(1, 1, 1))", Near(7.0)),
            ("normalize(v3(2, -3, 6)).y", Near(-3.0 / 7.0)),
            ("reflect(v3(1, -2, 3), v3(0, 1, 0)).y", F(2.0)),
            ("refract(v3(0.6, -0.8, 0), v3(0, 1, 0), f(0.5)).y", Near(-(0.91f64.sqrt()))),
            ("refract(v3(0.6, -0.8, 0), v3(0, 1, 0), f(2)).x", F(0.0)),
            ("faceForward(v3(1, 2, 3), v3(1, 0, 0), v3(4, 0, 0)).y", F(-2.0)),
            ("vec4(v3(1, 2, 3).zx, vec2(f(9))).wxyz[u(2)]", F(1.0)),
            ("select(v3(1, 2, 3), v3(4, 5, 6), v3(0, 1, 0) > vec3f()).y", F(5.0)),
            ("u32(all(v3(1, 1, 0) > vec3f())) + 2 * u32(any(v3(0, 0, 1) > vec3f()))", U(2)),
        ],
    );
}

#[test]
fn f16_rounds_each_result_on_every_device() {
    let rounded = |value: f32| F(f16::from_f32(value).to_f32());
    check(
        Some(Feature::F16),
        &[
            ("f32(f16(f(0.1)))", rounded(0.1)),
            ("f32(f16(f(2049)))", F(2048.0)),
            ("f32(f16(f(2051)))", F(2052.0)),
            ("f32(f16(f(1e-7)))", rounded(1e-7)),
            ("f32(f16(f(2048)) + 1h + 1h)", F(2048.0)),
            ("f32(f16(f(300)) * 300h)", F(f32::INFINITY)),
            ("f32(-f16(i(7)) / 3h)", rounded(-7.0 / 3.0)),
            ("u32(f16(f(-1)) < 0.5h)", U(1)),
            ("u32(f16(f(-0.0)) == 0h)", U(1)),
            ("i32(f16(infinity()))", I(65504)),
            ("f32(max(vec3h(v3(1, -2, 3)), vec3(-1.5h)).y)", F(-1.5)),
            ("f32((mat2x3h(m23()) * vec2(10h, 1h)).z)", F(41.0)),
            ("f32(sqrt(f16(f(2))))", rounded(2f32.sqrt())),
            ("f32(frexp(f16(f(40))).fract)", F(0.625)),
            ("vec2(f16(f(1.5)), -2h)", U(0xc0003e00)),
            ("f32(bitcast<vec4h>(vec2(u(0), u(0xc0003e00))).z)", F(1.5)),
        ],
    );
}

#[test]
fn f64_keeps_its_digits() {
    check(
        Some(Feature::F64),
        &[
            ("f32((f64(f(1)) + 1e-12lf - 1lf) * 1e12lf)", Near(1.0000889)),
            ("f32((sqrt(f64(f(2))) - 1.41421356lf) * 1e9lf)", Near(2.373095)),
            ("f32((f64(f(1)) / 3lf - 0.333333333lf) * 1e9lf)", Near(1.0 / 3.0)),
            ("i32(f64(f(3e9)))", I(i32::MAX)),
            ("u32(f64(u(4294967295)))", U(u32::MAX)),
            ("f32(dot(vec3<f64>(v3(1, 2, 3)), vec3(100lf, 10lf, 1lf)))", F(123.0)),
        ],
    );
}

#[test]
fn integers_of_16_and_64_bits_wrap_too() {
    check(
        None,
        &[
            ("u32(u16(u(65535)) * u16(u(65535)))", U(1)),
            ("i32(i16(i(-32768)) / i16(i(-1)))", I(-32768)),
            ("i32(i16(i(-3)) << u(17))", I(-6)),
            ("i32(i16(f(1e9)))", I(32767)),
            ("u32((u64(u(4000000000)) * u64(u(4000000000))) >> u(96))", U(3725290298)),
            ("i32(((i64(i(1)) << u(63)) / i64(i(-1))) >> u(32))", I(i32::MIN)),
            ("u32(u64(f(1e30)) >> u(32))", U(0xffff_ff00)),
            ("i32(max(i64(i(-5)), -9000000000li))", I(-5)),
        ],
    );
}
