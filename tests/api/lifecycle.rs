//! Starting, stopping, and calling from async code.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use kernelyard::{ErrorKind, Job, Result, Runtime, Tensor};

use crate::support::{DEVICES, frozen, message, on, saxpy};

const CPU_KERNEL: &str = "[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true";

async fn double(rt: Runtime) -> Result<Vec<f32>> {
    let (x, out) = (rt.tensor([2], &[1.5f32, -4.0])?, rt.zeros::<f32>([2])?);
    rt.job("add")
        .arg("a", &x)
        .arg("b", &x)
        .arg("out", &out)
        .submit_async()
        .await?
        .wait_async()
        .await?;
    let values = out.read_async().await?;
    rt.shutdown_async().await?;
    Ok(values)
}

#[test]
fn async_calls_need_no_tokio() {
    for rt in DEVICES.map(frozen) {
        assert_eq!(pollster::block_on(double(rt)).unwrap(), [3.0, -8.0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn async_calls_work_in_a_spawned_tokio_task() {
    assert_eq!(tokio::spawn(double(frozen("cpu"))).await.unwrap().unwrap(), [3.0, -8.0]);
}

#[tokio::test]
async fn blocking_calls_a_failed_start_and_a_drop_all_work_inside_a_tokio_task() {
    assert!(message(on("cpu").metrics("no address").build()).contains("cannot serve metrics"));
    let rt = frozen("cpu");
    let (one, total) = (rt.tensor([1], &[1.0f32]).unwrap(), rt.zeros::<f32>([1]).unwrap());
    for _ in 0..500 {
        rt.job("add")
            .arg("a", &total)
            .arg("b", &one)
            .arg("out", &total)
            .submit()
            .unwrap()
            .wait()
            .unwrap();
    }
    assert_eq!(total.read::<f32>().unwrap(), [500.0]);
}

#[test]
fn dropping_the_runtime_finishes_its_jobs_and_frees_its_kernels() {
    let (rt, runs) = (frozen("cpu"), Arc::new(AtomicUsize::new(0)));
    let counter = runs.clone();
    let count = move |_: &mut kernelyard::CpuCall<'_>| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(())
    };
    rt.register(saxpy(CPU_KERNEL).function("f", "1", count)).unwrap();
    let x = rt.zeros::<f32>([4]).unwrap();
    (0..1000).for_each(|_| {
        drop(rt.job("saxpy").arg("x", &x).arg("y", &x).arg("a", 1).submit().unwrap())
    });
    drop((x, rt));
    assert_eq!((runs.load(Ordering::Relaxed), Arc::strong_count(&runs)), (1000, 1));
}

#[test]
fn a_tensor_outlives_the_last_handle() {
    for rt in DEVICES.map(frozen) {
        let x = rt.tensor([1], &[2.0f32]).unwrap();
        rt.job("add").arg("a", &x).arg("b", &x).arg("out", &x).submit().unwrap();
        drop(rt);
        assert_eq!(x.read::<f32>().unwrap(), [4.0]);
    }
}

#[test]
fn after_shutdown_jobs_have_ended_and_every_call_says_so() {
    for rt in DEVICES.map(frozen) {
        let x = rt.zeros::<f32>([1000]).unwrap();
        let add = rt.job("add").arg("a", &x).arg("b", &x).arg("out", &x);
        let last = Vec::from_iter((0..200).map(|_| add.submit().unwrap())).pop().unwrap();
        rt.shutdown().unwrap();
        rt.shutdown().unwrap();
        last.wait().unwrap();
        let errors = [
            add.submit().err(),
            x.read::<f32>().err(),
            rt.zeros::<f32>([1]).err(),
            rt.register(saxpy("")).err(),
        ];
        assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::ShutDown; 4]);
    }
}

#[test]
fn a_blocking_call_inside_a_cpu_kernel_is_an_error_and_no_hang() {
    let (rt, shared) = (frozen("cpu"), Arc::new(OnceLock::<Tensor>::new()));
    let inside = shared.clone();
    rt.register(
        saxpy(CPU_KERNEL).function("f", "1", move |_| inside.wait().read::<f32>().map(drop)),
    )
    .unwrap();
    let x = shared.get_or_init(|| rt.zeros::<f32>([1]).unwrap());
    let job = rt.job("saxpy").arg("x", x).arg("y", x).arg("a", 1).submit().unwrap();
    assert_eq!(
        message(job.wait()),
        "saxpy/k: a CPU kernel cannot make a blocking call to the runtime"
    );
    rt.shutdown().unwrap();
}

const _: () = {
    const fn crosses_threads<T: Clone + Send + Sync + 'static>() {}
    crosses_threads::<(Runtime, Tensor, Job, kernelyard::Error)>();
};
