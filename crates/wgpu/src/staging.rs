//! Buffers that both the host and the GPU can reach, which every transfer goes through.

use wgpu::BufferUsages;

use super::error_scope::allocate;
use kernelyard_core::device::Pool;
use kernelyard_core::error::{Error, Result};

/// A large upload goes in chunks of this size, so that filling one overlaps with copying another.
pub(super) const CHUNK_BYTES: usize = 16 << 20;

/// The bytes pooled for each direction.
const MAX_POOLED_BYTES: u64 = 128 << 20;

pub(super) struct Staging {
    device: wgpu::Device,
    /// Those for uploads are kept mapped, and those for downloads unmapped.
    uploads: Pool<wgpu::Buffer>,
    downloads: Pool<wgpu::Buffer>,
}

impl Staging {
    pub fn new(device: wgpu::Device) -> Self {
        Self { device, uploads: Pool::default(), downloads: Pool::default() }
    }

    /// A buffer that begins with these bytes, and has zeros from there up to `len`.
    pub fn filled(&mut self, bytes: &[u8], len: usize) -> Result<wgpu::Buffer> {
        let (size, usage) = (size(len), BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC);
        let buffer = self
            .uploads
            .take(size)
            .map_or_else(|| allocate(&self.device, size, usage, true), Ok)?;
        let mut mapped = buffer
            .get_mapped_range_mut(..)
            .map_err(|error| Error::device(&error).with_source(error))?;
        mapped.slice(..bytes.len()).copy_from_slice(bytes);
        mapped.slice(bytes.len()..len).fill(0);
        drop(mapped);
        buffer.unmap();
        Ok(buffer)
    }

    /// A buffer with room for this many bytes from the GPU.
    pub fn empty(&mut self, len: usize) -> Result<wgpu::Buffer> {
        let (size, usage) = (size(len), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        self.downloads.take(size).map_or_else(|| allocate(&self.device, size, usage, false), Ok)
    }

    /// Takes back a buffer whose transfer has ended, and which has since been mapped.
    pub fn release(&mut self, buffer: wgpu::Buffer) {
        let is_download = buffer.usage().contains(BufferUsages::MAP_READ);
        let size = buffer.size();
        if size > MAX_POOLED_BYTES {
            return;
        }
        let pool = if is_download {
            buffer.unmap();
            &mut self.downloads
        } else {
            &mut self.uploads
        };
        pool.put(buffer, size);
        pool.trim(MAX_POOLED_BYTES);
    }
}

fn size(len: usize) -> u64 {
    const MIN_BYTES: usize = 4096;

    kernelyard_core::message::footprint(len.max(MIN_BYTES))
}
