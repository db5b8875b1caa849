//! The scheduler alone, driving simulated devices in the order of their virtual clocks.

mod cases;
mod graphs;
mod heft;

use std::cell::Cell;
use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Command, Event, Job, News, Waiter, World};
use crate::device::Device;
use crate::device::sim::Sim;
use crate::error::{Error, Result};
use crate::host::Bytes;
use crate::kernel::{ComputeKernel, DeviceKind, Fingerprint, Implementations, Kernel};
use crate::kernel::{KernelFile, Point, Problem, Value};
use crate::message::{
    Action, Choice, DeviceId, DeviceMessage, Part, Priority, Route, Runner, Sponsor, Step,
    TensorId, Trial,
};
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
    Implementations::of(&file).unwrap()
}

/// A caller's number, and whether it is cancelled, once that is settled.
#[derive(Clone)]
struct Caller(usize, Rc<Cell<Option<bool>>>);

impl Caller {
    fn settle(&self, is_cancelled: bool) -> bool {
        self.1.set(self.1.get().or(Some(is_cancelled)));
        self.1.get() == Some(is_cancelled)
    }
}

impl Waiter for Caller {
    fn job_id(&self) -> u64 {
        self.0 as u64
    }

    fn has_cancelled(&self) -> bool {
        self.1.get() == Some(true)
    }

    fn commit(&self) -> bool {
        self.settle(false)
    }
}

#[derive(Default)]
struct Tally {
    /// The jobs, in the order that they ended.
    ended: Vec<usize>,
    skipped_trials: usize,
    uploads: usize,
    downloads: usize,
    trials: usize,
    most_in_flight: usize,
}

struct Bench {
    world: World<Caller>,
    /// It moves only when a test moves it.
    now: Duration,
    memory_limit: Option<u64>,
    callers: Vec<Caller>,
    /// That of new jobs.
    priority: Priority,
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
        Self::limited(seed, length, upload_fails, None)
    }

    fn limited(seed: u64, length: usize, upload_fails: bool, memory_limit: Option<u64>) -> Self {
        let device = |(index, kind): (usize, DeviceKind)| {
            let mut random = fastrand::Rng::with_seed(seed * 3 + index as u64);
            Sim::new("sim", kind, move |order, _| match order.action {
                Action::Upload { .. } if upload_fails => Err(Error::device("no room")),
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
            world: World::new(&context.devices, CACHED, memory_limit),
            now: Duration::ZERO,
            memory_limit,
            callers: Vec::new(),
            priority: Priority::Normal,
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

    /// Offers a trial whose two steps run on these devices.
    fn offer_trial(&mut self, route: &Route, devices: [usize; 2]) {
        let step = |device: usize| Step {
            device: DeviceId(device),
            kernel: self.choices[device].kernel.clone(),
            data: None,
            runs: 1,
            is_poisoned: true,
            is_kept: true,
        };
        let Step { device, kernel, .. } = step(devices[1]);
        let (candidate, steps) =
            (Runner { device, kernel, seconds: None }, devices.map(step).into());
        route.trial().replace(Trial::stage(0, candidate, steps, 0.0, Sponsor::Budget));
        self.tell(Event::AllowTrial);
    }

    fn fresh(&mut self) -> [TensorId; 3] {
        [(); 3].map(|()| self.world.zeros(4 * LENGTH))
    }

    fn tensor(&mut self, values: &[u32]) -> TensorId {
        self.world.tensor(Bytes::copied(bytemuck::cast_slice(values)).unwrap().into())
    }

    fn submit(&mut self, route: &Arc<Route>, tensors: [TensorId; 3], salt: u32) -> usize {
        self.submit_parts(route, tensors.map(|tensor| self.world.whole(tensor)), salt)
    }

    fn submit_parts(&mut self, route: &Arc<Route>, parts: [Part; 3], salt: u32) -> usize {
        let job = Job {
            route: route.clone(),
            tensors: parts[..].into(),
            priority: self.priority,
            scalars: [Value::Float(salt.into())].into_iter().collect(),
        };
        self.ask(|waiter| Event::Submit(job.into(), waiter))
    }

    fn read(&mut self, tensor: TensorId) -> usize {
        let part = self.world.whole(tensor);
        self.ask(|waiter| Event::Read(part, waiter))
    }

    fn ask(&mut self, event: impl FnOnce(Caller) -> Event<Caller>) -> usize {
        let waiter = self.results.len();
        self.results.push(None);
        self.callers.push(Caller(waiter, Rc::default()));
        self.tell(event(self.callers[waiter].clone()));
        waiter
    }

    fn tell(&mut self, event: Event<Caller>) {
        self.world.handle(self.now, [event]);
        for (device, message) in std::mem::take(&mut self.world.messages) {
            self.deliver(device, message);
        }
        for command in std::mem::take(&mut self.world.commands) {
            let (waiter, result) = match command {
                Command::Written(waiter, _) => (waiter, Ok(Vec::new())),
                Command::Finish(waiter, _, choice, result) => {
                    self.tally.ended.push(waiter.0);
                    (waiter, result.map(|()| vec![choice.unwrap().device.0 as u32]))
                }
                Command::Deliver(waiter, host) => (
                    waiter,
                    host.map(|(host, range)| {
                        bytemuck::cast_slice(&host.load().unwrap()[range]).to_vec()
                    }),
                ),
                Command::Trial(outcome, _) => {
                    self.tally.skipped_trials += usize::from(outcome.steps.is_empty());
                    if outcome.failure.is_none()
                        && outcome.steps.iter().all(|it| it.error.is_none())
                    {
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
                Command::Sample(_)
                | Command::Hung(..)
                | Command::Fenced(_)
                | Command::Traced(_)
                | Command::Discard(_)
                | Command::Compiled(..) => continue,
            };
            assert!(
                self.results[waiter.0].replace(result).is_none(),
                "a waiter was answered twice"
            );
        }
    }

    /// Queues an order, whose effects come only when its device reaches it.
    fn deliver(&mut self, device: DeviceId, message: DeviceMessage) {
        if let DeviceMessage::Order(order) = &message {
            self.tally.uploads += usize::from(matches!(order.action, Action::Upload { .. }));
            self.tally.downloads += usize::from(matches!(order.action, Action::Download { .. }));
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
                assert!(
                    self.memory_limit.is_none_or(|limit| self.devices[device].bytes() <= limit)
                );
                self.tell(Event::Done(done));
            }
            DeviceMessage::Free(tensor) => self.devices[device].free(tensor),
            DeviceMessage::Compile(kernel, _) => self.compiling.push((DeviceId(device), kernel)),
            DeviceMessage::Evict(kernel) => assert!(self.compiled[device].remove(&kernel)),
            DeviceMessage::OnTrial(_) | DeviceMessage::Resume => {}
        }
        true
    }

    fn finish_compile(&mut self) -> bool {
        let Some((device, kernel)) = (!self.stalled).then(|| self.compiling.pop()).flatten() else {
            return false;
        };
        assert!(self.compiled[device.0].insert(kernel.fingerprint), "{kernel} is compiled twice");
        assert!(self.compiled[device.0].len() <= CACHED + 1);
        let news = News::Compiled(kernel.fingerprint, Box::new(Ok(Kernel::new(&kernel, "sim"))));
        self.tell(Event::Device(device, 0, news.into()));
        true
    }

    fn result(&mut self, waiter: usize) -> Result<Vec<u32>> {
        while self.step() {}
        self.results[waiter].clone().expect("a waiter was never answered")
    }
}
