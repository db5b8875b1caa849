//! Devices that fail, run out of memory and come back, and a selector that panics.

use std::sync::atomic::AtomicU32;

use super::*;
use crate::mailbox::SelectorMessage;
use crate::{Error, Job, Mode, Tensor};

/// The faults to inject into a device's next orders.
#[derive(Default)]
struct Faults {
    /// How many runs panic, how many run out of memory, and how many attempts to open it fail.
    crashes: AtomicU32,
    out_of_memory_runs: AtomicU32,
    failures_to_open: AtomicU32,
    openings: Mutex<Vec<Instant>>,
}

fn take(count: &AtomicU32) -> bool {
    count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).is_ok()
}

fn gpu(faults: &Arc<Faults>) -> Box<dyn Device> {
    let (own, faults) = (faults.clone(), faults.clone());
    let mut sim = Sim::new("gpu", DeviceKind::DiscreteGpu, move |order, _| match order.action {
        Action::Run { .. } if take(&own.crashes) => panic!("the driver is gone"),
        Action::Run { .. } if take(&own.out_of_memory_runs) => Err(Error::out_of_memory("no room")),
        _ => Ok(MICROSECOND),
    });
    sim.reopener = Arc::new(move || {
        faults.openings.lock().push(Instant::now());
        if take(&faults.failures_to_open) {
            Err(Error::device("not yet"))
        } else {
            Ok(gpu(&faults))
        }
    });
    Box::new(sim)
}

/// A runtime whose GPU has shown itself far faster than its CPU, if it has one.
fn start_with_faulty_gpu(has_cpu: bool) -> (Runtime, Arc<Faults>) {
    let faults = Arc::default();
    let cpu = has_cpu.then(|| device("cpu", DeviceKind::Cpu, |_, _| 100_000));
    let rt = start(builder().mode(Mode::Frozen), cpu.into_iter().chain([gpu(&faults)]).collect());
    serve_until(&rt, 4, |selection| selection.chosen.device == "gpu");
    (rt, faults)
}

fn double(rt: &Runtime, x: &Tensor) -> (Job, Tensor) {
    let out = rt.zeros::<f32>([4]).unwrap();
    (rt.job("double").arg("x", x).arg("out", &out).submit().unwrap(), out)
}

fn ramp(rt: &Runtime) -> Tensor {
    rt.tensor([4], &[1.0f32, -2.0, 3.0, 5.0]).unwrap()
}

fn served_by(job: &Job) -> String {
    job.wait().unwrap().selection().chosen.device.clone()
}

#[test]
fn a_lost_devices_jobs_run_elsewhere_and_a_tensor_that_it_alone_had_is_an_error() {
    let (rt, faults) = start_with_faulty_gpu(true);
    let (x, (first, stranded)) = (ramp(&rt), double(&rt, &ramp(&rt)));
    assert_eq!(served_by(&first), "gpu");

    faults.crashes.store(1, Ordering::Relaxed);
    let (job, out) = double(&rt, &x);
    let chain = (0..20).fold(out, |x, _| double(&rt, &x).1);
    assert_eq!(served_by(&job), "cpu");
    assert_eq!(chain.read::<f32>().unwrap(), [1.0, -2.0, 3.0, 5.0].map(|x| x * 2f32.powi(21)));
    let gone = Error::device("a tensor's only copy is gone: gpu is lost: the driver is gone");
    assert_eq!(stranded.read::<f32>(), Err(gone.clone()));
    assert_eq!(double(&rt, &stranded).0.wait().err(), Some(gone));
    stranded.write(&[7.0f32; 4]).unwrap();
    assert_eq!(stranded.read::<f32>().unwrap(), [7.0; 4]);
}

#[test]
fn with_no_other_device_jobs_wait_for_it_but_one_that_keeps_losing_it_fails() {
    let (rt, faults) = start_with_faulty_gpu(false);
    faults.crashes.store(2, Ordering::Relaxed);
    assert_eq!(double(&rt, &ramp(&rt)).1.read::<f32>().unwrap(), [2.0, -4.0, 6.0, 10.0]);
    faults.crashes.store(3, Ordering::Relaxed);
    assert_eq!(serve(&rt, 4).unwrap_err(), Error::device("gpu is lost: the driver is gone"));
    serve(&rt, 4).unwrap();
}

#[test]
fn a_variant_that_is_caught_in_three_losses_in_a_row_is_quarantined() {
    fn gpu(crashes: Arc<AtomicU32>) -> Box<dyn Device> {
        let own = crashes.clone();
        let mut sim =
            Sim::new("gpu", DeviceKind::DiscreteGpu, move |order, _| match parameters(order) {
                Some([13, 6]) if take(&own) => panic!("the driver has reset it"),
                found => Ok(MICROSECOND * found.map_or(1, |[x, y]| bowl(x, y)) as u32),
            });
        sim.reopener = Arc::new(move || Ok(gpu(crashes.clone())));
        Box::new(sim)
    }
    let crashes = Arc::new(AtomicU32::new(0));
    let rt = start(builder(), vec![gpu(crashes.clone())]);
    serve_until(&rt, 4, is_at(1000));
    rt.pause_learning();
    for _ in 0..2 {
        crashes.store(2, Ordering::Relaxed);
        assert!(is_at(1000)(&serve(&rt, 4).unwrap()));
    }
    crashes.store(u32::MAX, Ordering::Relaxed);
    serve(&rt, 4).unwrap_err();
    rt.statistics().unwrap();
    assert_eq!(rt.quarantines()[0].candidate, "double/loop X=13 Y=6");
    serve(&rt, 4).unwrap();
}

#[test]
fn shutting_down_leaves_behind_a_trial_that_hangs_where_no_job_waits() {
    let is_stuck = Arc::new(AtomicBool::new(false));
    let (signal, (_release_on_drop, released)) =
        (is_stuck.clone(), std::sync::mpsc::channel::<()>());
    let gpu = Sim::new("gpu", DeviceKind::DiscreteGpu, move |order, _| {
        if order.trial && parameters(order).is_some() {
            signal.store(true, Ordering::Relaxed);
            // With the timeout, a shutdown that waits for this trial fails the test and cannot hang.
            let _ = released.recv_timeout(Duration::from_secs(60));
            signal.store(false, Ordering::Relaxed);
        }
        Ok(MICROSECOND)
    });
    let builder = builder().budget(1.0).watchdog(Duration::from_secs(1));
    let rt = start(builder, vec![device("cpu", DeviceKind::Cpu, |_, _| 1000), Box::new(gpu)]);
    serve_until(&rt, 4, |_| is_stuck.load(Ordering::Relaxed));
    rt.shutdown().unwrap();
    assert!(is_stuck.load(Ordering::Relaxed), "the shutdown waited for the trial");
}

#[test]
fn a_device_that_does_not_open_fails_jobs_and_is_tried_ever_less_often() {
    let (rt, faults) = start_with_faulty_gpu(false);
    faults.failures_to_open.store(3, Ordering::Relaxed);
    faults.crashes.store(1, Ordering::Relaxed);
    assert_eq!(serve(&rt, 4).unwrap_err().kind(), ErrorKind::Device);
    let started = Instant::now();
    while serve(&rt, 4).is_err() {
        assert!(started.elapsed() < Duration::from_secs(120));
    }
    let openings = faults.openings.lock();
    let pauses = Vec::from_iter(openings.windows(2).map(|pair| (pair[1] - pair[0]).as_millis()));
    assert!(
        pauses.len() == 3
            && pauses.iter().zip([200, 400, 800]).all(|(&pause, least)| pause >= least),
        "{pauses:?}"
    );
}

#[test]
fn when_memory_runs_out_tensors_are_evicted_and_the_job_tries_again_and_then_fails_alone() {
    let (rt, faults) = start_with_faulty_gpu(false);
    let (job, kept) = double(&rt, &ramp(&rt));
    job.wait().unwrap();
    faults.out_of_memory_runs.store(2, Ordering::Relaxed);
    serve(&rt, 4).unwrap();
    assert!(rt.memory_use("gpu").unwrap().evictions > 0);

    faults.out_of_memory_runs.store(3, Ordering::Relaxed);
    let [(failing, _), (_, after)] = [(); 2].map(|()| double(&rt, &kept));
    assert_eq!(failing.wait().err(), Some(Error::out_of_memory("no room")));
    assert_eq!(after.read::<f32>().unwrap(), [4.0, -8.0, 12.0, 20.0]);
}

#[test]
fn a_selector_that_panics_starts_over_with_what_was_proven() {
    let rt = start(builder(), vec![device("sim", DeviceKind::DiscreteGpu, bowl)]);
    serve_until(&rt, 8, is_at(1000));
    rt.core.driver.selector.send(SelectorMessage::Panic).unwrap();
    assert!(rt.statistics().unwrap().problems <= 1);
    assert_eq!(serve(&rt, 8).unwrap().chosen.standing, Standing::Proven);
    serve_until(&rt, 8, is_at(1000));
    serve_until(&rt, 4000, is_at(1000));
}
