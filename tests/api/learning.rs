//! Learning on real devices: fast kernels come to serve, and wrong ones never do.

use kernelyard::{CpuCall, KernelFile, KernelSelection, Problem, Result, Runtime, Standing};

use crate::support::{gpus, on, saxpy, saxpy_shader, signed, until};

pub const N: usize = 4099;

/// Right, and slow on purpose, so that every other kernel is a tempting winner.
pub const SLOW: &str = "var bits = 0u;
    for (var j = 0u; j < 1024u; j++) { bits |= bitcast<u32>(x[(i + j * p.n) % p.n]); }
    y[i] += p.a * bitcast<f32>(bits);";
pub const FAST: &str = "y[i] += p.a * x[i];";

/// `saxpy` with a slow reference, and these shaders: a name, a body and a launch size.
pub fn shaders(reference: &str, others: &[(&str, &str, &str)]) -> KernelFile {
    let all = [&[("slow", reference, "ceil_div(n, 64)")], others].concat();
    let table = |&(name, _, groups): &(&str, &str, &str)| {
        format!(
            "[[kernel]]\nname = '{name}'\nsource = '{name}'\nworkgroups = ['{groups}']\nreference = {}\n",
            name == "slow"
        )
    };
    let file = saxpy(&String::from_iter(all.iter().map(table)));
    all.iter().fold(file, |file, (name, body, _)| file.source(name, saxpy_shader(body)))
}

pub fn slow_and_fast() -> KernelFile {
    shaders(SLOW, &[("fast", FAST, "ceil_div(n, 64)")])
}

pub fn explain(rt: &Runtime) -> KernelSelection {
    rt.explain(&Problem::new(&rt.operation("saxpy").unwrap(), [("n", N)]).unwrap()).unwrap()
}

/// Serves one job, checks its result, and names its kernel.
pub fn serve(rt: &Runtime, x: &[f32]) -> String {
    serve_scaled(rt, x, 2.0)
}

fn serve_scaled(rt: &Runtime, x: &[f32], a: f32) -> String {
    let y = signed(N, 9);
    let (tx, ty) = (rt.tensor([N], x).unwrap(), rt.tensor([N], &y).unwrap());
    let report =
        rt.job("saxpy").arg("x", &tx).arg("y", &ty).arg("a", a).submit().unwrap().wait().unwrap();
    let expected = Vec::from_iter(x.iter().zip(y).map(|(x, y)| y + a * x));
    assert!(ty.read::<f32>().unwrap() == expected, "a wrong result from {}", report.selection());
    report.selection().chosen.kernel.clone()
}

pub fn standing(rt: &Runtime, kernel: &str) -> Option<Standing> {
    explain(rt)
        .candidates()
        .find(|candidate| candidate.kernel == kernel)
        .map(|c| c.standing.clone())
}

fn rejection(rt: &Runtime, kernel: &str, x: &[f32], a: f32) -> String {
    until("the kernel is rejected", || {
        assert_ne!(serve_scaled(rt, x, a), kernel);
        matches!(standing(rt, kernel), Some(Standing::Rejected(_)))
    });
    standing(rt, kernel).unwrap().to_string()
}

pub fn eager(device: &str, file: KernelFile) -> Runtime {
    let rt = on(device).budget(1.0).build().unwrap();
    rt.register(file).unwrap();
    rt
}

#[test]
fn a_faster_shader_comes_to_serve_by_either_clock() {
    for gpu in gpus() {
        for timestamps in [true, false] {
            let rt = on(gpu).timestamps(timestamps).budget(0.5).build().unwrap();
            assert_eq!(rt.devices()[0].timestamps, timestamps);
            rt.register(slow_and_fast()).unwrap();
            let x = signed(N, 1);
            assert_eq!(serve(&rt, &x), "slow");
            until("`fast` serves", || serve(&rt, &x) == "fast");
            assert_eq!(standing(&rt, "fast"), Some(Standing::Proven));
        }
    }
}

#[test]
fn the_choice_changes_within_a_queue_and_trials_never_touch_what_jobs_update() {
    let rt = eager("gpu", slow_and_fast());
    let x = rt.tensor([N], &Vec::from_iter((0..N).map(|i| (i % 5) as f32 - 2.0))).unwrap();
    let y = rt.zeros::<f32>([N]).unwrap();
    let (job, mut count) = (rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 1), 0);
    until("`fast` serves", || {
        count += 1000;
        let last = Vec::from_iter((0..1000).map(|_| job.submit().unwrap())).pop().unwrap();
        last.wait().unwrap().selection().chosen.kernel == "fast"
    });
    assert!(
        y.read::<f32>().unwrap()
            == Vec::from_iter((0..N).map(|i| ((i % 5) as f32 - 2.0) * count as f32))
    );
}

#[test]
fn a_shader_that_drops_the_tail_is_rejected() {
    let rt = eager("gpu", shaders(SLOW, &[("short", FAST, "n // 64")]));
    assert!(
        rejection(&rt, "short", &signed(N, 1), 2.0)
            .contains("on seeded data for saxpy n=67, `y`[64] is ")
    );
}

#[test]
fn a_shader_that_is_wrong_only_at_the_real_size_is_rejected_though_every_job_adds_zeros() {
    let rt = eager("gpu", shaders(SLOW, &[("capped", FAST, "min(ceil_div(n, 64), 32)")]));
    assert!(rejection(&rt, "capped", &[0.0; N], 2.0).contains("`y`[2048] is "));
}

#[test]
fn a_shader_that_misuses_a_scalar_is_rejected_though_that_scalar_is_always_zero() {
    let rt = eager("gpu", shaders(SLOW, &[("minus", "y[i] -= p.a * x[i];", "ceil_div(n, 64)")]));
    assert!(rejection(&rt, "minus", &signed(N, 1), 0.0).contains("on seeded data"));
}

#[test]
fn a_shader_that_is_wrong_only_on_large_values_is_rejected_by_a_real_job() {
    let clamps = "y[i] += p.a * clamp(x[i], -1.0, 1.0);";
    let rt = eager("gpu", shaders(SLOW, &[("clamps", clamps, "ceil_div(n, 64)")]));
    assert!(rejection(&rt, "clamps", &[8.0; N], 2.0).contains("on a job's data"));
}

#[test]
fn a_shader_that_loses_the_sign_is_rejected_though_every_job_is_positive() {
    let rt =
        eager("gpu", shaders(SLOW, &[("unsigned", "y[i] += p.a * abs(x[i]);", "ceil_div(n, 64)")]));
    assert!(rejection(&rt, "unsigned", &[0.5; N], 2.0).contains("on seeded data"));
}

#[test]
fn a_variant_that_does_not_compile_is_set_aside_and_the_rest_go_on() {
    let rt = eager("gpu", shaders(SLOW, &[]));
    let toml = "operation = 'saxpy'\n[[kernel]]\nname = 'wide'\nsource = 's'\ntune = { BLOCK = [4096, 32] }\nworkgroups = ['ceil_div(n, BLOCK)']";
    let source = saxpy_shader(FAST).replace(
        "@compute @workgroup_size(64)",
        "override BLOCK: u32;\n@compute @workgroup_size(BLOCK)",
    );
    let x = signed(N, 1);
    // A kernel that is registered late joins the shapes that are already being served.
    serve(&rt, &x);
    rt.register(KernelFile::from_text("wide.toml", toml).source("s", &source)).unwrap();
    until("`wide` serves", || serve(&rt, &x) == "wide");
    let rejected = explain(&rt).alternatives.pop().unwrap();
    assert_eq!(rejected.to_string(), "wide BLOCK=4096");
    assert!(rejected.standing.to_string().contains("does not compile"), "{}", rejected.standing);
}

#[test]
fn an_output_left_half_written_is_rejected_though_the_last_result_is_still_there() {
    let toml = r#"
        [operation]
        name = "copy"
        args = [
          { name = "x", access = "read", type = "f32", shape = ["n"] },
          { name = "y", access = "write", type = "f32", shape = ["n"] },
          { name = "a", type = "f32", default = 1 },
        ]
        [[kernel]]
        name = "slow"
        source = "slow"
        reference = true
        workgroups = ["ceil_div(n, 64)"]
        [[kernel]]
        name = "half"
        source = "fast"
        workgroups = ["ceil_div(n, 128)"]"#;
    let shader = |body: &str| saxpy_shader(&body.replace("+=", "="));
    let file = KernelFile::from_text("copy.toml", toml);
    let rt = eager("gpu", file.source("slow", shader(SLOW)).source("fast", shader(FAST)));
    let (x, y) = (rt.tensor([N], &signed(N, 1)).unwrap(), rt.zeros::<f32>([N]).unwrap());
    until("`half` is rejected", || {
        let report = rt.job("copy").arg("x", &x).arg("y", &y).submit().unwrap().wait().unwrap();
        assert_eq!(report.selection().chosen.kernel, "slow");
        report.selection().candidates().any(|c| c.standing.to_string().contains("] is unwritten"))
    });
}

pub fn cpu_saxpy(call: &mut CpuCall<'_>) -> Result<()> {
    let (x, a) = (call.input::<f32>("x")?, call.float("a")? as f32);
    call.output::<f32>("y")?.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
    Ok(())
}

#[test]
fn a_cpu_kernel_that_panics_in_a_trial_is_rejected_and_no_job_fails() {
    let kernels = "[[kernel]]\nname = 'ok'\nfunction = 'ok'\nreference = true\n[[kernel]]\nname = 'bad'\nfunction = 'bad'";
    let rt = eager(
        "cpu",
        saxpy(kernels)
            .function("ok", "1", cpu_saxpy)
            .function("bad", "1", |_| panic!("on purpose")),
    );
    assert_eq!(
        rejection(&rt, "bad", &signed(N, 1), 2.0),
        "rejected: saxpy/bad: panicked: on purpose"
    );
}

#[test]
fn a_target_with_no_reference_is_proven_against_anothers() {
    let rt = on("cpu").devices(["cpu", "gpu"]).budget(1.0).build().unwrap();
    rt.register(shaders(SLOW, &[])).unwrap();
    let toml = "operation = 'saxpy'\n[[kernel]]\nname = 'host'\nfunction = 'f'";
    rt.register(KernelFile::from_text("host.toml", toml).function("f", "1", cpu_saxpy)).unwrap();
    let x = signed(N, 1);
    assert_eq!(serve(&rt, &x), "slow");
    until("`host` serves", || serve(&rt, &x) == "host");
}
