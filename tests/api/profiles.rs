//! What is learned outlives the process.

use std::path::Path;

use kernelyard::{KernelFile, Mode, Runtime};

use crate::learning::{FAST, N, SLOW, serve, shaders, slow_and_fast};
use crate::support::{on, signed, until};

fn start(path: &Path, mode: Mode, file: KernelFile) -> Runtime {
    let rt = on("gpu").profile(path).mode(mode).budget(1.0).build().unwrap();
    rt.register(file).unwrap();
    rt
}

fn learn(rt: &Runtime, kernel: &str) {
    until("the fast kernel serves", || serve(rt, &signed(N, 1)) == kernel);
}

fn first_kernel(path: &Path, file: KernelFile) -> String {
    serve(&start(path, Mode::Frozen, file), &signed(N, 2))
}

#[test]
fn the_first_job_after_a_restart_gets_the_learned_choice_unless_code_has_changed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/profile.json");
    learn(&start(&path, Mode::Learn, slow_and_fast()), "fast");

    let groups = "ceil_div(n, 64)";
    assert_eq!(first_kernel(&path, shaders(SLOW, &[("fast", "y[i] += x[i];", groups)])), "slow");
    assert_eq!(first_kernel(&path, shaders(SLOW, &[("fast", FAST, "n // 64")])), "slow");
    assert_eq!(first_kernel(&path, shaders(FAST, &[("fast", FAST, groups)])), "slow");
    assert_eq!(first_kernel(&path, shaders(SLOW, &[])), "slow");
    assert_eq!(
        first_kernel(&path, shaders(SLOW, &[("new", FAST, groups), ("fast", FAST, groups)])),
        "fast"
    );
    assert_eq!(first_kernel(&path, slow_and_fast()), "fast");
}

#[test]
fn two_runtimes_that_share_a_file_keep_what_both_learned() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    let files = [("one", "ceil_div(n, 64)"), ("two", "n // 64 + 1")];
    let runtimes = files
        .map(|(name, groups)| start(&path, Mode::Learn, shaders(SLOW, &[(name, FAST, groups)])));
    runtimes.iter().zip(files).for_each(|(rt, (name, _))| learn(rt, name));
    drop(runtimes);
    for (name, groups) in files {
        assert_eq!(first_kernel(&path, shaders(SLOW, &[(name, FAST, groups)])), name);
    }
}

#[test]
fn a_damaged_or_newer_file_is_left_alone_and_serving_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    for text in [r#"{"format":1,"devi"#, r#"{"format":2,"devices":{}}"#] {
        std::fs::write(&path, text).unwrap();
        learn(&start(&path, Mode::Learn, slow_and_fast()), "fast");
        assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
    }
}
