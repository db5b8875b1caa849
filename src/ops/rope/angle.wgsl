// The cosine and the sine of a position times a frequency. In f32 that product would be off by
// thousandths of a radian at position 100,000, so whole turns are taken off it in integers.

// 2^64 / 2π, the low word first.
const TURNS_PER_RADIAN = vec2u(0x9391054au, 0x28be60dbu);

// a × b + c + d, which always fits two words.
fn multiply_add(a: u32, b: u32, c: u32, d: u32) -> vec2u {
    let low = (a & 0xffffu) * (b & 0xffffu) + (c & 0xffffu) + (d & 0xffffu);
    let cross = (a >> 16u) * (b & 0xffffu) + (low >> 16u) + (c >> 16u);
    let middle = (a & 0xffffu) * (b >> 16u) + (cross & 0xffffu) + (d >> 16u);
    return vec2u((middle << 16u) | (low & 0xffffu), (a >> 16u) * (b >> 16u) + (cross >> 16u) + (middle >> 16u));
}

// The fraction of a turn in the angle, in units of 2^-32.
fn turn(position: u32, frequency: f32) -> u32 {
    let bits = bitcast<u32>(frequency);
    let radians = multiply_add((bits & 0x7fffffu) | 0x800000u, position, 0u, 0u);
    let a = multiply_add(radians.x, TURNS_PER_RADIAN.x, 0u, 0u);
    let b = multiply_add(radians.x, TURNS_PER_RADIAN.y, a.y, 0u);
    let c = multiply_add(radians.y, TURNS_PER_RADIAN.x, b.x, 0u);
    let d = multiply_add(radians.y, TURNS_PER_RADIAN.y, b.y, c.y);
    var words = array(a.x, c.x, d.x, d.y, 0u, 0u);

    // The frequency is its significand times 2^(exponent - 150), so the fraction starts at this bit.
    let first = u32(clamp(150 + 64 - 32 - i32((bits >> 23u) & 255u), 0, 128));
    let fraction = (words[first / 32u] >> (first % 32u)) | ((words[first / 32u + 1u] << 1u) << (31u - first % 32u));
    return select(fraction, 0u - fraction, bits >= 0x80000000u);
}

// By series about the nearest quarter turn, since some devices' own `sin` has only 11 good bits.
fn cos_sin(position: u32, frequency: f32) -> vec2f {
    if (bitcast<u32>(frequency) & 0x7f800000u) == 0x7f800000u {
        return vec2f(bitcast<f32>(bitcast<u32>(frequency) | 0x400000u));
    }
    let fraction = turn(position, frequency);
    let quarter = (fraction + 0x20000000u) >> 30u;
    let x = f32(bitcast<i32>(fraction - (quarter << 30u))) * (6.283185307179586 / 4294967296.0);
    let square = x * x;
    let near = vec2f(
        1.0 + square * (-1.0 / 2.0 + square * (1.0 / 24.0 + square * (-1.0 / 720.0 + square * (1.0 / 40320.0)))),
        x + x * square * (-1.0 / 6.0 + square * (1.0 / 120.0 + square * (-1.0 / 5040.0 + square * (1.0 / 362880.0)))),
    );
    let turned = select(near, vec2f(-near.y, near.x), (quarter & 1u) != 0u);
    return select(turned, -turned, quarter >= 2u);
}
