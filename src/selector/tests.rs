//! The learner on scripted times, where a hundred thousand jobs take a moment.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;

use super::Context;
use super::bench::Bench;
use super::study::Study;
use crate::config;
use crate::device::Device;
use crate::device::sim::Sim;
use crate::kernel::{ComputeKernel, DeviceKind, Problem};
use crate::message::{DeviceId, KernelSelection, Reason, Sample};

/// An operation whose reference is `V=0`, among this many variants.
fn bench(variants: i64, seed: u64) -> Bench {
    let toml = format!(
        "[operation]\nname = 'op'\nargs = [{{ name = 'out', access = 'write', type = 'f32', shape = ['n'] }}]
        [[kernel]]\nname = 'k'\nfunction = 'none'\nany_shape = true\nreference = true\ntune = {{ V = {:?} }}",
        Vec::from_iter(0..variants)
    );
    Bench::new(&toml, config::Selector { seed, ..Default::default() }, None).unwrap()
}

fn problem(bench: &Bench, n: usize) -> Problem {
    Problem::new(&bench.all.operation, [("n", n)]).unwrap()
}

fn variant(kernel: &ComputeKernel) -> usize {
    kernel.point.0 as usize
}

/// The variant that served each job, where a run takes `micros(variant, is_trial)`.
fn serve(bench: &mut Bench, jobs: usize, mut micros: impl FnMut(usize, bool) -> f64) -> Vec<usize> {
    let problem = problem(bench, 4096);
    let mut run = |kernel: &ComputeKernel, is_trial| {
        Some(Duration::from_secs_f64(1e-6 * micros(variant(kernel), is_trial)))
    };
    (0..jobs).map(|_| variant(&bench.serve(&problem, &mut run).unwrap().kernel)).collect()
}

fn explain(bench: &Bench) -> KernelSelection {
    bench.learner.explain(&problem(bench, 4096)).unwrap()
}

fn switches(served: &[usize]) -> usize {
    served.windows(2).filter(|pair| pair[0] != pair[1]).count()
}

/// Nearly normal, with this standard deviation about 1.
fn noise(random: &mut Rng, deviation: f64) -> f64 {
    1.0 + deviation * ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0)
}

#[test]
fn a_winner_that_slows_down_is_left_within_200_jobs_and_taken_back_when_it_recovers() {
    // Of the shortest jobs, only one in 64 is timed.
    for (seed, unit) in [(0, 1000.0), (1, 1000.0), (2, 5.0), (3, 5.0)] {
        let (mut bench, mut random) = (bench(4, seed), Rng::with_seed(seed));
        let mut time = |hot: f64, variant: usize| {
            unit * [2.5, hot, 1.4, 1.9][variant] * noise(&mut random, 0.03)
        };
        assert_eq!(serve(&mut bench, 5000, |variant, _| time(1.0, variant)).pop(), Some(1));
        let served = serve(&mut bench, 3000, |variant, _| time(3.0, variant));
        assert!(
            served[200..].iter().all(|&variant| variant == 2),
            "{unit}: {:?}",
            served.iter().position(|&v| v == 2)
        );
        assert_eq!(
            (explain(&bench).reason, bench.learner.statistics().candidate_drifts),
            (Reason::Drift, 1)
        );
        assert_eq!(serve(&mut bench, 20_000, |variant, _| time(1.0, variant)).pop(), Some(1));
    }
}

#[test]
fn a_winner_that_slows_down_at_any_age_is_taken_back_when_it_recovers() {
    for age in 1..12 {
        let mut bench = bench(12, 0);
        let time = |hot: f64| {
            move |variant: usize, _| {
                if variant == 9 { hot } else { 3000.0 - 100.0 * variant as f64 }
            }
        };
        assert!((0..20_000).any(|_| serve(&mut bench, 1, time(1000.0)) == [9]));
        serve(&mut bench, age - 1, time(1000.0));
        assert_eq!(serve(&mut bench, 5000, time(4000.0)).pop(), Some(11), "{age}");
        assert_eq!(serve(&mut bench, 40_000, time(1000.0)).pop(), Some(9), "{age}");
    }
}

#[test]
fn each_of_two_winners_that_slowed_down_in_turn_is_taken_back_when_it_recovers() {
    for (first, second, back) in [(1000.0, 4000.0, 9), (4000.0, 1500.0, 11)] {
        let mut bench = bench(12, 0);
        let mut last = |jobs, first, second| {
            let time = |variant, _| match variant {
                9 => first,
                11 => second,
                _ => 3000.0 - 100.0 * variant as f64,
            };
            serve(&mut bench, jobs, time).pop()
        };
        assert_eq!(last(20_000, 1000.0, 1500.0), Some(9));
        assert_eq!(last(5000, 4000.0, 1500.0), Some(11));
        assert_eq!(last(5000, 4000.0, 4000.0), Some(10));
        assert_eq!(last(40_000, first, second), Some(back));
    }
}

#[test]
fn the_prediction_error_is_the_factor_by_which_jobs_scatter() {
    let (mut bench, mut factors) = (bench(1, 0), [1.1, 1.0 / 1.1].into_iter().cycle());
    assert_eq!(bench.learner.statistics().prediction_error, None);
    serve(&mut bench, 5000, |_, _| 5000.0 * factors.next().unwrap());
    let error = bench.learner.statistics().prediction_error.unwrap();
    assert!((1.09..1.12).contains(&error), "{error}");
}

#[test]
fn drift_is_not_the_reason_for_a_winner_that_would_have_won_anyway() {
    let mut bench = bench(40, 0);
    let time = |reference: f64| move |variant, _| if variant == 0 { reference } else { 2000.0 };
    serve(&mut bench, 100, time(1000.0));
    serve(&mut bench, 100, time(1500.0));
    assert_eq!(bench.learner.statistics().candidate_drifts, 1);
    let served = serve(&mut bench, 2000, |variant, _| if variant == 0 { 1500.0 } else { 500.0 });
    assert_ne!(served[1999], 0);
    assert_ne!(explain(&bench).reason, Reason::Drift);
}

#[test]
fn a_whole_device_that_slows_down_and_recovers_changes_the_times_and_not_the_choice() {
    let mut bench = bench(4, 0);
    let time =
        |pace: f64| move |variant: usize, _| pace * [2500.0, 1000.0, 1400.0, 1900.0][variant];
    serve(&mut bench, 5000, time(1.0));
    for (drifts, pace) in [(1, 3.0), (2, 1.0)] {
        assert!(serve(&mut bench, 500, time(pace)).iter().all(|&variant| variant == 1));
        let (statistics, slowest) =
            (bench.learner.statistics(), explain(&bench).alternatives.pop().unwrap());
        assert_eq!((statistics.device_drifts, statistics.candidate_drifts), (drifts, 0));
        assert!(
            (slowest.time.unwrap().as_secs_f64() / (pace * 2500e-6) - 1.0).abs() < 0.01,
            "{slowest:?}"
        );
    }
}

#[test]
fn a_search_starts_far_from_the_default_and_ends_soon_where_gains_are_trifles() {
    let (mut bench, mut tried) = (bench(1000, 0), indexmap::IndexSet::new());
    // Each new variant is the best so far.
    serve(&mut bench, 20_000, |variant, _| 1000.0 - 0.02 * tried.insert_full(variant).0 as f64);
    assert!(tried[1] > 500 && tried[2] > 900, "{tried:?}");
    assert_eq!((tried.len(), explain(&bench).searching), (129, false));
}

#[test]
fn two_equal_candidates_with_noise_seldom_change_places() {
    for seed in 0..5 {
        let (mut bench, mut random) = (bench(2, seed), Rng::with_seed(seed));
        let served = serve(&mut bench, 100_000, |_, _| 1000.0 * noise(&mut random, 0.1));
        assert!(switches(&served) <= 5, "seed {seed}: {} switches", switches(&served));
    }
}

#[test]
fn a_device_that_heats_up_does_not_favour_what_was_tried_first() {
    for seed in 0..5 {
        let (mut bench, mut runs) = (bench(30, seed), 0.0);
        let served = serve(&mut bench, 3000, |variant, _| {
            runs += 1.0;
            // Nothing in a variant's number hints at its time.
            (1.0 + runs / 1000.0)
                * if variant == 17 { 900.0 } else { 1000.0 + (variant * 7 % 13) as f64 }
        });
        assert_eq!(served[2999], 17, "seed {seed}");
    }
}

#[test]
fn spikes_and_cold_first_runs_change_neither_the_choice_nor_the_prediction() {
    for seed in 0..20 {
        let (mut bench, mut random, mut seen) =
            (bench(6, seed), Rng::with_seed(seed), HashSet::new());
        let served = serve(&mut bench, 30_000, |variant, _| {
            let factor = if seen.insert(variant) {
                20.0
            } else if random.u32(..50) == 0 {
                100.0
            } else {
                1.0
            };
            factor * [2000.0, 1500.0, 1800.0, 1000.0, 1200.0, 3000.0][variant]
        });
        assert!(served[25_000..].iter().all(|&variant| variant == 3), "seed {seed}");
        assert_eq!(
            explain(&bench).chosen.time.map(|time| time.as_secs_f64().mul_add(1e6, 0.5) as u32),
            Some(1000)
        );
    }
}

#[test]
fn a_coarse_clock_ranks_correctly_or_reports_a_tie_and_no_time_wins_nothing() {
    let on_clock = |times: [f64; 2], seed| {
        let (mut bench, mut random) = (bench(2, seed), Rng::with_seed(seed));
        let served = serve(&mut bench, 20_000, |variant, _| {
            1000.0 * (times[variant] + random.f64()).floor()
        });
        (served[19_999], explain(&bench).reason)
    };
    for seed in 0..5 {
        assert_eq!(on_clock([1.9, 1.1], seed).0, 1);
        assert_eq!(on_clock([1.1, 1.9], seed).0, 0);
        // The second reads zero as a rule, and otherwise one tick, as the first does.
        assert_eq!(on_clock([0.6, 0.1], seed), (0, Reason::Tied));
    }
}

#[test]
fn a_proven_rival_that_has_yet_to_win_is_given_as_the_reason() {
    let (mut bench, mut random) = (bench(2, 0), Rng::with_seed(0));
    let mut reasons = Vec::new();
    for _ in 0..2000 {
        serve(&mut bench, 1, |variant, _| [1000.0, 250.0][variant] * noise(&mut random, 0.5).exp());
        reasons.push(explain(&bench).reason);
    }
    reasons.dedup();
    assert!(reasons.ends_with(&[Reason::Challenged, Reason::Fastest]), "{reasons:?}");
}

#[test]
fn learning_keeps_to_its_budget_at_every_job_and_takes_under_one_percent_once_it_has_stopped() {
    for reference in [1000.0, 8000.0] {
        let (mut bench, mut random) = (bench(60, 1), Rng::with_seed(1));
        let time = |variant: usize| {
            if variant == 0 { reference } else { 1100.0 + 100.0 * (variant * 37 % 60) as f64 }
        };
        let (mut total, mut frozen, mut longest) = (0.0, 0.0, 0.0f64);
        while frozen == 0.0 || explain(&bench).searching {
            serve(&mut bench, 1, |variant, is_trial| {
                (total, longest) = (
                    total + time(variant),
                    longest.max(if is_trial { time(variant) } else { 0.0 }),
                );
                time(variant) * noise(&mut random, 0.02)
            });
            frozen += reference;
            assert!(total <= 1.05 * frozen + longest, "{total} after {frozen}");
        }
        let mut spent = [0.0; 2];
        serve(&mut bench, 50_000, |variant, is_trial| {
            spent[usize::from(is_trial)] += time(variant);
            time(variant) * noise(&mut random, 0.02)
        });
        assert!(spent[1] > 0.0 && spent[1] < 0.01 * spent[0], "{spent:?}");
    }
}

#[test]
fn a_slower_rival_that_wins_by_luck_does_not_go_on_serving() {
    for seed in 0..10 {
        let (mut bench, mut random, mut is_lucky) = (bench(2, seed), Rng::with_seed(seed), true);
        let served = serve(&mut bench, 4000, |variant, is_trial| {
            is_lucky &= variant == 0 || is_trial;
            match variant {
                0 => 1000.0,
                _ if is_lucky => 800.0,
                _ => 1300.0 * (0.1 + 1.8 * random.f64()),
            }
        });
        let lucky = served.iter().filter(|&&variant| variant == 1).count();
        assert!((1..600).contains(&lucky), "seed {seed}: {lucky}");
    }
}

#[test]
fn a_hopeless_variant_runs_once() {
    let (mut bench, mut runs) = (bench(3, 0), 0);
    serve(&mut bench, 100_000, |variant, _| {
        runs += usize::from(variant == 1);
        [2000.0, 200_000.0, 1000.0][variant]
    });
    assert_eq!((runs, explain(&bench).chosen.to_string().as_str()), (1, "k V=2"));
}

#[test]
fn a_length_that_grows_with_every_job_is_learned_without_a_search_for_each_and_in_bounded_memory() {
    let (mut bench, mut served) = (bench(8, 0), Vec::new());
    for n in 1000..21_000 {
        let mut run = |kernel: &ComputeKernel, _| {
            Some(Duration::from_nanos(
                kernel.problem().bytes() * if variant(kernel) == 5 { 100 } else { 300 },
            ))
        };
        served.push(variant(&bench.serve(&problem(&bench, n), &mut run).unwrap().kernel));
    }
    let statistics = bench.learner.statistics();
    assert!(served[2000..].iter().filter(|&&variant| variant != 5).count() < 200);
    assert!(
        statistics.trials < 400 && statistics.problems <= 8192 && bench.routes.len() <= 8192,
        "{statistics:?}"
    );
    assert!(statistics.new_shape_prediction_error.unwrap() < 1.05, "{statistics:?}");
}

fn with_a_cpu_and(kind: DeviceKind) -> Context {
    let info = |kind| Sim::new("sim", kind, |_, _| Ok(Duration::ZERO)).info().clone();
    Context::new(vec![info(DeviceKind::Cpu), info(kind)], Default::default(), Default::default())
}

/// What is expected of another device, once the CPU has run a job of 100 MB in this time.
fn foreseen(kind: DeviceKind, time: Duration) -> Duration {
    let (bench, context) = (bench(1, 0), with_a_cpu_and(kind));
    let mut study = Study::new(problem(&bench, 25_000_000), &bench.all, &context);
    let kernel = study.lanes[0].records[0].kernel.clone();
    study.sample(&Sample { device: DeviceId(0), kernel, time, jobs: 1 }, &context);
    Duration::from_secs_f64(study.lanes[1].outlook(&context))
}

#[test]
fn a_cpu_under_load_does_not_lose_its_jobs_to_an_untried_software_gpu() {
    let time = Duration::from_millis(500);
    assert!(foreseen(DeviceKind::SoftwareGpu, time) > time);
}

#[test]
fn a_job_that_touches_little_of_its_arguments_is_not_taken_to_be_long_on_an_untried_device() {
    let [whole, little] =
        [5000, 2].map(|time| foreseen(DeviceKind::DiscreteGpu, Duration::from_micros(time)));
    assert!(whole.as_micros() > 200 && little.as_micros() < 20, "{whole:?} {little:?}");
}

#[test]
fn tuning_has_several_variants_compiled_at_once_and_serving_only_one() {
    for (is_tuning, upcoming) in [(true, 5), (false, 0)] {
        let (bench, mut context) = (bench(40, 0), with_a_cpu_and(DeviceKind::DiscreteGpu));
        context.tuning_threads = 6;
        let mut study = Study::new(problem(&bench, 4096), &bench.all, &context);
        study.agenda.count_tuner(is_tuning);
        let (kernel, time) = (study.lanes[1].records[0].kernel.clone(), Duration::from_millis(1));
        study.lanes[0].records[0].add(1.0);
        for _ in 0..8 {
            let sample = Sample { device: DeviceId(1), kernel: kernel.clone(), time, jobs: 100 };
            study.sample(&sample, &context);
        }
        let trial = study.next_trial(0, &context, |_| 1.0, &mut Rng::with_seed(0)).unwrap();
        let variants = HashSet::<_>::from_iter(trial.upcoming.iter().map(|each| variant(each)));
        assert_eq!(variants.len(), upcoming);
    }
}

#[test]
fn a_shape_too_large_for_a_proof_of_its_own_is_tuned_with_proofs_at_small_shapes() {
    let mut bench = bench(3, 0);
    let [small, large] = [4096, 16_384].map(|n| problem(&bench, n));
    let mut run = |kernel: &ComputeKernel, _| {
        let seconds = [0.8, 0.4, 0.6][variant(kernel)] * kernel.problem().bytes() as f64 / 65_536.0;
        Some(Duration::from_secs_f64(seconds))
    };
    let mut tune = |problem: &Problem| {
        bench.learner.count_tuner(problem.clone(), true);
        let served = (0..50).map(|_| bench.serve(problem, &mut run).unwrap()).last();
        bench.learner.count_tuner(problem.clone(), false);
        variant(&served.unwrap().kernel)
    };
    assert_eq!([&large, &small].map(&mut tune), [1, 1]);
}
