//! The handle that callers hold, with its tensors and jobs.

mod builder;
mod driver;
mod job;
mod lifecycle;
mod tensor;
#[cfg(test)]
mod tests;
mod wait;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::error::{Error, Result, suggest};
use crate::host::Bytes;
use crate::kernel::{ComputeKernel, DeviceInfo, Element, Kernel, KernelDescriptor, KernelFile};
use crate::kernel::{Operation, Problem, tensor_bytes};
use crate::message::{DeviceMessage, KernelSelection, RegistryMessage, SelectorMessage};
use lifecycle::Core;
use wait::block_on;

pub use builder::RuntimeBuilder;
pub use job::{Argument, Job, JobBuilder, JobReport};
pub use tensor::Tensor;

/// A handle to a running kernelyard. Clones share it, and any thread or executor may use it.
///
/// It runs until [`Self::shutdown`], or until its last handle and its last tensor are dropped.
/// Each call that can wait for a job or an actor has an `_async` twin.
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
    pub fn tensor<T: Element>(&self, shape: impl AsRef<[usize]>, values: &[T]) -> Result<Tensor> {
        let shape = shape.as_ref();
        let elements = tensor_bytes(shape, T::DTYPE)? / T::DTYPE.size();
        if elements != values.len() {
            let given = values.len();
            return Err(Error::call(format!(
                "the shape {shape:?} holds {elements} values, but {given} were given"
            )));
        }
        let host = Bytes::copied(bytemuck::cast_slice(values))?.into();
        Ok(Tensor::new(self, self.core.driver.create(|world| world.tensor(host))?, shape, T::DTYPE))
    }

    /// A tensor of zeros. It takes no memory until a job uses it.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let bytes = tensor_bytes(shape.as_ref(), T::DTYPE)?;
        Ok(Tensor::new(
            self,
            self.core.driver.create(|world| world.zeros(bytes))?,
            shape.as_ref(),
            T::DTYPE,
        ))
    }

    /// Begins a call of an operation. Any mistake in it is reported when it is submitted.
    pub fn job<'a>(&'a self, operation: &'a str) -> JobBuilder<'a> {
        JobBuilder::new(self, operation)
    }

    /// The devices in use.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.core.context.devices
    }

    /// An operation's signature.
    pub fn operation(&self, name: &str) -> Result<Arc<Operation>> {
        Ok(self.core.index.get(name)?.operation.clone())
    }

    /// Every kernel, in the order that they were registered.
    pub fn kernels(&self) -> Vec<KernelDescriptor> {
        self.core.index.descriptors()
    }

    /// Adds a file's operation and kernels: all of them, or none if it has a mistake.
    pub fn register(&self, file: KernelFile) -> Result<()> {
        block_on(self.register_async(file))
    }

    /// [`Self::register`], without blocking.
    pub async fn register_async(&self, file: KernelFile) -> Result<()> {
        ask(|reply| _ = self.core.registry.send(RegistryMessage::Register(file, reply))).await
    }

    /// Which candidate serves a problem now, why, and what else was considered.
    pub fn explain(&self, problem: &Problem) -> Result<KernelSelection> {
        block_on(self.explain_async(problem))
    }

    /// [`Self::explain`], without blocking.
    pub async fn explain_async(&self, problem: &Problem) -> Result<KernelSelection> {
        ask(|reply| {
            _ = self.core.driver.selector.send(SelectorMessage::Explain(problem.clone(), reply))
        })
        .await
    }

    /// Compiles a kernel for the device with this name. That does not make it serve.
    pub fn compile(&self, kernel: &ComputeKernel, device: &str) -> Result<Kernel> {
        block_on(self.compile_async(kernel, device))
    }

    /// [`Self::compile`], without blocking.
    pub async fn compile_async(&self, kernel: &ComputeKernel, device: &str) -> Result<Kernel> {
        let names = || self.devices().iter().map(|info| info.name.as_str());
        let index = (names().position(|name| name == device)).ok_or_else(|| {
            Error::call(format!("there is no device `{device}`{}", suggest(device, names())))
        })?;
        let target = kernel.template().target();
        if self.devices()[index].target != target {
            return Err(Error::call(format!(
                "{kernel} is a {target} kernel, which {device} cannot run"
            )));
        }
        let kernel = Arc::new(kernel.clone());
        ask(|reply| _ = self.core.driver.devices[index].send(DeviceMessage::Compile(kernel, reply)))
            .await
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
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices: Vec<_> = self.devices().iter().map(|device| &device.name).collect();
        f.debug_struct("Runtime").field("devices", &devices).finish_non_exhaustive()
    }
}

/// Sends a question to an actor, and awaits its answer. An actor that has ended drops the question.
async fn ask<T>(send: impl FnOnce(oneshot::Sender<Result<T>>)) -> Result<T> {
    let (reply, answer) = oneshot::channel();
    send(reply);
    answer.await.map_err(|_| Error::shut_down())?
}
