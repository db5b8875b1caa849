//! It has a process to itself, since a library that has been loaded stays so.

#![cfg(target_os = "linux")]

use std::path::Path;

use kernelyard_native::cuda::Nvrtc;

const NAME: &str = "libnvrtc.so.13";

#[test]
fn a_copy_of_nvrtc_that_lacks_its_built_ins_is_passed_over() {
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/python");
    let environments = [own.into()].into_iter().chain(std::env::var_os("VIRTUAL_ENV"));
    let pythons =
        environments.flat_map(|it| std::fs::read_dir(Path::new(&it).join("lib"))).flatten();
    let mut folders = pythons.map(|it| it.unwrap().path().join("site-packages/nvidia/cu13/lib"));
    let whole = folders.find(|it| it.join(NAME).exists()).expect("scripts/test installs it");
    let broken = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(whole.join(NAME), broken.path().join(NAME)).unwrap();

    let nvrtc = Nvrtc::find(90, 13, &[broken.path().into(), whole]).unwrap();
    assert!(!nvrtc.compile("__global__ void set(int* x) { *x = 1; }", &[]).unwrap().is_empty());
}
