//! A device's actor: the loop that takes orders from a mailbox, runs them and reports their
//! results.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, TryRecvError};

use kernelyard_core::device::OpenReplays;

use super::status::ActorStatus;
use super::{ActorLoop, Device};
use crate::error::{Error, ErrorKind, Result, panic_message};
use crate::kernel::{ComputeKernel, Kernel};
use crate::message::{CompilePriority, DeviceMessage, Done, Order, ReplayOrders};
use crate::profile::{CrashJournal, JournalEntry};
use crate::shared::Handover;
use crate::thread::background::ThreadPool;

/// How long an idle actor spins before it parks. Waking a parked thread takes about as long.
const SPIN_WHILE_IDLE: Duration = Duration::from_micros(60);

/// How long it spins while its device works, so that it is still awake when a small job ends.
const SPIN_WHILE_WORKING: Duration = Duration::from_micros(250);

/// How long it [stands by](super::relay) after a call on the application's stream.
const STAND_BY: Duration = Duration::from_millis(100);

/// How often a parked actor polls a device that is still working.
const POLL_INTERVAL: Duration = Duration::from_micros(50);

/// The most messages handled before the device is polled again.
const MAX_BURST: usize = 256;

/// What an actor sends to the scheduler.
pub(crate) enum ActorReport<'a> {
    /// Finished orders, which the receiver drains. An actor polls the inbox by sending this, so the
    /// list may be empty.
    Done(&'a mut Vec<Done>),
    /// The actor starts or stops polling the inbox. While it polls, it reports every few
    /// microseconds.
    PollingInbox(bool),
    /// Memory ran out for the next order, which had no effect. The actor drops all later orders
    /// until it receives [`DeviceMessage::Resume`].
    Refused(Error),
    /// A compile has ended. The last field is when it began.
    Compiled(Arc<ComputeKernel>, CompilePriority, Box<Result<Kernel>>, Instant),
}

/// The threads that compile kernels. They are separate pools, so that a job's compile never waits
/// behind a trial's.
#[derive(Clone)]
pub(crate) struct CompilePools {
    pub for_jobs: ThreadPool,
    pub for_trials: ThreadPool,
    pub for_tuning: ThreadPool,
}

pub(crate) struct DeviceActor {
    mailbox: Receiver<DeviceMessage>,
    report: Arc<dyn Fn(ActorReport<'_>) + Send + Sync>,
    compile_pools: CompilePools,
    status: Arc<ActorStatus>,
    journal: Arc<CrashJournal>,
    journal_entry: JournalEntry,
    is_busy: bool,
    /// Orders that have started and not yet finished.
    unfinished: usize,
    finished: Vec<Done>,
    replays: OpenReplays,
    is_polling_inbox: bool,
    /// Whether it is between `JoinStream` and `LeaveStream`. It reports no order then, since that would
    /// free the application to destroy the stream.
    is_on_stream: bool,
    /// When it last left that stream, unless the job there failed.
    handed_over: Option<Instant>,
    is_standing_by: bool,
    /// Whether orders are being dropped, because memory ran out.
    is_refusing: bool,
    /// The out-of-memory error, held until all earlier orders have been reported.
    refusal: Option<Error>,
}

impl DeviceActor {
    pub fn new(
        mailbox: Receiver<DeviceMessage>,
        compile_pools: CompilePools,
        status: Arc<ActorStatus>,
        journal: Arc<CrashJournal>,
        report: impl Fn(ActorReport<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            mailbox,
            report: Arc::new(report),
            compile_pools,
            status,
            is_busy: false,
            journal_entry: journal.entry(),
            journal,
            unfinished: 0,
            finished: Vec::new(),
            replays: OpenReplays::default(),
            is_polling_inbox: false,
            is_on_stream: false,
            handed_over: None,
            is_standing_by: false,
            is_refusing: false,
            refusal: None,
        }
    }

    /// Its loop, for the device to run on a thread of its choice.
    pub fn into_loop(mut self) -> ActorLoop {
        let progress = self.status.progress.clone();
        let run = move |device: &mut dyn Device| {
            let outcome = self.serve(device);
            self.report_finished();
            outcome
        };
        ActorLoop { run: Box::new(run), progress }
    }

    fn serve(&mut self, device: &mut dyn Device) -> Result<()> {
        let mailbox = self.mailbox.clone();
        let mut last_activity = Instant::now();
        loop {
            let spin = if self.unfinished == 0 { SPIN_WHILE_IDLE } else { SPIN_WHILE_WORKING };
            let first = if last_activity.elapsed() < spin {
                mailbox.try_recv().map_err(|_| RecvTimeoutError::Timeout)
            } else if self.may_stand_by() {
                self.stand_by(device)?;
                last_activity = Instant::now();
                mailbox.recv_timeout(Duration::ZERO)
            } else {
                self.set_polling(false);
                if self.unfinished == 0 {
                    mailbox.recv().map_err(RecvTimeoutError::from)
                } else {
                    mailbox.recv_timeout(POLL_INTERVAL)
                }
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return Ok(());
            }
            let (mut has_activity, handed_over) = (first.is_ok(), self.handed_over);
            for message in first.into_iter().chain(mailbox.try_iter().take(MAX_BURST)) {
                self.handle(device, message)?;
            }
            if self.is_on_stream {
                continue;
            }
            if self.unfinished > 0 {
                self.set_polling(
                    device.is_quick(None) && (has_activity || last_activity.elapsed() < spin),
                );
            }
            has_activity |= self.advance(device)?;
            if has_activity {
                self.publish_status(device);
                if self.handed_over != handed_over && self.may_stand_by() {
                    self.stand_by(device)?;
                }
                last_activity = Instant::now();
            } else if self.unfinished == 0 && last_activity.elapsed() > SPIN_WHILE_IDLE / 6 {
                // The caller who will submit the next job may be waiting for this very core.
                std::thread::yield_now();
            }
        }
    }

    fn handle(&mut self, device: &mut dyn Device, message: DeviceMessage) -> Result<()> {
        match message {
            DeviceMessage::Order(order) => self.start(device, order)?,
            DeviceMessage::Replay(orders) => self.start_replay(device, orders)?,
            DeviceMessage::JoinStream(handle) => {
                self.is_on_stream = true;
                device.join_stream(handle);
            }
            DeviceMessage::LeaveStream(handover, ends_step) => {
                self.leave_stream(device, &handover, ends_step)?
            }
            DeviceMessage::Free(tensor) => device.free(tensor),
            DeviceMessage::StopPooling => device.stop_pooling(),
            DeviceMessage::Compile(kernel, urgency) => self.compile(device, kernel, urgency),
            DeviceMessage::Evict(kernel) => device.evict(kernel),
            DeviceMessage::OnTrial(kernel) => {
                self.journal_entry.record(device.info(), kernel.as_deref())
            }
            DeviceMessage::Resume => self.is_refusing = false,
        }
        Ok(())
    }

    /// Polls the device, and reports what has ended. Returns whether any order has.
    fn advance(&mut self, device: &mut dyn Device) -> Result<bool> {
        let mut has_ended = false;
        if self.unfinished > 0 {
            let done = device.poll()?;
            has_ended = !done.is_empty();
            let whole = Vec::from_iter(done.into_iter().filter_map(|it| self.replays.gather(it)));
            self.finish(whole);
        }
        has_ended |= !self.finished.is_empty();
        if self.is_polling_inbox || !self.finished.is_empty() {
            self.report_finished();
        }
        if self.unfinished == 0
            && let Some(error) = self.refusal.take()
        {
            (self.report)(ActorReport::Refused(error));
        }
        Ok(has_ended)
    }

    fn publish_status(&mut self, device: &dyn Device) {
        self.set_busy(self.unfinished > 0);
        self.status.pooled_bytes.store(device.pooled_bytes(), Ordering::Relaxed);
    }

    fn may_stand_by(&self) -> bool {
        self.handed_over.is_some_and(|latest| latest.elapsed() < STAND_BY)
    }

    /// Leaves its loop to the threads that send it messages.
    fn stand_by(&mut self, device: &mut dyn Device) -> Result<()> {
        self.set_polling(false);
        self.is_standing_by = true;
        let (relay, mut outcome) = (self.status.relay.clone(), Ok(true));
        relay.stand_by(&mut || {
            if outcome.is_ok() {
                outcome = catch_unwind(AssertUnwindSafe(|| self.step(device)))
                    .unwrap_or_else(|panic| Err(Error::device(panic_message(&*panic))));
            }
            matches!(outcome, Ok(true))
        });
        self.is_standing_by = false;
        outcome.map(drop)
    }

    /// One turn of its loop, on any thread. Returns whether it can go on standing by.
    fn step(&mut self, device: &mut dyn Device) -> Result<bool> {
        for _ in 0..MAX_BURST {
            match self.mailbox.try_recv() {
                Ok(message) => self.handle(device, message)?,
                Err(TryRecvError::Empty) if self.may_stand_by() => {
                    if !self.is_on_stream {
                        self.advance(device)?;
                        self.publish_status(device);
                    }
                    return Ok(true);
                }
                Err(_) => break,
            }
        }
        Ok(false)
    }

    fn start(&mut self, device: &mut dyn Device, order: Order) -> Result<()> {
        self.begin(device.is_quick(Some(&order)), |_| Ok((device.start(order)?, None)))
    }

    fn start_replay(&mut self, device: &mut dyn Device, orders: ReplayOrders) -> Result<()> {
        self.begin(false, |replays| replays.start(device, orders))
    }

    fn leave_stream(
        &mut self,
        device: &mut dyn Device,
        handover: &Handover,
        ends_step: bool,
    ) -> Result<()> {
        self.is_on_stream = false;
        let has_failed = Cell::new(false);
        device.leave_stream(&|is_enqueued| {
            if !is_enqueued {
                has_failed.set(true);
                handover.defer();
            // Orders that were refused come again.
            } else if ends_step && !self.is_refusing {
                handover.record_enqueued_step();
            }
        })?;
        // The caller's thread may be capturing a CUDA graph then, and a poll there would spoil that.
        self.handed_over = if has_failed.get() { None } else { Some(Instant::now()) };
        Ok(())
    }

    /// Begins one task. `start` gives its report if it has ended, and the error if memory ran out
    /// partway.
    fn begin(
        &mut self,
        is_quick: bool,
        start: impl FnOnce(&mut OpenReplays) -> Result<(Option<Done>, Option<Error>)>,
    ) -> Result<()> {
        if self.is_refusing {
            return Ok(());
        }
        self.set_busy(true);
        self.set_polling(is_quick);
        // Quick orders are reported together, at the end of their burst.
        if !is_quick && !self.finished.is_empty() {
            self.report_finished();
        }
        self.refusal = match start(&mut self.replays) {
            Ok((done, refusal)) => {
                self.unfinished += 1;
                self.finish(done);
                refusal
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Some(error),
            Err(error) => return Err(error),
        };
        self.is_refusing = self.refusal.is_some();
        Ok(())
    }

    fn finish(&mut self, done: impl IntoIterator<Item = Done>) {
        let before = self.finished.len();
        self.finished.extend(done);
        self.unfinished -= self.finished.len() - before;
    }

    fn set_polling(&mut self, is_polling_inbox: bool) {
        if self.is_standing_by {
            return;
        }
        if std::mem::replace(&mut self.is_polling_inbox, is_polling_inbox) != is_polling_inbox
            && self.status.set_polling(is_polling_inbox)
        {
            (self.report)(ActorReport::PollingInbox(is_polling_inbox));
        }
    }

    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.status.set_busy(is_busy);
        }
    }

    fn report_finished(&mut self) {
        (self.report)(ActorReport::Done(&mut self.finished));
    }

    fn compile(&self, device: &dyn Device, kernel: Arc<ComputeKernel>, urgency: CompilePriority) {
        let (compiler, report) = (device.compiler(), self.report.clone());
        let pool = match urgency {
            CompilePriority::Now => &self.compile_pools.for_jobs,
            CompilePriority::ForTrial => &self.compile_pools.for_trials,
            CompilePriority::Tuning => &self.compile_pools.for_tuning,
        };
        let (info, mut journal_entry) = (device.info().clone(), self.journal.entry());
        pool.run(move || {
            // A driver's compiler can crash the process, so a trial's compile is journaled too.
            if urgency != CompilePriority::Now {
                journal_entry.record(&info, Some(&kernel));
            }
            let (started, compiled) = (Instant::now(), compiler(&kernel));
            drop(journal_entry);
            report(ActorReport::Compiled(kernel, urgency, Box::new(compiled), started));
        });
    }
}
