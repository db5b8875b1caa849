//! The loop that every device runs.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::Backend;
use crate::background::Background;
use crate::error::{Error, Result, panic_message};
use crate::kernel::Kernel;
use crate::message::{DeviceMessage, Done, TaskId};

/// How long an actor stays awake after its last news. Waking a parked thread takes about as long.
const SPIN: Duration = Duration::from_micros(60);

/// How often a parked actor looks at a device that is still working.
const POLL: Duration = Duration::from_micros(50);

/// Messages taken in a row before the device is polled.
const BURST: usize = 256;

pub(crate) struct Actor {
    mailbox: Receiver<DeviceMessage>,
    /// Hands finished orders to the scheduler.
    report: Box<dyn Fn(Vec<Done>) + Send>,
    background: Background,
    /// Orders taken and not yet reported, the oldest first.
    unfinished: VecDeque<TaskId>,
    /// Why the device can do nothing more.
    lost: Option<Error>,
}

impl Actor {
    pub fn new(
        mailbox: Receiver<DeviceMessage>,
        background: Background,
        report: impl Fn(Vec<Done>) + Send + 'static,
    ) -> Self {
        Self {
            mailbox,
            report: Box::new(report),
            background,
            unfinished: VecDeque::new(),
            lost: None,
        }
    }

    pub(super) fn run(mut self, backend: &mut dyn Backend) {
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
                        self.drive(backend, |backend| Ok(Vec::from_iter(backend.start(order)?)));
                    }
                    DeviceMessage::Free(tensor) => backend.free(tensor),
                    DeviceMessage::Compile(kernel, reply) => {
                        let (compile, device) = (backend.compiler(), backend.info().name.clone());
                        self.background.run(move || {
                            let compute_kernel = (*kernel).clone();
                            let compiled = compile(&kernel);
                            let _ = reply.send(compiled.map(|compile_time| Kernel {
                                compute_kernel,
                                device,
                                compile_time,
                            }));
                        });
                    }
                    DeviceMessage::Stop => return,
                }
                last_news = Instant::now();
            }
            if !self.unfinished.is_empty() && self.drive(backend, |backend| backend.poll()) {
                last_news = Instant::now();
            }
        }
    }

    /// Makes one call to the device, and reports what it finished, if anything. Once a device has
    /// failed or panicked, every order fails, so that no waiter hangs.
    fn drive(
        &mut self,
        backend: &mut dyn Backend,
        call: impl FnOnce(&mut dyn Backend) -> Result<Vec<Done>>,
    ) -> bool {
        let outcome = match &self.lost {
            Some(error) => Err(error.clone()),
            None => catch_unwind(AssertUnwindSafe(|| call(backend)))
                .unwrap_or_else(|panic| Err(Error::device(panic_message(&*panic))))
                .map_err(|cause| Error::device(format!("{} is lost: {cause}", backend.info().name)))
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
        (self.report)(finished);
        true
    }
}
