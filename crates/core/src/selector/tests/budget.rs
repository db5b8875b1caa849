//! What trials may cost, and who pays for them.

use std::time::Duration;

use fastrand::Rng;

use super::{BUDGET, every_seed, explain, most_seeds, noise, problem, runtime, serve};
use super::{variant, winner_after};
use crate::kernel::ComputeKernel;
use crate::message::{DeviceId, Sample};
use crate::selector::context::Context;
use crate::selector::scripted::{device, run_trial};
use crate::selector::tuner::{ProblemTuner, TrialPlanner};

#[test]
fn learning_keeps_to_its_budget_at_every_job_and_takes_under_one_percent_once_it_has_stopped() {
    // The first reference is the fastest variant, and the second is the slowest.
    for reference in [1000.0, 8000.0] {
        every_seed(2, |seed| {
            let (mut rt, mut random) = (runtime(60, seed), Rng::with_seed(seed));
            let time = |variant: usize| {
                if variant == 0 { reference } else { 1100.0 + 100.0 * (variant * 37 % 60) as f64 }
            };
            let (mut total, mut longest_trial_run) = (0.0, 0.0f64);
            let has_stopped = (1..100_000).any(|jobs| {
                serve(&mut rt, 1, |variant, is_trial| {
                    total += time(variant);
                    if is_trial {
                        longest_trial_run = longest_trial_run.max(time(variant));
                    }
                    time(variant) * noise(&mut random, 0.02)
                });
                let allowed = (1.0 + BUDGET) * reference * f64::from(jobs) + longest_trial_run;
                assert!(total <= allowed, "{total} is over {allowed} at job {jobs}");
                !explain(&rt).searching
            });
            assert!(has_stopped);

            let (mut serving, mut learning) = (0.0, 0.0);
            serve(&mut rt, 20_000, |variant, is_trial| {
                *if is_trial { &mut learning } else { &mut serving } += time(variant);
                time(variant) * noise(&mut random, 0.02)
            });
            assert!(learning > 0.0 && learning < 0.01 * serving, "{learning} beside {serving}");
        });
    }
}

#[test]
fn a_slower_rival_that_wins_by_luck_is_replaced_before_it_has_lost_the_budget() {
    most_seeds(10, |seed| {
        let (mut rt, mut random, mut is_lucky) = (runtime(2, seed), Rng::with_seed(seed), true);
        let served = serve(&mut rt, 4000, |variant, is_trial| {
            // The rival looks fast until it serves. Then it is 30% slower, and very noisy.
            is_lucky &= variant == 0 || is_trial;
            match variant {
                0 => 1000.0,
                _ if is_lucky => 800.0,
                _ => 1300.0 * (0.1 + 1.8 * random.f64()),
            }
        });
        let lost = 0.3 * served.iter().filter(|&&variant| variant == 1).count() as f64;
        lost > 0.0 && lost <= BUDGET * served.len() as f64
    });
}

#[test]
fn a_shape_that_is_far_slower_than_predicted_is_still_audited_and_tuned() {
    every_seed(5, |seed| {
        let mut rt = runtime(3, seed);
        assert_eq!(winner_after(&mut rt, 3000, |variant, _| [400.0, 100.0, 200.0][variant]), 1);

        let (slow, audits) = (problem(&rt, 8192), rt.learner.statistics().audits);
        let mut run =
            |kernel: &ComputeKernel, _| Some(Duration::from_millis([80, 40, 20][variant(kernel)]));
        let served = (0..2000).map(|_| variant(&rt.serve(&slow, &mut run).unwrap().kernel));
        let served = Vec::from_iter(served);
        assert_eq!([served[0], served[1999]], [1, 2]);
        assert!(rt.learner.statistics().audits > audits);
    });
}

#[test]
fn a_hopeless_variant_runs_once() {
    every_seed(2, |seed| {
        let (mut rt, mut runs) = (runtime(3, seed), 0);
        let winner = winner_after(&mut rt, 100_000, |variant, _| {
            runs += usize::from(variant == 1);
            [2000.0, 200_000.0, 1000.0][variant]
        });
        assert_eq!((runs, winner), (1, 2));
    });
}

/// The jobs of a millisecond after which a rival serves, whose first trial costs as much as 200 of them.
/// The device has `funds`, however much is spent.
fn jobs_until_it_serves(rival_micros: u64, funds: f64, is_first_decided: bool) -> Option<usize> {
    let devices = vec![device(crate::kernel::DeviceKind::Cpu)];
    let (rt, context) =
        (runtime(2, 0), Context::new(devices, Default::default(), Default::default()));
    let mut tuner = ProblemTuner::new(problem(&rt, 64), &rt.implementations, &context);
    let time =
        |kernel: &ComputeKernel| Duration::from_micros([1000, rival_micros][variant(kernel)]);
    let (mut random, mut trials) = (Rng::with_seed(0), 0);
    (0..20_000).position(|id| {
        let kernel = tuner.devices[0].candidates.serving().unwrap().kernel.clone();
        let (has_won, time_taken) = (variant(&kernel) == 1, time(&kernel));
        let sample =
            Sample { device: DeviceId(0), kernel, time: time_taken, jobs: 1, replay_on_cpu: None };
        tuner.record_sample(&sample, &context);
        let mut planner =
            TrialPlanner { tuner: &mut tuner, context: &context, random: &mut random };
        if let Some(trial) = planner.next_trial(id, |_| funds) {
            let mut result = run_trial(trial, &mut |kernel: &ComputeKernel, _| Some(time(kernel)));
            trials += 1;
            if trials == 1 && is_first_decided {
                result.cost = 0.2;
            } else if trials == 1 {
                result.times.clear();
            }
            tuner.record_trial(&result, &context);
        }
        has_won
    })
}

#[test]
fn a_problem_in_debt_borrows_to_prove_a_far_faster_rival_if_the_device_has_funds() {
    assert!(jobs_until_it_serves(100, 1.0, true).unwrap() < 400);
    assert!(jobs_until_it_serves(800, 1.0, true).unwrap() > 4000);
    assert_eq!(jobs_until_it_serves(100, 0.0, true), None);
}

#[test]
fn one_trial_that_shows_nothing_does_not_stop_a_search() {
    assert!(jobs_until_it_serves(100, 1.0, false).unwrap() < 200);
}
