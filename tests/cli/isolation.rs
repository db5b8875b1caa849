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

    let tuned =
        shell.json("tune saxpy n=100 --device opencl0 --kernels saxpy.toml --kernels crashes.toml");
    let tuned = tuned.to_string();
    assert!(
        tuned.contains("saxpy/crashes for saxpy n=") && tuned.contains("crashed a helper process"),
        "{tuned}"
    );
}
