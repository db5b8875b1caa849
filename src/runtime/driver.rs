//! Runs the scheduler on whichever thread has news, and carries out its commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce, mpsc, oneshot};

use super::JobReport;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::{DeviceInfo, Kernel, KernelCache};
use crate::message::{DeviceId, DeviceMessage, Sample, SelectorMessage, TensorId};
use crate::scheduler::{Command, Event, World};
use crate::telemetry::Metrics;

/// Past this many unread samples the selector has fallen behind, and new ones are dropped.
const MOST_UNREAD_SAMPLES: usize = 4096;

/// Who waits for a job, a read or a compile. Its place under the admission limit ends with it.
pub(super) struct Waiter {
    reply: Reply,
    _admission: OwnedSemaphorePermit,
}

pub(super) enum Reply {
    Job(u64, Arc<SetOnce<Result<JobReport>>>),
    Read(oneshot::Sender<Result<HostBuffer>>),
    Kernel(oneshot::Sender<Result<Kernel>>),
}

pub(super) struct Driver {
    world: Mutex<World<Waiter>>,
    admission: Arc<Semaphore>,
    admission_limit: u32,
    pub devices: Vec<Sender<DeviceMessage>>,
    pub selector: mpsc::UnboundedSender<SelectorMessage>,
    pub unread_samples: Arc<AtomicUsize>,
    /// The jobs submitted so far.
    pub jobs: AtomicU64,
    metrics: Arc<Metrics>,
}

impl Driver {
    pub fn new(
        infos: &[DeviceInfo],
        devices: Vec<Sender<DeviceMessage>>,
        selector: mpsc::UnboundedSender<SelectorMessage>,
        config: &Config,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (kinds, admission_limit) =
            (Vec::from_iter(infos.iter().map(|info| info.kind)), config.scheduler.admission_limit);
        Self {
            world: Mutex::new(World::new(&kinds, config.kernels.cache)),
            admission: Arc::new(Semaphore::new(admission_limit)),
            admission_limit: admission_limit as u32,
            devices,
            selector,
            unread_samples: Arc::default(),
            jobs: AtomicU64::new(0),
            metrics,
        }
    }

    pub fn create(&self, make: impl FnOnce(&mut World<Waiter>) -> TensorId) -> Result<TensorId> {
        if self.admission.is_closed() {
            return Err(Error::shut_down());
        }
        Ok(make(&mut self.world.lock()))
    }

    pub fn kernel_cache(&self, device: DeviceId) -> KernelCache {
        self.world.lock().kernel_cache(device)
    }

    /// Waits for a place under the admission limit.
    pub async fn admit(&self, reply: Reply) -> Result<Waiter> {
        let place = self.admission.clone().acquire_owned().await;
        Ok(Waiter { reply, _admission: place.map_err(|_| Error::shut_down())? })
    }

    /// Waits for everything that was admitted, and admits nothing more.
    pub async fn drain(&self) {
        let _every_place = self.admission.acquire_many(self.admission_limit).await;
        self.admission.close();
    }

    pub fn tell(&self, events: impl IntoIterator<Item = Event<Waiter>>) {
        let mut world = self.world.lock();
        let mut commands = world.handle(events);
        // Orders go out under the lock, or two threads could swap theirs. The rest can wake a
        // caller's task or free memory, so it waits.
        for command in commands.extract_if(.., |command| matches!(command, Command::Device(..))) {
            self.carry_out(command);
        }
        drop(world);
        commands.into_iter().for_each(|command| self.carry_out(command));
    }

    fn carry_out(&self, command: Command<Waiter>) {
        match command {
            Command::Device(device, message) => _ = self.devices[device.0].send(message),
            Command::Finish(waiter, choice, result) => {
                self.metrics.job(&choice.kernel, choice.device, result.is_ok());
                if let &Reply::Job(id, ref outcome) = &waiter.reply {
                    if result.is_ok() {
                        choice.ledger.book(id);
                    }
                    let _ = outcome.set(result.map(|()| JobReport {
                        selection: choice.selection,
                        ledger: choice.ledger,
                    }));
                }
            }
            Command::Deliver(waiter, contents) => {
                if let Reply::Read(reply) = waiter.reply {
                    let _ = reply.send(contents);
                }
            }
            Command::Compiled(waiter, kernel) => {
                if let Reply::Kernel(reply) = waiter.reply {
                    let _ = reply.send(*kernel);
                }
            }
            Command::Sample(sample) => self.sample(sample),
            Command::Trial(outcome) => _ = self.selector.send(SelectorMessage::Trial(outcome)),
            Command::Discard(memory) => drop(memory),
        }
    }

    fn sample(&self, sample: Sample) {
        self.metrics.kernel_time(&sample.kernel, sample.device, sample.time);
        if self.unread_samples.load(Ordering::Relaxed) < MOST_UNREAD_SAMPLES {
            self.unread_samples.fetch_add(1, Ordering::Relaxed);
            let _ = self.selector.send(SelectorMessage::Sample(sample));
        }
    }
}
