//! A test for each of the scheduler's rules.

use super::*;

#[test]
fn a_chain_on_a_gpu_takes_one_upload_and_one_download_and_does_not_wait_between_jobs() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (y, a, out) = (
        harness.tensor(&[1; LENGTH]),
        harness.world.zeros(4 * LENGTH),
        harness.world.zeros(4 * LENGTH),
    );
    let route = harness.route(&[(1, 5)]);
    (0..100).for_each(|_| _ = harness.submit(&route, [a, y, out], 1));
    let read = harness.read(y);
    assert_eq!(harness.result(read).unwrap(), [(0..100).fold(1, |y, _| mix(0, y, 1).0); LENGTH]);
    assert_eq!(
        (harness.counts.uploads, harness.counts.downloads, harness.counts.max_in_flight),
        (1, 1, 101)
    );
}

#[test]
fn a_device_is_handed_two_long_jobs_whatever_short_ones_lie_between() {
    for short_ones in [0, 1, 100] {
        let mut harness = Harness::new(0, LENGTH, false);
        let (long, short, chain) =
            (harness.route(&[(1, 3000)]), harness.route(&[(1, 5)]), harness.fresh());
        let warm_up = harness.submit(&long, chain, 1);
        harness.result(warm_up).unwrap();
        for _ in 0..5 {
            harness.submit(&long, chain, 1);
            (0..short_ones).for_each(|_| _ = harness.submit(&short, chain, 1));
        }
        assert_eq!(harness.mailboxes[1].len(), 2 + short_ones);
    }
}

#[test]
fn a_job_stays_with_its_data_but_a_long_chain_moves_to_the_faster_device() {
    // Moving `y` takes about a millisecond, and each job would gain a tenth of that.
    let length = 1_000_000;
    let mut harness = Harness::new(0, length, false);
    let (y, a, out) = (
        harness.tensor(&vec![1; length]),
        harness.world.zeros(4 * length),
        harness.world.zeros(4 * length),
    );
    let route = harness.route(&[(1, 10), (0, 110)]);
    let jobs = Vec::from_iter((0..20).map(|_| harness.submit(&route, [a, y, out], 1)));
    let devices = Vec::from_iter(jobs.into_iter().map(|job| harness.result(job).unwrap()[0]));
    assert_eq!(devices, [[0; 10], [1; 10]].concat());
}

#[test]
fn a_small_input_beside_a_large_one_does_not_delay_that_move() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (table, y) = (harness.tensor(&vec![1; 1_000_000]), harness.tensor(&[1; LENGTH]));
    let out = harness.world.zeros(4 * LENGTH);
    let row = Part { tensor: table, start: 0, len: 4 * LENGTH };
    let (route, parts) =
        (harness.route(&[(1, 10), (0, 110)]), [row, harness.whole(y), harness.whole(out)]);
    let jobs = Vec::from_iter((0..20).map(|_| harness.submit_parts(&route, parts, 1)));
    let devices = Vec::from_iter(jobs.into_iter().map(|job| harness.result(job).unwrap()[0]));
    assert_eq!((&devices[..9], &devices[11..]), (&[0; 9][..], &[1; 9][..]));
}

#[test]
fn a_chain_does_not_cross_to_the_host_for_ever_to_spare_one_upload_of_a_constant() {
    let mut harness = Harness::new(0, LENGTH, false);
    let [on_the_gpu, constant, y, out] = [(); 4].map(|()| harness.tensor(&[1; LENGTH]));
    let (heavy, light) = (harness.route(&[(1, 8), (0, 500)]), harness.route(&[(0, 2), (1, 6)]));
    let layer = |_| {
        harness.submit(&heavy, [on_the_gpu, y, out], 1);
        harness.submit(&light, [constant, y, out], 1)
    };
    let jobs = Vec::from_iter((0..50).map(layer));
    let devices = Vec::from_iter(jobs.into_iter().map(|job| harness.result(job).unwrap()[0]));
    assert_eq!((devices[0], &devices[5..]), (0, &[1; 45][..]));
}

#[test]
fn independent_jobs_spread_over_equal_devices() {
    let mut harness = Harness::new(0, LENGTH, false);
    let route = harness.route(&[(1, 1000), (2, 1000)]);
    let submit = |_| {
        let tensors = [(); 3].map(|()| harness.world.zeros(4 * LENGTH));
        harness.submit(&route, tensors, 1)
    };
    let jobs = Vec::from_iter((0..40).map(submit));
    assert_eq!(jobs.into_iter().filter(|&job| harness.result(job).unwrap() == [1]).count(), 20);
}

#[test]
fn independent_jobs_do_not_spread_to_a_slower_api_of_the_same_card() {
    let mut harness = Harness::new(0, LENGTH, false);
    harness.share_card();
    let route = harness.route(&[(1, 1000), (2, 1100)]);
    let submit = |_| {
        let tensors = [(); 3].map(|()| harness.world.zeros(4 * LENGTH));
        harness.submit(&route, tensors, 1)
    };
    let jobs = Vec::from_iter((0..40).map(submit));
    assert!(jobs.into_iter().all(|job| harness.result(job).unwrap() == [1]));
}

#[test]
fn a_job_waits_for_the_faster_device_if_that_should_soon_be_free() {
    let device_after = |milliseconds| {
        let mut harness = Harness::new(0, LENGTH, false);
        harness.now = Duration::from_secs(7);
        let (busy, next) =
            (harness.route(&[(1, 100_000)]), harness.route(&[(1, 1000), (2, 20_000)]));
        let [first, second] = [(); 2].map(|()| harness.fresh());
        let warm_up = harness.submit(&busy, first, 1);
        harness.result(warm_up).unwrap();
        harness.now += Duration::from_secs(1);
        harness.submit(&busy, first, 1);
        harness.now += Duration::from_millis(milliseconds);
        let job = harness.submit(&next, second, 1);
        harness.result(job).unwrap()[0]
    };
    assert_eq!([0, 60, 80, 5000].map(device_after), [2, 2, 1, 1]);
}

#[test]
fn a_long_chain_overtakes_a_lone_job_eight_times_and_no_more() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (route, chain) = (harness.route(&[(1, 5)]), harness.fresh());
    let warm_up = harness.submit(&route, chain, 1);
    harness.result(warm_up).unwrap();
    // The selector learns that these jobs are long.
    route.publish(harness.route(&[(1, 3000)]).plan());
    let [.., lone] = [(); 3].map(|()| {
        let tensors = harness.fresh();
        harness.submit(&route, tensors, 1)
    });
    (0..200).for_each(|_| _ = harness.submit(&route, chain, 1));
    harness.result(lone).unwrap();
    assert_eq!(harness.counts.ended.iter().position(|&job| job == lone), Some(3 + 8));
}

#[test]
fn a_result_that_is_wanted_elsewhere_leaves_before_the_next_long_job() {
    let mut harness = Harness::new(0, LENGTH, false);
    let route = harness.route(&[(1, 3000)]);
    let [wanted, other] = [(); 2].map(|()| harness.fresh());
    // Both wait for the compile, and are then free to go at once.
    let jobs = [wanted, other].map(|tensors| harness.submit(&route, tensors, 1));
    let read = harness.read(wanted[1]);
    while harness.results[read].is_none() {
        assert!(harness.step());
    }
    assert_eq!(harness.counts.ended, jobs[..1]);
}

#[test]
fn a_failed_upload_fails_its_job_and_leaves_the_input_whole() {
    let mut harness = Harness::new(0, LENGTH, true);
    let (a, y, out) = (
        harness.tensor(&[9; LENGTH]),
        harness.world.zeros(4 * LENGTH),
        harness.world.zeros(4 * LENGTH),
    );
    let waiters = [
        harness.submit(&harness.route(&[(1, 5)]), [a, y, out], 1),
        harness.read(out),
        harness.read(a),
    ];
    let failure = Err(Error::device("no room"));
    assert_eq!(
        waiters.map(|waiter| harness.result(waiter)),
        [failure.clone(), failure, Ok(vec![9; LENGTH])]
    );
}

#[test]
fn a_trial_on_another_device_holds_up_no_chain() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (a, y, out) = (
        harness.tensor(&[9; LENGTH]),
        harness.world.zeros(4 * LENGTH),
        harness.world.zeros(4 * LENGTH),
    );
    let route = harness.route(&[(1, 5)]);
    harness.offer_trial(&route, [0, 0]);
    harness.submit(&route, [a, y, out], 1);
    let overwrites_a = harness.submit(&route, [out, y, a], 1);

    // The trial's device does not move until the other has nothing left to do.
    harness.devices[0].clock = Duration::from_secs(3600);
    while harness.results[overwrites_a].is_none() {
        assert!(harness.step());
    }
    assert_eq!(harness.devices[0].clock, Duration::from_secs(3600));
    harness.result(overwrites_a).unwrap();
    assert_eq!(harness.counts.trials, 1);
}

#[test]
fn a_job_that_waits_for_a_compile_lets_later_jobs_pass_on_its_device() {
    let mut harness = Harness::new(0, LENGTH, false);
    let submit = |harness: &mut Harness, variant| {
        harness.variant = Point(variant);
        let (route, tensors) =
            (harness.route(&[(1, 10)]), [(); 3].map(|()| harness.tensor(&[1; LENGTH])));
        harness.submit(&route, tensors, 0)
    };
    let first = submit(&mut harness, 0);
    harness.result(first).unwrap();

    harness.compiles_stall = true;
    let (waiting, passing) = (submit(&mut harness, 1), submit(&mut harness, 0));
    harness.result(passing).unwrap();
    assert!(harness.results[waiting].is_none());
    harness.compiles_stall = false;
    harness.result(waiting).unwrap();
}

#[test]
fn what_later_trials_will_run_is_compiled_beside_the_one_on_offer() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (route, tensors) = (harness.route(&[(1, 10)]), harness.fresh());
    harness.offer_trial(&route, [1, 1]);
    route.trial().as_mut().unwrap().upcoming = Vec::from_iter((1..4).map(|variant| {
        harness.variant = Point(variant);
        harness.route(&[(1, 10)]).plan()[0].kernel.clone()
    }));
    let job = harness.submit(&route, tensors, 1);
    harness.result(job).unwrap();
    assert_eq!(harness.compiled[1].len(), 4);
}

#[test]
fn nothing_is_compiled_for_a_trial_while_the_budget_holds_compiles_back() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (route, tensors) = (harness.route(&[(0, 10)]), harness.fresh());
    harness.offer_trial(&route, [1, 1]);
    for (are_held, compiled) in [(true, 0), (false, 1)] {
        harness.send(Event::HoldCompiles(are_held));
        let job = harness.submit(&route, tensors, 1);
        harness.result(job).unwrap();
        assert_eq!(harness.compiled[1].len(), compiled);
    }
}

#[test]
fn the_trial_of_a_rare_long_job_is_compiled_before_those_of_many_short_ones() {
    let mut harness = Harness::new(0, LENGTH, false);
    let serve = |harness: &mut Harness, route: &Arc<Route>| {
        let tensors = harness.fresh();
        let job = harness.submit(route, tensors, 1);
        harness.result(job).unwrap();
    };
    let routes = [10, 10, 300].map(|micros| harness.route(&[(1, micros)]));
    serve(&mut harness, &routes[0]);
    for (variant, route) in (1..).zip(&routes) {
        harness.offer_trial(route, [1, 1]);
        route.trial().as_mut().unwrap().candidate.kernel = harness.kernel(1, Point(variant));
    }

    harness.compiles_stall = true;
    [0, 1, 1, 2, 1, 1].into_iter().for_each(|index| serve(&mut harness, &routes[index]));
    harness.compiles_stall = false;
    while harness.step() {}
    serve(&mut harness, &routes[1]);
    let is_compiled =
        |variant| harness.compiled[1].contains(&harness.kernel(1, Point(variant)).fingerprint);
    assert_eq!([1, 2, 3].map(is_compiled), [true, false, true]);
}

#[test]
fn many_tiny_dependent_jobs_stay_on_one_device() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (route, tensors) = (harness.route(&[(0, 2), (1, 3), (2, 3)]), harness.fresh());
    let jobs = Vec::from_iter((0..2000).map(|_| harness.submit(&route, tensors, 1)));
    assert!(jobs.into_iter().all(|job| harness.result(job).unwrap() == [0]));
}

#[test]
fn a_critical_job_and_what_it_waits_for_pass_the_rest() {
    let mut harness = Harness::new(0, LENGTH, false);
    let route = harness.route(&[(0, 20_000)]);
    for _ in 0..20 {
        let tensors = harness.fresh();
        harness.submit(&route, tensors, 1);
    }
    let chain = harness.fresh();
    let jobs = [Priority::Low, Priority::Low, Priority::Critical].map(|priority| {
        harness.priority = priority;
        harness.submit(&route, chain, 1)
    });
    harness.result(jobs[2]).unwrap();
    // Two were already with the device.
    assert_eq!(harness.counts.ended[2..5], jobs);
}

#[test]
fn a_low_job_does_not_starve_behind_critical_ones() {
    let mut harness = Harness::new(0, LENGTH, false);
    let route = harness.route(&[(0, 20_000)]);
    for job in 0..500 {
        harness.priority = if job == 5 { Priority::Low } else { Priority::Critical };
        let tensors = harness.fresh();
        harness.submit(&route, tensors, 1);
    }
    harness.result(5).unwrap();
    let place = harness.counts.ended.iter().position(|&job| job == 5).unwrap();
    assert!((20..50).contains(&place), "{place}");
}

#[test]
fn the_tensor_used_longest_ago_is_evicted_and_a_pinned_one_never() {
    let mut harness = Harness::limited(0, LENGTH, false, Some(7 * 32));
    let route = harness.route(&[(1, 10)]);
    let [old, recent, new] = [(); 3].map(|()| harness.fresh());
    harness.send(Event::Pin(old[1], Some(DeviceId(1))));
    for tensors in [old, recent, new] {
        let job = harness.submit(&route, tensors, 1);
        harness.result(job).unwrap();
    }
    let is_there = |tensor: TensorId| harness.devices[1].has_buffer(tensor);
    assert_eq!(
        [old, recent].map(|tensors| tensors.map(is_there)),
        [[false, true, false], [true; 3]]
    );
}

#[test]
fn a_card_keeps_no_pools_once_it_has_used_two_apis_under_a_limit() {
    for (limit, unpooled) in [(Some(1 << 20), &[1, 2][..]), (None, &[])] {
        let mut harness = Harness::limited(0, LENGTH, false, limit);
        harness.share_card();
        for (device, wanted) in [(1, &[][..]), (1, &[]), (2, unpooled), (1, unpooled)] {
            let (route, tensors) = (harness.route(&[(device, 10)]), harness.fresh());
            let job = harness.submit(&route, tensors, 1);
            harness.result(job).unwrap();
            harness.counts.unpooled.sort_unstable();
            assert_eq!(harness.counts.unpooled, wanted);
        }
    }
}

#[test]
fn a_job_too_large_for_one_device_goes_to_another_or_is_told_both_sizes() {
    let mut harness = Harness::limited(0, LENGTH, false, Some(64));
    let jobs = [harness.route(&[(1, 10), (0, 5000)]), harness.route(&[(1, 10)])].map(|route| {
        let tensors = harness.fresh();
        harness.submit(&route, tensors, 1)
    });
    assert_eq!(harness.result(jobs[0]), Ok(vec![0]));
    let error = harness.result(jobs[1]).unwrap_err().to_string();
    assert!(error.ends_with("it needs 96 bytes on sim, whose `memory_limit` is 64"), "{error}");
}

#[test]
fn a_trial_that_does_not_fit_is_skipped_and_evicts_nothing() {
    let mut harness = Harness::limited(0, LENGTH, false, Some(6 * 32));
    let (route, idle, busy) = (harness.route(&[(1, 10)]), harness.fresh(), harness.fresh());
    let job = harness.submit(&route, idle, 1);
    harness.result(job).unwrap();
    harness.offer_trial(&route, [1, 1]);
    let job = harness.submit(&route, busy, 1);
    harness.result(job).unwrap();
    assert_eq!(
        (harness.counts.skipped_trials, harness.world.memory_use(DeviceId(1)).evictions),
        (1, 0)
    );
}

#[test]
fn a_link_that_proves_slow_is_no_longer_worth_crossing() {
    let length = 100_000;
    let mut harness = Harness::new(0, length, false);
    harness.devices[1] = device(1, |_, _| Ok(Duration::from_millis(5)));
    let route = harness.route(&[(1, 100), (0, 2000)]);
    let mut serve = |_| {
        let tensors = [(); 3].map(|()| harness.tensor(&vec![1; length]));
        let job = harness.submit(&route, tensors, 1);
        harness.result(job).unwrap()[0]
    };
    let devices = Vec::from_iter((0..6).map(&mut serve));
    assert_eq!((devices[0], devices[5]), (1, 0));
}

#[test]
fn a_tensor_that_is_poisoned_while_it_is_evicted_does_not_fail_the_job_that_needed_the_room() {
    let mut harness = Harness::limited(0, LENGTH, false, Some(3 * 32));
    let (gpu, cpu) = (harness.route(&[(1, 10)]), harness.route(&[(0, 10)]));
    let [resident, slow, unrelated] = [(); 3].map(|()| harness.fresh());
    let job = harness.submit(&gpu, resident, 1);
    harness.result(job).unwrap();
    // The CPU goes first, so the job that has no room fails before the eviction has ended.
    harness.devices[1].clock = Duration::from_secs(3600);
    harness.submit(&cpu, slow, 1);
    harness.send(Event::Pin(slow[1], Some(DeviceId(2))));
    let failing = harness.submit(&gpu, [slow[1], resident[1], resident[2]], 1);
    let job = harness.submit(&gpu, unrelated, 1);
    assert!(harness.result(failing).is_err());
    assert_eq!(harness.result(job), Ok(vec![1]));
}

#[test]
fn a_tensor_that_is_evicted_after_its_download_failed_is_not_taken_from_the_hosts_old_copy() {
    let mut harness = Harness::limited(0, LENGTH, false, Some(3 * 32));
    let [first, second] = [1, 2].map(|gpu| harness.route(&[(gpu, 10)]));
    let [updated, unrelated] = [(); 2].map(|()| [(); 3].map(|()| harness.tensor(&[1; LENGTH])));
    let job = harness.submit(&first, updated, 1);
    harness.result(job).unwrap();

    let moved = harness.submit(&second, updated, 1);
    let Some(DeviceMessage::Order(download)) = harness.mailboxes[1].pop_front() else { panic!() };
    let no_room = Error::out_of_memory("no room");
    harness.send(Event::Done(Done::untimed(download.task, Err(no_room.clone()))));
    harness.submit(&first, unrelated, 1);
    harness.mailboxes[2].retain(|message| !matches!(message, DeviceMessage::Order(_)));
    harness.send(Event::Device(DeviceId(2), 0, DeviceEvent::Refused(no_room).into()));
    assert!(harness.result(moved).unwrap_err().to_string().contains("only copy is gone"));
}

#[test]
fn a_waiting_job_takes_the_latest_kernel_for_its_own_target() {
    let mut harness = Harness::new(0, LENGTH, false);
    let (route, tensors) = (harness.route(&[(1, 10)]), harness.fresh());
    harness.compiles_stall = true;
    let job = harness.submit(&route, tensors, 1);
    while harness.step() {}

    // The job is placed on the GPU, though the CPU comes first in the new plan.
    harness.variant = Point(1);
    route.publish(harness.route(&[(0, 1), (1, 10)]).plan());
    harness.compiles_stall = false;
    assert_eq!(harness.result(job), Ok(vec![1]));
    assert!(harness.compiled[1].contains(&harness.kernel(1, Point(1)).fingerprint));
}
