//! The parts of a runtime, and the mail between them, which is delivered in a random order.

use std::cell::Cell;
use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::Tally;
use super::kernels::{self, ENDLESS};
use super::oracle::Answer;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::{
    ComputeKernel, DeviceKind, Fingerprint, Implementations, Kernel, Problem, Value,
};
use crate::message::{DeviceId, DeviceLoss, DeviceMessage, Done, Order, Part, Priority, Standing};
use crate::route::Routes;
use crate::scheduler::{Command, DeviceEvent, Event, JobSpec, Replay, Waiter, World};
use kernelyard_core::device::OpenReplays;
use kernelyard_core::device::sim::Sim;
use kernelyard_core::selector::{Context, Effect, Learner};

/// The CPU, and then two GPUs.
const DEVICES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Faults {
    None,
    OneGpuLoss,
    Memory,
    Any,
}

/// A caller's number, and whether it is cancelled, once that is settled. The last field is shared by
/// the segments of a replay.
#[derive(Clone)]
pub struct Caller(usize, Rc<Cell<Option<bool>>>, Rc<()>);

impl Waiter for Caller {
    fn job_id(&self) -> u64 {
        self.0 as u64
    }

    fn has_cancelled(&self) -> bool {
        self.1.get() == Some(true)
    }

    fn commit(&self) -> bool {
        self.1.set(self.1.get().or(Some(false)));
        !self.has_cancelled()
    }

    fn share(&self) -> Self {
        self.clone()
    }
}

/// One actor of a device.
struct Life {
    sim: Sim,
    losses: u64,
    is_open: bool,
    is_refusing: bool,
    mailbox: VecDeque<DeviceMessage>,
    compiled: HashSet<Fingerprint>,
    /// What it has to say, which is heard later.
    reports: VecDeque<Event<Caller>>,
    begun: u64,
}

pub struct Machine {
    pub world: World<Caller>,
    learner: Learner,
    context: Arc<Context>,
    all: Arc<Implementations>,
    routes: Routes,
    for_selector: VecDeque<Command<Caller>>,
    lives: Vec<Life>,
    /// Actors that were given up, and that may yet finish what they had.
    given_up: Vec<Life>,
    compiling: Vec<(DeviceId, u64, Arc<ComputeKernel>)>,
    callers: Vec<Caller>,
    answers: Vec<Option<Answer>>,
    faults: Faults,
    memory_limit: Option<u64>,
    random: Rng,
    tally: Tally,
}

impl Life {
    fn new(device: usize, losses: u64, faults: Faults, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        // In some lives memory runs out seldom, and in some again and again.
        let odds = if matches!(faults, Faults::Memory | Faults::Any) {
            [6, 40, 200][random.usize(..3)]
        } else {
            0
        };
        let micros = [random.u64(3000..9000), random.u64(200..900), 100, 500, random.u64(200..900)];
        let script = move |order: &Order, _| -> Result<Duration> {
            if device > 0 && odds > 0 && random.u32(..odds) == 0 {
                return Err(Error::out_of_memory("no room"));
            }
            let usual = order.action.kernel().map_or(2, |kernel| micros[kernel.point.0 as usize]);
            Ok(Duration::from_nanos(usual * random.u64(950..1050)))
        };
        let name = format!("sim{device}");
        let mut sim = match device {
            0 => Sim::new(&name, DeviceKind::Cpu, script),
            _ => Sim::gpu(&name, script),
        };
        sim.interpreter = kernels::interpret;
        let (mailbox, compiled, reports) = Default::default();
        Self {
            sim,
            losses,
            is_open: losses == 0,
            is_refusing: false,
            mailbox,
            compiled,
            reports,
            begun: 0,
        }
    }

    /// Carries out a task. Returns whether memory ran out partway through it.
    fn take(&mut self, device: DeviceId, message: DeviceMessage) -> bool {
        let is_compiled = |kernel: &Arc<ComputeKernel>| self.compiled.contains(&kernel.fingerprint);
        assert!(device.0 == 0 || kernels_of(&message).all(is_compiled), "a kernel is not compiled");
        self.begun += 1;
        let (done, refusal) = self.start(message).unwrap_or_else(|error| (None, Some(error)));
        let is_partial = done.is_some() && refusal.is_some();
        self.reports.extend(done.map(Event::Done));
        if let Some(error) = refusal {
            self.is_refusing = true;
            self.reports.push_back(Event::Device(
                device,
                self.losses,
                DeviceEvent::Refused(error).into(),
            ));
        }
        is_partial
    }

    fn start(&mut self, message: DeviceMessage) -> Result<(Option<Done>, Option<Error>)> {
        match message {
            DeviceMessage::Order(order) => Ok((self.sim.start(order)?, None)),
            DeviceMessage::Replay(orders) => OpenReplays::default().start(&mut self.sim, orders),
            _ => Ok((None, None)),
        }
    }
}

fn kernels_of(message: &DeviceMessage) -> impl Iterator<Item = &Arc<ComputeKernel>> {
    let orders = match message {
        DeviceMessage::Order(order) => std::slice::from_ref(order),
        DeviceMessage::Replay(replay) => &replay.orders,
        _ => &[],
    };
    orders.iter().filter_map(|order| order.action.kernel())
}

impl Machine {
    pub fn new(seed: u64, faults: Faults, memory_limit: Option<u64>) -> Self {
        let mut random = Rng::with_seed(!seed);
        let lives =
            Vec::from_iter((0..DEVICES).map(|device| Life::new(device, 0, faults, random.u64(..))));
        let infos = Vec::from_iter(lives.iter().map(|life| life.sim.info().clone()));
        let settings = crate::settings::Selector { budget: 1.0, seed, ..Default::default() };
        let (context, all) =
            (Arc::new(Context::new(infos, settings, Default::default())), Arc::new(kernels::all()));
        let mut learner = Learner::new(context.clone());
        learner.set_kernels(all.clone());
        let (routes, for_selector, given_up, compiling, callers, answers, tally) =
            Default::default();
        let world = World::new(&context.devices, 3 + seed as usize % 2 * 5, memory_limit);
        Self {
            world,
            learner,
            context,
            all,
            routes,
            for_selector,
            lives,
            given_up,
            compiling,
            callers,
            answers,
            faults,
            memory_limit,
            random,
            tally,
        }
    }

    /// Submits one job, or a replay of several.
    pub fn submit(&mut self, jobs: &[([Part; 3], u32)], priority: Priority) -> usize {
        let mut jobs =
            Vec::from_iter(jobs.iter().map(|&(parts, salt)| self.job(parts, salt, priority)));
        if jobs.len() == 1 {
            return self.ask(|caller| Event::Submit(jobs.remove(0), caller));
        }
        let (numbers, (groups, device, failure)) = ((1..=jobs.len()).collect(), Default::default());
        let replay = Replay {
            name: "random".into(),
            jobs,
            numbers,
            groups,
            priority,
            weight: 1,
            device,
            failure,
            capture: None,
        };
        self.ask(|caller| Event::Replay(replay.into(), caller))
    }

    fn job(&mut self, parts: [Part; 3], salt: u32, priority: Priority) -> Arc<JobSpec> {
        let problem = Problem::new(&self.all.operation, [("n", parts[0].len / 4)]).unwrap();
        if !self.routes.contains_key(&problem) {
            self.routes.insert(
                problem.clone(),
                self.context.first_route(&problem, &self.all, true).unwrap().into(),
            );
            self.learner.add_problem(problem.clone(), true);
        }
        let (route, scalars) = (
            self.routes.get(&problem).unwrap().clone(),
            [Value::Float(salt.into())].into_iter().collect(),
        );
        JobSpec { route, tensors: parts[..].into(), priority, scalars, staged: None }.into()
    }

    pub fn cancel(&mut self, caller: usize) {
        let state = &self.callers[caller].1;
        state.set(state.get().or(Some(true)));
    }

    pub fn ask(&mut self, event: impl FnOnce(Caller) -> Event<Caller>) -> usize {
        let caller = Caller(self.answers.len(), Rc::default(), Rc::default());
        self.answers.push(None);
        self.callers.push(Caller(caller.0, caller.1.clone(), Rc::default()));
        self.tell(event(caller));
        self.answers.len() - 1
    }

    pub fn tell(&mut self, event: Event<Caller>) {
        let now = self.lives.iter().map(|life| life.sim.clock).max();
        self.world.handle(now.unwrap_or_default(), [event]);
        for (device, message) in std::mem::take(&mut self.world.messages) {
            let life = &mut self.lives[device.0];
            assert!(
                life.is_open
                    || !matches!(message, DeviceMessage::Order(_) | DeviceMessage::Replay(_)),
                "a lost device got an order"
            );
            life.mailbox.push_back(message);
        }
        for command in std::mem::take(&mut self.world.commands) {
            let (caller, answer) = match command {
                Command::Written(caller, _) => (caller, Ok(Vec::new())),
                Command::Finish(caller, _, chosen, result) => {
                    if chosen
                        .is_some_and(|chosen| chosen.selection.chosen.standing == Standing::Proven)
                        && result.is_ok()
                    {
                        self.count("served by a learned variant");
                    }
                    self.count(if result.is_ok() { "job done" } else { "job failed" });
                    (caller, result.map(|()| Vec::new()))
                }
                Command::Replayed(caller, ended, result) => {
                    let (replay, range, choices) = *ended;
                    for chosen in choices.iter().filter(|_| result.is_ok()) {
                        if chosen.selection.chosen.standing == Standing::Proven {
                            self.count("served by a learned variant");
                        }
                    }
                    if Rc::strong_count(&caller.2) > 1 {
                        continue;
                    }
                    self.count(if range.len() == replay.jobs.len() {
                        "whole replay"
                    } else {
                        "cut replay"
                    });
                    (caller, result.map(|()| Vec::new()))
                }
                Command::Deliver(caller, contents) => (
                    caller,
                    contents.map(|(host, range)| {
                        bytemuck::cast_slice(&host.load().unwrap()[range]).to_vec()
                    }),
                ),
                other => {
                    self.for_selector.push_back(other);
                    continue;
                }
            };
            assert!(
                self.answers[caller.0].replace(answer).is_none(),
                "a caller was answered twice"
            );
        }
    }

    /// Does one of the things that could happen next. Returns whether there was any.
    pub fn step(&mut self) -> bool {
        let first = self.random.usize(..9);
        (first..first + 9).any(|turn| match turn % 9 {
            device @ 0..3 => self.work(DeviceId(device)),
            device @ 3..6 => {
                self.lives[device - 3].reports.pop_front().map(|report| self.tell(report)).is_some()
            }
            6 => self.compile(),
            7 => self.learn(),
            _ => self.haunt(),
        })
    }

    /// Runs until nothing is left to do, and checks that nothing is left behind.
    pub fn finish(mut self) -> (Tally, Vec<Answer>) {
        assert!((0..1_000_000).any(|_| !self.step()), "it never comes to rest");
        let answers = Option::<Vec<_>>::from_iter(self.answers).expect("a caller hangs");
        assert!(self.world.is_empty(), "a task or a tensor leaks");
        for (device, life) in self.lives.iter().enumerate() {
            let reading = self.world.reading(DeviceId(device));
            assert_eq!(
                (life.sim.bytes(), reading.bytes, reading.queued, reading.backlog),
                Default::default(),
                "memory leaks"
            );
        }
        (self.tally, answers)
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn work(&mut self, device: DeviceId) -> bool {
        let life = &mut self.lives[device.0];
        if !life.is_open {
            life.is_open = self.faults != Faults::Any || self.random.bool();
            let (losses, update) =
                (life.losses, if life.is_open { DeviceEvent::Reopened } else { DeviceEvent::Down });
            self.count(if matches!(update, DeviceEvent::Down) {
                "failed to open"
            } else {
                "reopened"
            });
            self.tell(Event::Device(device, losses, update.into()));
            return true;
        }
        match life.mailbox.pop_front() {
            None => return false,
            Some(task @ (DeviceMessage::Order(_) | DeviceMessage::Replay(_))) => {
                if !life.is_refusing {
                    self.carry_out(device, task)
                }
            }
            Some(DeviceMessage::OnTrial(_)) => {}
            Some(DeviceMessage::JoinStream(_) | DeviceMessage::LeaveStream(..)) => {}
            Some(DeviceMessage::Resume) => life.is_refusing = false,
            Some(DeviceMessage::StopPooling) => life.sim.stop_pooling(),
            Some(DeviceMessage::Free(tensor)) => life.sim.free(tensor),
            Some(DeviceMessage::Compile(kernel, _)) => {
                self.compiling.push((device, life.losses, kernel))
            }
            Some(DeviceMessage::Evict(kernel)) => assert!(life.compiled.remove(&kernel)),
        }
        true
    }

    fn carry_out(&mut self, device: DeviceId, task: DeviceMessage) {
        let is_endless =
            self.faults == Faults::Any && kernels_of(&task).any(|kernel| kernel.point == ENDLESS);
        let is_lost = match self.faults {
            Faults::OneGpuLoss => {
                device.0 > 0 && !self.tally.contains_key("loss") && self.random.u32(..60) == 0
            }
            Faults::Any => self.random.u32(..150) == 0,
            _ => false,
        };
        let life = &mut self.lives[device.0];
        if is_endless || is_lost {
            life.mailbox.push_front(task);
            return self.lose(device, is_endless);
        }
        let is_partial = life.take(device, task);
        assert!(
            self.memory_limit.is_none_or(|limit| life.sim.bytes() <= limit),
            "the memory limit is passed"
        );
        if life.is_refusing {
            self.count(if is_partial { "refusal in a replay" } else { "refusal" });
        }
    }

    /// The order in hand has begun, and some that have ended go unreported.
    fn lose(&mut self, device: DeviceId, is_hang: bool) {
        let losses = self.lives[device.0].losses;
        while self.random.bool()
            && let Some(report) = self.lives[device.0].reports.pop_front()
        {
            self.tell(report);
        }
        let next = Life::new(device.0, losses + 1, self.faults, self.random.u64(..));
        let mut life = std::mem::replace(&mut self.lives[device.0], next);
        if device.0 == 0 {
            life.mailbox.truncate(1);
        }
        let loss = DeviceLoss {
            error: Error::device(if is_hang { "it is lost: stuck" } else { "it is lost" }),
            is_hang,
            begun: (device.0 == 0).then_some(life.begun + 1),
            running: Vec::new(),
        };
        self.given_up.push(life);
        self.count(if is_hang { "hang" } else { "loss" });
        self.tell(Event::Device(device, losses, DeviceEvent::Lost(loss).into()));
    }

    fn haunt(&mut self) -> bool {
        let Some(life) = self.given_up.last_mut() else { return false };
        if let Some(report) = life.reports.pop_front() {
            self.count("late report");
            self.tell(report);
        } else if let Some(message) = life.mailbox.pop_front() {
            let done = life.start(message).ok().and_then(|(done, _)| done);
            life.reports.extend(done.map(Event::Done));
        } else {
            self.given_up.pop();
        }
        true
    }

    fn compile(&mut self) -> bool {
        let Some(index) = self.random.choice(0..self.compiling.len()) else { return false };
        let (device, losses, kernel) = self.compiling.swap_remove(index);
        if self.lives[device.0].losses == losses {
            self.lives[device.0].compiled.insert(kernel.fingerprint);
        }
        let update =
            DeviceEvent::Compiled(kernel.fingerprint, Ok(Kernel::new(&kernel, "sim")).into());
        self.tell(Event::Device(device, losses, update.into()));
        true
    }

    fn learn(&mut self) -> bool {
        match self.for_selector.pop_front() {
            None => return false,
            Some(Command::Sample(sample)) => _ = self.learner.record_sample(&sample),
            Some(Command::Trial(outcome, _)) => {
                let staged = self.learner.take_staged(&outcome.trial);
                self.learner.record_progress(self.context.evaluate(staged, *outcome))
            }
            Some(Command::Hung(device, kernel, why)) => {
                assert!(
                    kernel.point == ENDLESS || !why.to_string().ends_with("stuck"),
                    "{kernel} is blamed for a hang"
                );
                self.learner.reject(device, &kernel, &why.to_string())
            }
            Some(_) => {}
        }
        for effect in self.learner.take_effects() {
            match effect.apply(&self.routes) {
                Some(Effect::AllowTrial) => self.tell(Event::AllowTrial),
                Some(Effect::RunStage(stage)) => self.tell(Event::Stage(stage.into(), None)),
                Some(Effect::Quarantined(..)) => self.count("quarantine"),
                _ => {}
            }
        }
        true
    }
}
