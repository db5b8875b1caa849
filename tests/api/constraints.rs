//! Constraints and pins.

use kernelyard::{Constraints, DType, KernelFile, Mode, Problem, Reason, Result, Runtime};

use crate::learning::{FAST, N, SLOW, shaders};
use crate::support::{assert_has, message, on, saxpy_shader, signed, until};

fn start(builder: kernelyard::RuntimeBuilder) -> Runtime {
    let rt = builder.budget(1.0).build().unwrap();
    rt.register(shaders(SLOW, &[("wrong", "y[i] = x[i];", "ceil_div(n, 64)")])).unwrap();
    let toml = "operation = 'saxpy'
        [[kernel]]\nname = 'rough'\nsource = 's'\nworkgroups = ['ceil_div(n, 64) + SPARE']\nprecision = 'f16'\ntags = ['ours']
        tune = { SPARE = [0, 1] }\nscratch = [{ name = 'room', type = 'u32', shape = [100] }]";
    rt.register(KernelFile::from_text("rough.toml", toml).source("s", saxpy_shader(FAST))).unwrap();
    rt
}

/// Serves one checked job, and says what served it and why.
fn serve(rt: &Runtime, constraints: &Constraints) -> Result<(String, Reason)> {
    let values = signed(N, 1);
    let (x, y) = (rt.tensor([N], &values)?, rt.tensor([N], &values)?);
    let report = rt
        .job("saxpy")
        .arg("x", &x)
        .arg("y", &y)
        .arg("a", 1)
        .constrain(constraints)
        .submit()?
        .wait()?;
    assert!(y.read::<f32>()?.iter().zip(&values).all(|(y, x)| *y == 2.0 * x));
    Ok((report.selection().chosen.to_string(), report.selection().reason))
}

#[test]
fn a_job_is_served_only_by_what_its_constraints_allow() {
    let (rt, none) = (start(on("gpu")), Constraints::new);
    until("`rough` serves", || serve(&rt, &none()).unwrap().0.starts_with("rough"));
    for strict in
        [none().precision(DType::F32), none().max_scratch_bytes(399), none().kernels(["slow"])]
    {
        assert!((0..30).all(|_| serve(&rt, &strict).unwrap().0 == "slow"), "{strict:?}");
    }
    assert!(
        serve(&rt, &none().tag("ours").max_scratch_bytes(400).precision(DType::F16))
            .unwrap()
            .0
            .starts_with("rough")
    );
    assert_has(
        &message(serve(&rt, &none().tag("theirs"))),
        &["`rough` on gpu0: it lacks the tag `theirs`"],
    );
    assert_has(&message(serve(&rt, &none().devices(["cpu"]))), &["the devices allowed are `cpu`"]);
}

#[test]
fn a_kernel_of_reduced_precision_serves_only_where_allowed_and_has_its_types_tolerance() {
    let (rt, none) = (start(on("gpu").mode(Mode::Frozen)), Constraints::new);
    let register = |name: &str, keys: &str, error: f32| {
        let toml = format!(
            "operation = 'saxpy'
            [[kernel]]\nname = '{name}'\nsource = 's'\nworkgroups = ['ceil_div(n, 64)']\n{keys}"
        );
        let shader = saxpy_shader(&format!("y[i] = (y[i] + p.a * x[i]) * (1.0 - {error});"));
        rt.register(KernelFile::from_text(&format!("{name}.toml"), &toml).source("s", shader))
    };
    let reduced = "precision = 'f16'\nreduced_precision = true";
    register("near", reduced, 0.002).unwrap();
    register("far", reduced, 0.1).unwrap();
    register("undeclared", "precision = 'f16'", 0.002).unwrap();
    assert_has(&message(register("vague", "reduced_precision = true", 0.002)), &["`precision`"]);

    let problem = Problem::new(&rt.operation("saxpy").unwrap(), [("n", 100)]).unwrap();
    let choose = |rules: Constraints, name| {
        rt.explain(&problem.clone().constrained(&rules.pin(name, &[]))).map(|it| it.chosen.kernel)
    };
    let allowed = || none().reduced_precision();
    assert_eq!(choose(allowed(), "near").unwrap(), "near");
    assert_has(&message(choose(none(), "near")), &["no constraint allows `reduced_precision`"]);
    assert_has(&message(choose(allowed().precision(DType::F32), "near")), &["at least f32"]);
    for name in ["far", "undeclared"] {
        assert_has(&message(choose(allowed(), name)), &["is not proven"]);
    }
}

#[test]
fn a_pinned_variant_is_proven_before_its_first_job_and_a_wrong_one_is_refused() {
    let (rt, none) = (start(on("gpu").mode(Mode::Frozen)), Constraints::new);
    assert_eq!(
        serve(&rt, &none().pin("rough", &[("SPARE", 1.into())])).unwrap(),
        ("rough SPARE=1".into(), Reason::Pinned)
    );
    assert_has(
        &message(serve(&rt, &none().pin("wrong", &[]))),
        &["saxpy/wrong is not proven", "where the reference's is"],
    );
    assert_has(
        &message(serve(&rt, &none().pin("rough", &[("SPARE", 7.into())]))),
        &["pinned with SPARE=7"],
    );

    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("c.toml");
    for (n, expected) in [(N, "rough SPARE=0"), (N + 1, "slow")] {
        std::fs::write(
            &config,
            format!(
                "[[selector.pins]]\noperation = 'saxpy'\nkernel = 'rough'\nshape = {{ n = {n} }}"
            ),
        )
        .unwrap();
        let rt = start(
            kernelyard::RuntimeBuilder::from_config(&config)
                .unwrap()
                .without_profile()
                .mode(Mode::Frozen),
        );
        assert_eq!(serve(&rt, &none()).unwrap().0, expected);
    }
}

#[test]
fn a_pinned_or_frozen_choice_gives_the_same_bits_on_every_run() {
    let (m, k, n) = (5, 2051, 37);
    let runs = |builder: kernelyard::RuntimeBuilder| {
        let rt = builder.build().unwrap();
        let a = rt.tensor([m, k], &signed(m * k, 1)).unwrap();
        let b = rt.tensor([k, n], &signed(k * n, 2)).unwrap();
        let c = rt.zeros::<f32>([m, n]).unwrap();
        [(); 10].map(|()| {
            rt.job("matmul").arg("a", &a).arg("b", &b).arg("c", &c).submit().unwrap();
            Vec::from_iter(c.read::<f32>().unwrap().into_iter().map(f32::to_bits))
        })
    };
    for (device, kernel) in [("cpu", "packed"), ("gpu", "split")] {
        let pinned = || on(device).budget(1.0).constrain(Constraints::new().pin(kernel, &[]));
        let frozen = || on(device).mode(Mode::Frozen);
        for builders in [[pinned(), pinned()], [frozen(), frozen()]] {
            let all = builders.map(runs).concat();
            assert!(all.iter().all(|bits| *bits == all[0]), "{device}");
        }
    }
}
