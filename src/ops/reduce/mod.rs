//! Reductions, each of a whole tensor and of its rows.

mod cpu;

use crate::kernel::KernelFile;

const FLOATS: &str = "'f32', 'f16'";
const WORDS: &str = "'f32', 'f16', 'i32', 'u32'";

/// Each with its inputs, their types, and how large its result would be if nothing cancelled.
const REDUCTIONS: [(&str, &[&str], &str, &str); 8] = [
    ("sum", &["x"], WORDS, "pow($length, 0.5)"),
    ("mean", &["x"], FLOATS, "pow($length, -0.5)"),
    ("max", &["x"], WORDS, "0"),
    ("argmax", &["x"], WORDS, "0"),
    ("dot", &["x", "y"], FLOATS, "pow($length, 0.5)"),
    ("correlation", &["x", "y"], FLOATS, "0.25"),
    ("mse", &["x", "y"], FLOATS, "0"),
    ("mae", &["x", "y"], FLOATS, "0"),
];

/// Each with the end of its name, the shapes of an input and of the result, the rows and their length.
const FORMS: [[&str; 5]; 2] =
    [["", "'..n'", "", "1", "n"], ["_rows", "'..rows', 'cols'", "'..rows'", "rows", "cols"]];

pub(super) fn files() -> impl Iterator<Item = KernelFile> {
    REDUCTIONS.into_iter().flat_map(|(kind, inputs, types, scale)| {
        FORMS.map(|[ending, shape, result, rows, length]| {
            let input = |name| {
                format!("{{ name = '{name}', access = 'read', type = 'T', shape = [{shape}] }},")
            };
            let toml = include_str!("kernels.toml")
                .replace("$inputs", &String::from_iter(inputs.iter().map(input)))
                .replace("$types", types)
                .replace("$result_type", if kind == "argmax" { "u32" } else { "T" })
                .replace("$result_shape", result)
                .replace("$scale", scale)
                .replace("$least", if matches!(kind, "sum" | "dot") { "0" } else { "1" })
                .replace("$kind", kind)
                .replace("$ending", ending)
                .replace("$rows", rows)
                .replace("$length", length);
            kernel_file!(
                kind,
                &toml,
                ["reduce.wgsl", "states.wgsl", "../combine.wgsl", "../units.wgsl"],
                [reduce]
            )
        })
    })
}
