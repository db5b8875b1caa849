// The functions that formulas have and WGSL lacks. Each is itself a formula, and is inlined, so it is
// the same code on every device. A series is used wherever the obvious form would cancel.

fn isnan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn isinf(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) == 0x7f800000u; }

// The nearest bf16, or the even one of two. A fused kernel rounds with it where its jobs would store.
fn as_bf16_(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), x, isnan(x));
}

fn expm1(x: f32) -> f32 {
    let tail = fma(x, fma(x, fma(x, fma(x, 1.0 / 362880, 1.0 / 40320), 1.0 / 5040), 1.0 / 720), 1.0 / 120);
    let series = x * fma(x, fma(x, fma(x, fma(x, tail, 1.0 / 24), 1.0 / 6), 0.5), 1.0);
    return select(exp(x) - 1, series, abs(x) < 0.5);
}

// Near 0 it is 2 atanh(x / (2 + x)). A GPU's `log` has only an absolute accuracy from 0.5 to 2.
fn log1p(x: f32) -> f32 {
    let t = x / fma(x, 0.5, 1.0);
    let s = 0.25 * t * t;
    let tail = fma(s, fma(s, fma(s, 1.0 / 15, 1.0 / 13), 1.0 / 11), 1.0 / 9);
    let series = t * fma(s, fma(s, fma(s, fma(s, tail, 1.0 / 7), 1.0 / 5), 1.0 / 3), 1.0);
    return select(log(1 + x), series, (x > -0.5) & (x < 1));
}

// The polynomial is a least-squares fit of erfc(a) exp(a²) / t from 0 to 10, good to 4e-7 of its value.
fn erfc(x: f32) -> f32 {
    let a = min(abs(x), 11);
    let t = 1 / fma(a, 0.4, 1.0);
    let tail = fma(t, fma(t, fma(t, fma(t, 0.0419418034, -0.14358913), 0.0905594424), 0.0806835723), 0.0846027009);
    let fit = fma(t, fma(t, fma(t, fma(t, tail, 0.191415136), 0.202369641), 0.226379133), 0.225637768);
    let upper = exp(-a * a) * t * fit;
    return select(select(upper, 2 - upper, x < 0), x, isnan(x));
}

fn erf(x: f32) -> f32 {
    let s = x * x;
    let tail = fma(s, fma(s, fma(s, 1.0 / 9360, -1.0 / 1320), 1.0 / 216), -1.0 / 42);
    let series = x * (1.1283791671 * fma(s, fma(s, fma(s, tail, 0.1), -1.0 / 3), 1.0));
    let size = 1 - erfc(abs(x));
    return select(select(size, -size, x < 0), series, s < 0.25);
}
