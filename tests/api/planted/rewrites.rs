//! Right kernels that round unlike their references, each with a job where that shows most.
//! Its shape is not the one that is tuned, so its data is soon compared.

use super::operations::*;
use super::{Job, Planted, with};

const CANCELLING: Job = Job {
    shape: [16, 4096],
    ..with(|col, v| 1e-3 * v + if col < 2048 { 1000.1 } else { -1000.1 })
};
const TENTHS: Job = Job { shape: [2, 50_001], ..with(|_, _| 0.1) };
const OFFSET: Job = Job { shape: [70, 257], ..with(|_, v| 1e3 + v) };
const WIDE: Job = Job { shape: [70, 257], ..with(|_, v| 60.0 * v) };

const fn rewrite(
    name: &'static str,
    operation: &'static Operation,
    job: Job,
    body: &'static str,
) -> Planted {
    Planted { name, operation, body, job }
}

pub const ALL: &[Planted] = &[
    rewrite(
        "a sum from the end",
        &SUM,
        CANCELLING,
        "var s = 0.0; for (var k = n; k > 0; k--) { s += x[base + k - 1]; } out[row] = s;",
    ),
    rewrite(
        "a sum in four parts",
        &SUM,
        TENTHS,
        "var s = vec4f(); each { s[j % 4] += v; } out[row] = (s.x + s.y) + (s.z + s.w);",
    ),
    rewrite(
        "a sum as a tree",
        &SUM,
        CANCELLING,
        "var s = 0.0; for (var k = lane; k < n; k += 256) { s += x[base + k]; }
        part[lane] = s;
        for (var half = 128u; half > 0; half /= 2) {
            workgroupBarrier();
            if lane < half { part[lane] += part[lane + half]; }
        }
        if lane == 0 { out[row] = part[0]; }",
    ),
    rewrite(
        "a compensated sum",
        &SUM,
        TENTHS,
        "var s = 0.0; var lost = 0.0;
        each { let term = v - lost; let next = s + term; lost = (next - s) - term; s = next; }
        out[row] = s;",
    ),
    rewrite(
        "a mean that divides each term",
        &MEAN,
        CANCELLING,
        "var s = 0.0; each { s += v / f32(n); } out[row] = s;",
    ),
    rewrite(
        "a dot product in two fused chains",
        &DOT,
        OFFSET,
        "var s = vec2f(); each { s[j % 2] = fma(v, w[j], s[j % 2]); } out[row] = s.x + s.y;",
    ),
    rewrite(
        "Welford's variance",
        &VARIANCE,
        OFFSET,
        "var mean = 0.0; var q = 0.0;
        each { let d = v - mean; mean += d / f32(j + 1); q += d * (v - mean); }
        out[row] = q / f32(n);",
    ),
    rewrite(
        "a layer norm about its first element, with one reciprocal",
        &LAYER_NORM,
        OFFSET,
        "var s = 0.0; each { s += v - x[base]; } let shift = s / f32(n);
        var q = 0.0; each { let d = v - x[base] - shift; q += d * d; }
        let gain = inverseSqrt(q / f32(n) + 1e-5);
        each { out[i] = (v - x[base] - shift) * gain; }",
    ),
    rewrite(
        "an RMS norm from the end, with one reciprocal",
        &RMS_NORM,
        WIDE,
        "var q = 0.0; for (var k = n; k > 0; k--) { q = fma(x[base + k - 1], x[base + k - 1], q); }
        let gain = inverseSqrt(q / f32(n) + 1e-6); each { out[i] = v * gain; }",
    ),
    rewrite(
        "an online softmax",
        &SOFTMAX,
        WIDE,
        "var m = -3e38; var s = 0.0;
        each { let top = max(m, v); s = s * exp(m - top) + exp(v - top); m = top; }
        each { out[i] = exp(v - m) / s; }",
    ),
    rewrite(
        "a softmax in powers of two",
        &SOFTMAX,
        OFFSET,
        "var m = x[base]; each { m = max(m, v); }
        var s = 0.0; each { s += exp2((v - m) * 1.442695); }
        let share = 1 / s; each { out[i] = exp2((v - m) * 1.442695) * share; }",
    ),
    rewrite(
        "a prefix sum in tiles",
        &PREFIX_SUM,
        CANCELLING,
        "var s = 0.0; var carry = 0.0;
        each { if j % 32 == 0 { carry += s; s = 0.0; } s += v; out[i] = carry + s; }",
    ),
    rewrite(
        "a window sum that keeps its terms, and adds the newest first",
        &WINDOW_SUM,
        Job { shape: [70, 257], ..with(|col, v| if col == 3 { 1e7 } else { v }) },
        "var last = vec2f(); each { out[i] = v + last.x + last.y; last = vec2f(v, last.x); }",
    ),
    rewrite(
        "a sigmoid that never takes exp of a positive number",
        &SIGMOID,
        WIDE,
        "each { let e = exp(-abs(v)); out[i] = select(e, 1.0, v >= 0) / (1 + e); }",
    ),
    rewrite(
        "a log loss that is more precise than its reference",
        &LOG_LOSS,
        Job { shape: [70, 257], ..with(|_, v| 14.0 * v) },
        "each { out[i] = w[j] * (max(v, 0) + log(1 + exp(-abs(v)))); }",
    ),
    rewrite(
        "a maximum from the end, by comparisons",
        &MAX,
        WIDE,
        "var m = x[base]; for (var k = n; k > 0; k--) { if x[base + k - 1] > m { m = x[base + k - 1]; } }
        out[row] = m;",
    ),
    rewrite(
        "a maximum that needs no sentinel",
        &MAX_FROM_A_SENTINEL,
        WIDE,
        "var m = x[base]; each { m = max(m, v); } out[row] = m;",
    ),
    rewrite(
        "a maximum from another sentinel",
        &MAX_FROM_A_SENTINEL,
        WIDE,
        "var m = -3.4e38; each { m = max(m, v); } out[row] = m;",
    ),
    rewrite(
        "a log of a sum of exps in powers of two",
        &LOG_ADD_EXP,
        WIDE,
        "each { let gap = select(abs(v - w[j]), 0.0, v == w[j]);
        out[i] = max(v, w[j]) + 0.6931472 * log2(1 + exp2(-1.442695 * gap)); }",
    ),
    rewrite(
        "a blend with one product",
        &BLEND,
        Job { a: 0.999, ..WIDE },
        "each { out[i] = fma(p.a, w[j] - v, v); }",
    ),
];
