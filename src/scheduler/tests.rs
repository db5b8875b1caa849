//! The scheduler alone, driving simulated devices in the order of their virtual clocks.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{Command, Event, Job, World};
use crate::device::Device;
use crate::device::sim::Sim;
use crate::error::{Error, Result};
use crate::host::Bytes;
use crate::kernel::{
    ComputeKernel, DeviceKind, Fingerprint, Implementations, Kernel, KernelDescriptor,
};
use crate::kernel::{KernelFile, KernelId, Point, Problem, Value};
use crate::message::{Action, Choice, DeviceId, DeviceMessage, Route, Step, TensorId, Trial};
use crate::selector::Context;

const LENGTH: usize = 5;
const KINDS: [DeviceKind; 3] = [DeviceKind::Cpu, DeviceKind::DiscreteGpu, DeviceKind::DiscreteGpu];

/// The kernel has more variants than a device keeps.
const VARIANTS: u64 = 12;
const CACHED: usize = 8;

/// A job with this salt fails.
const FATAL: u32 = 13;

/// Reads `a`, updates `y` and overwrites `out`, so that any change of order shows.
fn mix(a: u32, y: u32, salt: u32) -> (u32, u32) {
    (y.wrapping_mul(31).wrapping_add(a).wrapping_add(salt), a.wrapping_mul(7) ^ y)
}

fn kernels() -> Implementations {
    let toml = r#"
        [operation]
        name = "mix"
        args = [
          { name = "a", access = "read", type = "u32", shape = ["n"] },
          { name = "y", access = "read_write", type = "u32", shape = ["n"] },
          { name = "out", access = "write", type = "u32", shape = ["n"] },
          { name = "salt", type = "f32" },
        ]
        [[kernel]]
        name = "loop"
        function = "loop"
        reference = true
        tune = { V = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] }
    "#;
    let file = KernelFile::from_text("mix.toml", toml).function("loop", "1", |call| {
        let (a, salt) = (call.input::<u32>("a")?, call.float("salt")? as u32);
        if salt == FATAL {
            return Err(Error::kernel("fatal salt"));
        }
        for ((a, y), out) in a.iter().zip(call.output::<u32>("y")?).zip(call.output::<u32>("out")?)
        {
            (*y, *out) = mix(*a, *y, salt);
        }
        Ok(())
    });
    let draft = Arc::new(file.read(&Default::default(), &mut Default::default()).unwrap());
    let operation = Arc::new(draft.operation().unwrap().unwrap());
    let kernel = KernelDescriptor::read(&draft, 0, &operation, KernelId(0), None, false).unwrap();
    Implementations::new(operation, [("loop".into(), kernel)].into()).unwrap()
}

#[derive(Default)]
struct Tally {
    uploads: usize,
    downloads: usize,
    trials: usize,
    most_in_flight: usize,
}

struct Bench {
    world: World<usize>,
    devices: Vec<Sim>,
    mailboxes: [VecDeque<DeviceMessage>; 3],
    /// The kernels that each device holds, and those that are on their way.
    compiled: [HashSet<Fingerprint>; 3],
    compiling: Vec<(DeviceId, Arc<ComputeKernel>)>,
    /// Whether compiles never end.
    stalled: bool,
    /// The variant that new routes have.
    variant: Point,
    problem: Problem,
    choices: Vec<Choice>,
    /// By waiter: a job's device or a read's values.
    results: Vec<Option<Result<Vec<u32>>>>,
    tally: Tally,
}

impl Bench {
    fn new(seed: u64, length: usize, upload_fails: bool) -> Self {
        let device = |(index, kind): (usize, DeviceKind)| {
            let mut random = fastrand::Rng::with_seed(seed * 3 + index as u64);
            Sim::new("sim", kind, move |order, _| match order.action {
                Action::Upload(_) if upload_fails => Err(Error::device("no room")),
                _ => Ok(Duration::from_micros(random.u64(1..1000))),
            })
        };
        let devices: Vec<Sim> = KINDS.into_iter().enumerate().map(device).collect();
        let context = Context::new(
            devices.iter().map(|device| device.info().clone()).collect(),
            Default::default(),
            Default::default(),
        );
        let kernels = Arc::new(kernels());
        let problem = Problem::new(&kernels.operation, [("n", length)]).unwrap();
        let mut choices = context.first_route(&problem, &kernels).unwrap().plan().to_vec();
        choices.sort_by_key(|choice| choice.device.0);

        Self {
            world: World::new(&KINDS, CACHED),
            compiled: Default::default(),
            compiling: Vec::new(),
            variant: Point::DEFAULT,
            stalled: false,
            devices,
            mailboxes: Default::default(),
            problem,
            choices,
            results: Vec::new(),
            tally: Tally::default(),
        }
    }

    /// A route to these devices, with these predicted microseconds.
    fn route(&self, times: &[(usize, u64)]) -> Arc<Route> {
        let choice = |&(device, time): &(usize, u64)| Choice {
            predicted: Duration::from_micros(time),
            kernel: self.choices[device]
                .kernel
                .template()
                .at(self.variant, &self.problem, self.devices[device].info())
                .unwrap()
                .into(),
            ..self.choices[device].clone()
        };
        Arc::new(Route::new(
            self.problem.clone(),
            times.iter().map(choice).collect(),
            Arc::new(crate::message::Roaming::new(Vec::new())),
        ))
    }

    fn tensor(&mut self, values: &[u32]) -> TensorId {
        self.world.tensor(Bytes::copied(bytemuck::cast_slice(values)).unwrap().into())
    }

    fn submit(&mut self, route: &Arc<Route>, tensors: [TensorId; 3], salt: u32) -> usize {
        let job = Job {
            route: route.clone(),
            tensors: tensors[..].into(),
            scalars: [Value::Float(salt.into())].into_iter().collect(),
        };
        self.ask(|waiter| Event::Submit(job, waiter))
    }

    fn read(&mut self, tensor: TensorId) -> usize {
        self.ask(|waiter| Event::Read(tensor, waiter))
    }

    fn ask(&mut self, event: impl FnOnce(usize) -> Event<usize>) -> usize {
        let waiter = self.results.len();
        self.results.push(None);
        self.tell(event(waiter));
        waiter
    }

    fn tell(&mut self, event: Event<usize>) {
        for command in self.world.handle([event]) {
            let (waiter, result) = match command {
                Command::Device(device, message) => {
                    self.deliver(device, message);
                    continue;
                }
                Command::Finish(waiter, choice, result) => {
                    (waiter, result.map(|()| vec![choice.device.0 as u32]))
                }
                Command::Deliver(waiter, host) => {
                    (waiter, host.map(|host| bytemuck::cast_slice(&host.load().unwrap()).to_vec()))
                }
                Command::Trial(outcome) => {
                    if outcome.failure.is_none() {
                        // Each step ran the same kernel on the same job, wherever it ran.
                        let bytes = |step: usize| {
                            Vec::from_iter(
                                outcome.steps[step]
                                    .outputs
                                    .iter()
                                    .map(|o| o.load().unwrap().to_vec()),
                            )
                        };
                        assert_eq!((bytes(0).len(), bytes(0)), (2, bytes(1)));
                        self.tally.trials += 1;
                    }
                    continue;
                }
                Command::Sample(_) | Command::Discard(_) | Command::Compiled(..) => continue,
            };
            assert!(self.results[waiter].replace(result).is_none(), "a waiter was answered twice");
        }
    }

    /// Queues an order, whose effects come only when its device reaches it.
    fn deliver(&mut self, device: DeviceId, message: DeviceMessage) {
        if let DeviceMessage::Order(order) = &message {
            self.tally.uploads += usize::from(matches!(order.action, Action::Upload(_)));
            self.tally.downloads += usize::from(matches!(order.action, Action::Download(_)));
        }
        self.mailboxes[device.0].push_back(message);
        self.tally.most_in_flight = self.tally.most_in_flight.max(self.mailboxes[device.0].len());
    }

    /// Lets the busy device whose clock is furthest behind take its next message.
    fn step(&mut self) -> bool {
        let busy = (0..KINDS.len()).filter(|&device| !self.mailboxes[device].is_empty());
        let Some(device) = busy.min_by_key(|&device| self.devices[device].clock) else {
            return self.finish_compile();
        };
        match self.mailboxes[device].pop_front().unwrap() {
            DeviceMessage::Order(order) => {
                if let Action::Run { kernel, .. } = &order.action {
                    assert!(
                        device == 0 || self.compiled[device].contains(&kernel.fingerprint),
                        "{kernel} is not compiled"
                    );
                }
                let done = self.devices[device].start(order).unwrap().unwrap();
                self.tell(Event::Done(done));
            }
            DeviceMessage::Free(tensor) => self.devices[device].free(tensor),
            DeviceMessage::Compile(kernel, _) => self.compiling.push((DeviceId(device), kernel)),
            DeviceMessage::Evict(kernel) => assert!(self.compiled[device].remove(&kernel)),
            DeviceMessage::Stop => unreachable!(),
        }
        true
    }

    fn finish_compile(&mut self) -> bool {
        let Some((device, kernel)) = (!self.stalled).then(|| self.compiling.pop()).flatten() else {
            return false;
        };
        assert!(self.compiled[device.0].insert(kernel.fingerprint), "{kernel} is compiled twice");
        assert!(self.compiled[device.0].len() <= CACHED + 1);
        self.tell(Event::Compiled(
            device,
            kernel.fingerprint,
            Box::new(Ok(Kernel::new(&kernel, "sim"))),
        ));
        true
    }

    fn result(&mut self, waiter: usize) -> Result<Vec<u32>> {
        while self.step() {}
        self.results[waiter].clone().expect("a waiter was never answered")
    }
}

#[test]
fn random_graphs_equal_sequential_execution_and_leak_nothing() {
    let (mut trials, mut failures) = (0, 0);
    for seed in 0..300 {
        let (mut bench, mut random) =
            (Bench::new(seed, LENGTH, false), fastrand::Rng::with_seed(seed));
        // What each tensor holds when the jobs run one by one, or nothing if it is poisoned.
        let mut model: Vec<Option<Vec<u32>>> =
            (0..6).map(|_| Some((0..LENGTH).map(|_| random.u32(..)).collect())).collect();
        let mut tensors: Vec<_> =
            model.iter().map(|values| bench.tensor(values.as_ref().unwrap())).collect();
        let (mut reads, mut jobs) = (Vec::new(), Vec::new());

        for _ in 0..120 {
            let (a, y) = (random.usize(..6), random.usize(..6));
            let out = (y + random.usize(1..6)) % 6;
            match random.u32(..10) {
                0 => reads.push((bench.read(tensors[a]), model[a].clone())),
                1 => {
                    let old = std::mem::replace(&mut tensors[a], bench.world.zeros(4 * LENGTH));
                    bench.tell(Event::Release(old));
                    model[a] = Some(vec![0; LENGTH]);
                }
                2..=4 => (0..random.u32(..8)).for_each(|_| _ = bench.step()),
                _ => {
                    let times = Vec::from_iter(
                        (0..random.u32(1..3)).map(|_| (random.usize(..3), random.u64(1..8000))),
                    );
                    bench.variant = Point(random.u64(..VARIANTS) * random.u64(..2));
                    let route = bench.route(&times);
                    if random.u32(..4) == 0 {
                        let step = |device: usize| Step {
                            device: DeviceId(device),
                            kernel: bench.choices[device].kernel.clone(),
                            data: None,
                            runs: 1,
                            witness: false,
                        };
                        let steps = vec![step(random.usize(..3)), step(random.usize(..3))];
                        route.trial().replace(Trial {
                            id: 0,
                            problem: bench.problem.clone(),
                            steps,
                            keep_outputs: true,
                            unbudgeted: false,
                        });
                        bench.tell(Event::AllowTrial);
                    }
                    let salt = random.u32(..100);
                    let inputs = model[a].as_ref().zip(model[y].as_ref()).filter(|_| salt != FATAL);
                    let mixed: Option<(Vec<_>, Vec<_>)> = inputs
                        .map(|(a, y)| a.iter().zip(y).map(|(&a, &y)| mix(a, y, salt)).unzip());
                    jobs.push((
                        bench.submit(&route, [tensors[a], tensors[y], tensors[out]], salt),
                        mixed.is_some(),
                    ));
                    (model[y], model[out]) = mixed.unzip();
                }
            }
        }

        for (&tensor, values) in tensors.iter().zip(model) {
            reads.push((bench.read(tensor), values));
            bench.tell(Event::Release(tensor));
        }
        for (waiter, expected) in reads {
            assert_eq!(bench.result(waiter).ok(), expected, "seed {seed}");
        }
        for (waiter, succeeds) in jobs {
            let cause = |error: Error| error.to_string().split_once(": ").unwrap().1.to_owned();
            let result = bench.result(waiter).map(drop).map_err(cause);
            assert_eq!(
                result,
                if succeeds { Ok(()) } else { Err("fatal salt".into()) },
                "seed {seed}"
            );
            failures += usize::from(!succeeds);
        }
        assert!(bench.world.tasks.is_empty() && bench.world.tensors.is_empty(), "seed {seed}");
        assert!(bench.devices.iter().all(|device| device.buffers() == 0), "seed {seed}");
        assert!(bench.world.queues.iter().all(|queue| queue.backlog.is_zero()), "seed {seed}");
        trials += bench.tally.trials;
    }
    assert!(
        trials > 300 && failures > 300,
        "{trials} trials and {failures} failures are too few to tell"
    );
}

#[test]
fn a_chain_on_a_gpu_takes_one_upload_and_one_download_and_does_not_wait_between_jobs() {
    let mut bench = Bench::new(0, LENGTH, false);
    let (y, a, out) =
        (bench.tensor(&[1; LENGTH]), bench.world.zeros(4 * LENGTH), bench.world.zeros(4 * LENGTH));
    let route = bench.route(&[(1, 5)]);
    (0..100).for_each(|_| _ = bench.submit(&route, [a, y, out], 1));
    let read = bench.read(y);
    assert_eq!(bench.result(read).unwrap(), [(0..100).fold(1, |y, _| mix(0, y, 1).0); LENGTH]);
    assert_eq!(
        (bench.tally.uploads, bench.tally.downloads, bench.tally.most_in_flight),
        (1, 1, 101)
    );
}

#[test]
fn a_job_stays_with_its_data_but_a_long_chain_moves_to_the_faster_device() {
    // Moving `y` takes about a millisecond, and each job would gain a tenth of that.
    let length = 1_000_000;
    let mut bench = Bench::new(0, length, false);
    let (y, a, out) = (
        bench.tensor(&vec![1; length]),
        bench.world.zeros(4 * length),
        bench.world.zeros(4 * length),
    );
    let route = bench.route(&[(1, 10), (0, 110)]);
    let jobs = Vec::from_iter((0..20).map(|_| bench.submit(&route, [a, y, out], 1)));
    let devices = Vec::from_iter(jobs.into_iter().map(|job| bench.result(job).unwrap()[0]));
    assert_eq!(devices, [[0; 10], [1; 10]].concat());
}

#[test]
fn independent_jobs_spread_over_equal_devices() {
    let mut bench = Bench::new(0, LENGTH, false);
    let route = bench.route(&[(1, 1000), (2, 1000)]);
    let submit = |_| {
        let tensors = [(); 3].map(|()| bench.world.zeros(4 * LENGTH));
        bench.submit(&route, tensors, 1)
    };
    let jobs = Vec::from_iter((0..40).map(submit));
    assert_eq!(jobs.into_iter().filter(|&job| bench.result(job).unwrap() == [1]).count(), 20);
}

#[test]
fn a_failed_upload_fails_its_job_and_leaves_the_input_whole() {
    let mut bench = Bench::new(0, LENGTH, true);
    let (a, y, out) =
        (bench.tensor(&[9; LENGTH]), bench.world.zeros(4 * LENGTH), bench.world.zeros(4 * LENGTH));
    let waiters =
        [bench.submit(&bench.route(&[(1, 5)]), [a, y, out], 1), bench.read(out), bench.read(a)];
    let failure = Err(Error::device("no room"));
    assert_eq!(
        waiters.map(|waiter| bench.result(waiter)),
        [failure.clone(), failure, Ok(vec![9; LENGTH])]
    );
}

#[test]
fn a_trial_on_another_device_holds_up_no_chain() {
    let mut bench = Bench::new(0, LENGTH, false);
    let (a, y, out) =
        (bench.tensor(&[9; LENGTH]), bench.world.zeros(4 * LENGTH), bench.world.zeros(4 * LENGTH));
    let route = bench.route(&[(1, 5)]);
    let step = || Step {
        device: DeviceId(0),
        kernel: bench.choices[0].kernel.clone(),
        data: None,
        runs: 1,
        witness: false,
    };
    route.trial().replace(Trial {
        id: 0,
        problem: bench.problem.clone(),
        steps: vec![step(), step()],
        keep_outputs: true,
        unbudgeted: false,
    });
    bench.tell(Event::AllowTrial);
    bench.submit(&route, [a, y, out], 1);
    let overwrites_a = bench.submit(&route, [out, y, a], 1);

    // The trial's device does not move until the other has nothing left to do.
    bench.devices[0].clock = Duration::from_secs(3600);
    while bench.results[overwrites_a].is_none() {
        assert!(bench.step());
    }
    assert_eq!(bench.devices[0].clock, Duration::from_secs(3600));
    bench.result(overwrites_a).unwrap();
    assert_eq!(bench.tally.trials, 1);
}

#[test]
fn a_job_that_waits_for_a_compile_lets_later_jobs_pass_on_its_device() {
    let mut bench = Bench::new(0, LENGTH, false);
    let submit = |bench: &mut Bench, variant| {
        bench.variant = Point(variant);
        let (route, tensors) =
            (bench.route(&[(1, 10)]), [(); 3].map(|()| bench.tensor(&[1; LENGTH])));
        bench.submit(&route, tensors, 0)
    };
    let first = submit(&mut bench, 0);
    bench.result(first).unwrap();

    bench.stalled = true;
    let (waiting, passing) = (submit(&mut bench, 1), submit(&mut bench, 0));
    bench.result(passing).unwrap();
    assert!(bench.results[waiting].is_none());
    bench.stalled = false;
    bench.result(waiting).unwrap();
}
