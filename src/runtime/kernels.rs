//! The methods that register, list and compile kernels.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::driver::Waiter;
use super::handle::Runtime;
use super::wait::block_on;
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, DeviceKind, Kernel, KernelCache, KernelDescriptor, KernelFile};
use crate::kernel::{KernelId, Operation};
use crate::mailbox::RegistryMessage;
use crate::registry::KernelQuery;
use crate::scheduler::Event;

impl Runtime {
    /// An operation's signature.
    pub fn operation(&self, name: &str) -> Result<Arc<Operation>> {
        Ok(self.core.index.get(name)?.operation.clone())
    }

    /// A query over all kernels, which can be filtered, listed or counted.
    pub fn kernels(&self) -> KernelQuery<'_> {
        KernelQuery::new(&self.core.index)
    }

    /// The kernel with this id, at its latest version.
    pub fn kernel(&self, id: KernelId) -> Result<KernelDescriptor> {
        self.core.index.kernel(id)
    }

    /// Registers a file's operation and kernels, and returns the kernels in the file's order. If
    /// the file has any error, nothing is registered.
    pub fn register(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        block_on(self.register_async(file))
    }

    /// [`Self::register`], without blocking.
    pub async fn register_async(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        self.request(|reply| _ = self.core.registry.send(RegistryMessage::Register(file, reply)))
            .await
    }

    /// Like [`Self::register`], but replaces kernels of the same name.
    ///
    /// A replacement keeps the old id and gets the next version. If the file has an `[operation]`
    /// table, it also replaces the file that defined the operation before: kernels of that file
    /// which the new one lacks are removed.
    ///
    /// No job that is submitted afterwards runs a replaced kernel.
    pub fn replace(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        block_on(self.replace_async(file))
    }

    /// [`Self::replace`], without blocking.
    pub async fn replace_async(&self, file: KernelFile) -> Result<Vec<KernelDescriptor>> {
        self.request(|reply| _ = self.core.registry.send(RegistryMessage::Replace(file, reply)))
            .await
    }

    /// Removes a kernel. Removing an operation's last kernel removes the operation too. Jobs in
    /// flight still run.
    ///
    /// An operation's only reference cannot be removed while it has other kernels.
    pub fn remove(&self, id: KernelId) -> Result<KernelDescriptor> {
        block_on(self.remove_async(id))
    }

    /// [`Self::remove`], without blocking.
    pub async fn remove_async(&self, id: KernelId) -> Result<KernelDescriptor> {
        self.request(|reply| _ = self.core.registry.send(RegistryMessage::Remove(id, reply))).await
    }

    /// Compiles a kernel for the named device, or finds it in that device's cache. This does not
    /// affect which kernel serves jobs.
    pub fn compile(&self, kernel: &ComputeKernel, device: &str) -> Result<Kernel> {
        block_on(self.compile_async(kernel, device))
    }

    /// [`Self::compile`], without blocking.
    pub async fn compile_async(&self, kernel: &ComputeKernel, device: &str) -> Result<Kernel> {
        let (id, target) = (self.device_id(device)?, kernel.template().target());
        let info = &self.all_devices()[id.0];
        if !info.accepts(kernel.template().code_kind()) {
            return Err(Error::call(format!(
                "{kernel} is a {target} kernel, which {device} cannot run"
            )));
        }
        if info.kind == DeviceKind::Cpu {
            return Ok(Kernel::new(kernel, device));
        }
        let (reply, compiled) = oneshot::channel();
        let permit = self.core.driver.admission.admit_async().await?;
        self.core.driver.send_admitted(
            permit,
            Event::Compile(id, Arc::new(kernel.clone()), Waiter::Kernel(reply)),
        );
        compiled.await.map_err(|_| Error::shut_down())?
    }

    /// The named device's cache of compiled kernels. The CPU's is always empty.
    pub fn kernel_cache(&self, device: &str) -> Result<KernelCache> {
        Ok(self.core.driver.kernel_cache(self.device_id(device)?))
    }
}
