//! Compile: which kernels each GPU holds. A task whose kernel is missing waits here, so that the
//! device's queue goes on without it.

use std::sync::Arc;

use foldhash::HashMap;

use super::components::{Memory, Stage, Tasks};
use super::{Command, Waiter, World};
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Fingerprint, Kernel, KernelCache};
use crate::message::{DeviceId, DeviceMessage, TaskId, Trial, Urgency};

pub(super) struct Cache<W> {
    /// A failure is kept too, so that it is not compiled again.
    held: HashMap<Fingerprint, Held>,
    coming: HashMap<Fingerprint, Coming<W>>,
    /// Every figure but the kernels.
    pub totals: KernelCache,
    /// Counts uses, to order them.
    clock: u64,
}

struct Held {
    kernel: Result<Kernel>,
    last_used: u64,
    /// Whether the use that had it compiled is still to come, which is no hit.
    is_fresh: bool,
}

struct Coming<W> {
    tasks: Tasks,
    callers: Vec<(Arc<ComputeKernel>, W)>,
}

impl<W> Cache<W> {
    pub fn new(capacity: usize) -> Self {
        let totals = KernelCache { capacity, ..KernelCache::default() };
        Self { held: HashMap::default(), coming: HashMap::default(), totals, clock: 0 }
    }

    /// Counts a use of a kernel, if it is held.
    pub fn touch(&mut self, kernel: Fingerprint) -> Option<&Result<Kernel>> {
        let held = self.held.get_mut(&kernel)?;
        self.clock += 1;
        held.last_used = self.clock;
        if let (Ok(kernel), false) = (&mut held.kernel, std::mem::take(&mut held.is_fresh)) {
            kernel.hits += 1;
            self.totals.hits += 1;
        }
        Some(&held.kernel)
    }

    pub fn forget_tasks(&mut self) {
        self.coming.values_mut().for_each(|coming| coming.tasks.clear());
    }

    /// Lets go of the kernel that was used longest ago, if there is no room for another.
    fn make_room(&mut self) -> Option<Fingerprint> {
        if self.held.len() < self.totals.capacity {
            return None;
        }
        let (&oldest, _) = self.held.iter().min_by_key(|(_, held)| held.last_used)?;
        self.held.remove(&oldest);
        self.totals.evictions += 1;
        Some(oldest)
    }
}

impl<W: Waiter> World<W> {
    pub fn kernel_cache(&self, device: DeviceId) -> KernelCache {
        let cache = &self.caches[device.0];
        let mut held = Vec::from_iter(cache.held.values());
        held.sort_by_key(|held| std::cmp::Reverse(held.last_used));
        let kernels = held.into_iter().filter_map(|held| held.kernel.clone().ok()).collect();
        KernelCache { kernels, ..cache.totals }
    }

    /// Whether a device can be told to run a kernel, or to report that it does not compile.
    pub(super) fn is_compiled(&self, device: DeviceId, kernel: &ComputeKernel) -> bool {
        self.queues[device.0].memory == Memory::Host
            || self.caches[device.0].held.contains_key(&kernel.fingerprint)
            || kernel.problem().output_bytes() == 0
    }

    /// Keeps a runnable task back until its kernel is compiled.
    pub(super) fn hold(&mut self, id: TaskId, device: DeviceId, kernel: &Arc<ComputeKernel>) {
        self.tasks[id].stage = Stage::Placed;
        let trial = self.trial.as_ref().filter(|_| self.tasks[id].trial);
        let urgency = trial.map_or(Urgency::Now, |running| running.urgency);
        self.order_compile(device, kernel, urgency).tasks.push(id);
    }

    /// Starts a compile for a trial, unless the device has more under way than this one looks ahead
    /// to. So the trials of many problems cannot flush the kernels that serve.
    pub(super) fn prepare(&mut self, device: DeviceId, kernel: &Arc<ComputeKernel>, trial: &Trial) {
        let has_room = self.caches[device.0].coming.len() <= trial.upcoming.len();
        let is_alive = self.queues[device.0].health.error().is_none();
        if has_room && is_alive && !self.is_compiled(device, kernel) {
            self.order_compile(device, kernel, trial.urgency());
        }
    }

    pub(super) fn compile_for(&mut self, caller: W, device: DeviceId, kernel: Arc<ComputeKernel>) {
        let lost = self.queues[device.0].health.error().cloned().map(Err);
        match lost.or_else(|| self.caches[device.0].touch(kernel.fingerprint).cloned()) {
            Some(held) => self.answer(caller, &kernel, held),
            None => {
                self.order_compile(device, &kernel, Urgency::Now).callers.push((kernel, caller))
            }
        }
    }

    pub(super) fn compiled(
        &mut self,
        device: DeviceId,
        fingerprint: Fingerprint,
        kernel: Result<Kernel>,
    ) {
        let cache = &mut self.caches[device.0];
        let Some(Coming { tasks, callers }) = cache.coming.remove(&fingerprint) else { return };
        let evicted = cache.make_room().map(DeviceMessage::Evict);
        cache.clock += 1;
        let held =
            Held { kernel: kernel.clone(), last_used: cache.clock, is_fresh: callers.is_empty() };
        cache.held.insert(fingerprint, held);

        self.messages.extend(evicted.map(|message| (device, message)));
        for id in tasks.into_iter().rev() {
            self.tasks[id].stage = Stage::Runnable;
            self.queues[device.0].runnable.push_front(id, self.tasks[id].priority);
        }
        callers.into_iter().for_each(|(asked, caller)| self.answer(caller, &asked, kernel.clone()));
    }

    /// A lost device's kernels are gone with it.
    pub(super) fn forget_kernels(&mut self, device: DeviceId, error: &Error) {
        let cache = &mut self.caches[device.0];
        cache.held.clear();
        let callers = cache.coming.drain().flat_map(|(_, coming)| coming.callers);
        self.commands.extend(
            callers.map(|(_, caller)| Command::Compiled(caller, Box::new(Err(error.clone())))),
        );
    }

    fn answer(&mut self, caller: W, asked: &ComputeKernel, held: Result<Kernel>) {
        let kernel = held.map(|held| Kernel { compute_kernel: asked.clone(), ..held });
        self.commands.push(Command::Compiled(caller, Box::new(kernel)));
    }

    fn order_compile(
        &mut self,
        device: DeviceId,
        kernel: &Arc<ComputeKernel>,
        urgency: Urgency,
    ) -> &mut Coming<W> {
        let cache = &mut self.caches[device.0];
        cache.coming.entry(kernel.fingerprint).or_insert_with(|| {
            cache.totals.misses += 1;
            self.messages.push((device, DeviceMessage::Compile(kernel.clone(), urgency)));
            Coming { tasks: Tasks::new(), callers: Vec::new() }
        })
    }
}
