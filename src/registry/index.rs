//! The registered operations and kernels, which any thread may read.

use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::RwLock;

use super::catalogue::Catalogue;
use crate::error::{Error, Result, suggest};
use crate::kernel::{Implementations, KernelDescriptor, KernelId};

#[derive(Default)]
pub(crate) struct Index {
    operations: DashMap<String, Arc<Implementations>>,
    pub(super) kernels: RwLock<Catalogue>,
}

impl Index {
    pub fn find(&self, operation: &str) -> Option<Arc<Implementations>> {
        self.operations.get(operation).map(|entry| entry.clone())
    }

    pub fn get(&self, operation: &str) -> Result<Arc<Implementations>> {
        self.find(operation).ok_or_else(|| self.unknown(operation))
    }

    pub fn kernel(&self, id: KernelId) -> Result<KernelDescriptor> {
        let found = self.kernels.read().get(id).cloned();
        found.ok_or_else(|| Error::call(format!("there is no kernel with the id {id}")))
    }

    pub(super) fn unknown(&self, operation: &str) -> Error {
        let mut known = Vec::from_iter(self.operations.iter().map(|entry| entry.key().clone()));
        known.sort();
        let hint = suggest(operation, known.iter().map(String::as_str));
        Error::call(format!("there is no operation `{operation}`{hint}"))
    }

    /// Replaces an operation's kernels. If there are none, the operation is removed.
    pub(super) fn put(&self, all: &Arc<Implementations>) {
        let (name, mut by_id) = (all.operation.name(), self.kernels.write());
        let earlier = if all.kernels.is_empty() {
            self.operations.remove(name).map(|(_, earlier)| earlier)
        } else {
            self.operations.insert(name.into(), all.clone())
        };
        let earlier = || earlier.iter().flat_map(|earlier| earlier.kernels.values());
        // Most changes append kernels, so the unchanged prefix is left in the catalogue.
        let kept = earlier().zip(all.kernels.values()).take_while(|(a, b)| a.is(b)).count();
        earlier().skip(kept).for_each(|kernel| by_id.remove(kernel.id()));
        all.kernels.values().skip(kept).for_each(|kernel| by_id.insert(kernel));
    }
}
