//! A caller's handle to an array.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use tokio::sync::oneshot;

use super::Runtime;
use super::driver::Reply;
use super::wait::block_on;
use crate::error::{Error, Result};
use crate::host::HostBuffer;
use crate::kernel::DType;
use crate::message::TensorId;
use crate::scheduler::Event;

/// A typed, shaped array that lives wherever it was last needed. Clones are the same tensor.
///
/// Its memory is freed once its last clone is dropped and its last job has ended.
#[derive(Clone)]
pub struct Tensor(Arc<Handle>);

struct Handle {
    runtime: Runtime,
    id: TensorId,
    shape: Vec<usize>,
    dtype: DType,
}

impl Tensor {
    pub(super) fn new(runtime: &Runtime, id: TensorId, shape: &[usize], dtype: DType) -> Self {
        Self(Arc::new(Handle { runtime: runtime.clone(), id, shape: shape.into(), dtype }))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Its values in row-major order, after every job submitted so far that writes it.
    ///
    /// If the job that wrote it failed, or one that this depended on, that error is returned.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        block_on(self.read_async())
    }

    /// [`Self::read`], without blocking. It takes its place among the jobs when it is first polled.
    pub async fn read_async<T: Pod>(&self) -> Result<Vec<T>> {
        if DType::of::<T>() != self.dtype() {
            return Err(Error::call(format!(
                "the tensor holds {}, not {}",
                self.dtype(),
                DType::of::<T>()
            )));
        }
        self.read_as().await
    }

    /// [`Self::read`], for a type that is known only at run time.
    pub fn read_bytes(&self) -> Result<Vec<u8>> {
        block_on(self.read_bytes_async())
    }

    /// [`Self::read_bytes`], without blocking.
    pub async fn read_bytes_async(&self) -> Result<Vec<u8>> {
        self.read_as().await
    }

    async fn read_as<T: Pod>(&self) -> Result<Vec<T>> {
        let bytes = self.contents().await?.load()?;
        let (elements, mut values) =
            (bytemuck::try_cast_slice(&bytes).map_err(Error::call)?, Vec::new());
        values.try_reserve_exact(elements.len()).map_err(Error::device)?;
        values.extend_from_slice(elements);
        Ok(values)
    }

    pub(super) async fn contents(&self) -> Result<HostBuffer> {
        let driver = &self.0.runtime.core.driver;
        let (reply, contents) = oneshot::channel();
        let waiter = driver.admit(Reply::Read(reply)).await?;
        driver.tell([Event::Read(self.0.id, waiter)]);
        contents.await.map_err(|_| Error::shut_down())?
    }

    pub(super) fn id(&self) -> TensorId {
        self.0.id
    }

    pub(super) fn is_in(&self, runtime: &Runtime) -> bool {
        Arc::ptr_eq(&self.0.runtime.core, &runtime.core)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.runtime.core.driver.tell([Event::Release(self.id)]);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype(), self.shape())
    }
}
