//! A device of either API as a [`Device`]. It enqueues each order on its stream as it arrives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kernelyard_core::device::{ActorLoop, Compiler, Device, Reopener};
use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::{DeviceInfo, Fingerprint};
use kernelyard_core::message::{Done, Order, TensorId};
use kernelyard_core::profile;
use kernelyard_core::shared::Launcher;
use kernelyard_shader::{CompiledKernels, LaunchCache};

use super::adapter::Settings;
use super::api::{Api, Command, Interval};
use super::batch::Batch;
use super::blocking::BlockingTransfers;
use super::capture::Captures;
use super::compile;
use super::encode::Encoded;
use super::isolate::Isolation;
use super::memory::{Binder, Memory};
use super::share::Joined;
use super::stream::{Step, Stream};

type Connect<A> = Arc<dyn Fn() -> Result<A> + Send + Sync>;

pub(crate) struct Gpu<A: Api> {
    pub info: DeviceInfo,
    reopener: Reopener,
    pub api: Arc<A>,
    pub stream: Stream<A>,
    pub memory: Memory<A>,
    pub launch_cache: LaunchCache<Command<A>>,
    pub kernels: Arc<CompiledKernels<compile::Compiler<A>>>,
    pub transfers: BlockingTransfers<A>,
    pub isolation: Isolation,
    pub batch: Option<Batch<A>>,
    pub captures: Captures<A>,
    pub joined: Option<Joined>,
    is_learning: bool,
}

/// How an order's work is timed, and what that has measured.
pub(crate) enum Timer<A: Api> {
    Off,
    DeviceClock(Option<Interval<A>>),
    /// The work runs alone, while the actor waits.
    HostClock {
        time: Option<Duration>,
        waited: Duration,
    },
}

impl<A: Api> Gpu<A> {
    pub fn opener(info: DeviceInfo, settings: Settings, connect: Connect<A>) -> Reopener {
        Arc::new(move || match Self::open(&info, &settings, &connect) {
            Ok(gpu) => Ok(Box::new(gpu)),
            Err(error) => Err(error.at(format!("cannot open {} ({})", info.name, info.model))),
        })
    }

    pub fn open(info: &DeviceInfo, settings: &Settings, connect: &Connect<A>) -> Result<Self> {
        let api = Arc::new(connect()?);
        let (identity, cache) = (profile::key(info), settings.binary_cache.clone());
        let compiler = compile::Compiler {
            api: api.clone(),
            kind: info.kind,
            driver: info.driver.clone(),
            identity,
            cache,
        };
        Ok(Self {
            info: info.clone(),
            reopener: Self::opener(info.clone(), settings.clone(), connect.clone()),
            stream: Stream::new(api.clone(), settings.copy),
            memory: Memory::new(Binder::new(api.clone())?, settings.memory_limit),
            launch_cache: LaunchCache::default(),
            kernels: Arc::new(CompiledKernels::new(compiler, info.clone())),
            transfers: BlockingTransfers::new(api.clone()),
            isolation: Isolation::new(info, settings),
            batch: None,
            captures: Captures::default(),
            joined: None,
            is_learning: settings.is_learning,
            api,
        })
    }

    /// Enqueues commands that [`Self::encode`] or [`Self::enqueue`] has made.
    pub(crate) fn send(&self, commands: &[Command<A>], timer: &mut Timer<A>) -> Result<()> {
        if commands.is_empty() {
            return Ok(());
        }
        // SAFETY: the scheduler keeps each part within its tensor, and a buffer has room for its
        // tensor's padding. A `Step` holds each command's pinned memory until a fence behind it has
        // passed. A launch has the parameters that the translator gave its function, which clamps
        // every index to them. A user's own function has had its parameters' types checked, and is
        // a reference or has been proven between guard bands.
        unsafe {
            match timer {
                Timer::Off => self.api.enqueue(commands)?,
                Timer::DeviceClock(interval) => *interval = self.api.enqueue_timed(commands)?,
                Timer::HostClock { time, waited } => {
                    let arrived = Instant::now();
                    self.stream.wait()?;
                    let started = Instant::now();
                    self.api.enqueue(commands)?;
                    self.stream.wait()?;
                    (*time, *waited) = (Some(started.elapsed()), arrived.elapsed());
                }
            }
        }
        Ok(())
    }

    fn timer(&self, order: &Order) -> Timer<A> {
        match (order.timed, self.info.timestamps) {
            (false, _) => Timer::Off,
            (true, true) => Timer::DeviceClock(None),
            (true, false) => Timer::HostClock { time: None, waited: Duration::ZERO },
        }
    }
}

impl<A: Api> Device for Gpu<A> {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn host(mut self: Box<Self>, actor: ActorLoop) -> Result<()> {
        if let Ok(interop) = self.api.interop() {
            interop.ignore_captures();
        }
        let outcome = (actor.run)(&mut *self);
        // A driver may crash if the process exits while it still has work.
        if outcome.is_ok() {
            let _ = self.stream.wait();
        }
        outcome
    }

    fn reopener(&self) -> Reopener {
        self.reopener.clone()
    }

    fn compiler(&self) -> Compiler {
        let (kernels, is_learning) = (self.kernels.clone(), self.is_learning);
        let helper = Arc::downgrade(&self.isolation.helper);
        Arc::new(move |kernel| {
            // The helper opens its device during the compile. If it cannot, the trial reports that.
            if is_learning
                && kernel.is_isolated()
                && !kernel.is_known_correct()
                && let Some(helper) = helper.upgrade()
                && let Some(mut helper) = helper.try_lock()
            {
                helper.start();
            }
            kernels.compile(kernel)
        })
    }

    fn evict(&mut self, kernel: Fingerprint) {
        self.kernels.evict(kernel);
        self.launch_cache.clear();
    }

    fn start(&mut self, order: Order) -> Result<Option<Done>> {
        // These failures lose the device even if memory ran out. The actor would take that kind of
        // error to mean that the order had no effect, and would run it again.
        let lost = Error::device;
        // Orders that share a fence are reported together, so a long one gets its own.
        if order.is_long() {
            self.stream.fence().map_err(lost)?;
        }
        let started = if order.timed { Some(Instant::now()) } else { None };
        let mut encoded = self.encode(&order);
        if self.hold(&order, encoded.as_mut().ok()) {
            self.memory.end_order();
            return Ok(None);
        }
        // These tensors keep their buffers even if the order fails.
        self.clear_new_buffers().map_err(lost)?;
        let lacks_memory = encoded.as_ref().is_err_and(|it| it.kind() == ErrorKind::OutOfMemory);
        let mut timer = self.timer(&order);
        let may_set_flags = matches!(&encoded, Ok(Encoded::Run(run, _)) if run.may_set_flags);
        let mut result = encoded.and_then(|encoded| self.enqueue(encoded, &mut timer));
        if may_set_flags && result.is_ok() {
            result = self.spoil_if_flagged(&order);
        }
        self.memory.end_order();
        let result = result.map_err(|error| error.at(&self.info.name));
        if lacks_memory && order.retries_on_out_of_memory() {
            return result.map(|()| None);
        }

        if result.is_err() && !order.trial {
            self.record_failure();
        }
        let mut done = Done::untimed(order.task, result);
        done.host_time = started.map_or(Duration::ZERO, |started| started.elapsed());
        let interval = match timer {
            Timer::Off => None,
            Timer::DeviceClock(interval) => interval,
            Timer::HostClock { time, waited } => {
                (done.device_time, done.host_time) = (time, done.host_time.saturating_sub(waited));
                None
            }
        };
        self.stream.push(Step::Report(done, interval));
        if order.is_long() {
            self.stream.fence().map_err(lost)?;
        }
        Ok(None)
    }

    fn begin_batch(&mut self, place: usize) {
        self.batch = Some(Batch::new(place));
    }

    fn end_batch(&mut self) {
        self.release(0);
        self.batch = None;
    }

    fn capture(&mut self, orders: &[Order]) -> Option<Arc<dyn Launcher>> {
        let log = |error: &Error| tracing::debug!("a replay is not captured: {error}");
        self.make_capture(orders).inspect_err(log).ok()
    }

    fn end_replay(&mut self) -> Result<()> {
        self.stream.fence().map_err(Error::device)
    }

    fn join_stream(&mut self, handle: usize) {
        self.join(handle);
    }

    fn leave_stream(&mut self, release: &dyn Fn(bool)) -> Result<()> {
        self.leave(release)
    }

    fn poll(&mut self) -> Result<Vec<Done>> {
        self.stream.poll()
    }

    fn is_quick(&self, order: Option<&Order>) -> bool {
        let is_slow = |order: &Order| {
            let checks_indices = order.action.kernel().is_some_and(|kernel| {
                kernel.is_isolated() && kernel.problem().operation().has_indices()
            });
            let waits = checks_indices || (order.timed && !self.info.timestamps);
            order.is_large_transfer() || order.trial || waits
        };
        !order.is_some_and(is_slow) && self.stream.is_light()
    }

    fn free(&mut self, tensor: TensorId) {
        self.launch_cache.forget(tensor);
        self.isolation.free(tensor);
        self.memory.free(tensor);
    }

    fn stop_pooling(&mut self) {
        self.memory.stop_pooling();
    }

    fn pooled_bytes(&self) -> u64 {
        self.memory.pooled_bytes()
    }
}
