//! The command starts its own helper process.

use crate::shell::Shell;

#[test]
fn a_variant_that_crashes_is_named_and_the_command_survives() {
    let shell = Shell::new();
    shell.write_saxpy();
    shell.write("crashes.toml", include_str!("../saxpy/crashes.toml"));
    shell.write("crashes.cl", include_str!("../saxpy/crashes.cl"));
    let devices = shell.run("devices --device opencl0").stdout;
    assert!(devices.contains("software GPU"), "opencl0 must be PoCL: {devices}");

    let problem = "saxpy n=100 --device opencl0 --kernels saxpy.toml --kernels crashes.toml";
    shell.json(&format!("tune {problem}"));
    let explained = shell.run(&format!("explain {problem}")).stdout;
    assert!(explained.contains("crashes on opencl0 is rejected"), "{explained}");
    assert!(explained.contains("it crashed a helper process"), "{explained}");
}
