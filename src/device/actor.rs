//! The loop that every device runs.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::Device;
use crate::background::Background;
use crate::error::{Error, Result, panic_message};
use crate::kernel::{ComputeKernel, Fingerprint, Kernel};
use crate::message::{DeviceMessage, Done, TaskId, Urgency};

/// How long an actor stays awake after its last news. Waking a parked thread takes about as long.
const SPIN: Duration = Duration::from_micros(60);

/// How often a parked actor looks at a device that is still working.
const POLL: Duration = Duration::from_micros(50);

/// Messages taken in a row before the device is polled.
const BURST: usize = 256;

/// What an actor tells the scheduler.
pub(crate) enum Report {
    Done(Vec<Done>),
    Compiled(Fingerprint, Box<Result<Kernel>>),
}

/// Where compiles run: apart, so that no job waits behind a trial's.
#[derive(Clone)]
pub(crate) struct Compilers {
    pub for_jobs: Background,
    pub for_trials: Background,
}

pub(crate) struct Actor {
    mailbox: Receiver<DeviceMessage>,
    report: Arc<dyn Fn(Report) + Send + Sync>,
    compilers: Compilers,
    /// Orders taken and not yet reported, the oldest first.
    unfinished: VecDeque<TaskId>,
    /// Why the device can do nothing more.
    lost: Option<Error>,
}

impl Actor {
    pub fn new(
        mailbox: Receiver<DeviceMessage>,
        compilers: Compilers,
        report: impl Fn(Report) + Send + Sync + 'static,
    ) -> Self {
        Self {
            mailbox,
            report: Arc::new(report),
            compilers,
            unfinished: VecDeque::new(),
            lost: None,
        }
    }

    pub(super) fn run(mut self, device: &mut dyn Device) {
        let mailbox = self.mailbox.clone();
        let mut last_news = Instant::now();
        loop {
            let first = if last_news.elapsed() < SPIN {
                mailbox.try_recv().map_err(|_| RecvTimeoutError::Timeout)
            } else if self.unfinished.is_empty() {
                mailbox.recv().map_err(RecvTimeoutError::from)
            } else {
                mailbox.recv_timeout(POLL)
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            for message in first.into_iter().chain(mailbox.try_iter().take(BURST)) {
                match message {
                    DeviceMessage::Order(order) => {
                        self.unfinished.push_back(order.task);
                        self.drive(device, |device| Ok(Vec::from_iter(device.start(order)?)));
                    }
                    DeviceMessage::Free(tensor) => device.free(tensor),
                    DeviceMessage::Compile(kernel, urgency) => {
                        self.compile(device, kernel, urgency)
                    }
                    DeviceMessage::Evict(kernel) => device.evict(kernel),
                    DeviceMessage::Stop => return,
                }
                last_news = Instant::now();
            }
            if !self.unfinished.is_empty() && self.drive(device, |device| device.poll()) {
                last_news = Instant::now();
            }
        }
    }

    fn compile(&self, device: &dyn Device, kernel: Arc<ComputeKernel>, urgency: Urgency) {
        let (compiler, report) = (device.compiler(), self.report.clone());
        let threads = match urgency {
            Urgency::Now => &self.compilers.for_jobs,
            Urgency::Whenever => &self.compilers.for_trials,
        };
        threads
            .run(move || report(Report::Compiled(kernel.fingerprint, Box::new(compiler(&kernel)))));
    }

    /// Makes one call to the device, and reports what it finished, if anything. Once a device has
    /// failed or panicked, every order fails, so that no waiter hangs.
    fn drive(
        &mut self,
        device: &mut dyn Device,
        call: impl FnOnce(&mut dyn Device) -> Result<Vec<Done>>,
    ) -> bool {
        let outcome = match &self.lost {
            Some(error) => Err(error.clone()),
            None => catch_unwind(AssertUnwindSafe(|| call(device)))
                .unwrap_or_else(|panic| Err(Error::device(panic_message(&*panic))))
                .map_err(|cause| Error::device(format!("{} is lost: {cause}", device.info().name)))
                .inspect_err(|error| tracing::error!("{error}")),
        };
        let finished = outcome.unwrap_or_else(|error| {
            let result = Err(self.lost.insert(error).clone());
            let fail = |&task| Done {
                task,
                result: result.clone(),
                device_time: None,
                host_time: Duration::ZERO,
            };
            self.unfinished.iter().map(fail).collect()
        });
        if finished.is_empty() {
            return false;
        }
        self.unfinished.drain(..finished.len());
        (self.report)(Report::Done(finished));
        true
    }
}
