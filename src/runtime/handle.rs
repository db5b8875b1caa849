//! The handle that callers hold. The other files of this folder add methods to it, by topic.

use std::fmt;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::lifecycle::RuntimeCore;
use super::wait::block_on;
use crate::error::{Error, Result, suggest};
use crate::kernel::{DeviceInfo, DeviceKind};
use crate::mailbox::SelectorMessage;
use crate::message::DeviceId;
use crate::scheduler::MemoryUse;

/// A handle to a running kernelyard. Clones share it, and any thread or executor may use it.
///
/// The runtime runs until [`Self::shutdown`], or until its last handle and its last tensor are
/// dropped. Each method that may block for long has an `_async` version.
#[derive(Clone)]
pub struct Runtime {
    pub(super) core: Arc<RuntimeCore>,
}

impl Runtime {
    /// The devices in use.
    pub fn devices(&self) -> &[DeviceInfo] {
        self.split_devices().0
    }

    /// The devices that serve only once a call names them, or for a kernel that runs nowhere else:
    /// other APIs of the cards in use, and OpenCL on a CPU.
    pub fn standby_devices(&self) -> &[DeviceInfo] {
        self.split_devices().1
    }

    /// For each API that was looked for and offers no device, what is missing and how to get it.
    pub fn missing_drivers(&self) -> &[Error] {
        &self.core.missing_drivers
    }

    /// The memory in use on the named device.
    pub fn memory_use(&self, device: &str) -> Result<MemoryUse> {
        let id = self.device_id(device)?;
        let is_cpu = self.all_devices()[id.0].kind == DeviceKind::Cpu;
        Ok(if is_cpu { self.core.packed.used() } else { self.core.driver.memory_use(id) })
    }

    /// Waits for every submitted job, saves the profile and ends the runtime's threads.
    ///
    /// Afterwards, every handle and tensor of this runtime returns [`ErrorKind::ShutDown`].
    ///
    /// [`ErrorKind::ShutDown`]: crate::ErrorKind::ShutDown
    pub fn shutdown(&self) -> Result<()> {
        block_on(self.shutdown_async())
    }

    /// [`Self::shutdown`], without blocking.
    pub async fn shutdown_async(&self) -> Result<()> {
        self.core.stop().await
    }

    /// Sends a request to an actor, and awaits the reply.
    pub(super) async fn request<T>(
        &self,
        send: impl FnOnce(oneshot::Sender<Result<T>>),
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        send(reply);
        answer.await.map_err(|_| {
            if self.core.driver.is_shut_down() {
                Error::shut_down()
            } else {
                Error::kernel("the selector panicked over this, and has started over")
            }
        })?
    }

    pub(super) fn send_to_selector(&self, message: SelectorMessage) {
        let _ = self.core.driver.selector.send(message);
    }

    /// Those in use and then those on standby, as a [`DeviceId`] counts them.
    pub(super) fn all_devices(&self) -> &[DeviceInfo] {
        &self.core.context.devices
    }

    fn split_devices(&self) -> (&[DeviceInfo], &[DeviceInfo]) {
        let all = self.all_devices();
        all.split_at(all.partition_point(|device| !device.is_standby))
    }

    /// Lets a standby device serve every problem. Returns once every route has that change.
    pub(super) fn activate(&self, device: DeviceId) -> Result<()> {
        if !self.all_devices()[device.0].is_standby {
            return Ok(());
        }
        block_on(
            self.request(|reply| self.send_to_selector(SelectorMessage::Activate(device, reply))),
        )
    }

    pub(super) fn device_id(&self, device: &str) -> Result<DeviceId> {
        let names = || self.all_devices().iter().map(|info| info.name.as_str());
        let found = names().position(|name| name == device).map(DeviceId);
        found.ok_or_else(|| {
            Error::call(format!("there is no device `{device}`{}", suggest(device, names())))
        })
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices: Vec<_> = self.devices().iter().map(|device| &device.name).collect();
        f.debug_struct("Runtime").field("devices", &devices).finish_non_exhaustive()
    }
}
