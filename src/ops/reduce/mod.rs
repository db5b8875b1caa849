//! Reductions, each of a whole tensor and of its rows.

mod cpu;

use crate::kernel::KernelFile;

const FLOATS: &str = "'f32', 'f16'";
const WORDS: &str = "'f32', 'f16', 'i32', 'u32'";

/// The name of each reduction, the names of its inputs, their first types, and those that its
/// second revision added.
const REDUCTIONS: [(&str, &str, &str, &str); 8] = [
    ("sum", "x", WORDS, "'bf16', 'i64'"),
    ("mean", "x", FLOATS, "'bf16'"),
    ("max", "x", WORDS, "'bf16', 'i64', 'bool'"),
    ("argmax", "x", WORDS, "'bf16', 'i64'"),
    ("dot", "x y", FLOATS, "'bf16'"),
    ("correlation", "x y", FLOATS, "'bf16'"),
    ("mse", "x y", FLOATS, "'bf16'"),
    ("mae", "x y", FLOATS, "'bf16'"),
];

/// What a reduction runs over: a whole tensor, or each row.
struct Form {
    suffix: &'static str,
    input_shape: &'static str,
    result_shape: &'static str,
    rows: &'static str,
    length: &'static str,
}

const FORMS: [Form; 2] = [
    Form { suffix: "", input_shape: "'..n'", result_shape: "", rows: "1", length: "n" },
    Form {
        suffix: "_rows",
        input_shape: "'..rows', 'cols'",
        result_shape: "'..rows'",
        rows: "rows",
        length: "cols",
    },
];

/// Whether this is the name of one of them.
pub(super) fn has(operation: &str) -> bool {
    REDUCTIONS
        .iter()
        .any(|(kind, ..)| FORMS.iter().any(|it| operation.strip_suffix(it.suffix) == Some(kind)))
}

pub(super) fn files() -> impl Iterator<Item = KernelFile> {
    REDUCTIONS.into_iter().flat_map(|(kind, inputs, types, later_types)| {
        FORMS.map(|form| {
            let magnitude = typical_magnitude(kind, form.length);
            let toml = render!(
                ["kernels.toml"],
                kind = kind,
                suffix = form.suffix,
                inputs = inputs,
                types = types,
                later_types = later_types,
                input_shape = form.input_shape,
                result_type = if kind == "argmax" { "u32" } else { "T" },
                result_shape = form.result_shape,
                rows = form.rows,
                length = form.length,
                min_length = if matches!(kind, "sum" | "dot") { "0" } else { "1" },
                magnitude = magnitude.as_str(),
            );
            kernel_file!(
                [kind, form.suffix].concat(),
                &toml,
                [
                    "reduce.wgsl",
                    "states.wgsl",
                    "../combine.wgsl",
                    "../units.wgsl",
                    "../elements.wgsl"
                ],
                [reduce]
            )
        })
    })
}

/// A formula for the usual size of a result. One whose terms happen to cancel is far smaller, so
/// its error is judged against this size. It is 0 where terms cannot cancel.
fn typical_magnitude(kind: &str, length: &str) -> String {
    match kind {
        "sum" | "dot" => format!("pow({length}, 0.5)"),
        "mean" => format!("pow({length}, -0.5)"),
        "correlation" => "0.25".into(),
        _ => "0".into(),
    }
}
