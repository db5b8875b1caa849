//! Operations that are a formula for each element.

use crate::kernel::KernelFile;

const FLOATS: &str = "'f32', 'f16'";
const ALL: &str = "'f32', 'f16', 'i32', 'u32', 'i8', 'u8'";

const ARITHMETIC: [(&str, &str); 4] = [("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/")];

/// The name of each unary function, the types of `x`, and its formulas. No intermediate value may
/// overflow, because a device need not support infinities.
const FUNCTIONS: [(&str, &str, &str); 5] = [
    ("copy", ALL, "out = 'x'"),
    ("relu", "'f32', 'f16', 'i32', 'i8'", "out = 'select(x, 0, x < 0)'"),
    ("sigmoid", FLOATS, include_str!("sigmoid.toml")),
    ("tanh", FLOATS, include_str!("tanh.toml")),
    ("gelu", FLOATS, include_str!("gelu.toml")),
];

/// Whole kernel files, with nothing to fill in.
const COMPLETE_FILES: [&str; 10] = [
    include_str!("scale.toml"),
    include_str!("fill.toml"),
    include_str!("cast.toml"),
    include_str!("sgd.toml"),
    include_str!("adam.toml"),
    include_str!("adamw.toml"),
    include_str!("rmsprop.toml"),
    include_str!("adagrad.toml"),
    include_str!("clip_by_value.toml"),
    include_str!("clip_by_norm.toml"),
];

pub(super) fn files() -> Vec<KernelFile> {
    let mut texts = Vec::new();
    for (name, operator) in ARITHMETIC {
        for suffix in ["", "_row", "_scalar"] {
            texts.push(render!(
                ["arithmetic.toml"],
                name = name,
                suffix = suffix,
                operator = operator
            ));
        }
    }
    for (name, types, formulas) in FUNCTIONS {
        texts.push(render!(["unary.toml"], name = name, types = types, formulas = formulas));
    }
    let texts = texts.iter().map(String::as_str).chain(COMPLETE_FILES);
    texts.map(|toml| kernel_file!("elementwise", toml, [], [])).collect()
}
