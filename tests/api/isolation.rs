//! Variants in CUDA or OpenCL that would hurt the host, if they ran in it.

use kernelyard::{Constraints, DeviceKind, Runtime, Standing};

use crate::c_sources::variant;
use crate::learning::{FAST, N, SLOW, eager, serve, shaders, standing};
use crate::support::{assert_has, message, native_devices, on, signed, three_values, until};

const RIGHT: &str = "y[i] += a * x[i];";
const CRASH: &str = "*(volatile GLOBAL int*)8 = 1;";

/// These variants must not run on a card.
fn assert_is_on_the_cpu(rt: &Runtime) {
    assert_eq!(rt.devices()[0].kind, DeviceKind::SoftwareGpu, "opencl0 must be PoCL");
}

/// Adds a variant, and serves right results until it is rejected. Returns why it was.
fn rejection(rt: &Runtime, name: &str, body: &str) -> String {
    rt.register(variant(&rt.devices()[0].name, name, body)).unwrap();
    let x = signed(N, 1);
    until("the variant is rejected", || {
        assert_ne!(serve(rt, &x), name);
        matches!(standing(rt, name), Some(Standing::Rejected(_)))
    });
    serve(rt, &x);
    standing(rt, name).unwrap().to_string()
}

#[test]
fn variants_that_overrun_crash_or_never_end_are_named_and_every_job_is_right() {
    let rt = eager("opencl0", shaders(SLOW, &[]));
    assert_is_on_the_cpu(&rt);
    for (name, fault, why) in [
        ("overruns", "if (i == 0) y[n] += 1.0f;", "it writes past the end of `y`"),
        ("underruns", "if (i == 0) y[-1] = x[-1];", "it writes before the start of `y`"),
        ("scribbles", "((GLOBAL float*)x)[i] = 0.0f;", "it writes into its input `x`"),
        ("crashes", CRASH, "it crashed a helper process, with signal"),
        ("endless", "for (;;) *(volatile GLOBAL float*)y = 0.0f;", "it did not end within"),
    ] {
        assert_has(&rejection(&rt, name, &format!("{RIGHT} {fault}")), &[name, why]);
    }
}

#[test]
fn a_variant_that_crashes_only_on_hard_data_is_rejected_by_its_proof() {
    let rt = eager("opencl0", shaders(SLOW, &[]));
    assert_is_on_the_cpu(&rt);
    let why = rejection(&rt, "fragile", &format!("{RIGHT} if (fabs(x[i]) > 1000.0f) {CRASH}"));
    assert_has(&why, &["it crashed a helper process"]);
}

#[test]
fn an_overrun_in_a_proof_is_quarantined_like_a_wrong_result() {
    let rt = on("opencl0").constrain(Constraints::new().kernels(["bad"])).build().unwrap();
    assert_is_on_the_cpu(&rt);
    rt.register(shaders(FAST, &[])).unwrap();
    rt.register(variant("opencl0", "bad", &format!("{RIGHT} y[n] = 0.0f;"))).unwrap();
    assert_has(&message(three_values(&rt)), &["is not proven", "past the end of `y`"]);
    until("it is quarantined", || !rt.quarantines().is_empty());
}

#[test]
fn a_cuda_variant_that_traps_is_rejected_and_the_card_goes_on() {
    for device in native_devices().into_iter().filter(|name| name.starts_with("cuda")) {
        let rt = eager(device, shaders(SLOW, &[]));
        let why = rejection(&rt, "traps", "__trap();");
        assert_has(&why, &["it crashed in a helper process", "CUDA_ERROR_"]);

        // A new helper takes the place of the one that was lost.
        let kernel = rt.register(variant(device, "right", RIGHT)).unwrap().remove(0);
        assert_eq!(crate::support::outcome(&rt, &kernel), kernelyard::CheckOutcome::Passed);
    }
}
