//! Cancelling, timeouts, admission, and jobs that overlap on the CPU's cores.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Waker};
use std::time::Duration;

use kernelyard::{CpuCall, ErrorKind, JobBuilder, Mode, Result, Runtime, RuntimeBuilder, Tensor};
use parking_lot::Mutex;

use crate::support::{on, saxpy, until};

/// `saxpy` on the CPU, which calls `hook` first.
fn start(builder: RuntimeBuilder, hook: impl Fn() + Send + Sync + 'static) -> Runtime {
    let rt = builder.mode(Mode::Frozen).build().unwrap();
    let kernel = move |call: &mut CpuCall<'_>| -> Result<()> {
        hook();
        call.output::<f32>("y")?[0] += call.input::<f32>("x")?[0];
        Ok(())
    };
    rt.register(
        saxpy("[[kernel]]\nname = 'k'\nfunction = 'f'\nreference = true")
            .function("f", "1", kernel),
    )
    .unwrap();
    rt
}

fn job<'a>(rt: &'a Runtime, x: &'a Tensor, y: &'a Tensor) -> JobBuilder<'a> {
    rt.job("saxpy").arg("x", x).arg("y", y).arg("a", 1)
}

#[test]
fn a_queued_job_can_be_cancelled_and_a_wait_or_a_submit_can_give_up() {
    let gate = Arc::new(Mutex::new(()));
    let (hook, closed) = (gate.clone(), gate.lock());
    let rt = start(on("cpu").threads(1).admission_limit(1000), move || drop(hook.lock()));
    let [x, busy, lost, after, apart] = [(); 5].map(|()| rt.tensor([1], &[1f32]).unwrap());
    // More than a device is given at once.
    let first = Vec::from_iter((0..997).map(|_| job(&rt, &x, &busy).submit().unwrap())).remove(0);
    let [cancelled, dependant, unrelated] = [(&busy, &lost), (&lost, &after), (&x, &apart)]
        .map(|(x, y)| job(&rt, x, y).try_submit().unwrap().unwrap());
    assert!(job(&rt, &x, &busy).try_submit().unwrap().is_none());
    assert!(first.wait_timeout(Duration::from_millis(2)).unwrap().is_none());
    assert!(!first.cancel() && cancelled.cancel());
    assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);

    drop(closed);
    assert_eq!(dependant.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(unrelated.wait_timeout(Duration::MAX).unwrap().is_some() && !unrelated.cancel());
    assert_eq!(busy.read::<f32>().unwrap(), [998.0]);
    assert_eq!(lost.read::<f32>().unwrap_err().kind(), ErrorKind::Cancelled);
    lost.write(&[5f32]).unwrap();
    assert_eq!(lost.read::<f32>().unwrap(), [5.0]);
}

#[test]
fn independent_chains_overlap_on_the_cores_and_each_keeps_its_order() {
    let (has_overlapped, core) = (Arc::new(AtomicBool::new(false)), Mutex::new(()));
    let seen = has_overlapped.clone();
    let rt = start(on("cpu").threads(2), move || {
        let alone = core.try_lock();
        seen.fetch_or(alone.is_none(), Ordering::Relaxed);
        (0..300_000u32).for_each(|step| _ = std::hint::black_box(step));
    });
    let chains = [(); 2].map(|()| [(); 2].map(|()| rt.zeros::<f32>([1]).unwrap()));
    until("two jobs run at once", || {
        for [a, b] in &chains {
            [a, b].iter().for_each(|tensor| tensor.write(&[1f32]).unwrap());
            for (x, y) in [(a, b), (b, a)].repeat(5) {
                job(&rt, x, y).submit().unwrap();
            }
        }
        // Fibonacci's numbers.
        assert!(chains.iter().all(|[a, _]| a.read::<f32>().unwrap() == [144.0]));
        has_overlapped.load(Ordering::Relaxed)
    });
}

#[test]
fn streams_of_very_short_jobs_from_many_threads_all_end_with_nobody_waiting() {
    let rt = start(on("cpu").admission_limit(300), || ());
    let x = rt.tensor([1], &[1f32]).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let y = rt.zeros::<f32>([1]).unwrap();
                let prepared = job(&rt, &x, &y).prepare().unwrap();
                // Waiting does not run the scheduler, so a job left in its inbox would never end.
                for burst in 0..100 {
                    (0..=burst)
                        .map(|_| prepared.submit().unwrap())
                        .fold(None, |_, job| Some(job))
                        .unwrap()
                        .wait()
                        .unwrap();
                }
                assert_eq!(y.read::<f32>().unwrap(), [5050.0]);
            });
        }
    });
}

#[test]
fn threads_in_line_at_the_limit_get_past_a_future_that_is_no_longer_polled() {
    for limit in [2, 1024] {
        let gate = Arc::new(Mutex::new(()));
        let (hook, closed) = (gate.clone(), gate.lock());
        let rt = start(on("cpu").admission_limit(limit), move || drop(hook.lock()));
        let [x, y] = [1f32, 0.0].map(|value| rt.tensor([1], &[value]).unwrap());
        let prepared = job(&rt, &x, &y).prepare().unwrap();
        (0..limit).for_each(|_| _ = prepared.submit().unwrap());
        let mut forgotten = Box::pin(prepared.submit_async());
        assert!(forgotten.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        std::thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| (0..500).for_each(|_| _ = prepared.submit().unwrap()));
            }
            drop(closed);
        });
        assert_eq!(y.read::<f32>().unwrap(), [(limit + 16 * 500) as f32]);
    }
}

#[test]
fn a_shutdown_ends_every_thread_in_line_and_runs_each_job_that_it_took() {
    let (runs, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(())));
    let (counted, hook, closed) = (runs.clone(), gate.clone(), gate.lock());
    let rt = start(on("cpu"), move || {
        drop(hook.lock());
        counted.fetch_add(1, Ordering::Relaxed);
    });
    let x = rt.tensor([1], &[1f32]).unwrap();
    let flood = || {
        let call = job(&rt, &x, &x);
        let taken = std::iter::from_fn(|| call.submit().ok()).count();
        assert_eq!(call.submit().unwrap_err().kind(), ErrorKind::ShutDown);
        taken
    };
    let taken: usize = std::thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(flood));
        let probes = std::iter::from_fn(|| job(&rt, &x, &x).try_submit().unwrap()).count();
        assert!(
            pin!(rt.shutdown_async()).poll(&mut Context::from_waker(Waker::noop())).is_pending()
        );
        drop(closed);
        rt.shutdown().unwrap();
        probes + threads.into_iter().map(|thread| thread.join().unwrap()).sum::<usize>()
    });
    assert_eq!(runs.load(Ordering::Relaxed), taken);
}
