//! Which of several devices get jobs and trials.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;

use super::*;

/// What is expected of another device, once the CPU has run a job of 100 MB in this time.
fn expected_on(kind: DeviceKind, time: Duration) -> Duration {
    let (rt, context) = (runtime(1, 0), with_a_cpu_and(kind));
    let mut tuner = ProblemTuner::new(problem(&rt, 25_000_000), &rt.implementations, &context);
    let kernel = tuner.devices[0].candidates[0].kernel.clone();
    tuner.record_sample(
        &Sample { device: DeviceId(0), kernel, time, jobs: 1, replay_on_cpu: None },
        &context,
    );
    Duration::from_secs_f64(tuner.devices[1].ranking_time(&context))
}

#[test]
fn a_cpu_under_load_does_not_lose_its_jobs_to_an_untried_software_gpu() {
    let time = Duration::from_millis(500);
    assert!(expected_on(DeviceKind::SoftwareGpu, time) > time);
}

#[test]
fn a_job_that_touches_little_of_its_arguments_is_not_taken_to_be_long_on_an_untried_device() {
    let [whole, little] =
        [5000, 2].map(|micros| expected_on(DeviceKind::DiscreteGpu, Duration::from_micros(micros)));
    // By the roofline, reading all 100 MB takes 250 µs, and a launch takes 10.
    assert!(whole.as_micros() >= 250 && little.as_micros() < 2 * 10, "{whole:?} {little:?}");
}

#[test]
fn a_slow_device_gets_no_trial_while_its_jobs_may_yet_move_to_a_far_faster_one() {
    let (rt, context) = (runtime(4, 0), with_a_cpu_and(DeviceKind::DiscreteGpu));
    // A job has 2 GB. A trial takes a second to move that, and a GPU 5 ms to read it.
    let mut tuner = ProblemTuner::new(problem(&rt, 500_000_000), &rt.implementations, &context);
    let (kernel, time) = (tuner.devices[0].candidates[0].kernel.clone(), Duration::from_millis(40));
    let sample = Sample { device: DeviceId(0), kernel, time, jobs: 1, replay_on_cpu: None };
    let first_trial = (1..100).find_map(|jobs| {
        tuner.record_sample(&sample, &context);
        let mut planner =
            TrialPlanner { tuner: &mut tuner, context: &context, random: &mut Rng::with_seed(0) };
        Some((jobs, planner.next_trial(0, |_| 1.0)?.candidate.device))
    });
    assert!(matches!(first_trial, Some((25..=26, DeviceId(0)))), "{first_trial:?}");
}

#[test]
fn the_cpu_gets_no_trial_of_a_job_whose_replay_would_be_far_slower_there() {
    for (replay_on_cpu, is_tried) in [(None, true), (Some(2.0), true), (Some(20.0), false)] {
        let (rt, context) = (runtime(4, 0), with_a_cpu_and(DeviceKind::DiscreteGpu));
        let mut tuner = ProblemTuner::new(problem(&rt, 64), &rt.implementations, &context);
        let (device, time) = (DeviceId(1), Duration::from_micros(10));
        let (kernel, mut tried) = (tuner.devices[1].candidates[0].kernel.clone(), HashSet::new());
        let (sample, mut random) =
            (Sample { device, kernel, time, jobs: 1000, replay_on_cpu }, Rng::with_seed(0));
        for id in 0..200 {
            tuner.record_sample(&sample, &context);
            let mut planner =
                TrialPlanner { tuner: &mut tuner, context: &context, random: &mut random };
            if let Some(trial) = planner.next_trial(id, |_| 1.0) {
                tried.insert(trial.candidate.device);
                let result = run_trial(trial, &mut |_: &ComputeKernel, _| Some(time));
                tuner.record_trial(&result, &context);
            }
        }
        assert_eq!((tried.contains(&DeviceId(0)), tried.contains(&device)), (is_tried, true));
    }
}

/// Serves jobs on a device of some kind and a GPU, whose variants take `micros(device, variant)`. Checks the budget
/// after every job. Returns the last job's time, and how many variants the GPU tried beside its
/// reference.
fn serve_on_two_devices(
    first: DeviceKind,
    seed: u64,
    micros: impl Fn(usize, usize) -> f64,
) -> (f64, usize) {
    let devices = vec![device(first), device(DeviceKind::DiscreteGpu)];
    let (rt, context) =
        (runtime(24, seed), Context::new(devices, Default::default(), Default::default()));
    let mut tuner = ProblemTuner::new(problem(&rt, 4096), &rt.implementations, &context);
    let (mut random, mut tried) = (Rng::with_seed(seed), HashSet::new());
    let (mut total, mut longest_trial_run, mut last) = (0.0, 0.0f64, 0.0);
    for job in 1..40_000 {
        let Choice { device, kernel, .. } = tuner.route(&context).unwrap().plan()[0].clone();
        last = micros(device.0, variant(&kernel));
        total += last;
        let time = Duration::from_secs_f64(1e-6 * last);
        tuner.record_sample(
            &Sample { device, kernel, time, jobs: 1, replay_on_cpu: None },
            &context,
        );

        let mut planner =
            TrialPlanner { tuner: &mut tuner, context: &context, random: &mut random };
        if let Some(trial) = planner.next_trial(job, |_| f64::MAX) {
            let device = trial.candidate.device.0;
            let result = run_trial(trial, &mut |kernel: &ComputeKernel, _| {
                let time = micros(device, variant(kernel));
                tried.insert((device, variant(kernel)));
                total += time;
                longest_trial_run = longest_trial_run.max(time);
                Some(Duration::from_secs_f64(1e-6 * time))
            });
            tuner.record_trial(&result, &context);
        }
        // Frozen mode would pay for one job on the GPU too, to find that it is slower.
        let frozen = micros(1, 0) + micros(0, 0) * job as f64;
        assert!(total <= (1.0 + BUDGET) * frozen + longest_trial_run, "{total} at job {job}");
        if job % 100 == 0 && !tuner.explain(&context).unwrap().searching {
            break;
        }
    }
    (last, tried.iter().filter(|&&(device, variant)| device == 1 && variant != 0).count())
}

#[test]
fn a_device_whose_reference_is_far_behind_is_searched_within_the_budget_and_wins() {
    every_seed(3, |seed| {
        // Most of the GPU's variants are as slow as its reference.
        let micros = |device, variant: usize| match (device, variant) {
            (0, _) => 1000.0,
            (_, 17) => 300.0,
            _ => 12_000.0,
        };
        assert_eq!(serve_on_two_devices(DeviceKind::Cpu, seed, micros).0, 300.0);
        // The same beside another card, if both are far faster than the roofline's 10 µs.
        let on_fast_cards = |device, variant| micros(device, variant) / 1000.0;
        assert_eq!(serve_on_two_devices(DeviceKind::DiscreteGpu, seed, on_fast_cards).0, 0.3);
    });
}

#[test]
fn a_device_that_stays_far_behind_gets_few_trials_and_one_at_its_roofline_gets_none() {
    let (last, tried) =
        serve_on_two_devices(DeviceKind::Cpu, 0, |device, _| [1000.0, 200_000.0][device]);
    assert_eq!((last, tried), (1000.0, 2));
    // Nothing on a GPU beats a job that is shorter than a launch.
    assert_eq!(serve_on_two_devices(DeviceKind::Cpu, 0, |device, _| [1.0, 10.0][device]), (1.0, 0));
}
