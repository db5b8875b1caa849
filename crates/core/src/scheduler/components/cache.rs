//! The compiled kernels that each device holds, and the compiles under way.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::demand::CompileDemand;
use super::per_device::PerDevice;
use super::task::TaskIds;
use crate::error::Result;
use crate::kernel::{ComputeKernel, Fingerprint, Kernel, KernelCache};

pub type Caches<W> = PerDevice<Cache<W>>;

pub struct Cache<W> {
    /// A failure is cached too, so that it is not compiled again.
    entries: HashMap<Fingerprint, Entry>,
    pub pending: HashMap<Fingerprint, PendingCompile<W>>,
    pub demand: CompileDemand,
    /// The capacity and the counters. Its list of kernels stays empty.
    pub totals: KernelCache,
    /// Counts up with each use.
    clock: u64,
}

struct Entry {
    kernel: Result<Kernel>,
    last_used: u64,
    /// Whether the use that caused the compile is still to come. That use is a miss, not a hit.
    awaits_first_use: bool,
}

/// Who waits for a compile.
pub struct PendingCompile<W> {
    pub tasks: TaskIds,
    pub callers: Vec<(Arc<ComputeKernel>, W)>,
}

impl<W> Cache<W> {
    pub fn new(capacity: usize) -> Self {
        let totals = KernelCache { capacity, ..KernelCache::default() };
        let (entries, pending, demand) = Default::default();
        Self { entries, pending, demand, totals, clock: 0 }
    }

    pub fn contains(&self, kernel: Fingerprint) -> bool {
        self.entries.contains_key(&kernel)
    }

    /// Looks a kernel up, and counts that as a use.
    pub fn touch(&mut self, kernel: Fingerprint) -> Option<&Result<Kernel>> {
        let entry = self.entries.get_mut(&kernel)?;
        self.clock += 1;
        entry.last_used = self.clock;
        if entry.awaits_first_use {
            entry.awaits_first_use = false;
        } else if let Ok(kernel) = &mut entry.kernel {
            kernel.hits += 1;
            self.totals.hits += 1;
        }
        Some(&entry.kernel)
    }

    pub fn insert(&mut self, key: Fingerprint, kernel: Result<Kernel>, awaits_first_use: bool) {
        self.clock += 1;
        self.entries.insert(key, Entry { kernel, last_used: self.clock, awaits_first_use });
    }

    /// Removes the least recently used kernel, if there is no room for another.
    pub fn evict_if_full(&mut self) -> Option<Fingerprint> {
        if self.entries.len() < self.totals.capacity {
            return None;
        }
        let (&oldest, _) = self.entries.iter().min_by_key(|(_, entry)| entry.last_used)?;
        self.entries.remove(&oldest);
        self.totals.evictions += 1;
        Some(oldest)
    }

    pub fn forget_kernels(&mut self) {
        self.entries.clear();
    }

    pub fn forget_tasks(&mut self) {
        self.pending.values_mut().for_each(|pending| pending.tasks.clear());
    }

    /// The totals and the kernels, the most recently used first.
    pub fn report(&self) -> KernelCache {
        let mut entries = Vec::from_iter(self.entries.values());
        entries.sort_by_key(|entry| Reverse(entry.last_used));
        let kernels = entries.into_iter().filter_map(|entry| entry.kernel.clone().ok()).collect();
        KernelCache { kernels, ..self.totals }
    }
}
