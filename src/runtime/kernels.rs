//! The calls that change a runtime's kernels, and that look into them.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Runtime;
use super::driver::Waiter;
use super::wait::block_on;
use crate::error::{Error, Result, suggest};
use crate::kernel::{ComputeKernel, DeviceKind, Kernel, KernelCache, KernelDescriptor, KernelFile};
use crate::kernel::{KernelId, Operation};
use crate::message::{DeviceId, RegistryMessage};
use crate::registry::KernelQuery;
use crate::scheduler::Event;

impl Runtime {
    /// An operation's signature.
    pub fn operation(&self, name: &str) -> Result<Arc<Operation>> {
        Ok(self.core.index.get(name)?.operation.clone())
    }

    /// Every kernel, as a query to narrow, list or count.
    pub fn kernels(&self) -> KernelQuery<'_> {
        KernelQuery::new(&self.core.index)
    }

    /// The kernel with this id, at its latest version.
    pub fn kernel(&self, id: KernelId) -> Result<KernelDescriptor> {
        self.core.index.kernel(id)
    }

    /// Adds a file's operation and kernels: all of them, or none if it has a mistake. Returns the
    /// kernels in the file's order.
    pub fn register(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        block_on(self.register_async(file))
    }

    /// [`Self::register`], without blocking.
    pub async fn register_async(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        self.ask(|reply| _ = self.core.registry.send(RegistryMessage::Register(file, reply))).await
    }

    /// [`Self::register`], in place of what is there.
    ///
    /// Each kernel takes the id of the one of its name, and the next version. A file with an
    /// `[operation]` table also removes the other kernels of the file that had that table.
    /// No job that is submitted afterwards runs a kernel that was replaced.
    pub fn replace(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        block_on(self.replace_async(file))
    }

    /// [`Self::replace`], without blocking.
    pub async fn replace_async(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        self.ask(|reply| _ = self.core.registry.send(RegistryMessage::Replace(file, reply))).await
    }

    /// Removes a kernel, and with its last kernel, an operation. Jobs in flight are still served.
    ///
    /// An operation's only reference must be the last of its kernels to go.
    pub fn remove(&self, id: KernelId) -> Result<KernelDescriptor> {
        block_on(self.remove_async(id))
    }

    /// [`Self::remove`], without blocking.
    pub async fn remove_async(&self, id: KernelId) -> Result<KernelDescriptor> {
        self.ask(|reply| _ = self.core.registry.send(RegistryMessage::Remove(id, reply))).await
    }

    /// Compiles a kernel for the device with this name, or finds it in that device's cache. That
    /// does not make it serve.
    pub fn compile(&self, kernel: &ComputeKernel, device: &str) -> Result<Kernel> {
        block_on(self.compile_async(kernel, device))
    }

    /// [`Self::compile`], without blocking.
    pub async fn compile_async(&self, kernel: &ComputeKernel, device: &str) -> Result<Kernel> {
        let (id, target) = (self.device_id(device)?, kernel.template().target());
        let info = &self.devices()[id.0];
        if info.target != target {
            return Err(Error::call(format!(
                "{kernel} is a {target} kernel, which {device} cannot run"
            )));
        }
        if info.kind == DeviceKind::Cpu {
            return Ok(Kernel::new(kernel, device));
        }
        let (reply, compiled) = oneshot::channel();
        let place = self.core.driver.admission.admit_async().await?;
        self.core
            .driver
            .ask(place, Event::Compile(id, Arc::new(kernel.clone()), Waiter::Kernel(reply)));
        compiled.await.map_err(|_| Error::shut_down())?
    }

    /// The compiled kernels of the device with this name. The CPU compiles none.
    pub fn kernel_cache(&self, device: &str) -> Result<KernelCache> {
        Ok(self.core.driver.kernel_cache(self.device_id(device)?))
    }

    pub(super) fn device_id(&self, device: &str) -> Result<DeviceId> {
        let names = || self.devices().iter().map(|info| info.name.as_str());
        let found = names().position(|name| name == device).map(DeviceId);
        found.ok_or_else(|| {
            Error::call(format!("there is no device `{device}`{}", suggest(device, names())))
        })
    }
}
