//! The loop that every device runs.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::{Device, Vitals};
use crate::background::Background;
use crate::error::{Error, Result, panic_message};
use crate::kernel::{ComputeKernel, Kernel};
use crate::message::{DeviceMessage, Done, Order, TaskId, Urgency};

/// How long an actor stays awake after its last news. Waking a parked thread takes about as long.
const SPIN: Duration = Duration::from_micros(60);

/// The same while its device works, so that it is awake when a small job ends.
const SPIN_WHILE_WORKING: Duration = Duration::from_micros(250);

/// How often a parked actor looks at a device that is still working.
const POLL: Duration = Duration::from_micros(50);

/// Messages taken in a row before the device is polled.
const BURST: usize = 256;

/// What an actor tells the scheduler.
pub(crate) enum Report<'a> {
    /// Orders that have finished, to be drained. There may be none, from an actor that listens.
    Done(&'a mut Vec<Done>),
    /// Whether, until it says otherwise, it will report again within microseconds.
    Listening(bool),
    /// With when the compile began.
    Compiled(Arc<ComputeKernel>, Box<Result<Kernel>>, Instant),
}

/// Where compiles run: apart, so that no job waits behind a trial's.
#[derive(Clone)]
pub(crate) struct Compilers {
    pub for_jobs: Background,
    pub for_trials: Background,
}

pub(crate) struct Actor {
    mailbox: Receiver<DeviceMessage>,
    report: Arc<dyn Fn(Report<'_>) + Send + Sync>,
    compilers: Compilers,
    vitals: Arc<Vitals>,
    is_busy: bool,
    /// Orders taken and not yet finished, the oldest first.
    unfinished: VecDeque<TaskId>,
    finished: Vec<Done>,
    is_listening: bool,
    /// Why the device can do nothing more.
    lost: Option<Error>,
}

impl Actor {
    pub fn new(
        mailbox: Receiver<DeviceMessage>,
        compilers: Compilers,
        vitals: Arc<Vitals>,
        report: impl Fn(Report<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            mailbox,
            report: Arc::new(report),
            compilers,
            vitals,
            is_busy: false,
            unfinished: VecDeque::new(),
            finished: Vec::new(),
            is_listening: false,
            lost: None,
        }
    }

    pub(super) fn run(mut self, device: &mut dyn Device) {
        let mailbox = self.mailbox.clone();
        let mut last_news = Instant::now();
        loop {
            let spin = if self.unfinished.is_empty() { SPIN } else { SPIN_WHILE_WORKING };
            let first = if last_news.elapsed() < spin {
                mailbox.try_recv().map_err(|_| RecvTimeoutError::Timeout)
            } else {
                self.listen(false);
                match self.unfinished.is_empty() {
                    true => mailbox.recv().map_err(RecvTimeoutError::from),
                    false => mailbox.recv_timeout(POLL),
                }
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            let mut has_news = first.is_ok();
            for message in first.into_iter().chain(mailbox.try_iter().take(BURST)) {
                match message {
                    DeviceMessage::Order(order) => self.start(device, order),
                    DeviceMessage::Free(tensor) => device.free(tensor),
                    DeviceMessage::Compile(kernel, urgency) => {
                        self.compile(device, kernel, urgency)
                    }
                    DeviceMessage::Evict(kernel) => device.evict(kernel),
                    DeviceMessage::Stop => return,
                }
            }
            if !self.unfinished.is_empty() {
                self.listen(device.is_quick(None) && (has_news || last_news.elapsed() < spin));
                self.drive(device, |device, finished| {
                    device.poll().map(|done| finished.extend(done))
                });
            }
            has_news |= !self.finished.is_empty();
            if self.is_listening || !self.finished.is_empty() {
                self.report();
            }
            if has_news {
                self.set_busy(!self.unfinished.is_empty());
                self.vitals.pooled_bytes.store(device.pooled_bytes(), Ordering::Relaxed);
                last_news = Instant::now();
            } else if self.unfinished.is_empty() && last_news.elapsed() > SPIN / 6 {
                // The caller that it waits for may have been woken on this very core.
                std::thread::yield_now();
            }
        }
    }

    fn start(&mut self, device: &mut dyn Device, order: Order) {
        self.set_busy(true);
        let is_quick = device.is_quick(Some(&order));
        self.listen(is_quick);
        // Quick orders are reported together, at the end of their burst.
        if !is_quick && !self.finished.is_empty() {
            self.report();
        }
        self.unfinished.push_back(order.task);
        self.drive(device, |device, finished| {
            device.start(order).map(|done| finished.extend(done))
        });
    }

    fn listen(&mut self, is_listening: bool) {
        if std::mem::replace(&mut self.is_listening, is_listening) != is_listening {
            (self.report)(Report::Listening(is_listening));
        }
    }

    fn set_busy(&mut self, is_busy: bool) {
        if std::mem::replace(&mut self.is_busy, is_busy) != is_busy {
            self.vitals.set_busy(is_busy);
        }
    }

    fn report(&mut self) {
        (self.report)(Report::Done(&mut self.finished));
    }

    fn compile(&self, device: &dyn Device, kernel: Arc<ComputeKernel>, urgency: Urgency) {
        let (compiler, report) = (device.compiler(), self.report.clone());
        let threads = match urgency {
            Urgency::Now => &self.compilers.for_jobs,
            Urgency::Whenever => &self.compilers.for_trials,
        };
        threads.run(move || {
            let (started, compiled) = (Instant::now(), compiler(&kernel));
            report(Report::Compiled(kernel, Box::new(compiled), started));
        });
    }

    /// Makes one call to the device, which adds what it has finished. Once a device has failed or
    /// panicked, every order fails, so that no waiter hangs.
    fn drive(
        &mut self,
        device: &mut dyn Device,
        call: impl FnOnce(&mut dyn Device, &mut Vec<Done>) -> Result<()>,
    ) {
        let before = self.finished.len();
        if self.lost.is_none() {
            self.lost = catch_unwind(AssertUnwindSafe(|| call(device, &mut self.finished)))
                .unwrap_or_else(|panic| Err(Error::device(panic_message(&*panic))))
                .map_err(|cause| Error::device(format!("{} is lost: {cause}", device.info().name)))
                .inspect_err(|error| tracing::error!("{error}"))
                .err();
        }
        self.unfinished.drain(..self.finished.len() - before);
        if let Some(error) = &self.lost {
            let fail = |task| Done::untimed(task, Err(error.clone()));
            self.finished.extend(self.unfinished.drain(..).map(fail));
        }
    }
}
