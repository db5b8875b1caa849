//! What becomes of the first release's proofs, and what a kernel's author is told.

use serde_json::{Value, json};

use crate::npy;
use crate::shell::Shell;

const KERNELS: &str = include_str!("../first-release/kernels.toml");

fn with_kernels(toml: &str) -> Shell {
    let shell = Shell::new();
    shell.write("kernels.toml", toml);
    shell.write("squares.wgsl", include_str!("../first-release/squares.wgsl"));
    shell
}

/// With the first release's profile as old.json, filed under the GPU that is here.
fn with_old_profile() -> (Shell, String) {
    let shell = with_kernels(KERNELS);
    shell.json("tune add n=8 --device gpu0 --profile own.json --for 100ms");
    let own = std::fs::read(shell.0.path().join("own.json")).unwrap();
    let key = |profile: &[u8]| {
        let profile = serde_json::from_slice::<Value>(profile).unwrap();
        json!(profile["devices"].as_object().unwrap().keys().next()).to_string()
    };
    let old = include_str!("../first-release/profile.json");
    let old = old.replace(&key(old.as_bytes()), &key(&own));
    shell.write("old.json", &old);
    shell.write("shipped.toml", "[profile]\npath = 'old.json'\nread_only = true");
    (shell, old)
}

const SHIPPED: &str = "--config shipped.toml --frozen --device gpu0 --kernels kernels.toml";

#[test]
fn a_built_in_kernels_old_proof_stands() {
    let (shell, _) = with_old_profile();
    let ran = shell.run(&format!("explain matmul_i8 m=40 n=24 k=512 {SHIPPED} --json"));
    let chosen = &serde_json::from_str::<Value>(&ran.stdout).unwrap()["chosen"];
    assert!(chosen["parameters"]["BM"] == 32 && chosen["samples"] == 63, "{chosen}");
    assert!(!ran.stderr.contains("earlier release"), "{}", ran.stderr);
}

#[test]
fn a_revised_built_in_kernels_old_proof_does_not_count_and_needs_no_warning() {
    let (shell, _) = with_old_profile();
    let ran = shell.run(&format!("explain softmax rows=512 cols=24 {SHIPPED} --json"));
    let chosen = &serde_json::from_str::<Value>(&ran.stdout).unwrap()["chosen"];
    assert!(chosen["kernel"] == "plain", "{chosen}");
    assert!(!ran.stderr.contains("earlier release"), "{}", ran.stderr);
}

#[test]
fn a_users_old_winner_serves_again_once_it_has_passed_todays_rounds_even_when_frozen() {
    let (shell, old) = with_old_profile();
    let explain = format!("explain squares rows=512 cols=64 {SHIPPED}");
    let before = shell.json(&explain);
    assert_eq!(before["chosen"]["kernel"], "plain");
    assert!(
        before["alternatives"][0]["kernel"] == "right" && before["alternatives"][0]["samples"] != 0
    );

    shell.write("x.npy", npy("<f4", false, "(512, 64)", &[0.5; 512 * 64]));
    let ran = shell.run(&format!("call squares x=x.npy --repeat 3000 {SHIPPED} --json"));
    let served = &serde_json::from_str::<Value>(&ran.stdout).unwrap()["served"];
    assert!(served["plain"].is_u64() && served["right"].is_u64(), "{served}");
    assert_eq!(ran.stderr.matches("Tune the profile again").count(), 1, "{}", ran.stderr);
    assert_eq!(std::fs::read_to_string(shell.0.path().join("old.json")).unwrap(), old);
}

#[test]
fn a_process_too_short_to_prove_an_old_winner_leaves_it_the_winner() {
    let (shell, _) = with_old_profile();
    let winners = || {
        let profile = std::fs::read(shell.0.path().join("old.json")).unwrap();
        let profile = serde_json::from_slice::<Value>(&profile).unwrap();
        let members = |it: &Value| Vec::from_iter(it.as_object().unwrap().values().cloned());
        let families =
            members(&profile["devices"]).into_iter().flat_map(|it| members(&it["families"]));
        let shapes = families.flat_map(|it| members(&it["shapes"]));
        let all = shapes.flat_map(|it| it["candidates"].as_array().unwrap().clone());
        let serving = all.filter(|it| it["serving"] == true);
        Vec::from_iter(serving.map(|it| [it["kernel"].clone(), it["trusted"].clone()]))
    };
    let before = winners();
    assert!(before.contains(&[json!("right"), json!(true)]));
    shell.write("x.npy", npy("<f4", false, "(512, 64)", &[0.5; 512 * 64]));
    shell.json("call squares x=x.npy --profile old.json --device gpu0 --kernels kernels.toml");
    assert_eq!(winners(), before);
}

#[test]
fn one_that_fails_them_never_serves() {
    let (shell, _) = with_old_profile();
    shell.write("x.npy", npy("<f4", false, "(256, 64)", &[20.0; 256 * 64]));
    let ran = shell
        .run(&format!("call squares x=x.npy --repeat 1000 --out out=out.npy {SHIPPED} --json"));
    assert_eq!(
        serde_json::from_str::<Value>(&ran.stdout).unwrap()["served"],
        json!({ "plain": 1000 })
    );
    assert_eq!(shell.read_npy("out.npy").1, [25_600.0; 256]);
    assert!(ran.stderr.contains("squares/clamps was the profile's choice"), "{}", ran.stderr);
}

#[test]
fn a_kernel_that_lacks_only_any_shape_is_named_once_and_serves_with_it() {
    let (shell, flags) = (with_kernels(KERNELS), "--device gpu0 --kernels kernels.toml");
    shell.json(&format!("tune squares rows=512 cols=64 {flags}"));
    let explain = format!("explain squares rows=500 cols=70 {flags} --frozen");
    let ran = shell.run(&format!("{explain} --for 200ms"));
    assert!(ran.stdout.contains("with `any_shape = true` it would serve"), "{}", ran.stdout);
    assert_eq!(ran.stderr.matches("squares/right looks faster").count(), 1, "{}", ran.stderr);

    shell.write("kernels.toml", format!("{KERNELS}any_shape = true"));
    assert_eq!(shell.json(&explain)["chosen"]["kernel"], "right");
}

#[test]
fn a_job_outside_its_range_gets_one_warning() {
    let shell = with_kernels(&KERNELS.replace("\"cols\"] }", "\"cols\"], range = [-1, 1] }"));
    let flags = "--device gpu0 --kernels kernels.toml";
    shell.json(&format!("tune squares rows=512 cols=64 {flags}"));
    shell.write("x.npy", npy("<f4", false, "(512, 64)", &[3.0; 512 * 64]));
    let ran = shell.run(&format!("call squares x=x.npy --repeat 6000 {flags}"));
    let warning = "`x` holds 3.0, outside its range of -1.0 to 1.0";
    assert_eq!(ran.stderr.matches(warning).count(), 1, "{}", ran.stderr);
}
