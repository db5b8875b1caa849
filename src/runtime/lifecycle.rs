//! Start-up and shutdown: the threads, and how they are wired together.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};

use super::driver::Driver;
use super::wait::block_on;
use crate::background::Background;
use crate::config::Config;
use crate::device::{self, Compilers, Device, Report};
use crate::error::{Error, Result};

use crate::kernel::Target;
use crate::message::{DeviceId, DeviceMessage, RegistryMessage, SelectorMessage};
use crate::profile::Profile;
use crate::scheduler::Event;
use crate::telemetry::{self, Metrics};
use crate::thread::{spawn, with_large_stack};
use crate::{ops, registry, selector};

/// So that one slow compile does not keep the first job of another kernel waiting.
const COMPILE_THREADS: usize = 4;

/// Retiring this many orders keeps a GPU waiting for longer than it takes to wake another thread.
const WORTH_A_CLERK: usize = 192;

/// What every handle and tensor of one runtime shares.
pub(super) struct Core {
    pub driver: Arc<Driver>,
    pub context: Arc<selector::Context>,
    pub routes: Arc<selector::Routes>,
    pub index: Arc<registry::Index>,
    pub profile_path: Option<PathBuf>,
    pub registry: mpsc::UnboundedSender<RegistryMessage>,
    /// Taken by whoever begins the shutdown.
    threads: Mutex<Option<Threads>>,
    stopped: Arc<SetOnce<()>>,
}

/// The runtime's threads. Dropping this ends them, once every job has ended.
struct Threads {
    driver: Arc<Driver>,
    registry: mpsc::UnboundedSender<RegistryMessage>,
    compilers: Compilers,
    clerk: Background,
    selector: Option<JoinHandle<()>>,
    handles: Vec<JoinHandle<()>>,
}

impl Core {
    pub fn start(config: &Config, opened: Vec<Box<dyn Device>>) -> Result<Self> {
        let (selector, selector_mailbox) = mpsc::unbounded_channel();
        let (registry, registry_mailbox) = mpsc::unbounded_channel();
        let index = Arc::new(registry::Index::default());
        let infos = Vec::from_iter(opened.iter().map(|device| device.info().clone()));
        let registry_actor = with_large_stack(|| {
            registry::Actor::new(
                &config.kernels,
                ops::files(),
                infos.clone(),
                index.clone(),
                selector.clone(),
            )
        })??;

        let (profile, profile_path) = read_profile(config);
        let context = Arc::new(selector::Context::new(infos, config.selector.clone(), profile));

        let executor = Executor::new()?;
        let recorder = config
            .metrics
            .listen
            .as_ref()
            .map(|address| executor.enter(|| telemetry::serve(address)));
        let names = context.devices.iter().map(|device| device.name.clone());
        let metrics = Arc::new(Metrics::new(recorder.transpose()?, names.collect()));
        let (devices, mailboxes): (Vec<_>, Vec<_>) =
            opened.iter().map(|_| crossbeam_channel::unbounded()).unzip();
        let driver =
            Arc::new(Driver::new(&context.devices, devices, selector, config, metrics.clone()));

        let mut handles = Vec::new();
        let background = Background::start("kernelyard-background", 1, &mut handles)?;
        let for_jobs = Background::start("kernelyard-compile", COMPILE_THREADS, &mut handles)?;
        let compilers = Compilers { for_jobs, for_trials: background.clone() };
        let clerk = Background::start("kernelyard-retire", 1, &mut handles)?;
        let mut threads = Threads {
            clerk: clerk.clone(),
            driver: driver.clone(),
            registry: registry.clone(),
            compilers: compilers.clone(),
            selector: None,
            handles,
        };
        for (index, (device, mailbox)) in opened.into_iter().zip(mailboxes).enumerate() {
            let (driver, clerk, is_gpu) =
                (driver.clone(), clerk.clone(), device.info().target == Target::Gpu);
            let report = move |report: Report<'_>| match report {
                Report::Done(done) if is_gpu && done.len() >= WORTH_A_CLERK => {
                    driver.hand_over(done, &clerk)
                }
                report => driver.hear(DeviceId(index), report),
            };
            let actor = device::Actor::new(mailbox, compilers.clone(), report);
            let name = format!("kernelyard-{}", device.info().name);
            threads.handles.push(spawn(&name, move || device.host(actor))?);
        }

        let (routes, scheduler) = (Arc::new(selector::Routes::new()), driver.clone());
        let links = selector::Links {
            routes: routes.clone(),
            allow_trial: Box::new(move || scheduler.tell([Event::AllowTrial])),
            unread_samples: driver.unread_samples.clone(),
            background,
            metrics,
            profile: profile_path,
        };
        let selector_actor = selector::Actor::new(context.clone(), links);
        threads.selector = Some(spawn("kernelyard-selector", move || {
            executor.run(selector_actor.run(selector_mailbox))
        })?);
        // Apart from the selector, since reading a shader takes a while.
        let executor = Executor::new()?;
        threads.handles.push(spawn("kernelyard-registry", move || {
            executor.run(registry_actor.run(registry_mailbox))
        })?);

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
        pollster::block_on(self.driver.drain());
        let _ = self.registry.send(RegistryMessage::Stop);
        let _ = self.driver.selector.send(SelectorMessage::Stop);
        self.driver.devices.iter().for_each(|device| _ = device.send(DeviceMessage::Stop));
        // The selector ends first, since it waits for verdicts from the background.
        self.selector.take().into_iter().for_each(|handle| _ = handle.join());
        self.clerk.stop();
        self.compilers.for_jobs.stop();
        self.compilers.for_trials.stop();
        self.handles.drain(..).for_each(|handle| _ = handle.join());
    }
}

/// A small tokio runtime for one actor.
struct Executor(Option<tokio::runtime::Runtime>);

impl Executor {
    fn new() -> Result<Self> {
        let built = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("kernelyard-http")
            .build();
        built
            .map(|runtime| Self(Some(runtime)))
            .map_err(|error| Error::device(format!("cannot start the actors: {error}")))
    }

    fn enter<T>(&self, calls: impl FnOnce() -> T) -> T {
        let _entered = self.0.as_ref().map(tokio::runtime::Runtime::enter);
        calls()
    }

    fn run(mut self, actors: impl Future<Output = ()>) {
        if let Some(runtime) = self.0.take() {
            runtime.block_on(actors);
        }
    }
}

impl Drop for Executor {
    /// A failed start may be inside the caller's own async task, where a plain drop panics.
    fn drop(&mut self) {
        if let Some(unused) = self.0.take() {
            unused.shutdown_background();
        }
    }
}

/// The profile to start from, and the file to add to.
fn read_profile(config: &Config) -> (Profile, Option<PathBuf>) {
    let path = config.profile_path();
    match path.as_deref().map(Profile::open).transpose() {
        Ok(profile) => (
            profile.unwrap_or_default(),
            path.filter(|path| !config.profile.read_only && !Profile::is_read_only(path)),
        ),
        Err(error) => {
            tracing::warn!("{error}; it is left as it is, and nothing will be saved");
            (Profile::default(), None)
        }
    }
}
