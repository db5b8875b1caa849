// An i64 as two words, the low one first, since a device need not have 64-bit integers.

fn long_is_negative_(a: vec2u) -> bool { return bitcast<i32>(a.y) < 0; }
fn is_below_(a: vec2u, b: vec2u) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn long_less_(a: vec2u, b: vec2u) -> bool { return is_below_(a ^ vec2(0u, 0x80000000u), b ^ vec2(0u, 0x80000000u)); }
fn long_min_(a: vec2u, b: vec2u) -> vec2u { return select(a, b, long_less_(b, a)); }
fn long_max_(a: vec2u, b: vec2u) -> vec2u { return select(a, b, long_less_(a, b)); }

fn long_add_(a: vec2u, b: vec2u) -> vec2u { return vec2(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn long_subtract_(a: vec2u, b: vec2u) -> vec2u { return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn negated_if_(a: vec2u, negates: bool) -> vec2u { return select(a, long_subtract_(vec2u(), a), negates); }
fn long_abs_(a: vec2u) -> vec2u { return negated_if_(a, long_is_negative_(a)); }

fn long_multiply_(a: vec2u, b: vec2u) -> vec2u {
    // The carry out of the low words' product, from their halves.
    let p = vec2(a.x & 0xffffu, a.x >> 16u);
    let q = vec2(b.x & 0xffffu, b.x >> 16u);
    let first = p.y * q.x + ((p.x * q.x) >> 16u);
    let second = p.x * q.y + (first & 0xffffu);
    return vec2(a.x * b.x, p.y * q.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn long_shift_left_(a: vec2u, by: u32) -> vec2u {
    let near = vec2(a.x << (by & 31u), (a.y << (by & 31u)) | ((a.x >> 1u) >> (~by & 31u)));
    return select(near, vec2(0u, near.x), (by & 32u) != 0u);
}

fn long_shift_right_(a: vec2u, by: u32) -> vec2u {
    let high = bitcast<vec2u>(vec2(bitcast<i32>(a.y)) >> vec2(by & 31u, 31u));
    return select(vec2((a.x >> (by & 31u)) | ((a.y << 1u) << (~by & 31u)), high.x), high, (by & 32u) != 0u);
}

// The quotient and the remainder of the magnitudes. Dividing by 0 is dividing by 1.
fn long_division_(a: vec2u, b: vec2u) -> vec4u {
    let divisor = select(long_abs_(b), vec2(1u, 0u), all(b == vec2u()));
    // The dividend's bits leave at the top as the quotient's enter at the bottom.
    var bits = long_abs_(a);
    if (bits.y | divisor.y) == 0u {
        return vec4(bits.x / divisor.x, 0u, bits.x % divisor.x, 0u);
    }
    var rest = vec2u();
    for (var step = 0u; step < 64u; step++) {
        rest = long_shift_left_(rest, 1u) | vec2(bits.y >> 31u, 0u);
        let fits = !is_below_(rest, divisor);
        rest = select(rest, long_subtract_(rest, divisor), fits);
        bits = long_shift_left_(bits, 1u) | vec2(u32(fits), 0u);
    }
    return vec4(bits, rest);
}

fn long_divide_(a: vec2u, b: vec2u) -> vec2u {
    return negated_if_(long_division_(a, b).xy, long_is_negative_(a ^ b));
}

fn long_modulo_(a: vec2u, b: vec2u) -> vec2u {
    return negated_if_(long_division_(a, b).zw, long_is_negative_(a));
}

// From its first 32 bits. The last of those also stands for the rest, so that it rounds only once.
fn long_to_float_(a: vec2u) -> f32 {
    let size = long_abs_(a);
    let zeros = countLeadingZeros(size.y);
    let top = long_shift_left_(size, zeros);
    let scaled = f32(top.y | u32(top.x != 0u)) * bitcast<f32>((159u - zeros) << 23u);
    return with_sign_(bitcast<u32>(scaled), long_is_negative_(a));
}

fn float_to_long_(v: f32) -> vec2u {
    let exponent = size_(v) >> 23u;
    let digits = vec2((size_(v) & 0x7fffffu) | 0x800000u, 0u);
    let size = select(long_shift_right_(digits, min(150u - exponent, 24u)), long_shift_left_(digits, exponent - 150u), exponent > 150u);
    let end = select(vec2(0xffffffffu, 0x7fffffffu), vec2(0u, 0x80000000u), is_negative_(v));
    return select(select(negated_if_(size, is_negative_(v)), end, exponent >= 190u), vec2u(), is_nan_(v));
}
