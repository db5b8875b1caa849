//! Operations that are a formula for each element.

use crate::kernel::KernelFile;

const FLOATS: &str = "'f32', 'f16'";
const ALL: &str = "'f32', 'f16', 'i32', 'u32', 'i8', 'u8'";

const ARITHMETIC: [(&str, &str); 4] = [("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/")];

const COMPARISONS: [(&str, &str); 6] =
    [("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")];

/// The name of each unary function, the first types of `x`, any that a second revision added, and
/// its formulas. No intermediate value may overflow, because a device need not support infinities.
const FUNCTIONS: [(&str, &str, &str, &str); 7] = [
    ("copy", ALL, "'bf16', 'i64', 'bool'", "out = 'x'"),
    ("relu", "'f32', 'f16', 'i32', 'i8'", "'bf16', 'i64'", "out = 'select(x, 0, x < 0)'"),
    ("sigmoid", FLOATS, "'bf16'", include_str!("sigmoid.toml")),
    ("tanh", FLOATS, "'bf16'", include_str!("tanh.toml")),
    ("gelu", FLOATS, "'bf16'", include_str!("gelu.toml")),
    // `1 + erf` would cancel where x is negative.
    ("gelu_erf", "'f32', 'f16', 'bf16'", "", "out = '0.5 * x * erfc(-0.70710678 * x)'"),
    ("silu", "'f32', 'f16', 'bf16'", "", include_str!("silu.toml")),
];

/// Whole kernel files, with nothing to fill in.
const COMPLETE_FILES: [&str; 9] = [
    include_str!("cast.toml"),
    include_str!("where.toml"),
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
    for (name, types, later_types, formulas) in FUNCTIONS {
        texts.push(render!(
            ["unary.toml"],
            name = name,
            types = types,
            later_types = later_types,
            formulas = formulas
        ));
    }
    texts.extend([render!(["scale.toml"]), render!(["fill.toml"])]);
    for (name, operator) in COMPARISONS {
        texts.push(render!(["comparison.toml"], name = name, operator = operator));
    }
    let texts = texts.iter().map(String::as_str).chain(COMPLETE_FILES);
    texts.map(|toml| kernel_file!("elementwise", toml, [], [])).collect()
}
