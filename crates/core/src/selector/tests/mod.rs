//! The learner's promises, on scripted times.
//!
//! A seed fixes both the search and the noise. A rule must hold for [`every_seed`], and a
//! statistical claim for [`most_seeds`] or on average. `KERNELYARD_FIRST_SEED=1000` runs them on
//! other seeds.

mod budget;
mod devices;
mod history;
mod host;

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use indexmap::IndexSet;

use super::context::Context;
use super::scripted::{ScriptedRuntime, device, run_trial};
use super::tuner::{ProblemTuner, TrialPlanner};
use crate::kernel::{ComputeKernel, DeviceKind, Problem};
use crate::message::{DeviceId, KernelSelection, Reason, Sample, Standing};
use crate::route::Choice;
use crate::settings;

/// The default budget, as a share of the time that `frozen` mode would take.
const BUDGET: f64 = 0.05;

fn seeds(count: u64) -> Range<u64> {
    let first = std::env::var("KERNELYARD_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    first..first + count
}

fn every_seed(count: u64, test: impl Fn(u64)) {
    for seed in seeds(count) {
        // Shown only if the test fails.
        println!("seed {seed}");
        test(seed);
    }
}

/// The claim must be true for at least four seeds in five.
#[track_caller]
fn most_seeds(count: u64, claim: impl Fn(u64) -> bool) {
    let failures = Vec::from_iter(seeds(count).filter(|&seed| !claim(seed)));
    assert!(5 * failures.len() as u64 <= count, "it is false for the seeds {failures:?}");
}

/// A runtime with one kernel of this many variants. The first is the reference.
fn runtime(variants: i64, seed: u64) -> ScriptedRuntime {
    let toml = format!(
        "[operation]\nname = 'op'\nargs = [{{ name = 'out', access = 'write', type = 'f32', shape = ['n'] }}]
        [[kernel]]\nname = 'k'\nfunction = 'none'\nany_shape = true\nreference = true\ntune = {{ V = {:?} }}",
        Vec::from_iter(0..variants)
    );
    let settings = settings::Selector { seed, ..Default::default() };
    ScriptedRuntime::new(&toml, settings, None, Default::default()).unwrap()
}

fn problem(runtime: &ScriptedRuntime, n: usize) -> Problem {
    Problem::new(&runtime.implementations.operation, [("n", n)]).unwrap()
}

fn variant(kernel: &ComputeKernel) -> usize {
    kernel.point.0 as usize
}

/// Returns the variant that served each job. A run takes `micros(variant, is_trial)`.
fn serve(
    rt: &mut ScriptedRuntime,
    jobs: usize,
    mut micros: impl FnMut(usize, bool) -> f64,
) -> Vec<usize> {
    let problem = problem(rt, 4096);
    let mut run = |kernel: &ComputeKernel, is_trial| {
        Some(Duration::from_secs_f64(1e-6 * micros(variant(kernel), is_trial)))
    };
    (0..jobs).map(|_| variant(&rt.serve(&problem, &mut run).unwrap().kernel)).collect()
}

/// The variant that served the last of some jobs.
fn winner_after(
    rt: &mut ScriptedRuntime,
    jobs: usize,
    micros: impl FnMut(usize, bool) -> f64,
) -> usize {
    serve(rt, jobs, micros)[jobs - 1]
}

fn explain(rt: &ScriptedRuntime) -> KernelSelection {
    rt.learner.explain(&problem(rt, 4096)).unwrap()
}

/// A nearly normal factor, with mean 1 and this standard deviation.
fn noise(random: &mut Rng, deviation: f64) -> f64 {
    1.0 + deviation * ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0)
}

fn is_within_one_percent(time: Option<Duration>, micros: f64) -> bool {
    time.is_some_and(|time| (time.as_secs_f64() * 1e6 / micros - 1.0).abs() < 0.01)
}

#[test]
fn a_winner_that_slows_down_is_replaced_within_200_jobs_and_returns_when_it_recovers() {
    // Every job of a millisecond is timed, but only one in 64 of the short ones.
    for unit in [1000.0, 5.0] {
        most_seeds(5, |seed| {
            let (mut rt, mut random) = (runtime(4, seed), Rng::with_seed(seed));
            let mut time = |slowdown: f64, variant: usize| {
                unit * [2.5, slowdown, 1.4, 1.9][variant] * noise(&mut random, 0.03)
            };
            let first = winner_after(&mut rt, 5000, |variant, _| time(1.0, variant));
            let slowed = serve(&mut rt, 3000, |variant, _| time(3.0, variant));
            let is_explained = explain(&rt).reason == Reason::Drift
                && rt.learner.statistics().candidate_drifts > 0;
            let last = winner_after(&mut rt, 20_000, |variant, _| time(1.0, variant));
            (first, last) == (1, 1) && slowed[200..].iter().all(|&it| it == 2) && is_explained
        });
    }
}

#[test]
fn the_winner_is_the_fastest_among_jobs_and_not_in_trials() {
    most_seeds(5, |seed| {
        let (mut rt, mut random) = (runtime(6, seed), Rng::with_seed(seed));
        let (alone, in_place) = ([200, 60, 70, 80, 90, 150], [220, 130, 140, 100, 125, 160]);
        let served = serve(&mut rt, 60_000, |variant, is_trial| {
            f64::from(if is_trial { alone } else { in_place }[variant]) * noise(&mut random, 0.02)
        });
        served[30_000..].iter().filter(|&&variant| variant == 3).count() > 27_000
    });
}

/// Twelve variants. The times of 9 and 11 are given, and 10 is the fastest of the others.
fn twelve_variants(ninth: f64, eleventh: f64) -> impl Fn(usize, bool) -> f64 {
    move |variant, _| match variant {
        9 => ninth,
        11 => eleventh,
        _ => 3000.0 - 100.0 * variant as f64,
    }
}

#[test]
fn a_winner_that_slows_down_however_soon_after_it_won_returns_when_it_recovers() {
    every_seed(11, |seed| {
        let (mut rt, jobs_as_winner) = (runtime(12, seed), seed as usize % 11);
        let (fast, slow) = (twelve_variants(1000.0, 1900.0), twelve_variants(4000.0, 1900.0));
        assert!((0..20_000).any(|_| winner_after(&mut rt, 1, &fast) == 9));
        serve(&mut rt, jobs_as_winner, &fast);
        assert_eq!(winner_after(&mut rt, 5000, &slow), 11);
        assert_eq!(winner_after(&mut rt, 40_000, &fast), 9);
    });
}

#[test]
fn either_of_two_winners_that_slowed_down_in_turn_returns_when_it_recovers() {
    every_seed(2, |seed| {
        for (ninth, eleventh, recovered) in [(1000.0, 4000.0, 9), (4000.0, 1500.0, 11)] {
            let mut rt = runtime(12, seed);
            assert_eq!(winner_after(&mut rt, 20_000, twelve_variants(1000.0, 1500.0)), 9);
            assert_eq!(winner_after(&mut rt, 5000, twelve_variants(4000.0, 1500.0)), 11);
            assert_eq!(winner_after(&mut rt, 5000, twelve_variants(4000.0, 4000.0)), 10);
            assert_eq!(winner_after(&mut rt, 40_000, twelve_variants(ninth, eleventh)), recovered);
        }
    });
}

#[test]
fn the_prediction_error_is_the_factor_by_which_jobs_scatter() {
    let (mut rt, mut factors) = (runtime(1, 0), [1.1, 1.0 / 1.1].into_iter().cycle());
    assert_eq!(rt.learner.statistics().prediction_error, None);
    serve(&mut rt, 5000, |_, _| 5000.0 * factors.next().unwrap());
    // Any prediction between the two times is off by this much on average.
    let error = rt.learner.statistics().prediction_error.unwrap();
    assert!((error - 1.1).abs() < 0.01, "{error}");
}

#[test]
fn drift_is_not_the_reason_for_a_winner_that_would_have_won_anyway() {
    every_seed(10, |seed| {
        let mut rt = runtime(40, seed);
        let time = |reference: f64, others: f64| {
            move |variant, _| if variant == 0 { reference } else { others }
        };
        serve(&mut rt, 100, time(1000.0, 2000.0));
        serve(&mut rt, 100, time(1500.0, 2000.0));
        assert_eq!(rt.learner.statistics().candidate_drifts, 1);
        assert_ne!(winner_after(&mut rt, 2000, time(1500.0, 500.0)), 0);
        assert_ne!(explain(&rt).reason, Reason::Drift);
    });
}

#[test]
fn a_whole_device_that_slows_down_and_recovers_changes_the_times_and_not_the_choice() {
    every_seed(10, |seed| {
        let mut rt = runtime(4, seed);
        let time = |slowdown: f64| {
            move |variant: usize, _| slowdown * [2500.0, 1000.0, 1400.0, 1900.0][variant]
        };
        serve(&mut rt, 5000, time(1.0));
        for (drifts, slowdown) in [(1, 3.0), (2, 1.0)] {
            assert!(serve(&mut rt, 500, time(slowdown)).iter().all(|&variant| variant == 1));
            let statistics = rt.learner.statistics();
            assert_eq!((statistics.device_drifts, statistics.candidate_drifts), (drifts, 0));
            let slowest = explain(&rt).alternatives.pop().unwrap();
            assert!(is_within_one_percent(slowest.time, slowdown * 2500.0), "{slowest:?}");
        }
    });
}

#[test]
fn a_search_starts_far_from_the_default() {
    // A blind choice would be in the far half for only half of the seeds.
    most_seeds(100, |seed| {
        let (mut rt, mut tried) = (runtime(1000, seed), IndexSet::new());
        serve(&mut rt, 10, |variant, _| {
            tried.insert(variant);
            1000.0
        });
        tried[1] >= 500
    });
}

#[test]
fn a_search_ends_after_128_variants_that_gain_under_two_percent() {
    every_seed(2, |seed| {
        let (mut rt, mut tried) = (runtime(1000, seed), IndexSet::new());
        // Each new variant is the best so far, by a tiny amount.
        serve(&mut rt, 20_000, |variant, _| 1000.0 - 0.02 * tried.insert_full(variant).0 as f64);
        assert_eq!((tried.len(), explain(&rt).searching), (1 + 128, false));
    });
}

#[test]
fn two_equal_candidates_with_noise_change_places_at_most_five_times_in_100_000_jobs_on_average() {
    let switches = Vec::from_iter(seeds(2).map(|seed| {
        let (mut rt, mut random) = (runtime(2, seed), Rng::with_seed(seed));
        let served = serve(&mut rt, 100_000, |_, _| 1000.0 * noise(&mut random, 0.1));
        served.windows(2).filter(|pair| pair[0] != pair[1]).count()
    }));
    assert!(switches.iter().sum::<usize>() <= 5 * switches.len(), "{switches:?}");
}

#[test]
fn a_device_that_heats_up_does_not_favour_what_was_tried_first() {
    most_seeds(10, |seed| {
        let (mut rt, mut runs) = (runtime(30, seed), 0.0);
        let winner = winner_after(&mut rt, 3000, |variant, _| {
            runs += 1.0;
            // Nothing in a variant's number hints at its time.
            let cold = if variant == 17 { 900.0 } else { 1000.0 + (variant * 7 % 13) as f64 };
            cold * (1.0 + runs / 1000.0)
        });
        winner == 17
    });
}

#[test]
fn spikes_and_cold_first_runs_change_neither_the_choice_nor_the_prediction() {
    most_seeds(10, |seed| {
        let (mut rt, mut random, mut seen) =
            (runtime(6, seed), Rng::with_seed(seed), HashSet::new());
        let served = serve(&mut rt, 30_000, |variant, _| {
            let factor = if seen.insert(variant) {
                20.0
            } else if random.u32(..50) == 0 {
                100.0
            } else {
                1.0
            };
            factor * [2000.0, 1500.0, 1800.0, 1000.0, 1200.0, 3000.0][variant]
        });
        served[25_000..].iter().all(|&variant| variant == 3)
            && is_within_one_percent(explain(&rt).chosen.time, 1000.0)
    });
}

/// The winner and its explanation, where two variants take these many ticks of a coarse clock.
fn on_a_coarse_clock(ticks: [f64; 2], jobs: usize, seed: u64) -> (usize, KernelSelection) {
    let (mut rt, mut random) = (runtime(2, seed), Rng::with_seed(seed));
    let time = |variant: usize, _| 1000.0 * (ticks[variant] + random.f64()).floor();
    (winner_after(&mut rt, jobs, time), explain(&rt))
}

#[test]
fn a_coarse_clock_ranks_times_that_are_less_than_a_tick_apart() {
    most_seeds(10, |seed| on_a_coarse_clock([1.9, 1.1], 5000, seed).0 == 1);
    most_seeds(10, |seed| on_a_coarse_clock([1.1, 1.9], 5000, seed).0 == 0);
}

#[test]
fn a_time_of_zero_wins_nothing() {
    every_seed(5, |seed| {
        // Both read either zero or one tick, so they are tied once the rival has read a tick.
        let (winner, selection) = on_a_coarse_clock([0.6, 0.1], 20_000, seed);
        let is_rival_timed = selection.alternatives[0].time.is_some();
        let reason = if is_rival_timed { Reason::Tied } else { Reason::Reference };
        assert_eq!((winner, selection.reason), (0, reason));
    });
}

#[test]
fn a_proven_rival_that_looks_faster_but_has_yet_to_win_is_given_as_the_reason() {
    let mut was_challenged = false;
    for seed in seeds(20) {
        let (mut rt, mut random) = (runtime(2, seed), Rng::with_seed(seed));
        for _ in 0..2000 {
            serve(&mut rt, 1, |variant, _| {
                [1000.0, 250.0][variant] * noise(&mut random, 0.5).exp()
            });
            let KernelSelection { chosen, alternatives, reason, .. } = explain(&rt);
            let has_challenger = alternatives
                .iter()
                .any(|it| it.standing == Standing::Proven && it.time < chosen.time);
            if reason != Reason::Tied {
                assert_eq!(reason == Reason::Challenged, has_challenger, "seed {seed}: {reason:?}");
            }
            was_challenged |= reason == Reason::Challenged;
        }
    }
    assert!(was_challenged);
}

#[test]
fn a_length_that_grows_with_every_job_is_learned_without_a_search_for_each_and_in_bounded_memory() {
    every_seed(1, |seed| {
        // More shapes than the 8,192 that are remembered.
        let (mut rt, lengths) = (runtime(8, seed), 1000..10_000);
        let mut run = |kernel: &ComputeKernel, _| {
            let per_byte = if variant(kernel) == 5 { 100 } else { 300 };
            Some(Duration::from_nanos(kernel.problem().bytes() * per_byte))
        };
        let served = Vec::from_iter(
            lengths.map(|n| variant(&rt.serve(&problem(&rt, n), &mut run).unwrap().kernel)),
        );
        // A job on another variant loses twice the best time. Exploring may lose the budget.
        let learned = &served[served.len() / 2..];
        let lost = 2.0 * learned.iter().filter(|&&variant| variant != 5).count() as f64;
        assert!(lost <= BUDGET * learned.len() as f64, "{lost}");

        let statistics = rt.learner.statistics();
        // A search for each shape would take seven trials for each job.
        assert!(statistics.trials < served.len() as u64 / 10, "{statistics:?}");
        assert!(statistics.problems <= 8192 && rt.routes.len() <= 8192, "{statistics:?}");
        // A time that is 10% off would be worth a new plan.
        assert!(statistics.new_shape_prediction_error.unwrap() < 1.1, "{statistics:?}");
    });
}

fn with_a_cpu_and(kind: DeviceKind) -> Context {
    Context::new(
        vec![device(DeviceKind::Cpu), device(kind)],
        Default::default(),
        Default::default(),
    )
}

#[test]
fn tuning_has_several_variants_compiled_at_once_and_serving_only_one() {
    for (is_tuning, upcoming) in [(true, 5), (false, 0)] {
        let (rt, mut context) = (runtime(40, 0), with_a_cpu_and(DeviceKind::DiscreteGpu));
        context.tuning_threads = 6;
        let mut tuner = ProblemTuner::new(problem(&rt, 4096), &rt.implementations, &context);
        tuner.count_tuning_call(is_tuning, &context);
        tuner.devices[0].candidates[0].add_sample(1.0);
        let (kernel, time) =
            (tuner.devices[1].candidates[0].kernel.clone(), Duration::from_millis(1));
        let sample = Sample { device: DeviceId(1), kernel, time, jobs: 100, replay_on_cpu: None };
        for _ in 0..8 {
            tuner.record_sample(&sample, &context);
        }
        let mut planner =
            TrialPlanner { tuner: &mut tuner, context: &context, random: &mut Rng::with_seed(0) };
        let trial = planner.next_trial(0, |_| 1.0).unwrap();
        let variants = HashSet::<_>::from_iter(trial.upcoming.iter().map(|each| variant(each)));
        assert_eq!(variants.len(), upcoming);
    }
}

#[test]
fn a_shape_too_large_for_a_proof_of_its_own_is_tuned_with_proofs_at_small_shapes() {
    every_seed(10, |seed| {
        let mut rt = runtime(3, seed);
        let [small, large] = [4096, 16_384].map(|n| problem(&rt, n));
        let mut run = |kernel: &ComputeKernel, _| {
            let share_of_large = kernel.problem().bytes() as f64 / large.bytes() as f64;
            Some(Duration::from_secs_f64([0.8, 0.4, 0.6][variant(kernel)] * share_of_large))
        };
        for problem in [&large, &small] {
            rt.learner.count_tuning_call(problem.clone(), true);
            let served = (0..50).map(|_| rt.serve(problem, &mut run).unwrap()).last();
            rt.learner.count_tuning_call(problem.clone(), false);
            assert_eq!(variant(&served.unwrap().kernel), 1);
        }
    });
}
