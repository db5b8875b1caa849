//! Runs the scheduler on whichever thread has news, and carries out its commands.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use crossbeam_channel::Sender;
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};
use tokio::sync::{mpsc, oneshot};

use super::admission::{Admission, Place};
use super::inbox::Inbox;
use super::job::Ticket;
use super::{Job, JobReport};
use crate::background::Background;
use crate::config::Config;
use crate::device::Report;
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{DeviceInfo, Kernel, KernelCache};
use crate::message::{
    Activity, DeviceId, DeviceMessage, Done, Part, Reading, Sample, SelectorMessage, Span,
    TensorId, TrialOutcome,
};
use crate::scheduler::{self, Command, Event, MemoryUse, News, World};
use crate::telemetry::{Metrics, Outcome, Trace};

/// Past this many unread samples the selector has fallen behind, and new ones are dropped.
const MOST_UNREAD_SAMPLES: usize = 4096;

thread_local! {
    /// An empty list that has its memory, to swap for the scheduler's commands.
    static SPARE: Cell<Vec<Command<Waiter>>> = const { Cell::new(Vec::new()) };
}

/// Who waits for a job, a read, a write, a compile, a trial or a fence.
pub(super) enum Waiter {
    /// The jobs of a sequence share their place, and the last to end gives it back.
    Job(Arc<Ticket>, Option<Arc<()>>),
    Read(oneshot::Sender<Result<(HostBuffer, Range<usize>)>>),
    Write,
    Kernel(oneshot::Sender<Result<Kernel>>),
    Trial(oneshot::Sender<TrialOutcome>),
    /// The selector, which takes no place under the admission limit.
    Fence(oneshot::Sender<()>),
}

impl scheduler::Waiter for Waiter {
    fn job_id(&self) -> u64 {
        if let Self::Job(ticket, _) = self { ticket.id } else { 0 }
    }

    fn has_cancelled(&self) -> bool {
        matches!(self, Self::Job(ticket, _) if ticket.is_cancelled())
    }

    fn commit(&self) -> bool {
        !matches!(self, Self::Job(ticket, _) if !ticket.commit())
    }
}

struct State {
    world: World<Waiter>,
    /// An empty list to swap for the inbox's.
    posted: Vec<Event<Waiter>>,
    /// Each device's mailbox, once it has an actor.
    mailboxes: Vec<Option<Sender<DeviceMessage>>>,
}

/// What different threads keep busy has cache lines of its own.
pub(super) struct Driver {
    state: CachePadded<Mutex<State>>,
    inbox: CachePadded<Inbox<Event<Waiter>>>,
    pub admission: CachePadded<Admission>,
    /// The jobs submitted so far.
    jobs: CachePadded<AtomicU64>,
    started: Instant,
    /// Stands for each optional argument that is left out.
    pub blank: Part,

    pub selector: mpsc::UnboundedSender<SelectorMessage>,
    pub unread_samples: Arc<AtomicUsize>,
    pub metrics: Arc<Metrics>,
    pub trace: Mutex<Option<Trace>>,
}

impl Driver {
    pub fn new(
        infos: &[DeviceInfo],
        selector: mpsc::UnboundedSender<SelectorMessage>,
        config: &Config,
        metrics: Arc<Metrics>,
    ) -> Self {
        let mut world = World::new(infos, config.kernels.cache, config.devices.memory_limit);
        Self {
            blank: Part { tensor: world.zeros(0), start: 0, len: 0 },
            state: CachePadded::new(Mutex::new(State {
                world,
                posted: Vec::new(),
                mailboxes: vec![None; infos.len()],
            })),
            inbox: CachePadded::new(Inbox::new()),
            admission: CachePadded::new(Admission::new(config.scheduler.admission_limit)),
            jobs: CachePadded::new(AtomicU64::new(0)),
            started: Instant::now(),
            selector,
            unread_samples: Arc::default(),
            metrics,
            trace: Mutex::default(),
        }
    }

    /// Sends a device's messages to another actor, or to none. The one before ends.
    pub fn connect(&self, device: DeviceId, mailbox: Option<Sender<DeviceMessage>>) {
        let _closed = std::mem::replace(&mut self.state.lock().mailboxes[device.0], mailbox);
    }

    pub fn is_shut_down(&self) -> bool {
        self.admission.is_closed()
    }

    pub fn create(&self, make: impl FnOnce(&mut World<Waiter>) -> TensorId) -> Result<TensorId> {
        if self.is_shut_down() {
            return Err(Error::shut_down());
        }
        Ok(make(&mut self.state.lock().world))
    }

    pub fn kernel_cache(&self, device: DeviceId) -> KernelCache {
        self.tell([]);
        self.state.lock().world.kernel_cache(device)
    }

    pub fn memory_use(&self, device: DeviceId) -> MemoryUse {
        self.tell([]);
        self.state.lock().world.memory_use(device)
    }

    /// The calls in flight, and a reading of each device.
    pub fn readings(&self) -> (usize, Vec<Reading>) {
        self.tell([]);
        let in_flight = self.admission.in_flight();
        let State { world, mailboxes, .. } = &*self.state.lock();
        let readings = (0..mailboxes.len()).map(|device| world.reading(DeviceId(device)));
        (in_flight, readings.collect())
    }

    pub fn submit(&self, job: Arc<scheduler::Job>) -> Result<Job> {
        Ok(self.submit_in(self.admission.admit()?, job))
    }

    pub async fn submit_async(&self, job: Arc<scheduler::Job>) -> Result<Job> {
        Ok(self.submit_in(self.admission.admit_async().await?, job))
    }

    pub fn try_submit(&self, job: Arc<scheduler::Job>) -> Result<Option<Job>> {
        Ok(self.admission.try_admit()?.map(|place| self.submit_in(place, job)))
    }

    fn submit_in(&self, _: Place, job: Arc<scheduler::Job>) -> Job {
        let ticket = Ticket::new(self.jobs.fetch_add(1, Ordering::Relaxed) + 1, &job.route);
        self.post([Event::Submit(job, Waiter::Job(ticket.clone(), None))]);
        Job(ticket)
    }

    /// Submits at least one job, with no other thread's in between.
    pub fn submit_all(&self, _: Place, jobs: Vec<Arc<scheduler::Job>>) -> Vec<Job> {
        let first = self.jobs.fetch_add(jobs.len() as u64, Ordering::Relaxed) + 1;
        let handles =
            Vec::from_iter((first..).zip(&jobs).map(|(id, job)| Job(Ticket::new(id, &job.route))));
        let shares = std::iter::repeat_n(Arc::new(()), jobs.len());
        let waiters =
            handles.iter().zip(shares).map(|(job, share)| Waiter::Job(job.0.clone(), Some(share)));
        self.post(Vec::from_iter(
            jobs.into_iter().zip(waiters).map(|(job, waiter)| Event::Submit(job, waiter)),
        ));
        handles
    }

    /// Tells the scheduler of a read, a write, a compile or a trial.
    pub fn ask(&self, _: Place, event: Event<Waiter>) {
        self.post([event]);
    }

    /// Takes a report from the actor that a device has had since this many losses.
    pub fn hear(&self, device: DeviceId, losses: u64, report: Report<'_>) {
        match report {
            Report::Done(done) if done.is_empty() && !self.inbox.has_items() => {}
            Report::Done(done) => self.tell(done.drain(..).map(Event::Done)),
            Report::Listening(is_listening) => {
                if self.inbox.listen(is_listening) {
                    self.tell([]);
                }
            }
            Report::Refused(error) => {
                self.tell([Event::Device(device, losses, News::Refused(error).into())])
            }
            Report::Compiled(kernel, compiled, started) => {
                let (time, error) = (started.elapsed(), compiled.as_ref().as_ref().err().cloned());
                self.metrics.compile(device, Outcome::of(&compiled), time);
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
                self.tell([Event::Device(
                    device,
                    losses,
                    News::Compiled(fingerprint, compiled).into(),
                )])
            }
        }
    }

    /// Leaves it to another thread to retire these orders, so that their device's can go on.
    pub fn hand_over(self: &Arc<Self>, done: &mut Vec<Done>, clerk: &Background) {
        if self.inbox.post(done.drain(..).map(Event::Done)) {
            let driver = self.clone();
            clerk.run(move || driver.tell([]));
        }
    }

    /// Gives the scheduler these events, after every one that has been posted.
    pub fn tell(&self, events: impl IntoIterator<Item = Event<Waiter>>) {
        let mut commands = SPARE.try_with(Cell::take).unwrap_or_default();
        {
            let State { world, posted, mailboxes } = &mut *self.state.lock();
            self.inbox.take(posted);
            prefetch(posted);
            world.handle(self.started.elapsed(), posted.drain(..).chain(events));
            // Orders go out under the lock, or two threads could swap theirs. The rest can wake a
            // caller's task or free memory, so it waits.
            for (device, message) in world.messages.drain(..) {
                let _ = mailboxes[device.0].as_ref().map(|mailbox| mailbox.send(message).is_ok());
            }
            std::mem::swap(&mut world.commands, &mut commands);
        }
        self.count_jobs(&commands);
        // All at once, so that a caller at the limit is woken for many.
        let places = commands.drain(..).map(|command| usize::from(self.carry_out(command))).sum();
        self.admission.give_back(places);
        let _ = SPARE.try_with(|spare| spare.set(commands));
    }

    fn post(&self, events: impl IntoIterator<Item = Event<Waiter>>) {
        if self.inbox.post(events) {
            self.tell([]);
        }
    }

    /// Counts and books jobs before their waiters wake, and those that ended alike at once.
    fn count_jobs(&self, commands: &[Command<Waiter>]) {
        let mut ended = commands
            .iter()
            .filter_map(|command| match command {
                Command::Finish(Waiter::Job(ticket, _), job, chosen, result) => {
                    Some((&job.route.problem, chosen.as_deref(), Outcome::of(result), ticket.id))
                }
                _ => None,
            })
            .peekable();
        while let Some((problem, choice, outcome, id)) = ended.next() {
            let mut ids: SmallVec<[u64; 64]> = smallvec![id];
            while let Some((.., id)) = ended.next_if(|next| {
                next.2 == outcome && next.1.zip(choice).is_some_and(|(a, b)| std::ptr::eq(a, b))
            }) {
                ids.push(id);
            }
            self.metrics.jobs(problem, choice, outcome, ids.len() as u64);
            if let (Some(choice), Outcome::Done) = (choice, outcome) {
                choice.ledger.book(&mut ids);
            }
        }
    }

    fn add_to_trace(&self, span: Span) {
        if let Some(trace) = &mut *self.trace.lock() {
            trace.add(span);
        }
    }

    /// Returns whether a place under the admission limit has come free.
    fn carry_out(&self, command: Command<Waiter>) -> bool {
        match command {
            Command::Finish(Waiter::Job(ticket, share), _job, chosen, result) => {
                if let (Some(chosen), Ok(())) = (&chosen, &result)
                    && let Some((wait, duration)) = ticket.latency()
                {
                    self.metrics.latency(chosen, wait, duration);
                }
                ticket
                    .end(result.and_then(|()| chosen.map(JobReport).ok_or_else(Error::cancelled)));
                return share.is_none_or(|share| Arc::into_inner(share).is_some());
            }
            Command::Deliver(Waiter::Read(reply), contents) => _ = reply.send(contents),
            Command::Compiled(Waiter::Kernel(reply), kernel) => _ = reply.send(*kernel),
            Command::Written(_waiter, _values) => {}
            Command::Trial(outcome, Some(Waiter::Trial(reply))) => _ = reply.send(*outcome),
            Command::Fenced(Waiter::Fence(reply)) => {
                let _ = reply.send(());
                return false;
            }
            Command::Finish(..)
            | Command::Deliver(..)
            | Command::Compiled(..)
            | Command::Trial(_, Some(_))
            | Command::Fenced(_) => {
                unreachable!("each waiter comes back as it went")
            }
            Command::Sample(sample) => {
                self.sample(sample);
                return false;
            }
            Command::Trial(outcome, None) => {
                let _ = self.selector.send(SelectorMessage::Trial(outcome));
                return false;
            }
            Command::Hung(device, kernel, why) => {
                let _ = self.selector.send(SelectorMessage::Hung(device, kernel, why));
                return false;
            }
            Command::Traced(span) => {
                self.add_to_trace(*span);
                return false;
            }
            Command::Discard(_memory) => return false,
        }
        true
    }

    fn sample(&self, sample: Sample) {
        self.metrics.kernel_time(&sample);
        if self.unread_samples.load(Ordering::Relaxed) < MOST_UNREAD_SAMPLES {
            self.unread_samples.fetch_add(1, Ordering::Relaxed);
            let _ = self.selector.send(SelectorMessage::Sample(sample));
        }
    }
}

/// Reads what other cores have just written for these jobs. In one tight loop the cache misses
/// overlap, and in the scheduler each would stall it.
fn prefetch(events: &[Event<Waiter>]) {
    for event in events {
        if let Event::Submit(job, Waiter::Job(ticket, _)) = event {
            let ticket = (Arc::strong_count(ticket), ticket.is_cancelled());
            std::hint::black_box((job.priority, job.tensors.len(), ticket));
        }
    }
}
