//! Start-up and shutdown: the threads, and how they are wired together.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc};

use super::driver::Driver;
use super::wait::block_on;
use crate::background::Background;
use crate::config::{Config, Mode};
use crate::device::{self, Backend};
use crate::error::{Error, Result};
use crate::kernel::KernelFile;
use crate::message::{DeviceMessage, RegistryMessage, SelectorMessage};
use crate::profile::Profile;
use crate::scheduler::Event;
use crate::telemetry::{self, Metrics};
use crate::thread::spawn;
use crate::{ops, registry, selector};

/// What every handle and tensor of one runtime shares.
pub(super) struct Core {
    pub driver: Arc<Driver>,
    pub context: Arc<selector::Context>,
    pub routes: Arc<selector::Routes>,
    pub index: Arc<registry::Index>,
    pub registry: mpsc::UnboundedSender<RegistryMessage>,
    /// Taken by whoever begins the shutdown.
    threads: Mutex<Option<Threads>>,
    stopped: Arc<SetOnce<()>>,
}

/// The runtime's threads. Dropping this ends them, once every job has ended.
struct Threads {
    driver: Arc<Driver>,
    background: Background,
    handles: Vec<JoinHandle<()>>,
}

impl Core {
    pub fn start(config: &Config, backends: Vec<Box<dyn Backend>>) -> Result<Self> {
        let (selector, selector_mailbox) = mpsc::unbounded_channel();
        let (registry, registry_mailbox) = mpsc::unbounded_channel();
        let index = Arc::new(registry::Index::default());
        let mut registry_actor = registry::Actor::new(index.clone(), selector.clone());
        for file in ops::files().into_iter().chain(kernel_files(&config.kernels.paths)?) {
            registry_actor.register(&file)?;
        }

        let (profile, profile_path) = read_profile(config);
        let context = Arc::new(selector::Context {
            devices: backends.iter().map(|backend| backend.info().clone()).collect(),
            profile,
            budget: config.selector.budget,
            max_trial: config.selector.max_trial,
            frozen: config.selector.mode == Mode::Frozen,
            seed: config.selector.seed,
        });

        let executor = Executor::new()?;
        let recorder = config
            .metrics
            .listen
            .as_ref()
            .map(|address| executor.enter(|| telemetry::serve(address)));
        let names = context.devices.iter().map(|device| device.name.clone());
        let metrics = Arc::new(Metrics::new(recorder.transpose()?, names.collect()));
        let (devices, mailboxes): (Vec<_>, Vec<_>) =
            backends.iter().map(|_| crossbeam_channel::unbounded()).unzip();
        let limit = config.scheduler.admission_limit;
        let driver = Arc::new(Driver::new(
            &context.devices,
            devices.clone(),
            selector,
            limit,
            metrics.clone(),
        ));

        let (background, handle) = Background::start()?;
        let mut threads = Threads {
            driver: driver.clone(),
            background: background.clone(),
            handles: vec![handle],
        };
        for (backend, mailbox) in backends.into_iter().zip(mailboxes) {
            let driver = driver.clone();
            let report = move |done: Vec<_>| driver.tell(done.into_iter().map(Event::Done));
            let actor = device::Actor::new(mailbox, background.clone(), report);
            let name = format!("kernelyard-{}", backend.info().name);
            threads.handles.push(spawn(&name, move || backend.host(actor))?);
        }

        let (routes, scheduler) = (Arc::new(selector::Routes::new()), driver.clone());
        let links = selector::Links {
            routes: routes.clone(),
            devices,
            allow_trial: Box::new(move || scheduler.tell([Event::AllowTrial])),
            unread_samples: driver.unread_samples.clone(),
            background,
            metrics,
            profile: profile_path,
        };
        let selector_actor = selector::Actor::new(context.clone(), links);
        threads.handles.push(spawn("kernelyard-actors", move || {
            executor.run(async {
                tokio::spawn(registry_actor.run(registry_mailbox));
                selector_actor.run(selector_mailbox).await;
            });
        })?);

        let (threads, stopped) = (Mutex::new(Some(threads)), Arc::default());
        Ok(Self { driver, context, routes, index, registry, threads, stopped })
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
        let _ = self.driver.selector.send(SelectorMessage::Stop);
        self.driver.devices.iter().for_each(|device| _ = device.send(DeviceMessage::Stop));
        self.background.stop();
        self.handles.drain(..).for_each(|handle| _ = handle.join());
    }
}

/// The small tokio runtime of the selector, the registry and the endpoint.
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

/// The profile to start from, and the file to add to at the end.
fn read_profile(config: &Config) -> (Profile, Option<PathBuf>) {
    let path = config.profile_path();
    match path.as_deref().map(Profile::read).transpose() {
        Ok(profile) => (profile.unwrap_or_default(), path),
        Err(error) => {
            tracing::warn!("{error}; it is left as it is, and nothing will be saved");
            (Profile::default(), None)
        }
    }
}

/// The kernel files at these paths. Those that define an operation come before those that add to
/// one, so the order of the paths does not matter.
fn kernel_files(paths: &[PathBuf]) -> Result<Vec<KernelFile>> {
    let mut files = Vec::new();
    for path in paths {
        let listed = if path.is_dir() { toml_files(path)? } else { vec![path.clone()] };
        files.extend(listed.iter().map(KernelFile::open).collect::<Result<Vec<_>>>()?);
    }
    files.sort_by_cached_key(KernelFile::extends);
    Ok(files)
}

fn toml_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed =
        folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> =
        listed.map_err(|error| Error::config(error).at(folder.display()))?;
    files.retain(|path| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
    });
    files.sort();
    if files.is_empty() {
        return Err(Error::config("the folder holds no kernel file (*.toml)").at(folder.display()));
    }
    Ok(files)
}
