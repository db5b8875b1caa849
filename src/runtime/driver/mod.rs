//! Runs the scheduler, and executes its commands.
//!
//! The scheduler has no thread of its own. A thread that has an event for it takes its lock, runs
//! it, and then executes the resulting commands outside the lock.

mod commands;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{mpsc, oneshot};

use super::admission::{AdmissionControl, Permit};
use super::inbox::Inbox;
use super::job::{Job, JobState, Steps};
use super::shared::{LateFailures, Usage};
use super::staging::{Resolved, Submission};
use crate::config::Config;
use crate::device::{ActorReport, Duty, Relay};
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{DeviceInfo, Kernel, KernelCache};
use crate::mailbox::SelectorMessage;
use crate::message::{
    Activity, CompilePriority, DeviceId, DeviceMessage, DeviceStats, Done, Part, Sample, Span,
    TensorId, TrialOutcome,
};
use crate::scheduler::{self, Command, DeviceEvent, Event, MemoryUse, Replay, World};
use crate::shared::Handover;
use crate::telemetry::{Metrics, Outcome, Trace};
use crate::thread::background::ThreadPool;

/// Past this many unread samples the selector has fallen behind, and new ones are dropped.
const MAX_UNREAD_SAMPLES: usize = 4096;

thread_local! {
    /// An empty list to swap with the scheduler's commands, kept to reuse its allocation.
    static SPARE_COMMANDS: Cell<Vec<Command<Waiter>>> = const { Cell::new(Vec::new()) };
}

/// Where to deliver the result of a job, a read, a write, a compile, a trial or a fence.
pub(super) enum Waiter {
    /// The jobs of a sequence share one permit. Each holds a clone of the second field, and the
    /// last to end releases the permit.
    Job(Arc<JobState>, Option<Arc<()>>),
    /// A part of a staged call or of a replay, and whether it is the call's own and not a copy.
    Step(Arc<Steps>, bool),
    Read(oneshot::Sender<Result<(HostBuffer, Range<usize>)>>),
    Write,
    Lend(Arc<Handover>),
    Kernel(oneshot::Sender<Result<Kernel>>),
    Trial(oneshot::Sender<TrialOutcome>),
    /// Only the selector waits for fences, and it holds no permit.
    Fence(oneshot::Sender<()>),
}

impl Waiter {
    fn job_state(&self) -> Option<&JobState> {
        match self {
            Self::Job(job_state, _) => Some(job_state),
            Self::Step(steps, _) => Some(&steps.job_state),
            _ => None,
        }
    }
}

impl scheduler::Waiter for Waiter {
    fn job_id(&self) -> u64 {
        self.job_state().map_or(0, |job_state| job_state.id)
    }

    fn has_cancelled(&self) -> bool {
        self.job_state().is_some_and(JobState::is_cancelled)
    }

    fn commit(&self) -> bool {
        self.job_state().is_none_or(JobState::commit)
    }

    fn share(&self) -> Self {
        let Self::Step(steps, is_own) = self else { unreachable!("only a step is shared") };
        Self::Step(steps.clone(), *is_own)
    }

    fn handover(&self) -> Option<&Arc<Handover>> {
        match self {
            Self::Lend(handover) => Some(handover),
            _ => self.job_state()?.handover.as_ref(),
        }
    }
}

/// The way to a device's actor.
#[derive(Clone)]
pub(super) struct Mailbox {
    pub sender: Sender<DeviceMessage>,
    pub relay: Arc<Relay>,
}

struct LockedState {
    world: World<Waiter>,
    /// An empty list to swap with the inbox's, kept to reuse its allocation.
    inbox_events: Vec<Event<Waiter>>,
    /// Each device's mailbox, once it has an actor.
    mailboxes: Vec<Option<Mailbox>>,
}

/// Fields that different threads write often are padded, to avoid false sharing.
pub(super) struct SchedulerDriver {
    state: CachePadded<Mutex<LockedState>>,
    inbox: CachePadded<Inbox<Event<Waiter>>>,
    pub admission: CachePadded<AdmissionControl>,
    submitted_jobs: CachePadded<AtomicU64>,
    started: Instant,
    /// An empty tensor, passed in place of each optional argument that a call leaves out.
    pub empty_tensor: Part,
    pub late_failures: LateFailures,

    pub selector: mpsc::UnboundedSender<SelectorMessage>,
    pub unread_samples: Arc<AtomicUsize>,
    pub metrics: Arc<Metrics>,
    pub trace: Mutex<Option<Trace>>,
}

impl SchedulerDriver {
    pub fn new(
        infos: &[DeviceInfo],
        selector: mpsc::UnboundedSender<SelectorMessage>,
        config: &Config,
        metrics: Arc<Metrics>,
    ) -> Self {
        let mut world = World::new(infos, config.kernels.cache, config.devices.memory_limit);
        Self {
            empty_tensor: Part { tensor: world.zeros(0), start: 0, len: 0 },
            state: CachePadded::new(Mutex::new(LockedState {
                world,
                inbox_events: Vec::new(),
                mailboxes: vec![None; infos.len()],
            })),
            inbox: CachePadded::new(Inbox::new()),
            admission: CachePadded::new(AdmissionControl::new(config.scheduler.admission_limit)),
            submitted_jobs: CachePadded::new(AtomicU64::new(0)),
            started: Instant::now(),
            late_failures: LateFailures::default(),
            selector,
            unread_samples: Arc::default(),
            metrics,
            trace: Mutex::default(),
        }
    }

    /// Redirects a device's messages. This closes the previous mailbox, which ends its actor.
    pub fn set_mailbox(&self, device: DeviceId, mailbox: Option<Mailbox>) {
        let closed = std::mem::replace(&mut self.state.lock().mailboxes[device.0], mailbox);
        if let Some(Mailbox { sender, relay }) = closed {
            drop(sender);
            relay.discharge(Duty::Wake);
        }
    }

    pub fn is_shut_down(&self) -> bool {
        self.admission.is_closed()
    }

    pub fn create_tensor(
        &self,
        make: impl FnOnce(&mut World<Waiter>) -> TensorId,
    ) -> Result<TensorId> {
        if self.is_shut_down() {
            return Err(Error::shut_down());
        }
        Ok(make(&mut self.state.lock().world))
    }

    /// Drops one of a tensor's references.
    pub fn release(&self, tensor: TensorId) {
        self.enqueue([Event::Release(tensor)]);
    }

    pub fn kernel_cache(&self, device: DeviceId) -> KernelCache {
        self.flush_inbox();
        self.state.lock().world.kernel_cache(device)
    }

    pub fn memory_use(&self, device: DeviceId) -> MemoryUse {
        self.flush_inbox();
        self.state.lock().world.memory_use(device)
    }

    /// See [`World::trial_budget`].
    pub fn trial_budget(&self, takes: bool) -> bool {
        self.state.lock().world.trial_budget(takes)
    }

    pub fn next_job_id(&self) -> u64 {
        self.submitted_jobs.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The calls in flight, and a reading of each device.
    pub fn readings(&self) -> (usize, Vec<DeviceStats>) {
        self.flush_inbox();
        let in_flight = self.admission.in_flight();
        let LockedState { world, mailboxes, .. } = &*self.state.lock();
        let readings = (0..mailboxes.len()).map(|device| world.reading(DeviceId(device)));
        (in_flight, readings.collect())
    }

    pub fn submit(&self, job: Submission) -> Result<Job> {
        Ok(self.submit_admitted(self.admission.admit()?, job))
    }

    pub async fn submit_async(&self, job: Submission) -> Result<Job> {
        Ok(self.submit_admitted(self.admission.admit_async().await?, job))
    }

    pub fn try_submit(&self, job: Submission) -> Result<Option<Job>> {
        Ok(self.admission.try_admit()?.map(|permit| self.submit_admitted(permit, job)))
    }

    fn submit_admitted(&self, permit: Permit, job: Submission) -> Job {
        let (job, usage, _merged) = match job {
            Submission { resolved: Resolved::Single(job), usage, merged }
                if !usage.is_some_and(|it| it.uses_host) =>
            {
                (job, usage, merged)
            }
            _ => return self.submit_all(permit, vec![job]).remove(0),
        };
        let job_state = JobState::new(
            self.submitted_jobs.fetch_add(1, Ordering::Relaxed) + 1,
            Some(&job.route),
            usage.map(|usage| usage.handover(1)),
        );
        self.enqueue([Event::Submit(job, Waiter::Job(job_state.clone(), None))]);
        Job(job_state)
    }

    /// Submits a non-empty sequence under one permit, with no other thread's job in between.
    pub fn submit_all(&self, _: Permit, jobs: Vec<Submission>) -> Vec<Job> {
        let first = self.submitted_jobs.fetch_add(jobs.len() as u64, Ordering::Relaxed) + 1;
        let handles = Vec::from_iter((first..).zip(&jobs).map(|(id, call)| {
            let Submission { resolved: job, usage, .. } = call;
            let steps = if let Resolved::Staged(jobs) = job { jobs.steps.len() } else { 1 };
            Job(JobState::new(id, Some(job.route()), usage.map(|usage| usage.handover(steps))))
        }));
        let shares = std::iter::repeat_n(Arc::new(()), jobs.len());
        // The calls keep their copies and their merged views alive until their jobs are enqueued.
        let mut events = Vec::with_capacity(jobs.len());
        for ((call, Job(state)), share) in jobs.iter().zip(&handles).zip(shares) {
            match call.resolved.clone() {
                // The scheduler adds a step for each output that it may have to write back.
                Resolved::Single(job) if call.usage.is_some_and(|it| it.uses_host) => {
                    let steps = Arc::new(Steps::new(state.clone(), share));
                    events.push(Event::Submit(job, Waiter::Step(steps, true)))
                }
                Resolved::Single(job) => {
                    events.push(Event::Submit(job, Waiter::Job(state.clone(), Some(share))))
                }
                Resolved::Staged(jobs) => {
                    let steps = Arc::new(Steps::new(state.clone(), share));
                    for (index, job) in jobs.specs().enumerate() {
                        events.push(Event::Submit(
                            job,
                            Waiter::Step(steps.clone(), index == jobs.own),
                        ));
                    }
                }
            }
        }
        self.enqueue(events);
        handles
    }

    pub fn submit_replay(&self, _: Permit, replay: Arc<Replay>, usage: Option<Usage>) -> Job {
        let id = self.submitted_jobs.fetch_add(1, Ordering::Relaxed) + 1;
        let state = JobState::new(id, None, usage.map(|usage| usage.handover(1)));
        let steps = Arc::new(Steps::new(state.clone(), Arc::new(())));
        self.enqueue([Event::Replay(replay, Waiter::Step(steps, true))]);
        Job(state)
    }

    /// Sends a read, a write, a compile or a trial. Its permit is released when it ends.
    pub fn send_admitted(&self, _: Permit, event: Event<Waiter>) {
        self.enqueue([event]);
    }

    /// Handles a report from a device's actor. `losses` identifies the actor: it is how often the
    /// device had been lost when that actor started.
    pub fn receive(&self, device: DeviceId, losses: u64, report: ActorReport<'_>) {
        match report {
            ActorReport::Done(done) if done.is_empty() && !self.inbox.has_items() => {}
            ActorReport::Done(done) => self.send(done.drain(..).map(Event::Done)),
            ActorReport::PollingInbox(is_polling) => {
                if self.inbox.set_polling(is_polling) {
                    self.flush_inbox();
                }
            }
            ActorReport::Refused(error) => {
                self.send([Event::Device(device, losses, DeviceEvent::Refused(error).into())])
            }
            ActorReport::Compiled(kernel, urgency, compiled, started) => {
                let (time, error) = (started.elapsed(), compiled.as_ref().as_ref().err().cloned());
                self.metrics.compile(device, Outcome::of(&compiled), time);
                if urgency == CompilePriority::ForTrial {
                    let _ = self.selector.send(SelectorMessage::Compiled(time));
                }
                let (fingerprint, activity) = (kernel.fingerprint, Activity::Compile(kernel));
                let (turn, reads, writes) = Default::default();
                self.add_to_trace(Span {
                    turn,
                    device,
                    activity,
                    started: Some(started),
                    time,
                    reads,
                    writes,
                    error,
                });
                self.send([Event::Device(
                    device,
                    losses,
                    DeviceEvent::Compiled(fingerprint, compiled).into(),
                )])
            }
        }
    }

    /// Retires these orders on another thread, so that the device's actor can keep working.
    pub fn retire_in_background(self: &Arc<Self>, done: &mut Vec<Done>, thread: &ThreadPool) {
        if self.inbox.push(done.drain(..).map(Event::Done)) {
            let driver = self.clone();
            thread.run(move || driver.flush_inbox());
        }
    }

    /// Runs the scheduler on the events in the inbox.
    fn flush_inbox(&self) {
        self.send([]);
    }

    /// Runs the scheduler on this thread: first on the events in the inbox, and then on these.
    pub fn send(&self, events: impl IntoIterator<Item = Event<Waiter>>) {
        let mut commands = SPARE_COMMANDS.try_with(Cell::take).unwrap_or_default();
        let mut duties = SmallVec::<[(Arc<Relay>, Duty); 2]>::new();
        {
            let LockedState { world, inbox_events, mailboxes } = &mut *self.state.lock();
            self.inbox.take(inbox_events);
            prefetch(inbox_events);
            world.handle(self.started.elapsed(), inbox_events.drain(..).chain(events));
            // Device messages are sent under the lock, so that two threads cannot reorder them.
            // Commands may wake a caller's task or free memory, so they run after it is released.
            for (device, message) in world.messages.drain(..) {
                let Some(Mailbox { sender, relay }) = &mailboxes[device.0] else { continue };
                let known = duties.iter_mut().find(|(own, _)| Arc::ptr_eq(own, relay));
                let duty = known.as_ref().map_or(Duty::None, |it| it.1).after(&message);
                let _ = sender.send(message);
                match known {
                    Some(known) => known.1 = duty,
                    None if duty != Duty::None && relay.is_open() => {
                        duties.push((relay.clone(), duty))
                    }
                    None => {}
                }
            }
            std::mem::swap(&mut world.commands, &mut commands);
        }
        self.record_finished_jobs(&commands);
        // Permits are released together, so that a blocked caller wakes once for many.
        let permits = commands.drain(..).map(|command| usize::from(self.execute(command))).sum();
        self.admission.release(permits);
        let _ = SPARE_COMMANDS.try_with(|spare| spare.set(commands));
        duties.into_iter().for_each(|(relay, duty)| relay.discharge(duty));
    }

    /// Leaves events for an actor that polls the inbox. If none does, runs the scheduler here.
    fn enqueue(&self, events: impl IntoIterator<Item = Event<Waiter>>) {
        if self.inbox.push(events) {
            self.flush_inbox();
        }
    }

    pub fn forward_sample(&self, sample: Sample) {
        self.metrics.kernel_time(&sample);
        if self.unread_samples.load(Ordering::Relaxed) < MAX_UNREAD_SAMPLES {
            self.unread_samples.fetch_add(1, Ordering::Relaxed);
            let _ = self.selector.send(SelectorMessage::Sample(sample));
        }
    }
}

/// Pulls the jobs that other cores have just written into this core's cache. In a tight loop the
/// cache misses overlap, whereas inside the scheduler each one would stall it.
fn prefetch(events: &[Event<Waiter>]) {
    for event in events {
        if let Event::Submit(job, Waiter::Job(job_state, _)) = event {
            let job_state = (Arc::strong_count(job_state), job_state.is_cancelled());
            std::hint::black_box((job.priority, job.tensors.len(), job_state));
        }
    }
}
