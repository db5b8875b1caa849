//! The handle that callers hold, with its tensors and jobs.

mod admission;
mod builder;
mod call;
mod check;
mod driver;
mod inbox;
mod job;
mod keeper;
mod kernels;
mod learning;
mod lifecycle;
mod monitor;
mod prepared;
mod seeded;
mod tensor;
#[cfg(test)]
mod tests;
mod trace;
mod wait;

/// What [`inbox`] is made of.
mod sync {
    pub use std::sync::atomic::{AtomicBool, Ordering};

    pub use parking_lot::Mutex;
}

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{DType, DeviceInfo, tensor_bytes};
use crate::scheduler::MemoryUse;

use lifecycle::Core;
use wait::block_on;

pub use builder::RuntimeBuilder;
pub use call::{Argument, JobBuilder};
pub use check::{CheckOutcome, KernelCheck};
pub use job::{Job, JobReport};
pub use prepared::{PreparedJob, Sequence};
pub use seeded::SeededJob;
pub use tensor::Tensor;

/// A handle to a running kernelyard. Clones share it, and any thread or executor may use it.
///
/// It runs until [`Self::shutdown`], or until its last handle and its last tensor are dropped.
/// Each call that can wait without limit for a job or an actor has an `_async` twin.
#[derive(Clone)]
pub struct Runtime {
    core: Arc<Core>,
}

impl Runtime {
    /// Starts with every device and the default settings.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts with the settings in a TOML file.
    pub fn from_config(path: impl AsRef<Path>) -> Result<Self> {
        RuntimeBuilder::from_config(path)?.build()
    }

    /// The default settings, to change before starting.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// A tensor with a copy of these values, in row-major order.
    ///
    /// `T` is a number, or a struct that is laid out as the shader's is.
    pub fn tensor<T: Pod>(&self, shape: impl AsRef<[usize]>, values: &[T]) -> Result<Tensor> {
        tensor_bytes(shape.as_ref(), DType::of::<T>())?;
        self.tensor_from_bytes(shape, DType::of::<T>(), bytemuck::cast_slice(values))
    }

    /// [`Self::tensor`], for a type that is known only at run time.
    pub fn tensor_from_bytes(
        &self,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        bytes: &[u8],
    ) -> Result<Tensor> {
        tensor::check_length(shape.as_ref(), dtype, bytes)?;
        self.adopt(Bytes::copied(bytes)?.into(), shape.as_ref(), dtype)
    }

    /// A tensor of zeros. It takes no memory until a job uses it.
    pub fn zeros<T: Pod>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        self.zeros_of(shape.as_ref(), DType::of::<T>())
    }

    /// Begins a call of an operation. Any mistake in it is reported when it is submitted.
    pub fn job<'a>(&'a self, operation: &'a str) -> JobBuilder<'a> {
        JobBuilder::new(self, operation)
    }

    /// The devices in use.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.core.context.devices
    }

    /// What the device with this name holds.
    pub fn memory_use(&self, device: &str) -> Result<MemoryUse> {
        Ok(self.core.driver.memory_use(self.device_id(device)?))
    }

    /// Waits for every submitted job, saves the profile and ends the runtime's threads.
    ///
    /// After it, every handle and tensor of this runtime gives [`ErrorKind::ShutDown`].
    ///
    /// [`ErrorKind::ShutDown`]: crate::ErrorKind::ShutDown
    pub fn shutdown(&self) -> Result<()> {
        block_on(self.shutdown_async())
    }

    /// [`Self::shutdown`], without blocking.
    pub async fn shutdown_async(&self) -> Result<()> {
        self.core.stop().await
    }

    /// Sends a question to an actor, and awaits its answer.
    async fn ask<T>(&self, send: impl FnOnce(oneshot::Sender<Result<T>>)) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        send(reply);
        answer.await.map_err(|_| match self.core.driver.is_shut_down() {
            true => Error::shut_down(),
            false => Error::kernel("the selector panicked over this, and has started over"),
        })?
    }

    fn adopt(&self, host: HostBuffer, shape: &[usize], dtype: DType) -> Result<Tensor> {
        Ok(Tensor::new(self, self.core.driver.create(|world| world.tensor(host))?, shape, dtype))
    }

    fn zeros_of(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let bytes = tensor_bytes(shape, dtype)?;
        Ok(Tensor::new(self, self.core.driver.create(|world| world.zeros(bytes))?, shape, dtype))
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices: Vec<_> = self.devices().iter().map(|device| &device.name).collect();
        f.debug_struct("Runtime").field("devices", &devices).finish_non_exhaustive()
    }
}
