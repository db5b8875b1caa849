//! The registry actor: makes each change, and tells the selector.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};

use super::revision::{self, Change};
use super::watch::{POLL, Watch};
use super::{Index, vet};
use crate::config;
use crate::error::{Error, Result, panic_message, suggest};
use crate::kernel::{DeviceInfo, Implementations, KernelDescriptor, KernelFile, KernelId};
use crate::kernel::{Stamps, Value};
use crate::message::{RegistryMessage, Routes, SelectorMessage};
use crate::telemetry::Metrics;

pub(crate) struct Actor {
    index: Arc<Index>,
    routes: Arc<Routes>,
    selector: mpsc::UnboundedSender<SelectorMessage>,
    /// Answered once the selector has taken in the latest change.
    acknowledged: Option<oneshot::Receiver<()>>,
    devices: Vec<DeviceInfo>,
    parameters: HashMap<String, Value>,
    /// With no paths in the settings, the parameters are for kernels that come later.
    awaits_kernels: bool,
    watch: Option<Watch>,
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
        let (parameters, watch) =
            (settings.params.clone(), settings.watch.then(|| Watch::new(&settings.paths)));
        let mut actor = Self {
            index,
            routes,
            selector,
            acknowledged: None,
            devices,
            parameters,
            awaits_kernels: settings.paths.is_empty(),
            watch,
            last_id: 0,
            metrics,
        };
        let mut files = Vec::new();
        for path in &settings.paths {
            files.extend(KernelFile::open_all(path)?);
        }
        // So that the order of the paths does not matter.
        files.sort_by_cached_key(KernelFile::extends);
        for file in built_in.into_iter().chain(files) {
            actor.take(file, Change::Register)?;
        }
        if !actor.awaits_kernels {
            actor.warn_of_unused_parameters();
        }
        Ok(actor)
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<RegistryMessage>) {
        let mut clock = interval(POLL);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                message = mailbox.recv() => match message {
                    Some(RegistryMessage::Register(file, reply)) => {
                        self.answer(reply, |actor| actor.take(file, Change::Register)).await;
                    }
                    Some(RegistryMessage::Replace(file, reply)) => {
                        self.answer(reply, |actor| actor.take(file, Change::Replace)).await;
                    }
                    Some(RegistryMessage::Remove(id, reply)) => {
                        self.answer(reply, |actor| actor.remove(id)).await;
                    }
                    Some(RegistryMessage::Stop) | None => break,
                },
                _ = clock.tick(), if self.watch.is_some() => drop(self.survive(Self::take_edits)),
            }
        }
        if self.awaits_kernels {
            self.warn_of_unused_parameters();
        }
    }

    /// Replies only once the change holds for every job that is submitted from then on.
    async fn answer<T>(
        &mut self,
        reply: oneshot::Sender<Result<T>>,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) {
        let outcome = self.survive(change).flatten();
        if let Some(acknowledged) = self.acknowledged.take() {
            let _ = acknowledged.await;
        }
        let _ = reply.send(outcome);
    }

    /// A change reaches the index in one step, so after a panic the actor goes on from that.
    fn survive<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| work(self)))
            .map_err(|panic| {
                self.metrics.actor_restart("registry");
                Error::kernel(format!("the registry panicked: {}", panic_message(&*panic)))
            })
            .inspect_err(|error| tracing::error!("{error}"))
    }

    /// Takes in all of a file, or none of it, and returns its kernels.
    fn take(&mut self, file: KernelFile, change: Change) -> Result<Vec<KernelDescriptor>> {
        let mut stamps = Stamps::default();
        let outcome = file.read(&self.parameters, &mut stamps).map(Arc::new).and_then(|draft| {
            let is_deleted =
                |name: &str| self.watch.as_ref().is_some_and(|watch| watch.is_deleted(name));
            let all = revision::with_file(&self.index, &draft, change, is_deleted, || {
                self.last_id += 1;
                KernelId(self.last_id)
            })?;
            let own = Vec::from_iter(draft.kernel_names().map(|name| all.kernels[name].clone()));
            if change == Change::Edit && own.iter().any(KernelDescriptor::is_reference) {
                let earlier = self.index.find(all.operation.name());
                vet::references(&all, earlier.as_deref(), &self.routes, &self.devices)?;
            }
            self.publish(all);
            Ok(own)
        });
        if let Some(watch) =
            self.watch.as_mut().filter(|_| outcome.is_ok() || change == Change::Edit)
        {
            watch.note(file, stamps, outcome.is_err());
        }
        outcome
    }

    fn remove(&mut self, id: KernelId) -> Result<KernelDescriptor> {
        let kernel = self.index.kernel(id)?;
        self.publish(revision::without(&self.index, &kernel)?);
        Ok(kernel)
    }

    /// The index comes first: a route that is made from the old one is then known to the selector
    /// by the time that it hears.
    fn publish(&mut self, all: Implementations) {
        let (all, (reply, acknowledged)) = (Arc::new(all), oneshot::channel());
        self.index.put(&all);
        let _ = self.selector.send(SelectorMessage::Kernels(all, reply));
        self.acknowledged = Some(acknowledged);
    }

    fn take_edits(&mut self) {
        let mut any = false;
        for file in self.watch.as_mut().map(Watch::saved).unwrap_or_default() {
            match self.take_edit(&file) {
                Ok(()) => any = true,
                Err(_) if file.is_of_another_kind() => {}
                Err(error) => {
                    tracing::warn!("the edit is not taken, and what served goes on: {error}")
                }
            }
        }
        for file in self.watch.as_ref().filter(|_| any).map(Watch::refused).unwrap_or_default() {
            let _ = self.take_edit(&file);
        }
    }

    fn take_edit(&mut self, file: &KernelFile) -> Result<()> {
        let kernels = self.take(file.clone(), Change::Edit)?;
        for kernel in kernels {
            tracing::info!(
                "{file} is read: {} is at version {}",
                kernel.template(),
                kernel.version()
            );
        }
        Ok(())
    }

    /// It is no error, since the file that has the parameter may be registered later.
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
