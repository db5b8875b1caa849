//! One ordinary mistake in each kernel, with a job that it gets wrong.

use super::operations::*;
use super::{Job, ORDINARY, Planted, sized, with};

const LARGE: Job = with(|_, v| 200.0 * v);
const SMALL: Job = with(|_, v| 1e-3 * v);
const NEGATIVE: Job = with(|_, v| v - 2.0);
const OFFSET: Job = with(|_, v| 1e4 + v);
const TIES: Job = with(|_, v| (3.0 * v).round());
const ZEROS: Job = with(|_, _| 0.0);
const WHOLE_RANGE: Job = with(|_, v| 4.2e9 * v.abs());

const fn bug(
    name: &'static str,
    operation: &'static Operation,
    job: Job,
    body: &'static str,
) -> Planted {
    Planted { name, operation, body, job }
}

/// These show at the shape that is tuned.
pub const OF_DATA: &[Planted] = &[
    bug(
        "a sine that takes off turns of 6.28",
        &SINE,
        with(|_, v| 100.0 * v),
        "each { out[i] = sin(v - 6.28 * round(v / 6.28)); }",
    ),
    bug(
        "a cosh that squares its exp",
        &COSH,
        with(|_, v| 60.0 * v),
        "each { let e = exp(abs(v)); out[i] = (e * e + 1) / max(2 * e, 1); }",
    ),
    bug(
        "a dropout that cannot drop all",
        &DROPOUT_GAIN,
        Job { a: 1.0, ..ORDINARY },
        "each { out[i] = select(v / (1 - p.a), 0.0, p.a > 1); }",
    ),
    bug(
        "an update that reads what it is told to ignore",
        &ADD_SCALED,
        Job { a: 0.0, ..with(|_, _| f64::NAN) },
        "each { out[i] = w[j] + p.a * v; }",
    ),
    bug(
        "a packed byte that is read with a sign",
        &ALPHA,
        WHOLE_RANGE,
        "each { out[i] = f32(i32(v) >> 24) * f32(v & 255) + 1; }",
    ),
    bug(
        "a slow search for a root, with a signed bound",
        &WHOLE_ROOT,
        with(|_, v| 3e9 + 1e9 * v.abs()),
        "each { var r = 0; while (r + 1) * (r + 1) <= i32(v) { r++; } out[i] = u32(r); }",
    ),
    bug(
        "a softmax that takes no maximum off",
        &SOFTMAX,
        LARGE,
        "var s = 0.0; each { s += exp(v); } each { out[i] = exp(v) / s; }",
    ),
    bug(
        "a softmax whose maximum starts at zero",
        &SOFTMAX,
        with(|_, v| v - 300.0),
        "var m = 0.0; each { m = max(m, v); }
        var s = 0.0; each { s += exp(v - m); } each { out[i] = exp(v - m) / s; }",
    ),
    bug(
        "a softmax that takes its maximum from the first tile",
        &SOFTMAX,
        with(|col, v| 2.0 * col as f64 + v),
        "var m = x[base]; for (var k = 0u; k < min(n, 32); k++) { m = max(m, x[base + k]); }
        var s = 0.0; each { s += exp(v - m); } each { out[i] = exp(v - m) / s; }",
    ),
    bug(
        "a softmax that clamps its logits",
        &SOFTMAX,
        LARGE,
        "var s = 0.0; each { s += exp(clamp(v, -60, 60)); }
        each { out[i] = exp(clamp(v, -60, 60)) / s; }",
    ),
    bug(
        "an online softmax that makes NaN of a leading mask",
        &SOFTMAX,
        with(|col, v| if col < 9 { f64::NEG_INFINITY } else { v }),
        "var m = x[base]; var s = 0.0;
        each { let top = max(m, v); s = s * exp(m - top) + exp(v - top); m = top; }
        each { out[i] = exp(v - m) / s; }",
    ),
    bug(
        "an online softmax that forgets to rescale",
        &SOFTMAX,
        ORDINARY,
        "var m = -3e38; var s = 0.0; each { m = max(m, v); s += exp(v - m); }
        each { out[i] = exp(v - m) / s; }",
    ),
    bug("a maximum that starts at zero", &MAX, NEGATIVE, "var m = 0.0; each { m = max(m, v); } out[row] = m;"),
    bug(
        "a maximum that starts at the least f16",
        &MAX,
        with(|_, v| 1e3 * v - 1e6),
        "var m = -65504.0; each { m = max(m, v); } out[row] = m;",
    ),
    bug(
        "a minimum that starts at 1e30",
        &MIN,
        with(|_, _| f64::INFINITY),
        "var m = 1e30; each { m = min(m, v); } out[row] = m;",
    ),
    bug(
        "a log of a sum of exps that makes NaN of two masks",
        &LOG_ADD_EXP,
        Job { w: |_| f64::NEG_INFINITY, ..with(|_, _| f64::NEG_INFINITY) },
        "each { out[i] = max(v, w[j]) + log(1 + exp(-abs(v - w[j]))); }",
    ),
    bug(
        "an argmax that takes the last of equals",
        &ARGMAX,
        TIES,
        "var k = 0u; each { if v >= x[base + k] { k = j; } } out[row] = k;",
    ),
    bug(
        "an argmax that compares floats by their bits",
        &ARGMAX,
        NEGATIVE,
        "var k = 0u; each { if bitcast<i32>(v) > bitcast<i32>(x[base + k]) { k = j; } } out[row] = k;",
    ),
    bug(
        "a rank that gives equals one place",
        &RANK,
        TIES,
        "each { var r = 0u; for (var k = 0u; k < n; k++) { r += u32(x[base + k] < v); } out[i] = r; }",
    ),
    bug(
        "a variance in one pass",
        &VARIANCE,
        OFFSET,
        "var s = 0.0; var q = 0.0; each { s += v; q += v * v; }
        let mean = s / f32(n); out[row] = q / f32(n) - mean * mean;",
    ),
    bug(
        "a layer norm in one pass",
        &LAYER_NORM,
        with(|_, v| 300.0 + v),
        "var s = 0.0; var q = 0.0; each { s += v; q += v * v; }
        let mean = s / f32(n); let spread = sqrt(max(q / f32(n) - mean * mean, 0) + 1e-5);
        each { out[i] = (v - mean) / spread; }",
    ),
    bug(
        "a layer norm with its epsilon outside the root",
        &LAYER_NORM,
        SMALL,
        "var s = 0.0; each { s += v; } let mean = s / f32(n);
        var q = 0.0; each { q += (v - mean) * (v - mean); }
        each { out[i] = (v - mean) / (sqrt(q / f32(n)) + 1e-5); }",
    ),
    bug(
        "an RMS norm with no epsilon",
        &RMS_NORM,
        ZEROS,
        "var q = 0.0; each { q += v * v; } each { out[i] = v * inverseSqrt(q / f32(n)); }",
    ),
    bug(
        "an RMS norm with another library's epsilon",
        &RMS_NORM,
        SMALL,
        "var q = 0.0; each { q += v * v; } each { out[i] = v / sqrt(q / f32(n) + 1e-5); }",
    ),
    bug(
        "a length whose squares overflow",
        &LENGTH,
        with(|_, v| 1e20 * v),
        "var q = 0.0; each { q += v * v; } out[row] = sqrt(q);",
    ),
    bug(
        "a sum that is kept to the 11 bits of an f16",
        &SUM,
        with(|_, v| 30.0 + v),
        "var s = 0.0; each { s = bitcast<f32>((bitcast<u32>(s + v) + 0x1000) & 0xffffe000u); } out[row] = s;",
    ),
    bug(
        "a sum that skips what it takes for zero",
        &SUM,
        with(|_, v| 1e-7 * v),
        "var s = 0.0; each { if abs(v) > 1e-6 { s += v; } } out[row] = s;",
    ),
    bug(
        "a sum in fixed point, as for integer atomics",
        &SUM,
        with(|_, v| 100.0 + v),
        "var s = 0; each { s += i32(round(v * 4194304)); } out[row] = f32(s) / 4194304;",
    ),
    bug(
        "a sliding sum, which an outlier spoils for the rest of its row",
        &WINDOW_SUM,
        with(|col, v| if col == 3 { 1e7 } else { v }),
        "var s = 0.0; each { s += v; out[i] = s; if j >= 2 { s -= x[i - 2]; } }",
    ),
    bug("a sum that adds to what its output held", &SUM, ORDINARY, "each { out[row] += v; }"),
    bug(
        "a tree that lacks a barrier",
        &SUM,
        ORDINARY,
        "var s = 0.0; for (var k = lane; k < n; k += 256) { s += x[base + k]; }
        part[lane] = s;
        for (var half = 128u; half > 0; half /= 2) { if lane < half { part[lane] += part[lane + half]; } }
        if lane == 0 { out[row] = part[0]; }",
    ),
    bug(
        "a dot product whose inputs are cut to bf16",
        &DOT,
        ORDINARY,
        "var s = 0.0; each { s += bitcast<f32>(bitcast<u32>(v) & 0xffff0000u) * w[j]; } out[row] = s;",
    ),
    bug("a sigmoid that overflows", &SIGMOID, LARGE, "each { out[i] = exp(v) / (1 + exp(v)); }"),
    bug(
        "a sigmoid from its series near zero",
        &SIGMOID,
        with(|_, v| 6.0 * v),
        "each {
            let q = v * v;
            out[i] = saturate(0.5 + v * (0.25 - q * (1.0 / 48 - q * (1.0 / 480 - q * 17.0 / 80640))));
        }",
    ),
    bug("a softplus that overflows", &SOFTPLUS, LARGE, "each { out[i] = log(1 + exp(v)); }"),
    bug(
        "a leaky ReLU for slopes below 1",
        &LEAKY_RELU,
        Job { a: 3.0, ..ORDINARY },
        "each { out[i] = max(v, p.a * v); }",
    ),
    bug(
        "a shortcut for a scalar of zero that writes nothing",
        &SCALE,
        Job { a: 0.0, ..ORDINARY },
        "if p.a == 0 { return; } each { out[i] = p.a * v; }",
    ),
    bug(
        "a scale by way of logarithms, which loses the scalar's sign",
        &SCALE,
        Job { a: -2.0, ..ORDINARY },
        "let gain = exp2(log2(abs(p.a))); each { out[i] = gain * v; }",
    ),
    bug("a sign that has no zero", &SIGN, TIES, "each { out[i] = select(-1.0, 1.0, v >= 0); }"),
    bug(
        "a rounding that takes halves up",
        &ROUND,
        with(|_, v| (8.0 * v).round() / 2.0),
        "each { out[i] = floor(v + 0.5); }",
    ),
    bug(
        "a rounding by way of an integer",
        &ROUND,
        with(|_, v| 1e10 * v),
        "each { out[i] = f32(i32(round(v))); }",
    ),
    bug("a midpoint that overflows", &MIDPOINT, WHOLE_RANGE, "each { out[i] = (v + x[base]) / 2; }"),
    bug(
        "a maximum of unsigned numbers with a signed comparison",
        &UNSIGNED_MAX,
        WHOLE_RANGE,
        "var m = 0; each { m = max(m, i32(v)); } out[row] = u32(m);",
    ),
    bug(
        "a sum of integers by way of floats",
        &INTEGER_SUM,
        with(|_, v| 1e7 * v.abs()),
        "var s = 0.0; each { s += f32(v); } out[row] = i32(s);",
    ),
    bug(
        "a division by a multiplier that is good for 16 bits",
        &DIVIDE_BY_TEN,
        WHOLE_RANGE,
        "each { out[i] = (v * 52429) >> 19; }",
    ),
    bug("a division by a shift, which rounds down", &QUARTER, LARGE, "each { out[i] = v >> 2; }"),
];

/// These are right at the shape that is tuned.
pub const OF_SHAPE: &[Planted] = &[
    bug(
        "a sum in fours that drops the rest",
        &SUM,
        sized(128, 130),
        "var s = 0.0;
        for (var k = base; k + 3 < base + n; k += 4) { s += x[k] + x[k + 1] + x[k + 2] + x[k + 3]; }
        out[row] = s;",
    ),
    bug(
        "a sum in fours that runs into the next row",
        &SUM,
        sized(128, 127),
        "var s = 0.0;
        for (var k = base; k < base + n; k += 4) { s += x[k] + x[k + 1] + x[k + 2] + x[k + 3]; }
        out[row] = s;",
    ),
    bug(
        "a tree for powers of two alone",
        &SUM,
        sized(128, 100),
        "var s = 0.0; for (var k = lane; k < n; k += 256) { s += x[base + k]; }
        part[lane] = s;
        for (var half = min(n, 256) / 2; half > 0; half /= 2) {
            workgroupBarrier();
            if lane < half { part[lane] += part[lane + half]; }
        }
        if lane == 0 { out[row] = part[0]; }",
    ),
    bug(
        "a sum with a tile of fixed size",
        &SUM,
        sized(16, 9000),
        "var s = 0.0; for (var k = 0u; k < min(n, 8192); k++) { s += x[base + k]; } out[row] = s;",
    ),
    bug(
        "a mean that counts its padding",
        &MEAN,
        sized(128, 100),
        "var s = 0.0; each { s += v; } out[row] = s / f32((n + 31) / 32 * 32);",
    ),
    bug(
        "a sum with rows and columns mixed up",
        &SUM,
        sized(64, 128),
        "var s = 0.0; for (var k = 0u; k < n; k++) { s += x[row * p.rows + k]; } out[row] = s;",
    ),
    bug(
        "an argmax that keeps its index in 13 bits",
        &ARGMAX,
        sized(16, 20_000),
        "var k = 0u; var m = x[base]; each { if v > m { m = v; k = j & 8191; } } out[row] = k;",
    ),
    bug(
        "a prefix sum that carries from one tile only",
        &PREFIX_SUM,
        sized(8, 12_500),
        "var s = 0.0; var carry = 0.0;
        each { if j % 4096 == 0 { carry = s; s = 0.0; } s += v; out[i] = carry + s; }",
    ),
    bug(
        "a copy with offsets of 20 bits",
        &COPY,
        sized(1100, 1000),
        "each { out[i] = x[i & 0xfffff]; }",
    ),
];
