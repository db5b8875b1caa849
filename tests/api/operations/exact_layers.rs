//! More of [`exact`](super::exact): attention, windows, and operations that reorder a row.

use std::cmp::Ordering;

use super::exact::Given;

/// The element at an index of the output of this name, if the operation is one of these.
pub fn element(operation: &str, given: &Given, output: &str, index: usize) -> Option<f64> {
    let cols = given.size("cols");
    let row = |row: usize| &given.tensors["x"][row * cols..][..cols];
    Some(match operation {
        "attention" => attention(given, index),
        "max_pool2d" | "avg_pool2d" => pool(operation == "max_pool2d", given, index),
        "rope" => rope(given, index),
        "log_softmax" => {
            let row = row(index / cols);
            row[index % cols] - row.iter().map(|x| x.exp()).sum::<f64>().ln()
        }
        "cumsum" => row(index / cols)[..=index % cols].iter().sum(),
        "top_k" => {
            let row = row(index / given.size("k"));
            let col = ranked(row, index % given.size("k"));
            if output == "values" { row[col] } else { col as f64 }
        }
        "scatter_add" => {
            let (n, x) = (given.size("n"), given.tensors["x"]);
            let own = index / cols * n..(index / cols + 1) * n;
            let terms = own.filter(|&at| given.tensors["indices"][at] as usize == index % cols);
            given.tensors["table"][index] + terms.map(|at| x[at]).sum::<f64>()
        }
        "index_add" => {
            let named = given.tensors["indices"].iter().enumerate();
            let terms = named.filter(|&(_, &to)| to as usize == index / cols);
            given.tensors["table"][index] + terms.map(|(at, _)| row(at)[index % cols]).sum::<f64>()
        }
        "concat" => {
            let [left, right] = ["a_cols", "b_cols"].map(|name| given.size(name));
            match (index / (left + right), index % (left + right)) {
                (row, col) if col < left => given.tensors["a"][row * left + col],
                (row, col) => given.tensors["b"][row * right + col - left],
            }
        }
        _ => return None,
    })
}

fn attention(given: &Given, index: usize) -> f64 {
    let [heads, kv_heads, queries, keys, dim] =
        ["heads", "kv_heads", "queries", "keys", "dim"].map(|name| given.size(name));
    let (row, head) = (index / dim, index / dim / queries);
    let shared = head / heads * kv_heads + head % heads * kv_heads / heads;
    let [q, k, v, mask] = ["q", "k", "v", "mask"].map(|name| given.tensors[name]);
    let [is_causal, is_boolean] = ["causal", "has_boolean_mask"].map(|name| given.size(name) == 1);
    let scale = given.numbers["scale"];
    let bias = |key: usize| match mask.get(row * keys + key) {
        _ if is_causal && key > row % queries => f64::NEG_INFINITY,
        Some(mask) if is_boolean => mask.ln(),
        mask => mask.copied().unwrap_or(0.0),
    };
    let seen = (0..keys).filter(|&key| bias(key) != f64::NEG_INFINITY).map(|key| {
        let start = (shared * keys + key) * dim;
        let terms = q[row * dim..][..dim].iter().zip(&k[start..]);
        let score = terms.map(|(q, k)| q * k).sum::<f64>() * scale + bias(key);
        (score, v[start + index % dim])
    });
    let seen = Vec::from_iter(seen);
    let peak = seen.iter().map(|&(score, _)| score).fold(f64::MIN, f64::max);
    let total: f64 = seen.iter().map(|(score, _)| (score - peak).exp()).sum();
    seen.iter().map(|(score, value)| (score - peak).exp() / total * value).sum()
}

fn pool(is_max: bool, given: &Given, index: usize) -> f64 {
    // For each window along an axis, the places of its taps that are not past the padding.
    let windows = |axis: &str| {
        let [size, stride, pad, dilation] = ["kernel", "stride", "pad", "dilation"]
            .map(|name| given.size(&format!("{name}_{axis}")) as i64);
        let length = given.size(axis) as i64;
        let room = (length + 2 * pad - dilation * (size - 1) - 1) as f64 / stride as f64;
        let mut count = if given.size("ceil_mode") == 1 { room.ceil() } else { room } as i64 + 1;
        if (count - 1) * stride >= length + pad {
            count -= 1;
        }
        let taps = move |window: usize| {
            let places = (0..size).map(move |tap| window as i64 * stride + tap * dilation - pad);
            places.filter(move |&place| place < length + pad)
        };
        (count as usize, length, taps)
    };
    let ((high, h, rows), (wide, w, cols)) = (windows("h"), windows("w"));
    let plane = &given.tensors["x"][index / (high * wide) * (h * w) as usize..];
    let taps =
        rows(index / wide % high).flat_map(|row| cols(index % wide).map(move |it| (row, it)));
    let taps = Vec::from_iter(taps);
    let inside = taps.iter().filter(|(row, col)| (0..h).contains(row) && (0..w).contains(col));
    let values = Vec::from_iter(inside.map(|(row, col)| plane[(row * w + col) as usize]));
    if is_max {
        return values.into_iter().max_by(with_nan_largest).unwrap_or(f64::NEG_INFINITY);
    }
    let count = if given.size("count_include_pad") == 1 { taps.len() } else { values.len() };
    values.iter().sum::<f64>() / count as f64
}

fn rope(given: &Given, index: usize) -> f64 {
    let [tokens, heads, dim, pairs, past] =
        ["tokens", "heads", "dim", "pairs", "past"].map(|name| given.size(name));
    let (x, place) = (given.tensors["x"], index % dim);
    let (pair, is_second, apart) = match given.size("interleaved") {
        _ if place >= 2 * pairs => return x[index],
        1 => (place / 2, place % 2 == 1, 1),
        _ => (place % pairs, place >= pairs, pairs),
    };
    let angle = (past + index / dim / heads % tokens) as f64 * given.tensors["frequencies"][pair];
    x[index] * angle.cos()
        + angle.sin() * if is_second { x[index - apart] } else { -x[index + apart] }
}

fn with_nan_largest(a: &f64, b: &f64) -> Ordering {
    a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

/// The column of the element that has this many before it in descending order.
fn ranked(row: &[f64], rank: usize) -> usize {
    let order = |&a: &usize, &b: &usize| with_nan_largest(&row[b], &row[a]).then(a.cmp(&b));
    *Vec::from_iter(0..row.len()).select_nth_unstable_by(rank, order).1
}
