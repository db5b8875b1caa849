//! Tensors in the memory of the wgpu device that a runtime has adopted.

use kernelyard_wgpu::{Application, buffer_of};

use super::Protection;
use crate::error::{Error, Result};
use crate::kernel::{DType, Element, tensor_bytes};
use crate::runtime::wait::block_on;
use crate::runtime::{Runtime, Tensor};
use crate::shared::Home;
use crate::view::View;

/// Where a tensor's elements are, from [`Tensor::export_buffer`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SharedBuffer {
    /// It may hold other bytes too, before and after the tensor's.
    pub buffer: wgpu::Buffer,
    /// The byte at which the elements start.
    pub offset: u64,
    /// How many bytes they take.
    pub size: u64,
}

impl SharedBuffer {
    /// The tensor's bytes, for use as vertices or indices.
    pub fn slice(&self) -> wgpu::BufferSlice<'_> {
        self.buffer.slice(self.offset..self.offset + self.size)
    }

    /// The tensor's bytes, for a bind group.
    pub fn binding(&self) -> wgpu::BindingResource<'_> {
        let (buffer, offset, size) = (&self.buffer, self.offset, wgpu::BufferSize::new(self.size));
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size })
    }
}

impl Runtime {
    /// A tensor in the first bytes of one of the application's buffers, with no copy. The buffer must be
    /// of the [adopted device](crate::RuntimeBuilder::wgpu_device), and have the usage `STORAGE`.
    ///
    /// The application may use the buffer between jobs. What it puts on its queue before a job's submit
    /// comes before that job, and what it puts there after [`Job::enqueued`](crate::Job::enqueued) comes
    /// after it.
    pub fn import_buffer<T: Element>(
        &self,
        buffer: &wgpu::Buffer,
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor> {
        self.import_range(buffer, (0, buffer.size()), shape.as_ref(), DType::of::<T>())
    }

    /// [`Self::import_buffer`], for a range of a buffer. It must start on a multiple of the device's
    /// `min_storage_buffer_offset_alignment`. No job touches a byte outside the tensor.
    pub fn import_buffer_slice<T: Element>(
        &self,
        slice: wgpu::BufferSlice<'_>,
        shape: impl AsRef<[usize]>,
    ) -> Result<Tensor> {
        let range = (slice.offset(), slice.size());
        self.import_range(slice.buffer(), range, shape.as_ref(), DType::of::<T>())
    }

    /// A tensor that is one of the application's textures, on the same terms as
    /// [`Self::import_buffer`]. Its type is that of a texel's channels, and its shape is
    /// `[height, width, channels]`, with the depth or the layers first if it has any.
    ///
    /// A shader that takes it as a texture uses it in place, and any other gets a copy. It must have one
    /// mip level, and the usage `COPY_SRC` besides those that its shaders need.
    pub fn import_texture(&self, texture: &wgpu::Texture) -> Result<Tensor> {
        let (application, home) = self.adopted()?;
        let (region, shape, dtype) = application.import_texture(texture)?;
        self.tensor_in(home, region, 0, View::contiguous(0, &shape), dtype, Protection::None)
    }

    fn import_range(
        &self,
        buffer: &wgpu::Buffer,
        (offset, size): (u64, u64),
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        let ((application, home), len) = (self.adopted()?, tensor_bytes(shape, dtype)?);
        if len as u64 > size {
            return Err(Error::call(format!(
                "the buffer is too short: {shape:?} of {dtype} takes {len} bytes, and {size} were given"
            )));
        }
        let region = application.import_buffer(buffer, offset, len)?;
        if len == 0 {
            return self.zeros_of(shape, dtype);
        }
        self.tensor_in(home, region, 0, View::contiguous(0, shape), dtype, Protection::None)
    }

    fn adopted(&self) -> Result<(&Application, Home)> {
        let application = self.core.application.as_ref().ok_or_else(|| {
            Error::call("the runtime has no device of yours; give it one with `wgpu_device`")
        })?;
        Ok((application, Home::Gpu(self.device_id("gpu0")?)))
    }
}

impl Tensor {
    /// Its buffer on the [adopted device](crate::RuntimeBuilder::wgpu_device), with no copy. One of the
    /// runtime's own buffers has every usage but those for mapping and queries.
    ///
    /// The whole tensor stays there for good, as if it had been [imported](Runtime::import_buffer), so
    /// one call is enough. This returns once its earlier jobs are on the queue. The buffer stays valid
    /// after the tensor and the runtime are gone.
    pub fn export_buffer(&self) -> Result<SharedBuffer> {
        block_on(self.export_buffer_async())
    }

    /// [`Self::export_buffer`], without blocking.
    pub async fn export_buffer_async(&self) -> Result<SharedBuffer> {
        if !self.is_contiguous() || self.bytes() == 0 {
            return Err(Error::call("an empty tensor or a strided view is no range of a buffer"));
        }
        let imported = self.sharing().and_then(|it| it.shared.region.get()?.resource.as_ref());
        if imported.is_some_and(|resource| resource.format.is_some()) {
            return Err(Error::call("the tensor is a texture, and has no buffer"));
        }
        let region = self.lend(self.runtime().adopted()?.1, 0).await?;
        let (offset, size) = ((region.address + self.part().start) as u64, self.bytes() as u64);
        Ok(SharedBuffer { buffer: buffer_of(region)?.clone(), offset, size })
    }
}
