//! Changing kernels at run time, and looking them up.

use std::sync::atomic::{AtomicBool, Ordering};

use kernelyard::{DType, KernelFile, Runtime, Standing, Target};

use crate::learning::{FAST, N, explain, serve, slow_and_fast};
use crate::support::{assert_has, frozen, message, on, saxpy_shader, signed, until};

/// An operation that writes one number, which tells which closure ran.
fn constant(value: u32, extra_argument: &str) -> KernelFile {
    let toml = format!(
        "[operation]
        name = 'constant'
        args = [{{ name = 'out', access = 'write', type = 'u32', shape = ['n'] }}, {extra_argument}]
        [[kernel]]
        name = 'fill'
        function = 'fill'
        reference = true"
    );
    KernelFile::from_text("constant.toml", &toml).function("fill", "1", move |call| {
        call.output::<u32>("out")?.fill(value);
        Ok(())
    })
}

fn read_constant(rt: &Runtime, n: usize) -> kernelyard::Result<u32> {
    let out = rt.zeros::<u32>([n])?;
    rt.job("constant").arg("out", &out).submit()?;
    Ok(out.read::<u32>()?[0])
}

fn extension(name: &str, body: &str) -> KernelFile {
    let toml = format!(
        "operation = 'saxpy'\n[[kernel]]\nname = '{name}'\nsource = 's'\nworkgroups = ['ceil_div(n, 64)']"
    );
    KernelFile::from_text("more.toml", &toml).source("s", saxpy_shader(body))
}

#[test]
fn a_replaced_kernel_keeps_its_id_and_a_removed_one_gives_it_up() {
    let rt = frozen("cpu");
    let first = rt.register(constant(1, "")).unwrap().remove(0);
    assert_eq!((first.version(), read_constant(&rt, 1).unwrap()), (1, 1));
    let second = rt.replace(constant(2, "")).unwrap().remove(0);
    assert_eq!((second.id(), second.version(), read_constant(&rt, 1).unwrap()), (first.id(), 2, 2));

    assert_has(&message(rt.replace(constant(3, "{ name = 'a' }"))), &["constant.toml:3"]);
    assert_eq!((rt.kernel(first.id()).unwrap().version(), read_constant(&rt, 1).unwrap()), (2, 2));

    rt.remove(first.id()).unwrap();
    assert_has(&message(read_constant(&rt, 1)), &["there is no operation `constant`"]);
    assert_has(&message(rt.kernel(first.id())), &["there is no kernel with the id"]);
    assert_has(&message(rt.remove(first.id())), &["there is no kernel with the id"]);
    assert_ne!(rt.register(constant(4, "")).unwrap()[0].id(), first.id());
    assert_eq!(read_constant(&rt, 1).unwrap(), 4);
}

#[test]
fn no_job_after_a_replacement_runs_what_was_replaced_whatever_is_in_flight() {
    let rt = on("cpu").build().unwrap();
    rt.register(constant(0, "")).unwrap();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for seed in 0..2 {
            let (rt, done) = (&rt, &done);
            scope.spawn(move || {
                let (mut random, mut latest) = (fastrand::Rng::with_seed(seed), 0);
                while !done.load(Ordering::Relaxed) {
                    let before = rt.kernels().named("constant").list()[0].version() - 1;
                    latest = read_constant(rt, random.usize(1..40)).unwrap().max(latest);
                    // The index runs ahead of a call that has not returned, but only by one.
                    assert!(latest + 1 >= before);
                }
            });
        }
        let served = Vec::from_iter((1..=300).map(|value| {
            // Every third changes the signature too.
            let extra =
                if value % 3 == 0 { "{ name = 'a', type = 'f32', default = 0 }" } else { "" };
            rt.replace(constant(value, extra)).unwrap();
            (1..40).all(|n| read_constant(&rt, n) == Ok(value))
        }));
        done.store(true, Ordering::Relaxed);
        assert!(served.iter().all(|&right| right));
    });
}

#[test]
fn a_replaced_winner_is_proven_anew_and_a_removed_one_gives_way() {
    let (rt, x) = (on("gpu").budget(1.0).build().unwrap(), signed(N, 1));
    let kernels = rt.register(slow_and_fast()).unwrap();
    until("`fast` serves", || serve(&rt, &x) == "fast");

    // Another kernel's arrival costs it nothing.
    let other = rt.register(extension("other", "y[i] = x[i];")).unwrap().remove(0);
    assert_eq!(serve(&rt, &x), "fast");
    assert_has(
        &message(rt.register(extension("fast", FAST))),
        &["more.toml:3", "saxpy.toml has a kernel of this name"],
    );

    rt.replace(extension("fast", "y[i] += p.a * abs(x[i]);")).unwrap();
    until("the new version is rejected", || {
        assert_eq!(serve(&rt, &x), "slow");
        explain(&rt).candidates().any(|c| {
            (&*c.kernel, c.version) == ("fast", 2) && matches!(c.standing, Standing::Rejected(_))
        })
    });
    rt.replace(extension("fast", "y[i] = y[i] + x[i] * p.a;")).unwrap();
    until("the third version serves", || serve(&rt, &x) == "fast");

    assert_has(&message(rt.remove(kernels[0].id())), &["saxpy/slow is the only reference"]);
    rt.remove(kernels[1].id()).unwrap();
    rt.remove(other.id()).unwrap();
    assert_eq!(serve(&rt, &x), "slow");
    assert!(explain(&rt).alternatives.is_empty());
}

#[test]
fn kernels_are_found_and_counted_by_name_precision_target_and_tag() {
    let toml = "
        [operation]
        name = 'Stretch'
        types = { T = ['f32', 'f16', 'u8'] }
        args = [{ name = 'x', access = 'read_write', type = 'T', shape = ['n'] }]
        [[kernel]]
        name = 'any'
        function = 'f'
        reference = true
        target = 'generic'
        tags = ['ours']
        [[kernel]]
        name = 'halves'
        function = 'f'
        target = 'simd'
        types = { T = ['f16'] }
        tags = ['ours', 'new']";
    let rt = frozen("cpu");
    rt.register(KernelFile::from_text("stretch.toml", toml).function("f", "1", |_| Ok(())))
        .unwrap();
    let names = |query: kernelyard::KernelQuery<'_>| {
        Vec::from_iter(query.list().iter().map(|kernel| kernel.name().to_owned()))
    };
    assert_eq!(names(rt.kernels().named("sTRETCH/")), ["any", "halves"]);
    assert_eq!(names(rt.kernels().named("alv")), ["halves"]);
    assert_eq!(names(rt.kernels().tag("ours").precision(DType::U8)), ["any"]);
    assert_eq!(names(rt.kernels().tag("ours").target(Target::Simd)), ["halves"]);
    assert!(names(rt.kernels().tag("our")).is_empty());

    let counts = rt.kernels().tag("ours").counts();
    assert_eq!((counts.total, counts.by_operation["Stretch"]), (2, 2));
    assert_eq!(counts.by_precision, [(DType::F16, 2), (DType::F32, 1), (DType::U8, 1)].into());
    assert_eq!(
        counts.by_target,
        [(Target::Cpu, 2), (Target::Simd, 1), (Target::Generic, 1)].into()
    );
    assert_eq!(counts.by_tag, [("ours".into(), 2), ("new".into(), 1)].into());
}

#[test]
fn jobs_that_are_queued_compute_what_they_were_submitted_to() {
    let (rt, gate) = (frozen("cpu"), std::sync::Arc::new(std::sync::Barrier::new(2)));
    let waits = gate.clone();
    let first = constant(1, "").function("fill", "1", move |call| {
        let out = call.output::<u32>("out")?;
        if out[0] == 0 {
            waits.wait();
        }
        out[0] += 1;
        Ok(())
    });
    rt.register(first).unwrap();
    let out = rt.zeros::<u32>([1]).unwrap();
    (0..500).for_each(|_| drop(rt.job("constant").arg("out", &out).submit().unwrap()));
    rt.replace(constant(7, "")).unwrap();
    gate.wait();
    assert_eq!((out.read::<u32>().unwrap()[0], read_constant(&rt, 1).unwrap()), (500, 7));
}

#[test]
fn a_hosts_operation_takes_the_place_of_a_built_in_one_of_its_name() {
    let toml = "[operation]\nname = 'add'\nargs = [{ name = 'x', access = 'read_write', type = 'f32', shape = ['n'] }]
        [elementwise]\nx = 'x + 1'";
    let (rt, file) = (frozen("cpu"), KernelFile::from_text("own.toml", toml));
    let x = rt.tensor([2], &[1.0f32, 5.0]).unwrap();
    rt.job("add").arg("a", &x).arg("b", &x).arg("out", &x).submit().unwrap();
    rt.register(file.clone()).unwrap();
    rt.job("add").arg("x", &x).submit().unwrap();
    assert_eq!(x.read::<f32>().unwrap(), [3.0, 11.0]);
    let mut own = rt.kernels().list().into_iter().filter(|it| it.operation().name() == "add");
    assert!(own.all(|kernel| kernel.file() == "own.toml"));
    assert!(rt.register(file).unwrap_err().to_string().contains("already registered"));
}
