//! The quality of placement, on four unequal devices in virtual time.
//!
//! `cargo test --lib heft -- --nocapture` prints the figures. The tests should pass with any seed,
//! and `KERNELYARD_SEEDS=0..100` picks others.

use std::collections::HashMap;
use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::host::HostBuffer;

/// The project's requirement: a graph of jobs ends within this factor of offline HEFT's makespan.
const MAX_RATIO_TO_HEFT: f64 = 1.15;

/// One machine's ratio has a standard deviation of a few percent. The mean of this many moves by
/// a tenth of that from seed to seed.
const MACHINES: usize = 100;

/// Device 0 is the CPU.
const DEVICES: usize = 4;
const TILE_BYTES: usize = 4 << 20;

/// The time for a tile to move between the host and a GPU.
const TRANSFER_MICROS: u64 = 350;

/// The relative work of the kinds of task: potrf, trsm, syrk and gemm.
const WORK: [u64; 4] = [1, 3, 3, 6];

/// For each kind of task, the microseconds on each device.
type Times = [[u64; DEVICES]; 4];

/// A task of this kind reads two tiles and updates a third.
struct Task(usize, [usize; 3]);

/// Who places the jobs. A naive rule is imposed by giving each job a route to only one device.
#[derive(Debug, Clone, Copy)]
enum Rule {
    Scheduler,
    FastestDevice,
    RoundRobin,
}

#[derive(Clone, Copy)]
enum Tiles {
    OnHost,
    /// They are zeros, so their first use needs no transfer.
    Everywhere,
}

fn cholesky(side: usize) -> Vec<Task> {
    let (tile, mut tasks) = (|row: usize, column: usize| row * side + column, Vec::new());
    for k in 0..side {
        tasks.push(Task(0, [tile(k, k); 3]));
        tasks.extend((k + 1..side).map(|i| Task(1, [tile(k, k), tile(k, k), tile(i, k)])));
        for i in k + 1..side {
            let kind = |j| if j == i { 2 } else { 3 };
            tasks.extend((k + 1..=i).map(|j| Task(kind(j), [tile(i, k), tile(j, k), tile(i, j)])));
        }
    }
    tasks
}

/// The makespan of offline HEFT with insertion. It knows every task and time in advance, and its
/// transfers occupy no device.
fn heft(tasks: &[Task], times: &Times) -> u64 {
    let mut writers = HashMap::new();
    let sources = |(index, Task(_, tiles)): (usize, &Task)| {
        let sources = tiles.map(|tile| writers.get(&tile).copied());
        writers.insert(tiles[2], index);
        sources
    };
    let sources = Vec::from_iter(tasks.iter().enumerate().map(sources));
    let mut ranks = vec![0; tasks.len()];
    for index in (0..tasks.len()).rev() {
        ranks[index] += times[tasks[index].0].iter().sum::<u64>() / DEVICES as u64;
        sources[index]
            .iter()
            .flatten()
            .for_each(|&source| ranks[source] = ranks[source].max(ranks[index] + TRANSFER_MICROS));
    }
    let mut order = Vec::from_iter(0..tasks.len());
    order.sort_by_key(|&index| std::cmp::Reverse(ranks[index]));

    let (mut ends, mut busy) = (vec![(0, 0); tasks.len()], vec![Vec::<(u64, u64)>::new(); DEVICES]);
    for index in order {
        let slot = |device: usize| {
            let arrival = |source: Option<usize>| {
                let (end, from) = source.map_or((0, 0), |source| ends[source]);
                end + if from == device {
                    0
                } else {
                    TRANSFER_MICROS * (u64::from(from > 0) + u64::from(device > 0))
                }
            };
            let (ready, time) = (
                sources[index].map(arrival).into_iter().max().unwrap(),
                times[tasks[index].0][device],
            );
            let start = busy[device].iter().fold(ready, |start, &(from, to)| {
                if start + time <= from { start } else { start.max(to) }
            });
            (start + time, device, start)
        };
        let (end, device, start) = (0..DEVICES).map(slot).min().unwrap();
        ends[index] = (end, device);
        busy[device].push((start, end));
        busy[device].sort_unstable();
    }
    ends.iter().map(|&(end, _)| end).max().unwrap()
}

fn tile_kernel(device: &DeviceInfo) -> Arc<ComputeKernel> {
    let toml = "[operation]\nname = 'tile'\nargs = [
        { name = 'a', access = 'read', type = 'u8', shape = ['n'] },
        { name = 'b', access = 'read', type = 'u8', shape = ['n'] },
        { name = 'c', access = 'read_write', type = 'u8', shape = ['n'] },
        { name = 'kind', type = 'u32', default = 0 }]
        [[kernel]]\nname = 'loop'\nfunction = 'none'\nreference = true";
    let parsed = Implementations::of_function("tile.toml", toml, |_| Ok(()));
    let kernels = parsed.unwrap();
    let problem = Problem::new(&kernels.operation, [("n", TILE_BYTES)]).unwrap();
    kernels.references[0].template().at(Point::DEFAULT, &problem, device).unwrap().into()
}

/// The scheduler's makespan, when its predictions of the kernels' times are exact.
fn makespan(tasks: &[Task], times: &Times, rule: Rule, tiles: Tiles) -> u64 {
    let info = |index| device(index, |_, _| unreachable!()).info().clone();
    let infos = Vec::from_iter((0..DEVICES).map(info));
    let kernel = tile_kernel(&infos[0]);
    let plans = times.map(|times| {
        let mut plan = Vec::from_iter((0..DEVICES).map(|it| choice(it, kernel.clone(), times[it])));
        plan.sort_by_key(|choice| choice.predicted);
        plan
    });

    let (mut world, mut tensors) = (World::new(&infos, CACHE_CAPACITY, None), HashMap::new());
    let submit = |(index, &Task(kind, arguments)): (usize, &Task)| {
        let parts = arguments.map(|tile| {
            let tensor = *tensors.entry(tile).or_insert_with(|| match tiles {
                Tiles::OnHost => world.tensor(HostBuffer::zeros(TILE_BYTES)),
                Tiles::Everywhere => world.zeros(TILE_BYTES),
            });
            Part { tensor, start: 0, len: TILE_BYTES }
        });
        let allowed = plans[kind].iter().filter(|choice| match rule {
            Rule::Scheduler => true,
            Rule::FastestDevice => choice.device == plans[kind][0].device,
            Rule::RoundRobin => choice.device.0 == index % DEVICES,
        });
        let job = JobSpec {
            staged: None,
            route: route(kernel.problem(), allowed.cloned()),
            tensors: parts[..].into(),
            scalars: [Value::Int(kind as i64)].into_iter().collect(),
            priority: Priority::Normal,
        };
        Event::Submit(job.into(), Caller(index, Rc::default()))
    };
    let events = tasks.iter().enumerate().map(submit).collect();

    let end = run_until_idle(&mut world, events, times);
    let succeeded = world.commands.iter().filter(|it| matches!(it, Command::Finish(.., Ok(()))));
    assert_eq!(succeeded.count(), tasks.len());
    end
}

/// Plays the devices, and returns the time at which the last one finishes. A compile takes no time,
/// and a transfer occupies its GPU.
fn run_until_idle(
    world: &mut World<Caller>,
    mut events: VecDeque<Event<Caller>>,
    times: &Times,
) -> u64 {
    // Each device's orders, with the times at which they end.
    let (mut now, mut queues) = (0, <[VecDeque<(u64, Done)>; DEVICES]>::default());
    loop {
        while let Some(event) = events.pop_front() {
            world.handle(Duration::from_micros(now), [event]);
            for (device, message) in world.messages.drain(..) {
                match message {
                    DeviceMessage::Compile(kernel, _) => {
                        events.push_front(compiled(device, &kernel))
                    }
                    DeviceMessage::Order(Order { task, action, timed, .. }) => {
                        let micros = match action {
                            Action::Run { scalars, .. } => {
                                times[scalars[0].as_i64().unwrap() as usize][device.0]
                            }
                            _ => TRANSFER_MICROS,
                        };
                        let device_time = timed.then(|| Duration::from_micros(micros));
                        let queue = &mut queues[device.0];
                        let end = queue.back().map_or(now, |&(end, _)| end) + micros;
                        queue.push_back((end, Done { device_time, ..Done::untimed(task, Ok(())) }));
                    }
                    _ => {}
                }
            }
        }
        let busy = queues.iter_mut().filter(|queue| !queue.is_empty());
        let next = busy.min_by_key(|queue| queue[0].0).and_then(VecDeque::pop_front);
        let Some((end, done)) = next else { return now };
        now = end;
        events.push_back(Event::Done(done));
    }
}

fn seeds() -> Range<u64> {
    let seeds = std::env::var("KERNELYARD_SEEDS").unwrap_or("2..3".into());
    let (first, end) = seeds.split_once("..").expect("write it as FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Each device's microseconds for a unit of work.
fn random_slowness(random: &mut Rng) -> [u64; DEVICES] {
    [(); DEVICES].map(|()| random.u64(500..4000))
}

/// The ratio to HEFT on each of many machines, whose devices are each better at some kinds of task.
fn ratios_to_heft(seed: u64, side: usize, rule: Rule) -> [f64; MACHINES] {
    let (tasks, mut random) = (cholesky(side), Rng::with_seed(seed));
    [(); MACHINES].map(|()| {
        let slowness = random_slowness(&mut random);
        let times = WORK.map(|work| slowness.map(|time| time * work * random.u64(5..20) / 10));
        makespan(&tasks, &times, rule, Tiles::OnHost) as f64 / heft(&tasks, &times) as f64
    })
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// This bound is a theorem, so it holds on every machine. Take the job that ends last. When it was
/// placed, no other device offered an earlier finish, with a job's own time weighted by 1.5. So no
/// device ends sooner than the makespan less 1.5 times its time for the largest job. Adding up the
/// work that each device has done by then gives the bound.
#[test]
fn independent_jobs_are_balanced_within_the_bound_for_greedy_placement() {
    for mut random in seeds().map(Rng::with_seed) {
        for _ in 0..MACHINES {
            let slowness = random_slowness(&mut random);
            let times = WORK.map(|work| slowness.map(|time| time * work));
            let task = |tile| Task(random.usize(..WORK.len()), [tile; 3]);
            let tasks = Vec::from_iter((0..200).map(task));

            let work: u64 = tasks.iter().map(|task| WORK[task.0]).sum();
            let speed: f64 = slowness.iter().map(|&time| 1.0 / time as f64).sum();
            let largest = WORK.into_iter().max().unwrap();
            let bound = (work as f64 + 1.5 * DEVICES as f64 * largest as f64) / speed;
            let end = makespan(&tasks, &times, Rule::Scheduler, Tiles::Everywhere);
            assert!(end as f64 <= bound, "{end} µs is over {bound:.0} on {slowness:?}");
        }
    }
}

#[test]
fn a_tiled_factorisation_meets_the_requirement_on_two_fixed_machines() {
    let unlike = [
        [4000, 6000, 7000, 9000],
        [10_000, 4000, 5000, 8000],
        [10_000, 2000, 3000, 5000],
        [20_000, 4000, 6000, 10_000],
    ];
    let graded = WORK.map(|work| [8000, 1000, 2000, 4000].map(|time| time * work));
    for (name, times) in [("unlike", unlike), ("1:2:4:8", graded)] {
        for side in [8, 12, 20] {
            let tasks = cholesky(side);
            let end = makespan(&tasks, &times, Rule::Scheduler, Tiles::OnHost);
            let ratio = end as f64 / heft(&tasks, &times) as f64;
            println!("{name}, {side}×{side} tiles: {} ms, {ratio:.3}× HEFT", end / 1000);
            assert!(ratio <= MAX_RATIO_TO_HEFT);
        }
    }
}

/// HEFT is a heuristic too, and one graph's ratio moves by several percent with any small change.
/// So on random machines the requirement applies to the mean.
#[test]
fn a_tiled_factorisation_meets_the_requirement_on_average_over_random_machines() {
    for seed in seeds() {
        for side in [8, 12, 20] {
            let ratios = ratios_to_heft(seed, side, Rule::Scheduler);
            let (mean, worst) = (mean(&ratios), ratios.into_iter().fold(0.0, f64::max));
            let near = ratios.iter().filter(|&&ratio| ratio <= MAX_RATIO_TO_HEFT).count();
            println!(
                "{side}×{side} tiles: mean {mean:.3}×, worst {worst:.3}×, {near} within {MAX_RATIO_TO_HEFT}×"
            );
            assert!(mean <= MAX_RATIO_TO_HEFT, "seed {seed}");
        }
    }
}

/// The requirement would prove nothing if the graph were easy enough for any rule to meet it.
#[test]
fn naive_placement_misses_the_requirement() {
    for seed in seeds() {
        for rule in [Rule::FastestDevice, Rule::RoundRobin] {
            let mean = mean(&ratios_to_heft(seed, 8, rule));
            println!("{rule:?}, 8×8 tiles: mean {mean:.3}×");
            assert!(mean > MAX_RATIO_TO_HEFT, "seed {seed}");
        }
    }
}
