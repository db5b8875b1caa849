//! The registry actor: applies each change to the kernels, and sends it to the selector.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use super::index::Index;
use super::revision::{self, Change};
use super::validate;
use super::watch::{FileWatcher, POLL_INTERVAL};
use crate::config;
use crate::error::{Error, Result, panic_message, suggest};
use crate::kernel::{DeviceInfo, Implementations, KernelDescriptor, KernelFile, KernelId};
use crate::kernel::{FileStamps, Value};
use crate::mailbox::{RegistryMessage, SelectorMessage};
use crate::route::Routes;
use crate::telemetry::Metrics;

pub(crate) struct Actor {
    index: Arc<Index>,
    routes: Arc<Routes>,
    selector: mpsc::UnboundedSender<SelectorMessage>,
    /// Resolves once the selector has applied the latest change.
    acknowledged: Option<oneshot::Receiver<()>>,
    devices: Vec<DeviceInfo>,
    parameters: HashMap<String, Value>,
    /// If the settings name no kernel files, their parameters are meant for kernels that are
    /// registered later. Unused ones are then reported at shutdown.
    defers_parameter_check: bool,
    watcher: Option<FileWatcher>,
    last_id: u64,
    metrics: Arc<Metrics>,
}

impl Actor {
    /// Registers the built-in files, then those in the settings.
    pub fn new(
        settings: &config::Kernels,
        built_in: impl IntoIterator<Item = KernelFile>,
        devices: Vec<DeviceInfo>,
        index: Arc<Index>,
        routes: Arc<Routes>,
        selector: mpsc::UnboundedSender<SelectorMessage>,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let (parameters, watcher) =
            (settings.params.clone(), settings.watch.then(|| FileWatcher::new(&settings.paths)));
        let mut actor = Self {
            index,
            routes,
            selector,
            acknowledged: None,
            devices,
            parameters,
            defers_parameter_check: settings.paths.is_empty(),
            watcher,
            last_id: 0,
            metrics,
        };
        let mut files = Vec::new();
        for path in &settings.paths {
            files.extend(KernelFile::open_all(path)?);
        }
        // Files that define an operation go before those that extend one, whatever the order of the
        // paths.
        files.sort_by_cached_key(KernelFile::extends);
        for file in built_in.into_iter().chain(files) {
            actor.load(file, Change::Register)?;
        }
        if !actor.defers_parameter_check {
            actor.warn_of_unused_parameters();
        }
        Ok(actor)
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<RegistryMessage>) {
        let mut clock = interval(POLL_INTERVAL);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                message = mailbox.recv() => match message {
                    Some(RegistryMessage::Register(file, reply)) => {
                        self.apply_and_reply(reply, |actor| actor.load(file, Change::Register)).await;
                    }
                    Some(RegistryMessage::Replace(file, reply)) => {
                        self.apply_and_reply(reply, |actor| actor.load(file, Change::Replace)).await;
                    }
                    Some(RegistryMessage::Remove(id, reply)) => {
                        self.apply_and_reply(reply, |actor| actor.remove(id)).await;
                    }
                    Some(RegistryMessage::Stop) | None => break,
                },
                _ = clock.tick(), if self.watcher.is_some() => drop(self.catch_panic(Self::reload_edited_files)),
            }
        }
        if self.defers_parameter_check {
            self.warn_of_unused_parameters();
        }
    }

    /// Replies only once the change holds for every job that is submitted from then on.
    async fn apply_and_reply<T>(
        &mut self,
        reply: oneshot::Sender<Result<T>>,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) {
        let outcome = self.catch_panic(change).flatten();
        if let Some(acknowledged) = self.acknowledged.take() {
            let _ = acknowledged.await;
        }
        let _ = reply.send(outcome);
    }

    /// A change reaches the index in one step, so a panic leaves it consistent and the actor can
    /// continue.
    fn catch_panic<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| work(self)))
            .map_err(|panic| {
                self.metrics.actor_restart("registry");
                Error::kernel(format!("the registry panicked: {}", panic_message(&*panic)))
            })
            .inspect_err(|error| tracing::error!("{error}"))
    }

    /// Loads a file completely or not at all, and returns its kernels.
    fn load(&mut self, file: KernelFile, change: Change) -> Result<Vec<KernelDescriptor>> {
        let mut stamps = FileStamps::default();
        let outcome = file.read(&self.parameters, &mut stamps).map(Arc::new).and_then(|parsed| {
            let is_deleted =
                |name: &str| self.watcher.as_ref().is_some_and(|watcher| watcher.is_deleted(name));
            let all = revision::with_file(&self.index, &parsed, change, is_deleted, || {
                self.last_id += 1;
                KernelId(self.last_id)
            })?;
            let loaded =
                Vec::from_iter(parsed.kernel_names().map(|name| all.kernels[name].clone()));
            if change == Change::Edit && loaded.iter().any(KernelDescriptor::is_reference) {
                let earlier = self.index.find(all.operation.name());
                validate::references(&all, earlier.as_deref(), &self.routes, &self.devices)?;
            }
            self.publish(all);
            Ok(loaded)
        });
        if (outcome.is_ok() || change == Change::Edit)
            && let Some(watcher) = &mut self.watcher
        {
            watcher.record_read(file, stamps, outcome.is_err());
        }
        outcome
    }

    fn remove(&mut self, id: KernelId) -> Result<KernelDescriptor> {
        let kernel = self.index.kernel(id)?;
        self.publish(revision::without(&self.index, &kernel)?);
        Ok(kernel)
    }

    /// Updates the index before it notifies the selector. That way the selector already knows every
    /// route that was built from the old index when this message arrives.
    fn publish(&mut self, all: Implementations) {
        let (all, (reply, acknowledged)) = (Arc::new(all), oneshot::channel());
        self.index.put(&all);
        let _ = self.selector.send(SelectorMessage::Kernels(all, reply));
        self.acknowledged = Some(acknowledged);
    }

    fn reload_edited_files(&mut self) {
        let mut any_reloaded = false;
        for file in self.watcher.as_mut().map(FileWatcher::changed_files).unwrap_or_default() {
            match self.reload(&file) {
                Ok(()) => any_reloaded = true,
                Err(_) if file.is_other_toml() => {}
                Err(error) => {
                    tracing::warn!("the edit is not taken, and what served goes on: {error}")
                }
            }
        }
        // A file that was rejected earlier may have needed one of those.
        if any_reloaded && let Some(watcher) = &self.watcher {
            for file in watcher.rejected_files() {
                let _ = self.reload(&file);
            }
        }
    }

    fn reload(&mut self, file: &KernelFile) -> Result<()> {
        let kernels = self.load(file.clone(), Change::Edit)?;
        for kernel in kernels {
            tracing::info!(
                "{file} is read: {} is at version {}",
                kernel.template(),
                kernel.version()
            );
        }
        Ok(())
    }

    /// This is only a warning, since a file with the parameter may be registered later.
    fn warn_of_unused_parameters(&self) {
        let kernels = self.index.kernels.read();
        let all = kernels.entries().flat_map(|entry| entry.kernel.template().parameters());
        let fixed = Vec::from_iter(
            all.filter(|parameter| !parameter.tuned).map(|parameter| parameter.name.as_str()),
        );
        for name in self.parameters.keys().filter(|name| !fixed.contains(&name.as_str())) {
            let hint = suggest(name, fixed.iter().copied());
            tracing::warn!(
                "`{name}` is no fixed parameter (one in `params`) of any kernel so far{hint}"
            );
        }
    }
}
