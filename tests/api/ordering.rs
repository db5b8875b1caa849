//! Jobs give the results of running one by one, on real devices.

use kernelyard::{Mode, Runtime};

use crate::support::{DEVICES, frozen, message, on, saxpy, saxpy_shader, signed};

#[test]
fn an_input_that_is_also_the_output_is_read_as_it_was() {
    for rt in DEVICES.map(frozen) {
        let values = Vec::from_iter((0..129 * 129).map(|i| (i % 7 - 3) as f32));
        let x = rt.tensor([129, 129], &values).unwrap();
        rt.job("matmul").arg("a", &x).arg("b", &x).arg("c", &x).submit().unwrap();
        let square = |at: usize| {
            (0..129).map(|p| values[at / 129 * 129 + p] * values[p * 129 + at % 129]).sum::<f32>()
        };
        assert_eq!(x.read::<f32>().unwrap(), Vec::from_iter((0..values.len()).map(square)));
    }
}

#[test]
fn a_chain_that_crosses_between_the_cpu_and_the_gpu_keeps_its_order() {
    let rt = on("cpu").devices(DEVICES).mode(Mode::Frozen).build().unwrap();
    // `add` is left with kernels for the CPU alone, and `saxpy` has one for the GPU alone.
    for kernel in rt.kernels().named("add/").target(kernelyard::Target::Gpu).list() {
        rt.remove(kernel.id()).unwrap();
    }
    let kernel =
        "[[kernel]]\nname = 'k'\nsource = 's'\nreference = true\nworkgroups = ['ceil_div(n, 64)']";
    rt.register(saxpy(kernel).source("s", saxpy_shader("y[i] += p.a * x[i];"))).unwrap();
    let (mut x, mut y) = (signed(127, 1), signed(127, 2));
    let (tx, ty) = (rt.tensor([127], &x).unwrap(), rt.tensor([127], &y).unwrap());

    let mut jobs = Vec::new();
    for _ in 0..50 {
        jobs.push(rt.job("saxpy").arg("x", &tx).arg("y", &ty).arg("a", -0.5).submit().unwrap());
        jobs.push(rt.job("add").arg("a", &tx).arg("b", &ty).arg("out", &tx).submit().unwrap());
        for (x, y) in x.iter_mut().zip(&mut y) {
            *y -= 0.5 * *x;
            *x += *y;
        }
    }
    assert_eq!((tx.read::<f32>().unwrap(), ty.read::<f32>().unwrap()), (x, y));
    let devices = [0, 1].map(|job| jobs[job].wait().unwrap().selection().chosen.device.clone());
    assert!(devices[0].starts_with("gpu") && devices[1] == "cpu", "{devices:?}");
}

fn with_failing_saxpy() -> Runtime {
    let rt = frozen("cpu");
    let file = saxpy("[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true");
    rt.register(file.function("f", "1", |_| panic!("on purpose"))).unwrap();
    rt
}

#[test]
fn a_failed_job_poisons_its_outputs_until_they_are_overwritten() {
    let rt = with_failing_saxpy();
    let [x, y, z] = [1.0f32, 2.0, 3.0].map(|value| rt.tensor([1], &[value]).unwrap());
    let failed = rt.job("saxpy").arg("x", &x).arg("y", &y).arg("a", 1).submit().unwrap();
    let dependant = rt.job("add").arg("a", &x).arg("b", &y).arg("out", &z).submit().unwrap();
    for error in [message(failed.wait()), message(dependant.wait()), message(z.read::<f32>())] {
        assert_eq!(error, "saxpy/k: panicked: on purpose");
    }
    rt.job("add").arg("a", &x).arg("b", &x).arg("out", &z).submit().unwrap();
    assert_eq!(z.read::<f32>().unwrap(), [2.0]);
}

#[test]
fn many_threads_share_a_runtime_under_a_small_admission_limit() {
    for device in DEVICES {
        let rt = on(device).admission_limit(3).build().unwrap();
        let one = rt.tensor([33], &[1.0f32; 33]).unwrap();
        let total = rt.zeros::<f32>([33]).unwrap();
        let add = rt.job("add").arg("a", &total).arg("b", &one).arg("out", &total);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..250).for_each(|_| drop(add.submit().unwrap())));
            }
        });
        assert_eq!(total.read::<f32>().unwrap(), [2000.0; 33]);
    }
}
