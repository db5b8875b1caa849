//! Operations that are a formula for each element.

use crate::kernel::KernelFile;

const FLOATS: &str = "'f32', 'f16'";
const WORDS: &str = "'f32', 'f16', 'i32', 'u32'";
const ALL: &str = "'f32', 'f16', 'i32', 'u32', 'i8', 'u8'";

const ARITHMETIC: [(&str, &str); 4] = [("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/")];

/// Each with the types of `x`, and its formulas. None overflows on its way, since a device need not
/// keep infinities.
const FUNCTIONS: [(&str, &str, &str); 5] = [
    ("copy", ALL, "out = 'x'"),
    ("relu", "'f32', 'f16', 'i32', 'i8'", "out = 'select(x, 0, x < 0)'"),
    ("sigmoid", FLOATS, include_str!("sigmoid.toml")),
    ("tanh", FLOATS, include_str!("tanh.toml")),
    ("gelu", FLOATS, include_str!("gelu.toml")),
];

const OPTIMISERS: [&str; 7] = [
    include_str!("sgd.toml"),
    include_str!("adam.toml"),
    include_str!("adamw.toml"),
    include_str!("rmsprop.toml"),
    include_str!("adagrad.toml"),
    include_str!("clip_by_value.toml"),
    include_str!("clip_by_norm.toml"),
];

pub(super) fn files() -> Vec<KernelFile> {
    let (all, rows) = ("'..n'", "'..rows', 'cols'");
    let input = |name: &str, shape: &str| {
        format!("{{ name = '{name}', access = 'read', type = 'T', shape = [{shape}] }}, ")
    };
    let scalar = |name: &str| format!("{{ name = '{name}', type = 'T' }}, ");
    let operation = |name: &str, types: &str, inputs: String, shape: &str, formulas: &str| {
        let out = format!("{{ name = 'out', access = 'write', type = 'T', shape = [{shape}] }}");
        format!(
            "[operation]\nname = '{name}'\ntypes.T = [{types}]\nargs = [{inputs}{out}]\n[elementwise]\n{formulas}\n"
        )
    };

    let mut texts = Vec::new();
    for (name, sign) in ARITHMETIC {
        let formula = format!("out = 'a {sign} b'");
        texts.extend([
            operation(name, WORDS, input("a", all) + &input("b", all), all, &formula),
            operation(
                &format!("{name}_row"),
                WORDS,
                input("a", rows) + &input("b", "'cols'"),
                rows,
                &formula,
            ),
            operation(
                &format!("{name}_scalar"),
                WORDS,
                input("a", all) + &scalar("b"),
                all,
                &formula,
            ),
        ]);
    }
    texts.extend(
        FUNCTIONS
            .map(|(name, types, formulas)| operation(name, types, input("x", all), all, formulas)),
    );
    texts.extend([
        operation(
            "scale",
            FLOATS,
            input("x", all) + "{ name = 'factor', type = 'f32' }, ",
            all,
            "out = 'factor * x'",
        ),
        operation("fill", ALL, scalar("value"), all, "out = 'value'"),
        include_str!("cast.toml").into(),
    ]);
    let texts = texts.iter().map(String::as_str).chain(OPTIMISERS);
    texts.map(|toml| kernel_file!("elementwise", toml, [], [])).collect()
}
