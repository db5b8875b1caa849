//! Kernel files that are too large, too deep or endless.

use kernelyard::{KernelFile, Standing};

use crate::learning::{FAST, SLOW, explain, serve, shaders};
use crate::support::{
    assert_has, frozen, message, on, saxpy, saxpy_shader, signed, three_values, until,
};

#[test]
fn each_limit_is_named_when_it_is_passed() {
    let file = |workgroups: &str, body: &str| {
        let kernel = format!(
            "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = ['{workgroups}']"
        );
        saxpy(&kernel).source("k.wgsl", saxpy_shader(body))
    };
    let nested = |open: &str, close: &str, depth: usize| {
        format!("{}1{}", open.repeat(depth), close.repeat(depth))
    };
    let doubling = |first: &str, next: &str| {
        format!(
            "{{% set v = namespace(x={first}) %}}\
             {{% for a in range(64) %}}{{% set v.x = {next} %}}{{% endfor %}}"
        )
    };
    let cases = [
        (saxpy(&"#".repeat(5 << 20)), "over 4 MiB"),
        (file("1", &" ".repeat(5 << 20)), "over 4 MiB"),
        (file(&nested("(", ")", 40), FAST), "32"),
        (file(&"-".repeat(900), FAST), "32"),
        (file(&"1+".repeat(100_000), FAST), "1024"),
        (
            file(
                "1",
                "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            ),
            "steps",
        ),
        (
            file("1", &format!("{{% for a in range(9999) %}}{}{{% endfor %}}", " ".repeat(999))),
            "4 MiB",
        ),
        (file("1", &doubling("'ab'", "v.x ~ v.x")), "steps"),
        (file("1", &doubling("[1]", "(v.x + v.x) | list")), "steps"),
        (file("1", "{% include 'k.wgsl' %}"), "k.wgsl:8"),
        (file("1", &"y[i] += 1;".repeat(100_000)), "10000 statements"),
        (file("1", &format!("{{{{ {}1 }}}}", "1+".repeat(200_000))), "k.wgsl:8: a tag is over"),
        (
            file("1", &format!("{{% if n %}}{}{{% endif %}}", "{% elif n %}".repeat(10_000))),
            "1024 `elif`",
        ),
        (
            file("1", &format!("if i == 0 {{}}{}", " else if i == 1 {}".repeat(20_000))),
            "1024 `else if`",
        ),
        (file("1", &format!("y[i] = {}1;", "- ".repeat(1_000_000))), "8192 operators"),
        (file("1", "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), "k.wgsl:8"),
        (file("1", &format!("y[i] = {};", nested("(", ")", 100_000))), "k.wgsl:8"),
        (file("1", &format!("y[i] = {}1;", "x[i] + ".repeat(100_000))), "k.wgsl:8"),
        (file("1", &nested("{", "}", 100_000)), "k.wgsl"),
        (
            KernelFile::from_text("deep.toml", &format!("a = {}", nested("[", "]", 100_000))),
            "deep.toml:1",
        ),
    ];
    let rt = frozen("gpu");
    for (file, expected) in cases {
        let error = message(rt.register(file));
        assert_has(&error, &[expected]);
        assert!(error.len() < 2000, "{} bytes about {expected}", error.len());
    }
}

/// A GLSL saxpy whose `body` is on line 7, if `macros` is one line.
fn glsl(macros: &str, body: &str) -> KernelFile {
    let kernel = "[[kernel]]\nname = 'k'\nsource = 'k.comp'\nreference = true\nworkgroups = ['n']";
    let shader = format!(
        "#version 450
{macros}
layout(local_size_x = 1) in;
layout(binding = 0) uniform P {{ float a; uint n; }} p;
layout(binding = 1) readonly buffer X {{ float x[]; }};
layout(binding = 2) buffer Y {{ float y[]; }};
void main() {{ uint i = gl_GlobalInvocationID.x; {body} }}
"
    );
    saxpy(kernel).source("k.comp", shader)
}

#[test]
fn glsl_whose_macros_never_end_is_refused() {
    let chain = |first: &str, levels: usize| {
        let rest = (1..=levels).map(|level| format!("\n#define M{level} M{0} M{0}", level - 1));
        format!("#define M0 {first}{}", String::from_iter(rest))
    };
    let rt = frozen("gpu");
    assert_has(&message(rt.register(glsl(&chain("", 60), "M60"))), &["k.comp", "takes over 10s"]);
    rt.register(glsl(&chain("y[i] += p.a * x[i] / 8.0;", 3), "M3")).unwrap();
    assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]);
}

#[test]
fn comments_count_towards_no_limit_of_the_code() {
    let (rule, brackets) = ("-".repeat(9000), "(".repeat(200));
    let body = format!("// {rule}\n/* /* inner */ {brackets} */ y[i] += p.a * x[i];");
    let kernel = "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\nworkgroups = ['1']";
    let rt = frozen("gpu");
    rt.register(saxpy(kernel).source("k.wgsl", saxpy_shader(&body))).unwrap();
    assert_eq!(three_values(&rt).unwrap(), [12.0, 24.0, 36.0]);
}

#[test]
fn a_space_of_a_billion_points_is_registered_and_searched() {
    let rt = on("gpu").budget(1.0).build().unwrap();
    rt.register(shaders(SLOW, &[])).unwrap();
    let axes = String::from_iter(
        (0..9).map(|axis| format!("tune.P{axis} = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]\n")),
    );
    let toml = format!(
        "operation = 'saxpy'\n[[kernel]]\nname = 'vast'\nsource = 's'\nworkgroups = ['ceil_div(n, 64)']\nwhen = ['P0 + P8 == 11']\n{axes}"
    );
    let kernels = rt
        .register(KernelFile::from_text("vast.toml", &toml).source("s", saxpy_shader(FAST)))
        .unwrap();
    assert_eq!(kernels[0].template().variants(), 1_000_000_000);
    let x = signed(crate::learning::N, 1);
    until("a variant serves", || serve(&rt, &x) == "vast");
    assert_eq!(explain(&rt).chosen.standing, Standing::Proven);
}
