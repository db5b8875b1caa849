//! Start-up and shutdown: the threads, and how they are wired together.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use kernelyard_core::selector::Context;
use kernelyard_wgpu::Application;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, oneshot};

use super::driver::{SchedulerDriver, Waiter};
use super::external::Precedence;
use super::monitor;
use super::shared::CurrentStream;
use super::supervisor::DeviceSupervisor;
use super::wait::block_on;
use crate::config::Config;
use crate::device::{CompilePools, Selection};
use crate::document::MAX_BYTES;
use crate::error::{Error, Result};
use crate::kernel::shader::{MAX_STACK_BYTES, with_stack_for};
use crate::mailbox::{RegistryMessage, SelectorMessage};
use crate::packed::PackedMemory;
use crate::profile::{CrashJournal, OpenProfile, ProfileData};
use crate::route::Routes;
use crate::scheduler::Event;
use crate::telemetry::{Endpoint, Metrics};
use crate::thread::background::ThreadPool;
use crate::thread::pieces::in_parallel;
use crate::thread::{STACK_BYTES, join_within, spawn, spawn_async};
use crate::{ops, registry, selector};

/// There are several, so that one slow compile does not delay another kernel's first job.
const COMPILE_THREADS: usize = 4;

/// With more compiles at once, a search would pick too many variants before it saw any result.
const MAX_TUNING_THREADS: usize = 12;

/// How long shutdown waits for a thread, which may be stuck in a driver's compiler.
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);

/// What every handle and tensor of one runtime shares.
pub(super) struct RuntimeCore {
    pub driver: Arc<SchedulerDriver>,
    pub context: Arc<Context>,
    pub routes: Arc<Routes>,
    pub index: Arc<registry::Index>,
    pub profile_path: Option<PathBuf>,
    pub missing_drivers: Vec<Error>,
    pub packed: Arc<PackedMemory>,
    pub registry: mpsc::UnboundedSender<RegistryMessage>,
    pub current_stream: OnceLock<CurrentStream>,
    pub(super) precedence: Mutex<Precedence>,
    /// The wgpu device that it has adopted.
    pub application: Option<Application>,
    /// Taken by whoever begins the shutdown.
    threads: Mutex<Option<Threads>>,
    stopped: Arc<SetOnce<()>>,
}

/// The runtime's threads. Dropping this ends them, once every job has ended.
struct Threads {
    supervisor: Arc<DeviceSupervisor>,
    registry: mpsc::UnboundedSender<RegistryMessage>,
    judge: ThreadPool,
    selector: Option<JoinHandle<()>>,
    /// The monitor runs until this is dropped.
    monitor: Option<oneshot::Sender<()>>,
    handles: Vec<JoinHandle<()>>,
}

impl RuntimeCore {
    /// `open` gives the devices. Its choice may depend on the profile.
    pub fn start(
        config: &Config,
        open: impl FnOnce(&OpenProfile) -> Result<Selection>,
    ) -> Result<Self> {
        let mut profile = OpenProfile::new(config);
        let Selection { devices, missing, packed } = open(&profile)?;
        let (selector, selector_mailbox) = mpsc::unbounded_channel();
        let (registry, registry_mailbox) = mpsc::unbounded_channel();
        let (index, routes) = (Arc::new(registry::Index::default()), Arc::new(Routes::new()));
        let infos = Vec::from_iter(devices.iter().map(|device| device.info.clone()));
        let endpoint = config.metrics.listen.as_deref().map(Endpoint::bind).transpose()?;
        let metrics =
            Arc::new(Metrics::new(endpoint.as_ref().map(Endpoint::recorder), &infos, config));
        let registry_actor = with_stack_for(MAX_BYTES, || {
            registry::Actor::new(
                &config.kernels,
                ops::files().chain(ops::library_files(&infos)),
                infos.clone(),
                index.clone(),
                routes.clone(),
                selector.clone(),
                metrics.clone(),
            )
        })??;
        let (store, settings) = (profile.take_store(&infos), config.selector.clone());
        let mut context = match &store {
            Some((store, start)) => Context::with_reader(infos, settings, start, store.clone()),
            None => Context::new(infos, settings, ProfileData::default()),
        };
        let cores = tuning_threads(config);
        context.shipped = ops::history::searches;
        context.tuning_threads = cores;
        context.executor = Arc::new(move |pieces| in_parallel(pieces, cores));
        // A run this short cannot trip the watchdog.
        context.max_tuning_run = config.devices.watchdog.as_secs_f64() / 4.0;
        context.is_saved = profile.refusal.is_none();
        let context = Arc::new(context);
        let driver =
            Arc::new(SchedulerDriver::new(&context.devices, selector, config, metrics.clone()));

        let mut handles = Vec::new();
        let judge = ThreadPool::start("kernelyard-judge", 1, &mut handles)?;
        let for_trials = ThreadPool::start("kernelyard-background", 1, &mut handles)?;
        let for_tuning =
            ThreadPool::start("kernelyard-tune", context.tuning_threads, &mut handles)?;
        let for_jobs = ThreadPool::start("kernelyard-compile", COMPILE_THREADS, &mut handles)?;
        let supervisor = Arc::new(DeviceSupervisor {
            driver: driver.clone(),
            compile_pools: CompilePools { for_jobs, for_trials, for_tuning },
            retire_thread: ThreadPool::start("kernelyard-retire", 1, &mut handles)?,
            journal: CrashJournal::new(profile.writable_path()),
            watchdog: config.devices.watchdog,
            devices: Mutex::default(),
        });
        let mut threads = Threads {
            supervisor: supervisor.clone(),
            registry: registry.clone(),
            judge: judge.clone(),
            selector: None,
            monitor: None,
            handles,
        };
        devices.into_iter().try_for_each(|device| supervisor.add(device))?;

        let [scheduler, for_compiles, for_stages, for_fences] = [(); 4].map(|()| driver.clone());
        let links = selector::Channels {
            routes: routes.clone(),
            allow_trial: Box::new(move || scheduler.send([Event::AllowTrial])),
            hold_compiles: Box::new(move |held| for_compiles.send([Event::HoldCompiles(held)])),
            run_stage: Box::new(move |stage| for_stages.send([Event::Stage(stage.into(), None)])),
            fence: Box::new(move |device| {
                let (reply, passed) = oneshot::channel();
                for_fences.send([Event::Fence(device, Waiter::Fence(reply))]);
                passed
            }),
            unread_samples: driver.unread_samples.clone(),
            judge,
            metrics,
            store: store.map(|(store, _)| store),
            save_refusal: profile.refusal,
        };
        let selector_actor = selector::Actor::new(context.clone(), links);
        threads.selector = Some(spawn_async(
            "kernelyard-selector",
            STACK_BYTES,
            selector_actor.run(selector_mailbox),
        )?);
        // The registry has its own thread, so that parsing a shader does not delay the selector.
        threads.handles.push(spawn_async(
            "kernelyard-registry",
            MAX_STACK_BYTES,
            registry_actor.run(registry_mailbox),
        )?);
        let (keep_monitor, stop_monitor) = oneshot::channel();
        threads.monitor = Some(keep_monitor);
        threads.handles.push(spawn_async(
            "kernelyard-monitor",
            STACK_BYTES,
            monitor::run(supervisor, endpoint, stop_monitor),
        )?);

        let (threads, stopped) = (Mutex::new(Some(threads)), Arc::default());
        Ok(Self {
            driver,
            context,
            routes,
            index,
            profile_path: profile.path,
            missing_drivers: missing,
            packed,
            registry,
            current_stream: OnceLock::new(),
            precedence: Mutex::default(),
            application: None,
            threads,
            stopped,
        })
    }

    pub async fn stop(&self) -> Result<()> {
        self.begin_stop()?;
        self.stopped.wait().await;
        Ok(())
    }

    /// Joins the threads from a new thread. The caller's own may belong to an executor, or may be
    /// one of those that must end.
    fn begin_stop(&self) -> Result<()> {
        let Some(threads) = self.threads.lock().take() else { return Ok(()) };
        let stopped = self.stopped.clone();
        let stop = move || {
            drop(threads);
            let _ = stopped.set(());
        };
        spawn("kernelyard-stop", stop).map(drop).inspect_err(|_| _ = self.stopped.set(()))
    }
}

impl Drop for RuntimeCore {
    /// Waits for the threads if it can, since GPU drivers crash if the process exits while a device
    /// thread is running.
    fn drop(&mut self) {
        let _ = self.begin_stop();
        let _ = block_on(self.stop());
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let DeviceSupervisor { driver, compile_pools, retire_thread, .. } = &*self.supervisor;
        pollster::block_on(driver.admission.drain());
        driver.send([Event::EndFrames]);
        let _ = self.registry.send(RegistryMessage::Stop);
        let _ = driver.selector.send(SelectorMessage::Stop);
        // The selector ends first, since it waits for the judge's verdicts.
        join_within(self.selector.take(), JOIN_TIMEOUT);
        self.monitor = None;
        self.judge.stop();
        retire_thread.stop();
        compile_pools.for_jobs.stop();
        compile_pools.for_trials.stop();
        compile_pools.for_tuning.stop();
        join_within(self.handles.drain(..), JOIN_TIMEOUT);
        self.supervisor.stop();
        driver.metrics.close();
    }
}

/// Three quarters of the cores, but few enough that their kernels do not evict each other from a
/// small kernel cache.
fn tuning_threads(config: &Config) -> usize {
    let cores = match config.devices.threads {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        threads => threads,
    };
    (cores * 3 / 4).min(config.kernels.cache / 4).clamp(1, MAX_TUNING_THREADS)
}
