//! An operation that gains a type or an argument keeps the kernels that were written for it.

use std::path::Path;

use kernelyard::{Constraints, DType, KernelFile, Mode, Problem, Runtime, Standing, Value};

use crate::support::{assert_has, frozen, message, on};

const TENSORS: &str = "{ name = 'x', access = 'read', type = 'T', shape = ['n'] },
    { name = 'y', access = 'write', type = 'T', shape = ['n'] }";

const ADDED: &str =
    "{ name = 'bias', access = 'read', type = 'T', shape = ['n'], optional = true },
    { name = 'negate', type = 'bool', default = false },
    { name = 'gain', type = 'f32', default = 1.0 }";

fn shader(value: &str) -> String {
    format!(
        "@group(0) @binding(0) var<uniform> n: u32;
        @group(0) @binding(1) var<storage, read> x: array<{{{{ T }}}}>;
        @group(0) @binding(2) var<storage, read_write> y: array<{{{{ T }}}}>;
        @group(0) @binding(3) var<uniform> gain: f32;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {{
            if id.x < n {{ y[id.x] = {value}; }}
        }}"
    )
}

/// The operation with these keys, and a reference that is written for the latest of them.
fn twice(keys: &str, value: &str) -> KernelFile {
    let toml = format!(
        "[operation]\nname = 'twice'\n{keys}
        [[kernel]]\nname = 'plain'\nsource = 'plain'\nreference = true\nworkgroups = ['n']"
    );
    KernelFile::from_text("twice.toml", &toml).source("plain", shader(value))
}

fn first() -> KernelFile {
    twice(&format!("types = {{ T = ['f32'] }}\nargs = [{TENSORS}]"), "2 * x[id.x]")
}

fn grown(added: &str) -> KernelFile {
    let keys = format!(
        "types = {{ T = ['f32', 'i32'] }}\nargs = [{TENSORS}, {added}]
        [[operation.earlier]]\ntypes = {{ T = ['f32'] }}\nargs = [{TENSORS}]"
    );
    twice(&keys, "{{ T }}(gain) * 2 * x[id.x]")
}

/// A kernel from another file.
fn own(keys: &str, value: &str) -> KernelFile {
    let toml = format!(
        "operation = 'twice'\n[[kernel]]\nname = 'own'\nsource = 'own'\n{keys}
        workgroups = ['ceil_div(n, 64)']"
    );
    KernelFile::from_text("own.toml", &toml).source("own", shader(value))
}

fn problem(rt: &Runtime, more: Option<(&str, Value)>) -> Problem {
    let values = [("n", Value::from(5000))].into_iter().chain(more);
    Problem::new(&rt.operation("twice").unwrap(), values).unwrap()
}

fn start(path: &Path, mode: Mode, operation: KernelFile) -> Runtime {
    let rt = on("gpu").profile(path).mode(mode).build().unwrap();
    rt.register(operation).unwrap();
    rt.register(own("", "x[id.x] + x[id.x]")).unwrap();
    rt
}

#[test]
fn a_kernel_keeps_its_stored_times_when_its_operation_grows() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    let rt = start(&path, Mode::Learn, first());
    rt.tune(&problem(&rt, None), |_| true).unwrap();
    rt.shutdown().unwrap();

    let rt = start(&path, Mode::Frozen, grown(ADDED));
    let selection = rt.explain(&problem(&rt, None)).unwrap();
    let own = selection.candidates().find(|it| it.kernel == "own").unwrap();
    // The reference is another, so the proof is gone.
    assert!(own.samples > 0 && own.standing == Standing::Unproven, "{selection:?}");
}

#[test]
fn it_is_offered_none_of_the_new_cases() {
    let rt = frozen("gpu");
    rt.register(grown(ADDED)).unwrap();
    rt.register(own("", "x[id.x] + x[id.x]")).unwrap();
    let pin = Constraints::new().pin("own", &[]);
    let cases = [("T", DType::I32.into()), ("has_bias", true.into()), ("negate", true.into())];
    for case in cases {
        let name = case.0;
        assert_has(&message(rt.explain(&problem(&rt, Some(case)).constrained(&pin))), &[name]);
    }

    let (x, y) = (rt.tensor([2], &[1.0f32, -3.0]).unwrap(), rt.zeros::<f32>([2]).unwrap());
    let job = |gain: f32| rt.job("twice").arg("x", &x).arg("y", &y).arg("gain", gain);
    assert_has(&message(job(5.0).constrain(&pin).submit()), &["has_gain", "`revision`"]);
    job(1.0).constrain(&pin).submit().unwrap();
    assert_eq!(y.read::<f32>().unwrap(), [2.0, -6.0]);
    job(5.0).submit().unwrap();
    assert_eq!(y.read::<f32>().unwrap(), [10.0, -30.0]);
}

#[test]
fn a_kernel_sees_new_names_only_with_their_revision() {
    let (rt, value) = (frozen("gpu"), "{{ T }}(gain) * (x[id.x] + x[id.x])");
    rt.register(grown(ADDED)).unwrap();
    assert_has(&message(rt.register(own("", value))), &["gain"]);
    assert_has(&message(rt.register(own("revision = 3", value))), &["own.toml:", "latest is 2"]);
    rt.register(own("revision = 2", value)).unwrap();
}

#[test]
fn a_signature_that_would_break_older_jobs_is_no_revision() {
    let required = grown("{ name = 'gain', type = 'f32' }");
    assert_has(&message(frozen("gpu").register(required)), &["twice.toml:", "`gain`", "default"]);
}

#[test]
fn a_type_variable_that_is_split_off_follows_the_old_one_and_changes_no_identity() {
    let types = "T = ['f32', 'i32']";
    let split = |choices: &str| {
        let args = TENSORS.replacen("'T'", "'U'", 1);
        let earlier = format!("[[operation.earlier]]\ntypes = {{ {types} }}\nargs = [{TENSORS}]");
        let keys = format!("types = {{ {types}, U = [{choices}] }}\nargs = [{args}]\n{earlier}");
        let text = shader("{{ T }}(2 * x[id.x])").replacen("{{ T }}", "{{ U }}", 1);
        twice(&keys, "").source("plain", text)
    };
    let unsplit = twice(&format!("types = {{ {types} }}\nargs = [{TENSORS}]"), "2 * x[id.x]");
    let [before, after] = [unsplit, split("'f32', 'i32', 'u32'")].map(|file| {
        let rt = frozen("gpu");
        rt.register(file).unwrap();
        let kernel = rt.register(own("", "x[id.x] + x[id.x]")).unwrap().remove(0);
        let problem = problem(&rt, Some(("T", DType::I32.into())));
        let variant = kernel.template().instantiate(&problem, &rt.devices()[0], &[]).unwrap();
        (rt, (problem.to_string(), problem.family(), variant.identity()))
    });
    assert_eq!(before.1, after.1);

    let (rt, pin) = (after.0, Constraints::new().pin("own", &[]));
    let mixed = problem(&rt, Some(("U", DType::U32.into())));
    assert_has(&message(rt.explain(&mixed.constrained(&pin))), &["U=u32", "`revision`"]);
    assert_has(&message(frozen("gpu").register(split("'f32', 'u32'"))), &["twice.toml:", "`U`"]);
}
