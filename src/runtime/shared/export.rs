//! A tensor's memory is lent to the application.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use super::{MemoryLocation, SharedMemory, Sharing, card};
use crate::error::{Error, Result};
use crate::message::TensorId;
use crate::runtime::Tensor;
use crate::runtime::driver::{SchedulerDriver, Waiter};
use crate::runtime::job::handed_over;
use crate::runtime::shared::Protection;
use crate::runtime::wait::block_on;
use crate::scheduler::Event;
use crate::shared::{Handover, Home, Region, Shared, Stream};

/// Keeps a shared tensor's memory alive. Unlike the tensor, it does not keep the runtime running, so the
/// runtime's own threads may drop it.
pub(super) struct Lease {
    driver: Arc<SchedulerDriver>,
    tensor: TensorId,
    _shared: Option<Arc<Shared>>,
}

impl Lease {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let driver = tensor.runtime().core.driver.clone();
        let _shared = tensor.sharing().map(|sharing| sharing.shared.clone());
        let tensor = driver.create_tensor(|world| world.retain(tensor.part().tensor))?;
        Ok(Self { driver, tensor, _shared })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.driver.release(self.tensor);
    }
}

impl Tensor {
    /// Whether the application may use its memory too, because it was imported or has been exported.
    pub fn is_shared(&self) -> bool {
        self.sharing().is_some()
    }

    /// Where its memory is shared, or else where it is best [exported](Self::export): where it is pinned,
    /// or where the shared tensors that it was computed from are. Failing those, that is the runtime's
    /// first CUDA device, or the host.
    pub fn location(&self) -> MemoryLocation {
        let runtime = self.runtime();
        let card = match self.origin() {
            Some(home) => runtime.card_of(home),
            None => runtime.devices().iter().find_map(card),
        };
        if card.is_none() && self.sharing().is_some_and(|it| it.shared.home.gpu().is_some()) {
            return MemoryLocation::Wgpu;
        }
        let stream = self.sharing().map_or(0, |sharing| sharing.stream.load(Ordering::Relaxed));
        card.map_or(MemoryLocation::Host, |card| MemoryLocation::Cuda { card, stream })
    }

    /// Shares its memory with the application, as if that had been [imported](crate::Runtime::import).
    ///
    /// The whole tensor moves to that location, and stays there for good. This returns once its earlier
    /// jobs are on the location's stream, or on the host once they have ended. The memory lives as long
    /// as the result's `owner`, even past the runtime's end. By the time that is dropped, all of the
    /// application's work on the memory must be on that stream.
    ///
    /// # Safety
    ///
    /// From a job's submit until [`Job::enqueued`](crate::Job::enqueued) returns, and during this call,
    /// the stream must live. Nothing else may write the memory then, nor read it if the job writes it.
    pub unsafe fn export(&self, location: MemoryLocation) -> Result<SharedMemory> {
        // SAFETY: the caller's promise is passed on.
        block_on(unsafe { self.export_async(location) })
    }

    /// [`Self::export`], without blocking.
    ///
    /// # Safety
    ///
    /// As for that.
    pub async unsafe fn export_async(&self, location: MemoryLocation) -> Result<SharedMemory> {
        let (home, stream) = self.runtime().home_at(location)?;
        let address = self.lend(home, stream).await?.address + self.part().start;
        let strides = self.view().axes.iter().map(|axis| axis.stride).collect();
        Ok(SharedMemory {
            strides: Some(strides),
            is_read_only: self.protection() == Protection::ReadOnly,
            owner: Box::new(Lease::of(self)?),
            ..SharedMemory::new(location, address, self.dtype(), self.shape())
        })
    }

    /// Makes its whole tensor shared in this home, and gives that tensor's memory.
    pub(super) async fn lend(&self, home: Home, handle: usize) -> Result<&Region> {
        let (runtime, driver) = (self.runtime(), &self.runtime().core.driver);
        runtime.refuse_while_recording("a tensor cannot be exported")?;
        self.check_usable(runtime)?;
        self.ask_guards(false)?;
        driver.late_failures.take()?;
        let Sharing { shared, stream } = self.sharing_state().sharing.get_or_init(|| Sharing {
            shared: Arc::new(Shared { home, region: OnceLock::new() }),
            stream: handle.into(),
        });
        if shared.home.gpu() != home.gpu() {
            let place =
                shared.home.gpu().map_or("the host", |it| &runtime.all_devices()[it.0].name);
            return Err(Error::call(format!("the tensor is shared on {place}, and cannot move")));
        }
        stream.store(handle, Ordering::Relaxed);
        let is_followed = runtime.core.current_stream.get().is_some();
        let stream = home.gpu().map(|device| Stream { device, handle, is_followed });
        let handover = Arc::new(Handover::new(stream, stream.is_none(), 1));
        let waiter = Waiter::Lend(handover.clone());
        let permit = driver.admission.admit_async().await?;
        driver.send_admitted(permit, Event::Lend(self.part().tensor, shared.clone(), waiter));
        handed_over(&handover).await?;
        shared.region.get().ok_or_else(|| Error::device("it was given no memory"))
    }

    /// Notes that new tensors are computed from others, so that they are exported to where those are.
    pub(in crate::runtime) fn pass_on_origin<'a>(
        inputs: impl Iterator<Item = &'a Self>,
        outputs: impl IntoIterator<Item = &'a Self>,
    ) {
        let homes = inputs.filter_map(Self::origin);
        if let Some(home) = homes.reduce(|a, b| if a.gpu().is_some() { a } else { b }) {
            outputs.into_iter().for_each(|output| output.set_origin(home));
        }
    }
}
