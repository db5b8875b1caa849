//! Checking kernels before they serve.

use kernelyard::{CheckOutcome, KernelDescriptor, KernelFile, Runtime, Target};
use rayon::prelude::*;

use crate::learning::{FAST, shaders};
use crate::support::{assert_has, frozen, is_picked, outcome, saxpy, saxpy_shader};

#[test]
fn each_kind_of_fault_is_found_at_its_smallest_shape() {
    let all = "ceil_div(n, 64)";
    let cases = [
        ("tail", FAST, "n // 64", "n=1: `y`[0] is"),
        ("short", FAST, "min(ceil_div(n, 64), 11)", "n=705: `y`[704] is"),
        ("sign", "y[i] += p.a * abs(x[i]);", all, "where the reference's is"),
        ("scale", "y[i] += x[i];", all, "n=1: "),
        ("launch", FAST, "1 // (n % 2) + n // 64", "n=2: saxpy.toml"),
    ];
    let rt = frozen("gpu");
    let kernels = rt
        .register(shaders(FAST, &cases.map(|(name, body, groups, _)| (name, body, groups))))
        .unwrap();
    assert_eq!(outcome(&rt, &kernels[0]), CheckOutcome::Passed);
    for (kernel, (name, .., expected)) in kernels[1..].iter().zip(cases) {
        let CheckOutcome::Failed { why, .. } = outcome(&rt, kernel) else {
            panic!("{name} did not fail")
        };
        assert_has(&why, &[&format!("{name} fails on saxpy n="), expected]);
    }
}

#[test]
fn a_fault_in_one_variant_is_found_and_a_kernel_that_cannot_run_is_not_passed() {
    let kernels = "[[kernel]]\nname = 'k'\nsource = 's'\nreference = true\ntune = { STEP = [64, 128] }\nworkgroups = ['ceil_div(n, STEP)']
        [[kernel]]\nname = 'never'\nsource = 's'\nworkgroups = [1]\nwhen = ['n < 0']";
    let rt = frozen("gpu");
    let kernels = rt.register(saxpy(kernels).source("s", saxpy_shader(FAST))).unwrap();
    assert_has(
        &format!("{:?}", outcome(&rt, &kernels[0])),
        &["Failed", "k STEP=128 fails on saxpy n=65"],
    );
    assert_has(&format!("{:?}", outcome(&rt, &kernels[1])), &["Skipped", "`n < 0` does not hold"]);
}

#[test]
fn a_compare_table_forgives_what_it_names_and_nothing_else() {
    let faults: [fn(&mut [f32]); 4] = [
        |out| out.iter_mut().for_each(|x| *x *= 1.005),
        |out| out.reverse(),
        |out| out.iter_mut().skip(9).step_by(20).for_each(|x| *x += 1.0),
        |out| out[out.len() - 1] = 9.0,
    ];
    let tables = ["tolerance = 0.01", "any_order = true", "outliers = 0.11", "count = 'n - 1'"];
    let rt = frozen("cpu");
    for (forgiven, table) in tables.iter().enumerate() {
        let toml = format!(
            "[operation]
            name = 'copy'
            require = ['n < 100_000']
            args = [
              {{ name = 'x', access = 'read', type = 'f32', shape = ['n'] }},
              {{ name = 'out', access = 'write', type = 'f32', shape = ['n'], compare = {{ {table} }} }},
            ]
            [[kernel]]\nname = 'exact'\nfunction = 'exact'\nreference = true
            [[kernel]]\nname = 'loose'\nfunction = 'loose'"
        );
        for (index, fault) in faults.into_iter().enumerate() {
            let copy = |fault: fn(&mut [f32])| {
                move |call: &mut kernelyard::CpuCall<'_>| {
                    let out = call.output::<f32>("out")?;
                    out.copy_from_slice(call.input("x")?);
                    fault(out);
                    Ok(())
                }
            };
            let file = KernelFile::from_text("copy.toml", &toml)
                .function("exact", "1", copy(|_| ()))
                .function("loose", "1", copy(fault));
            let found = outcome(&rt, &rt.replace(file).unwrap()[1]);
            assert_eq!(
                found == CheckOutcome::Passed,
                index == forgiven,
                "{table}, fault {index}: {found:?}"
            );
        }
    }
}

fn assert_all_pass(rt: &Runtime, mut kernels: Vec<KernelDescriptor>) {
    kernels.retain(|kernel| is_picked(kernel.operation().name()));
    let fails = |kernel: &&KernelDescriptor| {
        let outcome = outcome(rt, kernel);
        println!("{}: {outcome:?}", kernel.template());
        outcome != CheckOutcome::Passed
    };
    assert_eq!(kernels.par_iter().with_max_len(1).filter(fails).count(), 0);
}

#[test]
fn the_built_in_functions_pass_and_so_do_the_shaders_that_are_quick_to_compile() {
    let rt = Runtime::builder().without_profile().build().unwrap();
    let mut kernels = rt.kernels().list();
    kernels.retain(|kernel| match kernel.operation().name() {
        "add" | "softmax" | "gather" => true,
        // It has attention's code.
        "causal_attention" => false,
        _ => kernel.template().target() == Target::Cpu,
    });
    assert_all_pass(&rt, kernels);
}

#[test]
#[ignore = "a software driver would take hours to compile them"]
fn every_built_in_shader_passes() {
    let rt = frozen("gpu0");
    assert_all_pass(&rt, rt.kernels().target(Target::Gpu).list());
}
