//! The registry actor, and the index of operations that it publishes.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::mpsc;

use crate::error::{Error, Result, suggest};
use crate::kernel::{Implementations, KernelDescriptor, KernelFile, KernelId};
use crate::message::{RegistryMessage, SelectorMessage};

/// Each operation with its kernels. Any thread reads it, and only the actor writes.
#[derive(Default)]
pub(crate) struct Index {
    operations: DashMap<String, Arc<Implementations>>,
}

impl Index {
    pub fn get(&self, name: &str) -> Result<Arc<Implementations>> {
        let found = self.operations.get(name).map(|entry| entry.clone());
        found.ok_or_else(|| {
            let mut known: Vec<String> =
                self.operations.iter().map(|entry| entry.key().clone()).collect();
            known.sort();
            Error::call(format!(
                "there is no operation `{name}`{}",
                suggest(name, known.iter().map(String::as_str))
            ))
        })
    }

    /// Every kernel, in the order that they were registered.
    pub fn descriptors(&self) -> Vec<KernelDescriptor> {
        let mut all: Vec<_> =
            self.operations.iter().flat_map(|entry| entry.kernels.clone()).collect();
        all.sort_by_key(KernelDescriptor::id);
        all
    }
}

pub(crate) struct Actor {
    index: Arc<Index>,
    selector: mpsc::UnboundedSender<SelectorMessage>,
    last_id: u64,
}

impl Actor {
    pub fn new(index: Arc<Index>, selector: mpsc::UnboundedSender<SelectorMessage>) -> Self {
        Self { index, selector, last_id: 0 }
    }

    pub async fn run(mut self, mut mailbox: mpsc::UnboundedReceiver<RegistryMessage>) {
        while let Some(message) = mailbox.recv().await {
            match message {
                RegistryMessage::Register(file, reply) => _ = reply.send(self.register(&file)),
            }
        }
    }

    /// Adds all of a file, or none of it.
    pub fn register(&mut self, file: &KernelFile) -> Result<()> {
        let next_id = || {
            self.last_id += 1;
            KernelId(self.last_id)
        };
        let kernels = Arc::new(file.load(|name| self.index.get(name), next_id)?);
        // The selector hears first, so that it knows a kernel before any sample of it comes.
        let _ = self.selector.send(SelectorMessage::Kernels(kernels.clone()));
        self.index.operations.insert(kernels.operation.name().into(), kernels);
        Ok(())
    }
}
