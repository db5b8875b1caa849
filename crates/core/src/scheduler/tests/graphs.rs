//! Random graphs of jobs, views, writes, cancels and trials, compared with running them one by one.

use fastrand::Rng;

use super::*;

const TENSORS: usize = 10;

/// What each tensor holds, or nothing if it is poisoned.
struct Model(Vec<Option<Vec<u32>>>);

/// A tensor's number, and the first of [`LENGTH`] elements in it.
type Window = (usize, usize);

/// Half of the tensors are long enough to have views.
fn length(tensor: usize) -> usize {
    LENGTH * [1, 3][tensor % 2]
}

fn window(random: &mut Rng) -> Window {
    let tensor = random.usize(..TENSORS);
    (tensor, random.usize(..=length(tensor) - LENGTH))
}

impl Model {
    fn get(&self, (tensor, start): Window) -> Option<Vec<u32>> {
        Some(self.0[tensor].as_ref()?[start..][..LENGTH].into())
    }

    /// Only a write of the whole heals a tensor.
    fn set(&mut self, (tensor, start): Window, values: Option<Vec<u32>>) {
        match (&mut self.0[tensor], values) {
            (Some(all), Some(values)) => all[start..][..LENGTH].copy_from_slice(&values),
            (all, values) if length(tensor) == LENGTH => *all = values,
            (all, _) => *all = None,
        }
    }

    /// Returns whether the job succeeds.
    fn mix(&mut self, [a, y, out]: [Window; 3], salt: u32, runs: bool) -> bool {
        let can_write = length(out.0) == LENGTH || self.0[out.0].is_some();
        let inputs = if runs && can_write { self.get(a).zip(self.get(y)) } else { None };
        let mixed: Option<(Vec<_>, Vec<_>)> =
            inputs.map(|(a, y)| a.iter().zip(y).map(|(&a, y)| mix(a, y, salt)).unzip());
        let (succeeds, values) = (mixed.is_some(), mixed.unzip());
        self.set(y, values.0);
        self.set(out, values.1);
        succeeds
    }
}

#[test]
fn random_graphs_equal_sequential_execution_and_leak_nothing() {
    let (mut trials, mut failures, mut successes, mut cancels, mut evictions) = (0, 0, 0, 0, 0);
    for seed in 0..600 {
        let mut random = Rng::with_seed(seed);
        let limit = random.u64(288..700);
        let limit = if seed % 3 > 0 { Some(limit) } else { None };
        let mut harness = Harness::limited(seed, LENGTH, false, limit);
        if seed % 2 == 1 {
            harness.share_card();
        }
        let mut model = Model(
            (0..TENSORS)
                .map(|tensor| Some((0..length(tensor)).map(|_| random.u32(..)).collect()))
                .collect(),
        );
        let mut tensors =
            Vec::from_iter(model.0.iter().map(|values| harness.tensor(values.as_ref().unwrap())));
        let (mut reads, mut jobs) = (Vec::new(), Vec::new());

        for _ in 0..150 {
            let part = |(tensor, start): Window| Part {
                tensor: tensors[tensor],
                start: 4 * start,
                len: 4 * LENGTH,
            };
            let windows @ [a, y, out] = [(); 3].map(|()| window(&mut random));
            match random.u32(..12) {
                0 => reads
                    .push((harness.request(|waiter| Event::Read(part(a), waiter)), model.get(a))),
                1 => {
                    let old =
                        std::mem::replace(&mut tensors[a.0], harness.world.zeros(4 * length(a.0)));
                    harness.send(Event::Release(old));
                    model.0[a.0] = Some(vec![0; length(a.0)]);
                }
                2 => {
                    let values = Vec::from_iter((0..LENGTH).map(|_| random.u32(..)));
                    let buffer = Bytes::copied(bytemuck::cast_slice(&values)).unwrap().into();
                    harness.request(|waiter| Event::Write(part(a), buffer, waiter));
                    model.set(a, Some(values));
                }
                3..=5 => (0..random.u32(..12)).for_each(|_| _ = harness.step()),
                _ if part(y).overlaps(&part(out)) => {}
                _ => {
                    let times = Vec::from_iter(
                        (0..random.u32(1..3)).map(|_| (random.usize(..3), random.u64(1..8000))),
                    );
                    harness.variant = Point(random.u64(..VARIANTS) * random.u64(..2));
                    harness.priority =
                        [Priority::Low, Priority::Normal, Priority::Critical][random.usize(..3)];
                    let (route, salt) = (harness.route(&times), random.u32(..150));
                    if random.u32(..4) == 0 {
                        harness.offer_trial(&route, [random.usize(..3), random.usize(..3)]);
                    }
                    let job = harness.submit_parts(&route, windows.map(part), salt);
                    let is_cancelled = random.u32(..60) == 0 && {
                        (0..random.u32(..6)).for_each(|_| _ = harness.step());
                        harness.callers[job].decide(true)
                    };
                    cancels += usize::from(is_cancelled);
                    jobs.push((job, model.mix(windows, salt, salt != FATAL && !is_cancelled)));
                }
            }
        }

        for (index, (&tensor, values)) in tensors.iter().zip(model.0).enumerate() {
            let whole = Part { tensor, start: 0, len: 4 * length(index) };
            reads.push((harness.request(|waiter| Event::Read(whole, waiter)), values));
            harness.send(Event::Release(tensor));
        }
        for (waiter, expected) in reads {
            assert_eq!(harness.result(waiter).ok(), expected, "seed {seed}");
        }
        for (waiter, succeeds) in jobs {
            let cause = harness.result(waiter).err().map(|error| error.to_string());
            let is_first_cause =
                |cause: &String| cause.ends_with("fatal salt") || cause.ends_with("cancelled");
            assert!(
                cause.is_none() == succeeds && cause.iter().all(is_first_cause),
                "seed {seed}: {cause:?}"
            );
            *if succeeds { &mut successes } else { &mut failures } += 1;
        }
        assert!(harness.results.iter().all(Option::is_some), "seed {seed}");
        assert!(harness.world.is_empty(), "seed {seed}");
        for index in 0..DEVICES {
            let used = harness.world.memory_use(DeviceId(index));
            assert_eq!((harness.devices[index].bytes(), used.bytes), (0, 0), "seed {seed}");
            assert!(
                harness.world.reading(DeviceId(index)).backlog.is_zero()
                    && used.peak_bytes <= limit.unwrap_or(u64::MAX),
                "seed {seed}"
            );
            evictions += used.evictions as usize;
        }
        trials += harness.counts.trials;
    }
    let counts = [trials, failures, successes, cancels, evictions];
    assert!(counts.iter().all(|&count| count > 300), "{counts:?} are too few to tell");
}
