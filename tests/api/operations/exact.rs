//! Each built-in operation again, as plain loops in f64.

use std::collections::HashMap;

/// A job's tensors as they were before it, and all its numbers, by name.
pub struct Given<'a> {
    pub tensors: HashMap<String, &'a [f64]>,
    pub numbers: HashMap<String, f64>,
}

impl Given<'_> {
    pub fn size(&self, name: &str) -> usize {
        self.numbers.get(name).map_or(1, |&number| number as usize)
    }

    /// A tensor that is left out gives this.
    fn or(&self, name: &str, index: usize, absent: f64) -> f64 {
        self.tensors[name].get(index).copied().unwrap_or(absent)
    }

    /// An element of a tensor that repeats, or a scalar.
    fn at(&self, name: &str, index: usize) -> f64 {
        self.tensors
            .get(name)
            .map_or_else(|| self.numbers[name], |values| values[index % values.len()])
    }
}

/// The element at an index of the output of this name.
pub fn element(operation: &str, given: &Given, output: &str, index: usize) -> f64 {
    if let Some(element) = super::exact_layers::element(operation, given, output, index) {
        return element;
    }
    let at = |name| given.at(name, index);
    let cols = given.size("cols");
    let row = |index: usize| &given.tensors["x"][index / cols * cols..][..cols];
    match operation.trim_end_matches("_row").trim_end_matches("_scalar") {
        "add" => at("a") + at("b"),
        "sub" => at("a") - at("b"),
        "mul" => at("a") * at("b"),
        "div" => at("a") / at("b"),
        "scale" => at("factor") * at("x"),
        "copy" | "kernelyard.strided_copy" | "cast" => at("x"),
        "fill" => at("value"),
        "relu" => at("x").max(0.0),
        "sigmoid" => 1.0 / (1.0 + (-at("x")).exp()),
        "tanh" => at("x").tanh(),
        "gelu" => gelu(at("x")),
        "gelu_erf" => 0.5 * at("x") * erfc(-at("x") / 2f64.sqrt()),
        "silu" => at("x") / (1.0 + (-at("x")).exp()),
        "where" => at(if at("condition") == 0.0 { "b" } else { "a" }),
        "eq" => f64::from(at("a") == at("b")),
        "ne" => f64::from(at("a") != at("b")),
        "lt" => f64::from(at("a") < at("b")),
        "le" => f64::from(at("a") <= at("b")),
        "gt" => f64::from(at("a") > at("b")),
        "ge" => f64::from(at("a") >= at("b")),
        "clip_by_value" => at("grad").clamp(-at("limit"), at("limit")),
        "clip_by_norm" => at("grad") * (at("limit") / (at("squared_norm").sqrt() + 1e-6)).min(1.0),
        "sgd" | "adam" | "adamw" | "rmsprop" | "adagrad" => step(operation, at, output),
        "transpose" => {
            given.tensors["x"][index % given.size("rows") * cols + index / given.size("rows")]
        }
        "gather" => {
            given.tensors["table"]
                [given.tensors["indices"][index / cols] as usize * cols + index % cols]
        }
        "softmax" => at("x").exp() / row(index).iter().map(|x| x.exp()).sum::<f64>(),
        "layer_norm" | "rms_norm" => {
            let centre =
                if operation == "layer_norm" { mean(row(index).iter().copied()) } else { 0.0 };
            let variance = mean(row(index).iter().map(|x| (x - centre).powi(2)));
            (at("x") - centre) / (variance + at("eps")).sqrt()
                * given.or("weight", index % cols, 1.0)
                + given.or("bias", index % cols, 0.0)
        }
        "matmul" | "batched_matmul" | "matmul_i8" => product(given, index),
        "matmul_quantized" => quantized_product(given, index),
        "conv2d" => convolution(given, index, false),
        "conv2d_nhwc" => convolution(given, index, true),
        "causal_attention" => attention(given, index),
        reduction => reduce(reduction, given, index),
    }
}

fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// By its series of positive terms, or far from 0 by its continued fraction.
pub fn erfc(x: f64) -> f64 {
    let bell = (-x * x).exp() / std::f64::consts::PI.sqrt();
    if x < 0.0 {
        2.0 - erfc(-x)
    } else if x < 2.0 {
        1.0 - 2.0 * bell * x * (1..60).rfold(1.0, |sum, n| 1.0 + sum * x * x / (f64::from(n) + 0.5))
    } else {
        bell / (1..100).rfold(x, |rest, n| x + f64::from(n) / 2.0 / rest)
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    (values.len() as f64).recip() * values.sum::<f64>()
}

fn step<'a>(optimiser: &str, at: impl Fn(&'a str) -> f64, output: &str) -> f64 {
    let decay = at("weight_decay") * at("param");
    let (grad, param) = match optimiser {
        "adamw" => (at("grad"), at("param") - at("lr") * decay),
        _ => (at("grad") + decay, at("param")),
    };
    let blend = |share, old, new: f64| at(share) * at(old) + (1.0 - at(share)) * new;
    let v = || match optimiser {
        "adagrad" => at("v") + grad * grad,
        "rmsprop" => blend("alpha", "v", grad * grad),
        _ => blend("beta2", "v", grad * grad),
    };
    let velocity = || at("momentum") * at("velocity") + grad;
    let unbiased = |value: f64, share| value / (1.0 - at(share).powf(at("step")));
    match (output, optimiser) {
        ("v", _) => v(),
        ("m", _) => blend("beta1", "m", grad),
        ("velocity", _) => velocity(),
        (_, "sgd") => param - at("lr") * velocity(),
        (_, "adagrad" | "rmsprop") => param - at("lr") * grad / (v().sqrt() + at("eps")),
        _ => {
            param
                - at("lr") * unbiased(blend("beta1", "m", grad), "beta1")
                    / (unbiased(v(), "beta2").sqrt() + at("eps"))
        }
    }
}

fn reduce(operation: &str, given: &Given, row: usize) -> f64 {
    let length = given.size(if operation.ends_with("_rows") { "cols" } else { "n" });
    let [x, y] = ["x", "y"].map(|name| {
        &given.tensors.get(name).unwrap_or(&given.tensors["x"])[row * length..][..length]
    });
    let pairs = || x.iter().zip(y);
    let max = || x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let covariance = |a: &[f64], b: &[f64]| {
        let [of_a, of_b] = [a, b].map(|values| mean(values.iter().copied()));
        mean(a.iter().zip(b).map(|(a, b)| (a - of_a) * (b - of_b)))
    };
    match operation.trim_end_matches("_rows") {
        "sum" => x.iter().sum(),
        "mean" => mean(x.iter().copied()),
        "max" => max(),
        "argmax" => Some(max()).and_then(|max| x.iter().position(|&x| x == max)).unwrap() as f64,
        "dot" => pairs().map(|(x, y)| x * y).sum(),
        "mse" => mean(pairs().map(|(x, y)| (x - y).powi(2))),
        "mae" => mean(pairs().map(|(x, y)| (x - y).abs())),
        "correlation" => covariance(x, y) / (covariance(x, x) * covariance(y, y)).sqrt(),
        _ => panic!("`{operation}` has no answer here"),
    }
}

fn product(given: &Given, index: usize) -> f64 {
    let [m, n, k, a_t, b_t] = ["m", "n", "k", "a_t", "b_t"].map(|name| given.size(name));
    let (item, i, j) = (index / (m * n), index / n % m, index % n);
    let (a, b) = (&given.tensors["a"][item * m * k..], &given.tensors["b"][item * k * n..]);
    let term = |p: usize| {
        a[if a_t == 1 { p * m + i } else { i * k + p }]
            * b[if b_t == 1 { j * k + p } else { p * n + j }]
    };
    let sum: f64 = (0..k).map(term).sum();
    if !given.tensors.contains_key("bias") {
        return sum;
    }
    given.or("residual", index, 0.0)
        + match (sum + given.or("bias", j, 0.0), given.size("relu"), given.size("gelu")) {
            (sum, 1, _) if sum < 0.0 => 0.0,
            (sum, _, 1) => gelu(sum),
            (sum, ..) => sum,
        }
}

fn quantized_product(given: &Given, index: usize) -> f64 {
    let [n, k, bits, group] = ["n", "k", "bits", "group"].map(|name| given.size(name));
    let term = |p: usize| {
        let at = index % n * k + p;
        let byte = given.tensors["weights"][at * bits / 8] as u8;
        let q = if bits == 8 { byte } else { [byte % 16, byte / 16][p % 2] };
        let zero = given.or("zeros", at / group, if bits == 8 { 128.0 } else { 8.0 });
        given.tensors["a"][index / n * k + p]
            * (f64::from(q) - zero)
            * given.at("scales", at / group)
    };
    (0..k).map(term).sum()
}

fn convolution(given: &Given, index: usize, is_nhwc: bool) -> f64 {
    let [c, h, w, k, r, s] = ["c", "h", "w", "k", "r", "s"].map(|name| given.size(name));
    let [stride_h, stride_w, pad_h, pad_w] =
        ["stride_h", "stride_w", "pad_h", "pad_w"].map(|name| given.size(name));
    let [groups, dilation_h, dilation_w] =
        ["groups", "dilation_h", "dilation_w"].map(|name| given.size(name));
    let high = (h + 2 * pad_h - dilation_h * (r - 1)).div_ceil(stride_h);
    let wide = (w + 2 * pad_w - dilation_w * (s - 1)).div_ceil(stride_w);
    let (area, channels) = (high * wide, c / groups);
    let (filter, pixel) =
        if is_nhwc { (index % k, index / k % area) } else { (index / area % k, index % area) };
    let at = |[item, channel, row, col]: [usize; 4], [c, h, w]: [usize; 3]| match is_nhwc {
        true => ((item * h + row) * w + col) * c + channel,
        false => ((item * c + channel) * h + row) * w + col,
    };
    let (x, weight, mut sum) =
        (&given.tensors["x"], &given.tensors["weight"], given.or("bias", filter, 0.0));
    for term in 0..channels * r * s {
        let (own, i, j) = (term / (r * s), term / s % r, term % s);
        let (image, channel) = (index / area / k, filter * groups / k * channels + own);
        let row = pixel / wide * stride_h + i * dilation_h;
        let col = pixel % wide * stride_w + j * dilation_w;
        if (pad_h..pad_h + h).contains(&row) && (pad_w..pad_w + w).contains(&col) {
            sum += x[at([image, channel, row - pad_h, col - pad_w], [c, h, w])]
                * weight[at([filter, own, i, j], [channels, r, s])];
        }
    }
    sum
}

fn attention(given: &Given, index: usize) -> f64 {
    let [heads, kv_heads, dim, past] =
        ["heads", "kv_heads", "dim", "past"].map(|name| given.size(name));
    let (token, shared) = (index / dim / heads, index / dim % heads * kv_heads / heads);
    let query = &given.tensors["q"][index / dim * dim..][..dim];
    let cached = |row: usize, half: usize| {
        &given.tensors["kv"][((2 * row + half) * kv_heads + shared) * dim..]
    };
    let weight = |row| {
        (query.iter().zip(cached(row, 0)).map(|(q, k)| q * k).sum::<f64>() / (dim as f64).sqrt())
            .exp()
    };
    let rows = || 0..=past + token;
    rows().map(|row| weight(row) * cached(row, 1)[index % dim]).sum::<f64>()
        / rows().map(weight).sum::<f64>()
}
