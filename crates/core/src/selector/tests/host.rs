//! The host's time as part of the budget. The tests give the learner both that time and its clock.

use std::sync::Arc;
use std::time::Duration;

use super::{BUDGET, every_seed, problem, runtime, variant, with_a_cpu_and};
use crate::kernel::{ComputeKernel, DeviceKind};
use crate::message::{DeviceId, Sample};
use crate::route::Choice;
use crate::selector::learner::{Effect, Learner};
use crate::selector::scripted::ScriptedRuntime;

const MICROSECOND: Duration = Duration::from_micros(1);

/// What the host spends on a trial, and on predicting a new shape.
const PER_TRIAL: Duration = Duration::from_micros(1500);
const PER_PREDICTION: Duration = Duration::from_micros(200);

/// By how much learning may be over its budget: a trial, and the debts at which work stops.
const SLACK: Duration = Duration::from_millis(8);

/// Serves a job of size `n` after a pause, on a machine with one core: all work adds to the uptime.
/// Returns the choice, and whether a trial ran.
fn serve(
    rt: &mut ScriptedRuntime,
    n: usize,
    pause: Duration,
    micros: impl Fn(usize) -> u32,
) -> (Choice, bool) {
    let (problem, mut on_device, mut has_trial) = (problem(rt, n), Duration::ZERO, false);
    let is_new = !rt.routes.contains_key(&problem);
    rt.learner.uptime += pause;
    let mut run = |kernel: &ComputeKernel, is_trial| {
        let time = MICROSECOND * micros(variant(kernel));
        on_device += time;
        has_trial |= is_trial;
        Some(time)
    };
    let choice = rt.serve(&problem, &mut run).unwrap();
    let is_predicted = is_new && choice.selection.chosen.predicted.is_some();
    let on_host = PER_TRIAL * has_trial.into() + PER_PREDICTION * is_predicted.into();
    rt.learner.charge_calls(on_host);
    rt.learner.uptime += on_device + on_host;
    (choice, has_trial)
}

#[track_caller]
fn assert_within_budget(rt: &ScriptedRuntime, frozen: Duration) {
    let (total, allowed) = (rt.learner.uptime, frozen.mul_f64(1.0 + BUDGET) + SLACK);
    assert!(total <= allowed, "{total:?} is over {allowed:?}");
}

#[test]
fn trials_and_the_hosts_work_for_them_keep_to_one_budget_and_use_most_of_it() {
    // The application keeps the device busy, or takes longer between jobs than they do.
    for pause in [Duration::ZERO, 300 * MICROSECOND] {
        let (mut rt, mut frozen) = (runtime(200, 0), Duration::ZERO);
        for _ in 0..6000 {
            serve(&mut rt, 4096, pause, |_| 100);
            frozen += pause + 100 * MICROSECOND;
            assert_within_budget(&rt, frozen);
        }
        assert!(rt.learner.uptime > frozen.mul_f64(1.0 + BUDGET / 2.0), "{:?}", rt.learner.uptime);
    }
}

#[test]
fn thousands_of_short_shapes_are_predicted_only_as_far_as_the_budget_goes() {
    let (mut rt, mut frozen, mut predicted) = (runtime(8, 0), Duration::ZERO, 0);
    for n in 1000..5000 {
        let (choice, _) = serve(&mut rt, n, 50 * MICROSECOND, |_| 10);
        predicted += usize::from(choice.selection.chosen.predicted.is_some());
        frozen += 60 * MICROSECOND;
        assert_within_budget(&rt, frozen);
    }
    assert!(predicted > 20, "{predicted}");
}

/// A runtime that has found variant 5 the fastest at one shape, and owes a second for predictions.
fn in_debt_with_a_winner(seed: u64, micros: impl Fn(usize) -> u32) -> ScriptedRuntime {
    let mut rt = runtime(8, seed);
    assert!(
        (0..50_000).any(|_| variant(&serve(&mut rt, 4096, Duration::ZERO, &micros).0.kernel) == 5)
    );
    rt.learner.add_problem(problem(&rt, 4097), true);
    rt.learner.charge_calls(Duration::from_secs(1));
    rt
}

#[test]
fn a_shape_that_could_not_be_predicted_starts_on_the_reference_and_later_tries_the_winner_first() {
    every_seed(3, |seed| {
        let micros = |variant| if variant == 5 { 100 } else { 300 };
        let mut rt = in_debt_with_a_winner(seed, micros);
        let served = |rt: &mut _| serve(rt, 9000, Duration::ZERO, micros).0;
        let first = served(&mut rt);
        assert_eq!((variant(&first.kernel), first.selection.alternatives.len()), (0, 0));
        let won = (0..50_000).map(|_| served(&mut rt)).find(|it| variant(&it.kernel) == 5);
        assert_eq!(won.unwrap().selection.alternatives.len(), 1);
    });
}

#[test]
fn a_long_job_is_predicted_whatever_the_debt() {
    let micros = |variant| if variant == 5 { 100 } else { 300 };
    let mut rt = in_debt_with_a_winner(0, micros);
    let (choice, _) = serve(&mut rt, 100_000_000, Duration::ZERO, micros);
    assert!(choice.selection.chosen.predicted.is_some());
}

#[test]
fn new_shapes_get_the_winner_for_as_long_as_it_saves_more_than_predicting_costs() {
    let (mut rt, micros) = (runtime(8, 0), |variant| if variant == 5 { 200 } else { 1000 });
    let served = (4000..7000).map(|n| variant(&serve(&mut rt, n, Duration::ZERO, micros).0.kernel));
    let wins = served.skip(2000).filter(|&variant| variant == 5).count();
    assert!(wins > 950, "{wins}");
}

#[test]
fn a_debt_stops_trials_but_not_tuning_and_an_idle_runtime_pays_it_off() {
    let mut rt = runtime(200, 0);
    let trials =
        |rt: &mut _| (0..200).filter(|_| serve(rt, 4096, Duration::ZERO, |_| 1000).1).count();
    assert!(trials(&mut rt) > 1);
    rt.learner.charge_background(Duration::from_secs(10));
    // One may be on offer already.
    assert!(trials(&mut rt) <= 1);

    rt.learner.count_tuning_call(problem(&rt, 4096), true);
    assert!((0..20).filter(|_| serve(&mut rt, 4096, Duration::ZERO, |_| 1000).1).count() > 15);
    rt.learner.count_tuning_call(problem(&rt, 4096), false);
    assert!(trials(&mut rt) <= 1);

    rt.learner.uptime += Duration::from_secs(11);
    assert!(trials(&mut rt) > 1);
}

#[test]
fn a_compile_holds_back_the_next_only_while_jobs_run_on_the_hosts_cores() {
    let holds = |learner: &mut Learner| {
        Vec::from_iter(learner.take_effects().into_iter().filter_map(|effect| match effect {
            Effect::HoldCompiles(are_held) => Some(are_held),
            _ => None,
        }))
    };
    for (kind, is_shared) in [(DeviceKind::DiscreteGpu, false), (DeviceKind::SoftwareGpu, true)] {
        let (rt, context) = (runtime(4, 0), Arc::new(with_a_cpu_and(kind)));
        let route = context.first_route(&problem(&rt, 4096), &rt.implementations, true).unwrap();
        let mut learner = Learner::new(context);
        learner.set_kernels(rt.implementations.clone());
        let serve_on = |learner: &mut Learner, device, jobs| {
            let (kernel, time) = (route.plan()[0].kernel.clone(), 1000 * MICROSECOND);
            learner.uptime += time * jobs;
            learner.record_sample(&Sample { device, kernel, time, jobs, replay_on_cpu: None });
        };

        serve_on(&mut learner, DeviceId(0), 50);
        learner.charge_compile(Duration::from_secs(1));
        assert_eq!(holds(&mut learner), [true]);
        serve_on(&mut learner, DeviceId(1), 50);
        learner.charge_compile(Duration::from_secs(1));
        assert_eq!(holds(&mut learner), if is_shared { vec![] } else { vec![false] });

        // Two seconds are 5% of 40.
        serve_on(&mut learner, DeviceId(1), 30_000);
        assert!(holds(&mut learner).is_empty());
        serve_on(&mut learner, DeviceId(1), 20_000);
        assert_eq!(holds(&mut learner), if is_shared { vec![false] } else { vec![] });
    }
}
