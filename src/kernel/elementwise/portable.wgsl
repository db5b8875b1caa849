// What a formula's operators mean where WGSL leaves it to the device: the same as on the CPU. A
// compiler may assume that no value is NaN or infinite, so those are told by their bits.

const INFINITY_ = 0x7f800000u;

fn size_(v: f32) -> u32 { return bitcast<u32>(v) & 0x7fffffffu; }
fn is_nan_(v: f32) -> bool { return size_(v) > INFINITY_; }
fn is_negative_(v: f32) -> bool { return bitcast<i32>(v) < 0; }
fn are_numbers_(a: f32, b: f32) -> bool { return !is_nan_(a) & !is_nan_(b); }

// The same value, but no compiler can tell: no tensor has this many elements. It adds, because
// two `^` would cancel and two `|` would merge.
fn opaque_(v: f32) -> f32 { return bitcast<f32>(bitcast<u32>(v) + u32(params.ELEMENTS == 0xffffffffu)); }

// It orders the numbers, and is 0 for both zeros.
fn rank_(v: f32) -> i32 { return select(i32(size_(v)), -i32(size_(v)), is_negative_(v)); }

fn with_sign_(size: u32, is_negative: bool) -> f32 {
    return bitcast<f32>(size | select(0u, 0x80000000u, is_negative));
}

// CUDA has one instruction for each of these.
/* intrinsic */ fn kernelyard_equal(a: f32, b: f32) -> bool { return are_numbers_(a, b) & (rank_(a) == rank_(b)); }
/* intrinsic */ fn kernelyard_less(a: f32, b: f32) -> bool { return are_numbers_(a, b) & (rank_(a) < rank_(b)); }
/* intrinsic */ fn kernelyard_at_most(a: f32, b: f32) -> bool { return are_numbers_(a, b) & (rank_(a) <= rank_(b)); }

/* intrinsic */ fn kernelyard_as_bf16(v: f32) -> f32 {
    let bits = bitcast<u32>(v);
    return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), v, is_nan_(v));
}

fn min_(a: f32, b: f32) -> f32 { return select(a, b, is_nan_(a) | kernelyard_less(b, a)); }
fn max_(a: f32, b: f32) -> f32 { return select(a, b, is_nan_(a) | kernelyard_less(a, b)); }

// Drivers' own can overflow, and are coarse near 0.
fn tanh_(v: f32) -> f32 {
    let a = min_(abs(v), 20.0);
    let s = a * a;
    let e = exp(-2.0 * a);
    let size = select((1.0 - e) / (1.0 + e), a * (1.0 - s * (1.0 / 3.0 - s * (2.0 / 15.0 - s * 17.0 / 315.0))), s < 0.02);
    return select(with_sign_(bitcast<u32>(size), is_negative_(v)), v, is_nan_(v));
}

// The same angle between -pi and pi, outside which a driver's sine need not be precise. Whole turns
// overflow out of the product of its digits and 64 bits of 1 / 2 pi.
fn angle_(v: f32) -> f32 {
    var per_turn = array(0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
    let first = clamp(size_(v) >> 23u, 128u, 254u) - 118u;
    let words = vec3(per_turn[first / 32u], per_turn[first / 32u + 1u], per_turn[first / 32u + 2u]);
    let bits = (words.xy << vec2(first % 32u)) | ((words.yz >> vec2(1u)) >> vec2(31u - first % 32u));
    let digits = (size_(v) & 0x7fffffu) | 0x800000u;
    let turns = digits * bits.x + u32(f32(digits) * f32(bits.y) / 4294967296.0);
    let angle = f32(bitcast<i32>(turns)) * (6.2831853072 / 4294967296.0);
    return select(select(angle, -angle, is_negative_(v)), v, size_(v) < bitcast<u32>(3.0f));
}

fn of_finite_(v: f32, result: f32) -> f32 {
    return select(result, bitcast<f32>(size_(v) | 0x400000u), size_(v) >= INFINITY_);
}

fn sin_(v: f32) -> f32 { return of_finite_(v, sin(angle_(v))); }
fn cos_(v: f32) -> f32 { return of_finite_(v, cos(angle_(v))); }

fn pow_(a: f32, b: f32) -> f32 {
    let one = bitcast<u32>(1.0f);
    let is_whole = size_(b) >= bitcast<u32>(8388608.0f) || trunc(b) == b;
    let is_odd = size_(b) < bitcast<u32>(16777216.0f) && is_whole && (u32(abs(b)) & 1u) == 1u;
    let is_extreme = size_(a) == 0u || size_(a) == INFINITY_;
    var size = select(bitcast<u32>(pow(abs(a), b)), one, size_(a) == one);
    if size_(a) != one && (is_extreme || size_(b) == INFINITY_) {
        size = select(0u, INFINITY_, (size_(a) > one) != is_negative_(b));
    }
    if !are_numbers_(a, b) || (is_negative_(a) && !is_whole && !is_extreme) {
        size = INFINITY_ | 0x400000u;
    }
    return select(with_sign_(size, is_negative_(a) && is_odd), 1.0, size_(b) == 0u || bitcast<u32>(a) == one);
}

// By long division, a byte at a time. A driver's own is no more exact than the quotient.
fn remainder_(a: f32, b: f32) -> f32 {
    if size_(a) >= INFINITY_ || is_nan_(b) || size_(b) == 0u {
        return bitcast<f32>(size_(a) | INFINITY_ | 0x400000u);
    }
    if size_(a) < size_(b) {
        return a;
    }
    let sizes = vec2(size_(a), size_(b));
    let exponents = max(sizes >> vec2(23u), vec2(1u));
    let digits = sizes - ((exponents - 1u) << vec2(23u));
    var rest = digits.x % digits.y;
    for (var left = i32(exponents.x - exponents.y); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % digits.y;
    }
    let size = ldexp(f32(rest), -23) * bitcast<f32>(exponents.y << 23u);
    return with_sign_(bitcast<u32>(size), is_negative_(a));
}
