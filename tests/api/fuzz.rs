//! No damaged file makes the library panic.

use kernelyard::{KernelFile, Problem, Profile, Runtime, RuntimeBuilder};

use crate::mutate::fuzz;
use crate::support::{frozen, saxpy, saxpy_shader};

/// Registers a file, works out its kernels at a few shapes, and removes them.
fn take(rt: &Runtime, file: KernelFile) -> bool {
    let check =
        |error: &kernelyard::Error| assert!(!error.to_string().contains("panicked"), "{error}");
    let Ok(mut kernels) = rt.register(file).inspect_err(check) else { return false };
    for operation in kernels.first().map(|kernel| kernel.operation()).into_iter() {
        for size in [0usize, 1, 1000, 1 << 31] {
            let sizes = operation.dimensions().iter().map(|name| (name.as_str(), size));
            let _ = Problem::new(operation, sizes)
                .and_then(|problem| rt.explain(&problem))
                .inspect_err(check);
        }
    }
    kernels.sort_by_key(|kernel| kernel.is_reference());
    kernels.iter().for_each(|kernel| _ = rt.remove(kernel.id()).unwrap());
    true
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

macro_rules! example {
    ($path:literal) => {
        include_bytes!(concat!("../../examples/", $path)).as_slice()
    };
}

#[test]
fn kernel_files() {
    let formula = b"[operation]\nname = 'mine'\nargs = [
        { name = 'x', access = 'read', type = 'f32', shape = ['..m', 'n'] },
        { name = 'y', access = 'read', type = 'i8', shape = ['n'] },
        { name = 'out', access = 'write', type = 'f16', shape = ['..m', 'n'] }]
        [elementwise]\ng = 'f32(y % 3)'\nout = 'select(x, tanh(g) * 2.0, x < g)'";
    let samples =
        [example!("prefix_sum/kernels.toml"), example!("compaction/kernels.toml"), formula];
    let rt = Runtime::builder().without_profile().build().unwrap();
    fuzz(&samples, |toml| {
        let file = KernelFile::from_text("k.toml", &text(toml))
            .source("keep.wgsl", example!("compaction/keep.wgsl"));
        let file = file.source("doubling.wgsl", example!("prefix_sum/doubling.wgsl"));
        take(&rt, file.source("levels.wgsl", example!("prefix_sum/levels.wgsl")))
    });
}

#[test]
fn shaders_and_their_templates() {
    let samples = [
        "y[i] += p.a * x[i]; // {{ 1 }}\n",
        "{% for k in range(STEP) %}if i % 4u == {{ k }}u { y[i] += x[i]; } else if i > 3u { return; }{% endfor %}",
        "{% macro at(k) %}x[{{ k }}]{% endmacro %}{% if STEP > 1 %}y[i] = {{ at(2) }};{% else %}{% include 'b' %}{% endif %} /* (( */",
    ]
    .map(saxpy_shader);
    let kernel = "[[kernel]]\nname = 'k'\nsource = 'k.wgsl'\nreference = true\ntune.STEP = [1, 2]\nworkgroups = ['n']";
    let rt = frozen("gpu");
    fuzz(&samples.each_ref().map(|sample| sample.as_bytes()), |shader| {
        take(&rt, saxpy(kernel).source("k.wgsl", shader).source("b", "y[i] = 0.0;"))
    });
}

#[test]
fn expressions() {
    let samples = [
        "2 + 3 * n - 20 // 3 % 4 > -7",
        "ceil_div(n, 64) + ceil_log(n, 2) <= pow(2, 10) or not n",
        "1 if 32 <= n < 1_000 else min(n, 9) * max(0.5, 1e-3) != size_of(f16) and 'a' == \"a\"",
    ];
    let rt = frozen("cpu");
    fuzz(&samples.map(str::as_bytes), |expression| {
        let when = serde_json::Value::from(text(expression));
        let kernel =
            format!("[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true\nwhen = [{when}]");
        take(&rt, saxpy(&kernel).function("f", "1", |_| Ok(())))
    });
}

#[test]
fn configs_and_profiles() {
    let lines =
        include_str!("../../config/default.toml").lines().map(|line| line.trim_start_matches("# "));
    let is_setting =
        |line: &&str| line.starts_with('[') || (line.contains(" = ") && *line != "pins = []");
    let config = Vec::from_iter(lines.filter(is_setting)).join("\n");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    fuzz(&[config.as_bytes(), include_bytes!("../profile-format-1.json")], |contents| {
        std::fs::write(&path, contents).unwrap();
        let use_up = |mut profile: Profile| {
            profile.merge(profile.clone());
            profile.retain(|entry| entry.time.is_some());
        };
        RuntimeBuilder::from_config(&path).is_ok() || Profile::open(&path).map(use_up).is_ok()
    });
}
