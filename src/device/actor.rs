//! The loop that every device runs.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::{Device, Vitals};
use crate::background::Background;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::{ComputeKernel, Kernel};
use crate::message::{DeviceMessage, Done, Order, Urgency};
use crate::profile::{Logbook, Page};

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
    /// Memory ran out for the next order, which had no effect. Later ones are dropped.
    Refused(Error),
    /// With when the compile began.
    Compiled(Arc<ComputeKernel>, Box<Result<Kernel>>, Instant),
}

/// Where compiles run: apart, so that no job waits behind a trial's.
#[derive(Clone)]
pub(crate) struct Compilers {
    pub for_jobs: Background,
    pub for_trials: Background,
    pub for_tuning: Background,
}

pub(crate) struct Actor {
    mailbox: Receiver<DeviceMessage>,
    report: Arc<dyn Fn(Report<'_>) + Send + Sync>,
    compilers: Compilers,
    pub(super) vitals: Arc<Vitals>,
    logbook: Arc<Logbook>,
    page: Page,
    is_busy: bool,
    /// Orders taken and not yet finished.
    unfinished: usize,
    finished: Vec<Done>,
    is_listening: bool,
    /// Whether it drops orders, and why if it has yet to say so.
    is_refusing: bool,
    refusal: Option<Error>,
}

impl Actor {
    pub fn new(
        mailbox: Receiver<DeviceMessage>,
        compilers: Compilers,
        vitals: Arc<Vitals>,
        logbook: Arc<Logbook>,
        report: impl Fn(Report<'_>) + Send + Sync + 'static,
    ) -> Self {
        Self {
            mailbox,
            report: Arc::new(report),
            compilers,
            vitals,
            is_busy: false,
            page: logbook.page(),
            logbook,
            unfinished: 0,
            finished: Vec::new(),
            is_listening: false,
            is_refusing: false,
            refusal: None,
        }
    }

    /// Runs until the mailbox is closed, or the device is lost.
    pub(super) fn run(mut self, device: &mut dyn Device) -> Result<()> {
        let outcome = self.serve(device);
        self.report();
        outcome
    }

    fn serve(&mut self, device: &mut dyn Device) -> Result<()> {
        let mailbox = self.mailbox.clone();
        let mut last_news = Instant::now();
        loop {
            let spin = if self.unfinished == 0 { SPIN } else { SPIN_WHILE_WORKING };
            let first = if last_news.elapsed() < spin {
                mailbox.try_recv().map_err(|_| RecvTimeoutError::Timeout)
            } else {
                self.listen(false);
                match self.unfinished == 0 {
                    true => mailbox.recv().map_err(RecvTimeoutError::from),
                    false => mailbox.recv_timeout(POLL),
                }
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return Ok(());
            }
            let mut has_news = first.is_ok();
            for message in first.into_iter().chain(mailbox.try_iter().take(BURST)) {
                match message {
                    DeviceMessage::Order(order) => self.start(device, order)?,
                    DeviceMessage::Free(tensor) => device.free(tensor),
                    DeviceMessage::Compile(kernel, urgency) => {
                        self.compile(device, kernel, urgency)
                    }
                    DeviceMessage::Evict(kernel) => device.evict(kernel),
                    DeviceMessage::OnTrial(kernel) => {
                        self.page.note(device.info(), kernel.as_deref())
                    }
                    DeviceMessage::Resume => self.is_refusing = false,
                }
            }
            if self.unfinished > 0 {
                self.listen(device.is_quick(None) && (has_news || last_news.elapsed() < spin));
                let done = device.poll()?;
                self.finish(done);
            }
            has_news |= !self.finished.is_empty();
            if self.is_listening || !self.finished.is_empty() {
                self.report();
            }
            if let Some(error) = self.refusal.take_if(|_| self.unfinished == 0) {
                (self.report)(Report::Refused(error));
            }
            if has_news {
                self.set_busy(self.unfinished > 0);
                self.vitals.pooled_bytes.store(device.pooled_bytes(), Ordering::Relaxed);
                last_news = Instant::now();
            } else if self.unfinished == 0 && last_news.elapsed() > SPIN / 6 {
                // The caller that it waits for may have been woken on this very core.
                std::thread::yield_now();
            }
        }
    }

    fn start(&mut self, device: &mut dyn Device, order: Order) -> Result<()> {
        if self.is_refusing {
            return Ok(());
        }
        self.set_busy(true);
        let is_quick = device.is_quick(Some(&order));
        self.listen(is_quick);
        // Quick orders are reported together, at the end of their burst.
        if !is_quick && !self.finished.is_empty() {
            self.report();
        }
        match device.start(order) {
            Ok(done) => {
                self.unfinished += 1;
                self.finish(done);
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                (self.is_refusing, self.refusal) = (true, Some(error))
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn finish(&mut self, done: impl IntoIterator<Item = Done>) {
        let before = self.finished.len();
        self.finished.extend(done);
        self.unfinished -= self.finished.len() - before;
    }

    fn listen(&mut self, is_listening: bool) {
        if std::mem::replace(&mut self.is_listening, is_listening) != is_listening
            && self.vitals.listen(is_listening)
        {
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
            Urgency::Tuning => &self.compilers.for_tuning,
        };
        let (info, mut page) = (device.info().clone(), self.logbook.page());
        threads.run(move || {
            // A driver's compiler can crash too.
            page.note(&info, Some(&*kernel).filter(|_| urgency != Urgency::Now));
            let (started, compiled) = (Instant::now(), compiler(&kernel));
            drop(page);
            report(Report::Compiled(kernel, Box::new(compiled), started));
        });
    }
}
