//! Start-up and shutdown: the threads, and how they are wired together.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, oneshot};

use super::driver::{Driver, Waiter};
use super::keeper::Keeper;
use super::monitor;
use super::wait::block_on;
use crate::background::Background;
use crate::config::Config;
use crate::device::{Compilers, Device};
use crate::document::MAX_BYTES;
use crate::error::Result;
use crate::message::{RegistryMessage, Routes, SelectorMessage};
use crate::profile::{Logbook, Profile};
use crate::scheduler::Event;
use crate::telemetry::{Endpoint, Metrics};
use crate::thread::{
    LARGE_STACK_BYTES, STACK_BYTES, join_within, spawn, spawn_async, with_stack_for,
};
use crate::{ops, registry, selector};

/// So that one slow compile does not keep the first job of another kernel waiting.
const COMPILE_THREADS: usize = 4;

/// With more compiles at once, a search would choose too many variants blindly.
const MOST_TUNING_THREADS: usize = 12;

/// How long shutting down waits for a thread, which may be in a driver's compiler for good.
const LAST_WAIT: Duration = Duration::from_secs(120);

/// What every handle and tensor of one runtime shares.
pub(super) struct Core {
    pub driver: Arc<Driver>,
    pub context: Arc<selector::Context>,
    pub routes: Arc<Routes>,
    pub index: Arc<registry::Index>,
    pub profile_path: Option<PathBuf>,
    pub registry: mpsc::UnboundedSender<RegistryMessage>,
    /// Taken by whoever begins the shutdown.
    threads: Mutex<Option<Threads>>,
    stopped: Arc<SetOnce<()>>,
}

/// The runtime's threads. Dropping this ends them, once every job has ended.
struct Threads {
    keeper: Arc<Keeper>,
    registry: mpsc::UnboundedSender<RegistryMessage>,
    judge: Background,
    selector: Option<JoinHandle<()>>,
    /// The monitor runs until this is dropped.
    monitor: Option<oneshot::Sender<()>>,
    handles: Vec<JoinHandle<()>>,
}

impl Core {
    pub fn start(config: &Config, opened: Vec<Box<dyn Device>>) -> Result<Self> {
        let (selector, selector_mailbox) = mpsc::unbounded_channel();
        let (registry, registry_mailbox) = mpsc::unbounded_channel();
        let (index, routes) = (Arc::new(registry::Index::default()), Arc::new(Routes::new()));
        let infos = Vec::from_iter(opened.iter().map(|device| device.info().clone()));
        let endpoint = config.metrics.listen.as_deref().map(Endpoint::bind).transpose()?;
        let metrics =
            Arc::new(Metrics::new(endpoint.as_ref().map(Endpoint::recorder), &infos, config));
        let registry_actor = with_stack_for(MAX_BYTES, || {
            registry::Actor::new(
                &config.kernels,
                ops::files(),
                infos.clone(),
                index.clone(),
                routes.clone(),
                selector.clone(),
                metrics.clone(),
            )
        })??;
        let (mut profile, profile_path) = read_profile(config);
        profile.adopt(&infos);
        let mut context = selector::Context::new(infos, config.selector.clone(), profile);
        context.tuning_threads = tuning_threads(config);
        // Well inside the watchdog's patience.
        context.max_tuning_run = config.devices.watchdog.as_secs_f64() / 4.0;
        context.is_saved = profile_path.is_some();
        let context = Arc::new(context);
        let driver = Arc::new(Driver::new(&context.devices, selector, config, metrics.clone()));

        let mut handles = Vec::new();
        let judge = Background::start("kernelyard-judge", 1, &mut handles)?;
        let for_trials = Background::start("kernelyard-background", 1, &mut handles)?;
        let for_tuning =
            Background::start("kernelyard-tune", context.tuning_threads, &mut handles)?;
        let for_jobs = Background::start("kernelyard-compile", COMPILE_THREADS, &mut handles)?;
        let keeper = Arc::new(Keeper {
            driver: driver.clone(),
            compilers: Compilers { for_jobs, for_trials, for_tuning },
            clerk: Background::start("kernelyard-retire", 1, &mut handles)?,
            logbook: Logbook::new(profile_path.as_deref()),
            watchdog: config.devices.watchdog,
            posts: Mutex::default(),
        });
        let mut threads = Threads {
            keeper: keeper.clone(),
            registry: registry.clone(),
            judge: judge.clone(),
            selector: None,
            monitor: None,
            handles,
        };
        opened.into_iter().try_for_each(|device| keeper.add(device))?;

        let [scheduler, for_stages, for_fences] = [(); 3].map(|()| driver.clone());
        let links = selector::Links {
            routes: routes.clone(),
            allow_trial: Box::new(move || scheduler.tell([Event::AllowTrial])),
            run_stage: Box::new(move |stage| for_stages.tell([Event::Stage(stage.into(), None)])),
            fence: Box::new(move |device| {
                let (reply, passed) = oneshot::channel();
                for_fences.tell([Event::Fence(device, Waiter::Fence(reply))]);
                passed
            }),
            unread_samples: driver.unread_samples.clone(),
            judge,
            metrics,
            profile: profile_path,
        };
        let selector_actor = selector::Actor::new(context.clone(), links);
        threads.selector = Some(spawn_async(
            "kernelyard-selector",
            STACK_BYTES,
            selector_actor.run(selector_mailbox),
        )?);
        // Apart from the selector, since reading a shader takes a while.
        threads.handles.push(spawn_async(
            "kernelyard-registry",
            LARGE_STACK_BYTES,
            registry_actor.run(registry_mailbox),
        )?);
        let (keep_monitor, stop_monitor) = oneshot::channel();
        threads.monitor = Some(keep_monitor);
        threads.handles.push(spawn_async(
            "kernelyard-monitor",
            STACK_BYTES,
            monitor::run(keeper, endpoint, stop_monitor),
        )?);

        let (threads, stopped) = (Mutex::new(Some(threads)), Arc::default());
        Ok(Self {
            driver,
            context,
            routes,
            index,
            profile_path: config.profile_path(),
            registry,
            threads,
            stopped,
        })
    }

    pub async fn stop(&self) -> Result<()> {
        self.begin_stop()?;
        self.stopped.wait().await;
        Ok(())
    }

    /// The threads are joined from a new one, since the caller's may be an executor's, or one of
    /// the very threads that must end.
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

impl Drop for Core {
    /// Waits too, where it can: drivers crash if the process exits under a live device thread.
    fn drop(&mut self) {
        let _ = self.begin_stop();
        let _ = block_on(self.stop());
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let Keeper { driver, compilers, clerk, .. } = &*self.keeper;
        pollster::block_on(driver.admission.drain());
        let _ = self.registry.send(RegistryMessage::Stop);
        let _ = driver.selector.send(SelectorMessage::Stop);
        // The selector ends first, since it waits for the judge's verdicts.
        join_within(self.selector.take(), LAST_WAIT);
        self.monitor = None;
        self.judge.stop();
        clerk.stop();
        compilers.for_jobs.stop();
        compilers.for_trials.stop();
        compilers.for_tuning.stop();
        join_within(self.handles.drain(..), LAST_WAIT);
        self.keeper.stop();
        driver.metrics.close();
    }
}

/// Most of the cores, but so few that their kernels do not push each other out of a small cache.
fn tuning_threads(config: &Config) -> usize {
    let cores = match config.devices.threads {
        0 => std::thread::available_parallelism().map_or(1, usize::from),
        threads => threads,
    };
    (cores * 3 / 4).min(config.kernels.cache / 4).clamp(1, MOST_TUNING_THREADS)
}

/// The profile to start from, and the file to add to.
fn read_profile(config: &Config) -> (Profile, Option<PathBuf>) {
    let path = config.profile_path();
    let kept =
        path.clone().filter(|path| !config.profile.read_only && !Profile::is_read_only(path));
    kept.iter().for_each(|path| Logbook::settle(path));
    match path.as_deref().map(Profile::open).transpose() {
        Ok(profile) => (profile.unwrap_or_default(), kept),
        Err(error) => {
            tracing::warn!("{error}; it is left as it is, and nothing will be saved");
            (Profile::default(), None)
        }
    }
}
