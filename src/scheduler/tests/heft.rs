//! A tiled Cholesky factorisation on four unequal devices, in virtual time, beside HEFT.
//!
//! `cargo test --lib heft -- --nocapture` prints the figures.

use std::collections::HashMap;

use super::*;
use crate::host::HostBuffer;
use crate::message::{Done, Order, Roaming};

const DEVICES: usize = 4;
const TILE_BYTES: usize = 4 << 20;

/// The microseconds for a tile to cross between the host and a GPU. Device 0 is the CPU.
const HOP: u64 = 350;

/// For potrf, trsm, syrk and gemm, the microseconds on each device.
type Times = [[u64; DEVICES]; 4];

/// A task of this kind reads two tiles and updates a third.
struct Task(usize, [usize; 3]);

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

/// HEFT with insertion. It knows every task and time, and its transfers hold up no device.
fn offline(tasks: &[Task], times: &Times) -> u64 {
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
            .for_each(|&source| ranks[source] = ranks[source].max(ranks[index] + HOP));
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
                    HOP * (u64::from(from > 0) + u64::from(device > 0))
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

/// The scheduler, which has learned the kernels' times. A transfer takes its turn on its GPU.
fn online(tasks: &[Task], times: &Times) -> u64 {
    let toml = "[operation]\nname = 'tile'\nargs = [
        { name = 'a', access = 'read', type = 'u8', shape = ['n'] },
        { name = 'b', access = 'read', type = 'u8', shape = ['n'] },
        { name = 'c', access = 'read_write', type = 'u8', shape = ['n'] },
        { name = 'kind', type = 'u32', default = 0 }]
        [[kernel]]\nname = 'loop'\nfunction = 'none'\nreference = true";
    let kernels = Arc::new(
        Implementations::of(&KernelFile::from_text("tile.toml", toml).function(
            "none",
            "1",
            |_| Ok(()),
        ))
        .unwrap(),
    );
    let info =
        |device: usize| Sim::new("sim", KINDS[device.min(1)], |_, _| unreachable!()).info().clone();
    let context =
        Context::new((0..DEVICES).map(info).collect(), Default::default(), Default::default());
    let problem = Problem::new(&kernels.operation, [("n", TILE_BYTES)]).unwrap();
    let routes = times.map(|times| {
        let mut plan = context.first_route(&problem, &kernels).unwrap().plan().to_vec();
        plan.iter_mut()
            .for_each(|choice| choice.predicted = Duration::from_micros(times[choice.device.0]));
        plan.sort_by_key(|choice| choice.predicted);
        Arc::new(Route::new(problem.clone(), plan.into(), Arc::new(Roaming::new(Vec::new()))))
    });

    let (mut world, mut parts) = (World::new(&context.devices, CACHED, None), HashMap::new());
    let (mut now, mut running) = (0, <[VecDeque<(u64, Done)>; DEVICES]>::default());
    let mut events = VecDeque::new();
    for Task(kind, tiles) in tasks {
        let tensors = tiles.map(|tile| {
            *parts.entry(tile).or_insert_with(|| world.tensor(HostBuffer::zeros(TILE_BYTES)))
        });
        let (tensors, scalars) = (
            tensors.iter().map(|&tensor| world.whole(tensor)).collect(),
            [Value::Int(*kind as i64)].into_iter().collect(),
        );
        let job =
            Job { route: routes[*kind].clone(), tensors, scalars, priority: Priority::Normal };
        events.push_back(Event::Submit(job.into(), Caller(0, Rc::default())));
    }
    loop {
        while let Some(event) = events.pop_front() {
            world.handle(Duration::from_micros(now), [event]);
            for (device, message) in std::mem::take(&mut world.messages) {
                let Order { task, action, timed, .. } = match message {
                    DeviceMessage::Order(order) => order,
                    DeviceMessage::Compile(kernel, _) => {
                        events.push_front(Event::Device(
                            device,
                            0,
                            News::Compiled(
                                kernel.fingerprint,
                                Box::new(Ok(Kernel::new(&kernel, "sim"))),
                            )
                            .into(),
                        ));
                        continue;
                    }
                    _ => continue,
                };
                let time = match action {
                    Action::Run { scalars, .. } => {
                        times[scalars[0].as_i64().unwrap() as usize][device.0]
                    }
                    _ => HOP,
                };
                let (queue, device_time) =
                    (&mut running[device.0], timed.then(|| Duration::from_micros(time)));
                let end = queue.back().map_or(now, |&(end, _)| end) + time;
                queue.push_back((end, Done { device_time, ..Done::untimed(task, Ok(())) }));
            }
        }
        let next =
            running.iter_mut().filter(|queue| !queue.is_empty()).min_by_key(|queue| queue[0].0);
        let Some((end, done)) = next.and_then(VecDeque::pop_front) else { break };
        now = end;
        events.push_back(Event::Done(done));
    }
    assert!(world.tasks.is_empty());
    now
}

#[test]
fn a_tiled_factorisation_ends_soon_after_an_offline_heft_schedule() {
    let machines: [(&str, Times); 2] = [
        (
            "unlike",
            [
                [4000, 6000, 7000, 9000],
                [10_000, 4000, 5000, 8000],
                [10_000, 2000, 3000, 5000],
                [20_000, 4000, 6000, 10_000],
            ],
        ),
        ("1:2:4:8", [1, 3, 3, 6].map(|work| [8000, 1000, 2000, 4000].map(|time| time * work))),
    ];
    for ((name, times), side) in
        machines.iter().flat_map(|machine| [8, 12, 20].map(|side| (machine, side)))
    {
        let tasks = cholesky(side);
        let (ours, heft) = (online(&tasks, times), offline(&tasks, times));
        let ratio = ours as f64 / heft as f64;
        println!(
            "{name}, {side}×{side} tiles: {} ms, HEFT {} ms, {ratio:.3}×",
            ours / 1000,
            heft / 1000
        );
        assert!(ratio <= 1.15);
    }
}

/// One graph's ratio moves by several percent with any change, so this is the figure to judge by.
#[test]
fn over_many_machines_it_does_so_on_average() {
    let mut random = fastrand::Rng::with_seed(2);
    let machines = [(); 100].map(|()| {
        let slowness = [(); DEVICES].map(|()| random.u64(500..4000));
        [1, 3, 3, 6].map(|work| slowness.map(|time| time * work * random.u64(5..20) / 10))
    });
    for side in [8, 12, 20] {
        let tasks = cholesky(side);
        let ratios =
            machines.map(|times| online(&tasks, &times) as f64 / offline(&tasks, &times) as f64);
        let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
        let worst = ratios.into_iter().fold(0.0, f64::max);
        let near = ratios.iter().filter(|&&ratio| ratio <= 1.15).count();
        println!("{side}×{side} tiles: mean {mean:.3}×, worst {worst:.3}×, {near} within 1.15×");
        assert!(mean <= 1.09);
    }
}
