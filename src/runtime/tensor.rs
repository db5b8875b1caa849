//! Tensors: creating, reading and writing them.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytemuck::checked;
use tokio::sync::oneshot;

use super::driver::Waiter;
use super::graph::{Recorder, Symbol, Trace};
use super::handle::Runtime;
use super::shared::{Protection, SharingState};
use super::wait::block_on;
use crate::error::{Error, Result};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{DType, Element, tensor_bytes};
use crate::message::{Part, TensorId};
use crate::scheduler::Event;
use crate::thread::copy::copy_to_new;
use crate::view::View;

/// A typed, shaped array, or a view of one. The runtime moves it to whichever device needs it.
/// Clones refer to the same data.
///
/// Its memory is freed once its last clone and view are dropped and its last job has ended.
#[derive(Clone)]
pub struct Tensor(Arc<Elements>);

/// Knows a tensor's clones again, and does not keep its memory.
#[derive(Clone, Default)]
pub(super) struct WeakTensor(Weak<Elements>);

impl WeakTensor {
    pub fn is(&self, tensor: &Tensor) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&tensor.0)
    }
}

struct Elements {
    allocation: Arc<Allocation>,
    /// In bytes.
    start: usize,
    len: usize,
    shape: Vec<usize>,
    dtype: DType,
    /// Set unless it is contiguous.
    strided: Option<Box<View>>,
    /// Set if it stands for a tensor of a graph, while that is recorded.
    trace: Option<Box<Trace>>,
    protection: Protection,
}

/// The scheduler's tensor behind one or more views. Dropping this releases it.
struct Allocation {
    runtime: Runtime,
    id: TensorId,
    /// In bytes.
    len: usize,
    sharing: SharingState,
}

impl Runtime {
    /// Creates a tensor from a copy of these values, in row-major order.
    ///
    /// `T` is a number, `bool`, or a struct with the same layout as the shader's.
    pub fn tensor<T: Element>(&self, shape: impl AsRef<[usize]>, values: &[T]) -> Result<Tensor> {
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
        check_length(shape.as_ref(), dtype, bytes)?;
        let host = host_copy(bytes, dtype)?;
        let tensor = self.tensor_from_host(host.clone(), shape.as_ref(), dtype)?;
        Recorder::of(self).map_or(Ok(tensor.clone()), |it| it.created(tensor, Some(host)))
    }

    /// Creates a tensor of zeros. It takes no memory until a job uses it.
    pub fn zeros<T: Element>(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let tensor = self.zeros_of(shape.as_ref(), DType::of::<T>())?;
        Recorder::of(self).map_or(Ok(tensor.clone()), |it| it.created(tensor, None))
    }

    pub(super) fn tensor_from_host(
        &self,
        host: HostBuffer,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        Ok(Tensor::new(
            self,
            self.core.driver.create_tensor(|world| world.tensor(host))?,
            shape,
            dtype,
        ))
    }

    pub(super) fn zeros_of(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let bytes = tensor_bytes(shape, dtype)?;
        Ok(Tensor::new(
            self,
            self.core.driver.create_tensor(|world| world.zeros(bytes))?,
            shape,
            dtype,
        ))
    }
}

impl Tensor {
    /// The caller must have validated the shape.
    fn new(runtime: &Runtime, id: TensorId, shape: &[usize], dtype: DType) -> Self {
        let len = shape.iter().product::<usize>() * dtype.size();
        Self(Arc::new(Elements {
            allocation: Allocation::new(runtime, id, len, SharingState::default()),
            start: 0,
            len,
            shape: shape.into(),
            dtype,
            strided: None,
            trace: None,
            protection: Protection::None,
        }))
    }

    /// A view of a new shared tensor of `len` bytes, which must contain that view.
    pub(super) fn imported(
        runtime: &Runtime,
        id: TensorId,
        len: usize,
        sharing: SharingState,
        view: View,
        dtype: DType,
        protection: Protection,
    ) -> Self {
        Allocation::new(runtime, id, len, sharing).view(view, dtype, protection)
    }

    /// The length of each axis.
    ///
    /// While a graph is recorded, use [`Self::sizes`] for a tensor whose shape follows a [`Symbol`].
    /// Otherwise the recording fails, since it would keep one call's lengths.
    pub fn shape(&self) -> &[usize] {
        if let Some(trace) = &self.0.trace {
            trace.note_shape_read();
        }
        &self.0.shape
    }

    /// The length of each axis, as a symbol. It is a constant unless it varies between a graph's calls.
    pub fn sizes(&self) -> Vec<Symbol> {
        let size = |(axis, &len): (usize, &usize)| {
            self.trace().map_or(len.into(), |it| it.size(axis, len))
        };
        self.0.shape.iter().enumerate().map(size).collect()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Whether its elements lie in row-major order with no gaps. Only a view's may not.
    ///
    /// While a graph is recorded, it is `false` for a view whose layout may change between calls.
    pub fn is_contiguous(&self) -> bool {
        self.0.strided.is_none() && !self.trace().is_some_and(|trace| trace.may_be_strided)
    }

    /// Pins the tensor to the named device: it is never evicted from there, and its jobs run there.
    ///
    /// Pinning a view pins its whole tensor. Jobs that are already placed on a device stay there.
    /// A [standby device](Runtime::standby_devices) may serve any job from then on. A
    /// [shared](Self::is_shared) tensor stays where it is, so pinning it anywhere else is an error.
    pub fn pin_to(&self, device: &str) -> Result<()> {
        let Allocation { runtime, id, .. } = &*self.0.allocation;
        self.check_usable(runtime)?;
        let device = runtime.device_id(device)?;
        if self.is_shared() {
            return self.check_home(device);
        }
        runtime.activate(device)?;
        self.set_origin(runtime.home_on(device));
        runtime.core.driver.send([Event::Pin(*id, Some(device))]);
        Ok(())
    }

    /// Undoes [`Self::pin_to`].
    pub fn unpin(&self) {
        let Allocation { runtime, id, .. } = &*self.0.allocation;
        runtime.core.driver.send([Event::Pin(*id, None)]);
    }

    /// Overwrites the tensor with a copy of these values. The write is queued behind every earlier
    /// job that uses the tensor, and blocks only at the admission limit.
    ///
    /// To write part of a tensor, write to a view. On [shared](Self::is_shared) memory it also waits,
    /// as [`Job::enqueued`](crate::Job::enqueued) does.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        block_on(self.write_async(values))
    }

    /// [`Self::write`], without blocking.
    pub async fn write_async<T: Element>(&self, values: &[T]) -> Result<()> {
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
        if self.is_broadcast() {
            return Err(Error::call(
                "a broadcast view repeats its elements, so it cannot be written",
            ));
        }
        self.check_writable("the tensor")?;
        if Recorder::for_jobs(self.runtime())?.is_some() {
            let values = self.runtime().tensor_from_bytes(self.shape(), self.dtype(), bytes)?;
            let copy = self.runtime().job("copy").arg("x", &values).arg("out", self);
            return copy.submit_async().await.map(drop);
        }
        self.check_usable(self.runtime())?;
        let (values, driver) = (host_copy(bytes, self.dtype())?, &self.runtime().core.driver);
        if !self.is_contiguous() || self.is_shared() {
            let values = self.runtime().tensor_from_host(values, self.shape(), self.dtype())?;
            return self.runtime().submit_copy(&values, self).await;
        }
        driver.send_admitted(
            driver.admission.admit_async().await?,
            Event::Write(self.part(), values, Waiter::Write),
        );
        Ok(())
    }

    /// Waits for every earlier job that writes the tensor, and returns its values in row-major
    /// order.
    ///
    /// If the job that wrote it failed, or depended on one that failed, this returns that job's
    /// error.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        block_on(self.read_async())
    }

    /// [`Self::read`], without blocking. The read is queued when the future is first polled.
    pub async fn read_async<T: Element>(&self) -> Result<Vec<T>> {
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

    async fn read_as<T: Element>(&self) -> Result<Vec<T>> {
        self.runtime().refuse_while_recording("a tensor's values cannot be read")?;
        self.check_usable(self.runtime())?;
        let (buffer, range) = if self.is_shared() {
            let contents = self.copied().await?.contents().await;
            self.runtime().core.driver.late_failures.take().and(contents)?
        } else {
            self.contiguous_async().await?.contents().await?
        };
        let bytes = buffer.load()?;
        let bytes = &bytes[range];
        let len = bytemuck::try_cast_slice::<u8, T::Bits>(bytes).map_err(Error::call)?.len();
        let mut bits = bytemuck::try_zeroed_vec::<T::Bits>(len).map_err(|()| {
            Error::out_of_memory(format!("the host has no memory for {} bytes", bytes.len()))
        })?;
        copy_to_new(bytes, bytemuck::cast_slice_mut(&mut bits));
        self.dtype().normalize(bytemuck::cast_slice_mut(&mut bits));
        checked::try_cast_slice::<T::Bits, T>(&bits).map_err(Error::call)?;
        let mut bits = ManuallyDrop::new(bits);
        // SAFETY: `CheckedBitPattern` promises that `T::Bits` has the layout of `T`, and every
        // element has just been checked to be a valid `T`. The vector is not dropped twice.
        Ok(unsafe { Vec::from_raw_parts(bits.as_mut_ptr().cast(), bits.len(), bits.capacity()) })
    }

    /// A host buffer that contains this contiguous view's bytes, and their range in it.
    async fn contents(&self) -> Result<(HostBuffer, Range<usize>)> {
        let (driver, (reply, contents)) =
            (&self.0.allocation.runtime.core.driver, oneshot::channel());
        driver.send_admitted(
            driver.admission.admit_async().await?,
            Event::Read(self.part(), Waiter::Read(reply)),
        );
        contents.await.map_err(|_| Error::shut_down())?
    }

    /// Its bytes, if it is contiguous.
    pub(super) fn part(&self) -> Part {
        Part { tensor: self.0.allocation.id, start: self.0.start, len: self.0.len }
    }

    pub(super) fn is_in(&self, runtime: &Runtime) -> bool {
        Arc::ptr_eq(&self.0.allocation.runtime.core, &runtime.core)
    }

    /// Fails unless it is an ordinary tensor of this runtime.
    pub(super) fn check_usable(&self, runtime: &Runtime) -> Result<()> {
        if !self.is_in(runtime) {
            return Err(Error::call("it is a tensor of another runtime"));
        }
        if self.0.trace.is_some() {
            return Err(Error::call(
                "a tensor that was made for a graph has no values, and serves only in that graph's recording",
            ));
        }
        Ok(())
    }

    pub(super) fn protection(&self) -> Protection {
        self.0.protection
    }

    pub(super) fn sharing_state(&self) -> &SharingState {
        &self.0.allocation.sharing
    }

    pub(super) fn trace(&self) -> Option<&Trace> {
        self.0.trace.as_deref()
    }

    pub(super) fn with_trace(&self, trace: Trace) -> Self {
        let Elements { allocation, start, len, shape, dtype, strided, .. } = &*self.0;
        let (allocation, shape, strided) = (allocation.clone(), shape.clone(), strided.clone());
        let trace = Some(trace.into());
        Self(Arc::new(Elements {
            allocation,
            start: *start,
            len: *len,
            shape,
            dtype: *dtype,
            strided,
            trace,
            protection: self.0.protection,
        }))
    }

    /// The same for all its clones, and for no other tensor that is alive.
    pub(super) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(super) fn downgrade(&self) -> WeakTensor {
        WeakTensor(Arc::downgrade(&self.0))
    }

    pub(super) fn runtime(&self) -> &Runtime {
        &self.0.allocation.runtime
    }

    /// The size of its elements in all.
    pub(super) fn bytes(&self) -> usize {
        self.0.len
    }

    /// Whether writing it overwrites its whole tensor.
    pub(super) fn is_whole(&self) -> bool {
        self.0.len == self.0.allocation.len
    }

    /// Whether it shows some element more than once, and so cannot be written.
    pub(super) fn is_broadcast(&self) -> bool {
        self.0.strided.as_ref().is_some_and(|view| view.is_broadcast())
    }

    /// Whether both have some element in common. An empty view overlaps itself.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.part(), other.part());
        if self.is_contiguous() && other.is_contiguous() {
            return own == others || own.overlaps(&others);
        }
        own.tensor == others.tensor && self.view().overlaps(&other.view())
    }

    /// Where its elements lie in its whole tensor.
    pub(super) fn view(&self) -> View {
        match &self.0.strided {
            Some(view) => (**view).clone(),
            None => View::contiguous(self.0.start / self.dtype().size(), self.shape()),
        }
    }

    /// A part around its elements that any device can bind without a copy, and where they lie in
    /// that part.
    pub(super) fn in_aligned_part(&self) -> (Part, View) {
        /// This many elements of any type are a multiple of every device's alignment.
        const ALIGNMENT: usize = 1024;

        let (mut view, size) = (self.view(), self.dtype().size());
        let Range { start, end } = view.span();
        let first = start - start % ALIGNMENT;
        let end = end.next_multiple_of(ALIGNMENT).min(self.0.allocation.len / size);
        view.offset -= first;
        (Part { start: first * size, len: (end - first) * size, ..self.part() }, view)
    }

    /// Another view of its whole tensor, which must contain that view.
    pub(super) fn with_view(&self, view: View, dtype: DType) -> Self {
        self.with_protected_view(view, dtype, self.0.protection)
    }

    pub(super) fn with_protected_view(&self, view: View, dtype: DType, with: Protection) -> Self {
        self.0.allocation.clone().view(view, dtype, with)
    }

    fn check_type<T: Element>(&self) -> Result<()> {
        match (self.dtype(), DType::of::<T>()) {
            (actual, given) if actual == given => Ok(()),
            (actual, given) => Err(Error::call(format!("the tensor holds {actual}, not {given}"))),
        }
    }
}

fn host_copy(bytes: &[u8], dtype: DType) -> Result<HostBuffer> {
    let mut copy = Bytes::zeroed(bytes.len())?;
    copy_to_new(bytes, &mut copy);
    dtype.normalize(&mut copy);
    Ok(copy.into())
}

fn check_length(shape: &[usize], dtype: DType, bytes: &[u8]) -> Result<()> {
    let wanted = tensor_bytes(shape, dtype)?;
    if wanted == bytes.len() {
        return Ok(());
    }
    let (wanted, given) = (wanted / dtype.size(), bytes.len() as f64 / dtype.size() as f64);
    Err(Error::call(format!("the shape {shape:?} holds {wanted} values, but {given} were given")))
}

impl Allocation {
    fn new(runtime: &Runtime, id: TensorId, len: usize, sharing: SharingState) -> Arc<Self> {
        Arc::new(Self { runtime: runtime.clone(), id, len, sharing })
    }

    fn view(self: Arc<Self>, view: View, dtype: DType, protection: Protection) -> Tensor {
        // An empty view's offset may be past the end.
        let start = view.offset.saturating_mul(dtype.size()).min(self.len);
        let (shape, len) = (view.shape(), view.len() * dtype.size());
        let strided = if view.is_contiguous() { None } else { Some(view.into()) };
        let (allocation, trace) = (self, None);
        Tensor(Arc::new(Elements {
            allocation,
            start,
            len,
            shape,
            dtype,
            strided,
            trace,
            protection,
        }))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.runtime.core.driver.release(self.id);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype(), self.0.shape)
    }
}
