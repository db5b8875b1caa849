//! A caller's handle to an array.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use tokio::sync::oneshot;

use super::Runtime;
use super::driver::Waiter;
use super::wait::block_on;
use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{DType, tensor_bytes};
use crate::message::{Part, TensorId};
use crate::scheduler::Event;

/// A typed, shaped array that lives wherever it was last needed, or a view of one. Clones are the
/// same tensor.
///
/// Its memory is freed once its last clone and view are dropped and its last job has ended.
#[derive(Clone)]
pub struct Tensor(Arc<View>);

struct View {
    owner: Arc<Owner>,
    /// In bytes.
    start: usize,
    len: usize,
    shape: Vec<usize>,
    dtype: DType,
}

struct Owner {
    runtime: Runtime,
    id: TensorId,
}

impl Tensor {
    /// The shape has been checked.
    pub(super) fn new(runtime: &Runtime, id: TensorId, shape: &[usize], dtype: DType) -> Self {
        let (owner, len) = (
            Arc::new(Owner { runtime: runtime.clone(), id }),
            shape.iter().product::<usize>() * dtype.size(),
        );
        Self(Arc::new(View { owner, start: 0, len, shape: shape.into(), dtype }))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// A view of the same elements in another shape.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        if tensor_bytes(shape, self.dtype())? != self.0.len {
            return Err(Error::call(format!(
                "the shape {shape:?} holds another number of elements than {:?}",
                self.shape()
            )));
        }
        Ok(self.view(0..self.0.len, shape.into()))
    }

    /// A view of a range along the first axis.
    pub fn rows(&self, rows: impl RangeBounds<usize>) -> Result<Self> {
        let mut shape = self.0.shape.clone();
        let (count, row) = shape
            .split_first_mut()
            .ok_or_else(|| Error::call("a tensor with no axes has no rows"))?;
        let start = match rows.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match rows.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => *count,
        };
        if start > end || end > *count {
            return Err(Error::call(format!(
                "the rows {start}..{end} are not among the tensor's {count}"
            )));
        }
        let bytes = row.iter().product::<usize>() * self.dtype().size();
        *count = end - start;
        Ok(self.view(start * bytes..end * bytes, shape))
    }

    /// Keeps it on the device of this name: it is never evicted from there, and its jobs run there.
    ///
    /// That holds for its whole tensor if it is a view, and for each job that is yet to be placed.
    pub fn pin_to(&self, device: &str) -> Result<()> {
        let Owner { runtime, id } = &*self.0.owner;
        runtime.core.driver.tell([Event::Pin(*id, Some(runtime.device_id(device)?))]);
        Ok(())
    }

    /// Ends a [`Self::pin_to`].
    pub fn unpin(&self) {
        let Owner { runtime, id } = &*self.0.owner;
        runtime.core.driver.tell([Event::Pin(*id, None)]);
    }

    /// Overwrites it with a copy of these values, after every job submitted so far that touches it.
    /// Blocks only at the admission limit. To write a part, write a view.
    pub fn write<T: Pod>(&self, values: &[T]) -> Result<()> {
        block_on(self.write_async(values))
    }

    /// [`Self::write`], without blocking.
    pub async fn write_async<T: Pod>(&self, values: &[T]) -> Result<()> {
        self.check_type::<T>()?;
        self.write_bytes_async(bytemuck::cast_slice(values)).await
    }

    /// [`Self::write`], for a type that is known only at run time.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        block_on(self.write_bytes_async(bytes))
    }

    /// [`Self::write_bytes`], without blocking.
    pub async fn write_bytes_async(&self, bytes: &[u8]) -> Result<()> {
        check_length(self.shape(), self.dtype(), bytes)?;
        let (values, driver) = (Bytes::copied(bytes)?.into(), &self.0.owner.runtime.core.driver);
        driver.ask(
            driver.admission.admit_async().await?,
            Event::Write(self.part(), values, Waiter::Write),
        );
        Ok(())
    }

    /// Its values in row-major order, after every job submitted so far that writes it.
    ///
    /// If the job that wrote it failed, or one that this depended on, that error is returned.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        block_on(self.read_async())
    }

    /// [`Self::read`], without blocking. It takes its place among the jobs when it is first polled.
    pub async fn read_async<T: Pod>(&self) -> Result<Vec<T>> {
        self.check_type::<T>()?;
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
        let (buffer, range) = self.contents().await?;
        let bytes = buffer.load()?;
        let (elements, mut values) =
            (bytemuck::try_cast_slice(&bytes[range]).map_err(Error::call)?, Vec::new());
        values.try_reserve_exact(elements.len()).map_err(Error::out_of_memory)?;
        values.extend_from_slice(elements);
        Ok(values)
    }

    /// A buffer that has its bytes, and where.
    pub(super) async fn contents(&self) -> Result<(HostBuffer, Range<usize>)> {
        let (driver, (reply, contents)) = (&self.0.owner.runtime.core.driver, oneshot::channel());
        driver.ask(
            driver.admission.admit_async().await?,
            Event::Read(self.part(), Waiter::Read(reply)),
        );
        contents.await.map_err(|_| Error::shut_down())?
    }

    pub(super) fn part(&self) -> Part {
        Part { tensor: self.0.owner.id, start: self.0.start, len: self.0.len }
    }

    pub(super) fn is_in(&self, runtime: &Runtime) -> bool {
        Arc::ptr_eq(&self.0.owner.runtime.core, &runtime.core)
    }

    fn view(&self, bytes: Range<usize>, shape: Vec<usize>) -> Self {
        let (owner, start) = (self.0.owner.clone(), self.0.start + bytes.start);
        Self(Arc::new(View { owner, start, len: bytes.len(), shape, dtype: self.dtype() }))
    }

    fn check_type<T: Pod>(&self) -> Result<()> {
        match (self.dtype(), DType::of::<T>()) {
            (own, given) if own == given => Ok(()),
            (own, given) => Err(Error::call(format!("the tensor holds {own}, not {given}"))),
        }
    }
}

pub(super) fn check_length(shape: &[usize], dtype: DType, bytes: &[u8]) -> Result<()> {
    let wanted = tensor_bytes(shape, dtype)?;
    if wanted == bytes.len() {
        return Ok(());
    }
    let (wanted, given) = (wanted / dtype.size(), bytes.len() as f64 / dtype.size() as f64);
    Err(Error::call(format!("the shape {shape:?} holds {wanted} values, but {given} were given")))
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.runtime.core.driver.tell([Event::Release(self.id)]);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype(), self.shape())
    }
}
