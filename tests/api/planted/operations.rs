//! Operations on the rows of `x`, each with a plain shader and its answer in f64.

use kernelyard::DType::{self, F32, I32, U32};

pub struct Operation {
    pub input: DType,
    pub output: DType,
    /// Whether it gives one number for a row, and not one for each element.
    pub is_per_row: bool,
    /// More keys for `x`, such as its `range`.
    pub keys: &'static str,
    /// The statements for one `row` of `n` elements from `base` on. In them, `each { .. }` is a loop
    /// over its values `v` at columns `j`, whose place is `i`.
    pub reference: &'static str,
    /// From a row, the weights `w` and the scalar `a`.
    pub exact: Exact,
}

type Exact = fn(&[f64], &[f64], f64) -> Vec<f64>;

impl Operation {
    pub fn has_weights(&self) -> bool {
        self.reference.contains("w[")
    }

    pub fn has_scalar(&self) -> bool {
        self.reference.contains("p.a")
    }

    pub fn signature(&self) -> String {
        let Self { input, output, keys, .. } = self;
        let shape = if self.is_per_row { "'rows'" } else { "'rows', 'cols'" };
        let w = "{ name = 'w', access = 'read', type = 'f32', shape = ['cols'] },";
        format!(
            "[operation]\nname = 'op'\nargs = [
            {{ name = 'x', access = 'read', type = '{input}', {keys} shape = ['rows', 'cols'] }}, {}
            {{ name = 'out', access = 'write', type = '{output}', shape = [{shape}] }}, {}]\n",
            if self.has_weights() { w } else { "" },
            if self.has_scalar() { "{ name = 'a', type = 'f32' }" } else { "" },
        )
    }

    pub fn shader(&self, body: &str) -> String {
        let Self { input, output, .. } = self;
        let w = "@group(0) @binding(3) var<storage, read> w: array<f32>;";
        let (threads, row) = if body.contains("lane") { (256, "group.x") } else { (64, "id.x") };
        let each = "for (var j = 0u; j < n; j++) { let i = base + j; let v = x[i];";
        format!(
            "struct Params {{ rows: u32, cols: u32, {a} }}
            @group(0) @binding(0) var<uniform> p: Params;
            @group(0) @binding(1) var<storage, read> x: array<{input}>;
            @group(0) @binding(2) var<storage, read_write> out: array<{output}>;
            {w}
            var<workgroup> part: array<f32, 256>;
            @compute @workgroup_size({threads})
            fn main(
                @builtin(global_invocation_id) id: vec3u,
                @builtin(workgroup_id) group: vec3u,
                @builtin(local_invocation_index) lane: u32,
            ) {{
                let row = {row};
                let n = p.cols;
                let base = row * n;
                if row >= p.rows {{ return; }}
                {body}
            }}",
            a = if self.has_scalar() { "a: f32" } else { "" },
            w = if self.has_weights() { w } else { "" },
            body = body.replace("each {", each),
        )
    }
}

const fn per_row(reference: &'static str, exact: Exact) -> Operation {
    Operation { input: F32, output: F32, is_per_row: true, keys: "", reference, exact }
}

const fn per_element(reference: &'static str, exact: Exact) -> Operation {
    Operation { is_per_row: false, ..per_row(reference, exact) }
}

const fn of(dtype: DType, operation: Operation) -> Operation {
    Operation { input: dtype, output: dtype, ..operation }
}

fn map(x: &[f64], function: impl FnMut(f64) -> f64) -> Vec<f64> {
    x.iter().copied().map(function).collect()
}

fn sum(x: &[f64]) -> f64 {
    x.iter().sum()
}

fn mean(x: &[f64]) -> f64 {
    sum(x) / x.len() as f64
}

fn max(x: &[f64]) -> f64 {
    x.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}

fn variance(x: &[f64]) -> f64 {
    let centre = mean(x);
    mean(&map(x, |v| (v - centre).powi(2)))
}

pub const SUM: Operation =
    per_row("var s = 0.0; each { s += v; } out[row] = s;", |x, _, _| vec![sum(x)]);

pub const MEAN: Operation =
    per_row("var s = 0.0; each { s += v; } out[row] = s / f32(n);", |x, _, _| vec![mean(x)]);

pub const DOT: Operation =
    per_row("var s = 0.0; each { s += v * w[j]; } out[row] = s;", |x, w, _| {
        vec![x.iter().zip(w).map(|(v, w)| v * w).sum()]
    });

pub const MAX: Operation =
    per_row("var m = x[base]; each { m = max(m, v); } out[row] = m;", |x, _, _| vec![max(x)]);

/// Its reference is wrong only on a row that is all masked.
pub const MAX_FROM_A_SENTINEL: Operation =
    Operation { reference: "var m = -1e30; each { m = max(m, v); } out[row] = m;", ..MAX };

pub const MIN: Operation =
    per_row("var m = x[base]; each { m = min(m, v); } out[row] = m;", |x, _, _| {
        vec![-max(&map(x, |v| -v))]
    });

pub const LOG_ADD_EXP: Operation = per_element(
    "each { out[i] = max(v, w[j]) + select(log(1 + exp(-abs(v - w[j]))), 0.6931472, v == w[j]); }",
    |x, w, _| x.iter().zip(w).map(|(v, w)| (v.exp() + w.exp()).ln()).collect(),
);

pub const ARGMAX: Operation = Operation {
    output: U32,
    ..per_row("var k = 0u; each { if v > x[base + k] { k = j; } } out[row] = k;", |x, _, _| {
        vec![x.iter().position(|&v| v == max(x)).unwrap() as f64]
    })
};

pub const VARIANCE: Operation = per_row(
    "var s = 0.0; each { s += v; }
    let mean = s / f32(n);
    var q = 0.0; each { q += (v - mean) * (v - mean); }
    out[row] = q / f32(n);",
    |x, _, _| vec![variance(x)],
);

/// It is scaled, so that no square overflows.
pub const LENGTH: Operation = per_row(
    "var m = 1e-30; each { m = max(m, abs(v)); }
    var q = 0.0; each { q += (v / m) * (v / m); }
    out[row] = m * sqrt(q);",
    |x, _, _| vec![sum(&map(x, |v| v * v)).sqrt()],
);

pub const SOFTMAX: Operation = per_element(
    "var m = x[base]; each { m = max(m, v); }
    var s = 0.0; each { s += exp(v - m); }
    each { out[i] = exp(v - m) / s; }",
    |x, _, _| {
        let (top, total) = (max(x), |top: f64| sum(&map(x, |v| (v - top).exp())));
        let total = total(top);
        map(x, |v| (v - top).exp() / total)
    },
);

pub const LAYER_NORM: Operation = per_element(
    "var s = 0.0; each { s += v; }
    let mean = s / f32(n);
    var q = 0.0; each { q += (v - mean) * (v - mean); }
    each { out[i] = (v - mean) / sqrt(q / f32(n) + 1e-5); }",
    |x, _, _| {
        let (centre, spread) = (mean(x), (variance(x) + 1e-5).sqrt());
        map(x, |v| (v - centre) / spread)
    },
);

pub const RMS_NORM: Operation = per_element(
    "var q = 0.0; each { q += v * v; } each { out[i] = v / sqrt(q / f32(n) + 1e-6); }",
    |x, _, _| {
        let size = (mean(&map(x, |v| v * v)) + 1e-6).sqrt();
        map(x, |v| v / size)
    },
);

pub const PREFIX_SUM: Operation =
    per_element("var s = 0.0; each { s += v; out[i] = s; }", |x, _, _| {
        let mut total = 0.0;
        map(x, |v| {
            total += v;
            total
        })
    });

/// The sum of each element and the two before it. Its jobs have no infinity.
pub const WINDOW_SUM: Operation = Operation {
    keys: "range = [-1e9, 1e9],",
    ..per_element(
        "each { var s = 0.0; for (var k = max(j, 2) - 2; k <= j; k++) { s += x[base + k]; } out[i] = s; }",
        |x, _, _| (0..x.len()).map(|j| sum(&x[j.saturating_sub(2)..=j])).collect(),
    )
};

/// Each element's place in a stable sort of its row.
pub const RANK: Operation = Operation {
    output: U32,
    ..per_element(
        "each {
            var r = 0u;
            for (var k = 0u; k < n; k++) { r += u32(x[base + k] < v || (x[base + k] == v && k < j)); }
            out[i] = r;
        }",
        |x, _, _| {
            let before = |j: usize| (0..x.len()).filter(|&k| (x[k], k) < (x[j], j)).count();
            (0..x.len()).map(|j| before(j) as f64).collect()
        },
    )
};

pub const SIGMOID: Operation = per_element("each { out[i] = 1 / (1 + exp(-v)); }", |x, _, _| {
    map(x, |v| 1.0 / (1.0 + (-v).exp()))
});

pub const SOFTPLUS: Operation =
    per_element("each { out[i] = max(v, 0) + log(1 + exp(-abs(v))); }", |x, _, _| {
        map(x, |v| v.max(0.0) + (-v.abs()).exp().ln_1p())
    });

pub const LEAKY_RELU: Operation =
    per_element("each { out[i] = select(p.a * v, v, v > 0); }", |x, _, a| {
        map(x, |v| if v > 0.0 { v } else { a * v })
    });

pub const SCALE: Operation = per_element("each { out[i] = p.a * v; }", |x, _, a| map(x, |v| a * v));

pub const BLEND: Operation =
    per_element("each { out[i] = (1 - p.a) * v + p.a * w[j]; }", |x, w, a| {
        x.iter().zip(w).map(|(v, w)| (1.0 - a) * v + a * w).collect()
    });

pub const SIGN: Operation = per_element("each { out[i] = sign(v); }", |x, _, _| {
    map(x, |v| if v == 0.0 { 0.0 } else { v.signum() })
});

pub const ROUND: Operation =
    per_element("each { out[i] = round(v); }", |x, _, _| map(x, f64::round_ties_even));

pub const COPY: Operation = per_element("each { out[i] = v; }", |x, _, _| x.to_vec());

/// Halfway between each element and the first.
pub const MIDPOINT: Operation = of(
    U32,
    per_element("each { out[i] = (v & x[base]) + ((v ^ x[base]) >> 1); }", |x, _, _| {
        map(x, |v| ((v + x[0]) / 2.0).floor())
    }),
);

pub const UNSIGNED_MAX: Operation =
    of(U32, per_row("var m = 0u; each { m = max(m, v); } out[row] = m;", |x, _, _| vec![max(x)]));

pub const INTEGER_SUM: Operation =
    of(I32, per_row("var s = 0; each { s += v; } out[row] = s;", |x, _, _| vec![sum(x)]));

pub const DIVIDE_BY_TEN: Operation =
    of(U32, per_element("each { out[i] = v / 10; }", |x, _, _| map(x, |v| (v / 10.0).floor())));

pub const QUARTER: Operation =
    of(I32, per_element("each { out[i] = v / 4; }", |x, _, _| map(x, |v| (v / 4.0).trunc())));

pub const SINE: Operation = per_element("each { out[i] = sin(v); }", |x, _, _| map(x, f64::sin));

pub const COSH: Operation =
    per_element("each { out[i] = 0.5 * (exp(v) + exp(-v)); }", |x, _, _| map(x, f64::cosh));

/// What is kept of each element when a share `a` is dropped.
pub const DROPOUT_GAIN: Operation =
    per_element("each { out[i] = select(v / (1 - p.a), 0.0, p.a >= 1); }", |x, _, a| {
        map(x, |v| if a >= 1.0 { 0.0 } else { v / (1.0 - a) })
    });

/// As in BLAS, where `x` is not read if `a` is 0.
pub const ADD_SCALED: Operation =
    per_element("each { out[i] = w[j] + select(p.a * v, 0.0, p.a == 0); }", |x, w, a| {
        x.iter().zip(w).map(|(v, w)| if a == 0.0 { *w } else { w + a * v }).collect()
    });

pub const ALPHA: Operation = Operation {
    input: U32,
    ..per_element("each { out[i] = f32(v >> 24) * f32(v & 255) + 1; }", |x, _, _| {
        map(x, |v| (v / 16_777_216.0).floor() * (v % 256.0) + 1.0)
    })
};

pub const WHOLE_ROOT: Operation = of(
    U32,
    per_element(
        "each { var r = 0u; for (var b = 32768u; b > 0; b /= 2) { r |= b * u32((r | b) * (r | b) <= v); } out[i] = r; }",
        |x, _, _| map(x, |v| v.sqrt().floor()),
    ),
);

pub const LOG_LOSS: Operation =
    per_element("each { out[i] = -w[j] * log(1 - 1 / (1 + exp(-v))); }", |x, w, _| {
        x.iter().zip(w).map(|(v, w)| w * v.exp().ln_1p()).collect()
    });
