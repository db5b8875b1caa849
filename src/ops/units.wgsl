// Numbers as multiples of a power of two, their unit, so that their sums and squares neither
// overflow nor vanish. A unit is given by its exponent, which is biased by 127 as an f32's is.

fn unit_of(v: f32) -> u32 {
    return min((bitcast<u32>(v) >> 23u) & 255u, 253u);
}

fn per(unit: u32) -> f32 {
    return bitcast<f32>((254u - unit) << 23u);
}

// What takes a number from one unit to a larger. It is never 0, so that an infinity stays one.
fn change(unit: u32, larger: u32) -> f32 {
    return bitcast<f32>((127u - min(larger - unit, 126u)) << 23u);
}

// The difference of two halves cannot overflow. Were both plain products, a compiler might take
// the difference first.
fn halved(v: f32) -> f32 {
    let bits = bitcast<u32>(v);
    return select(v * 0.5, bitcast<f32>(bits - 0x800000u), ((bits >> 23u) & 255u) - 2u < 253u);
}
