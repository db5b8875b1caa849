//! Buffers that both the host and the GPU can reach, which every transfer goes through.

use wgpu::BufferUsages;

use super::allocate;
use super::pool::Pool;
use crate::error::{Error, Result};

/// A large upload goes in pieces of this size, so that filling one overlaps with copying another.
pub(super) const PIECE: usize = 16 << 20;

/// The bytes kept for each direction.
const MOST_KEPT: u64 = 128 << 20;

pub(super) struct Staging {
    device: wgpu::Device,
    /// Those for uploads are kept mapped, and those for downloads unmapped.
    uploads: Pool,
    downloads: Pool,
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
        let mut mapped = buffer.get_mapped_range_mut(..).map_err(Error::device)?;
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
    pub fn give_back(&mut self, buffer: wgpu::Buffer) {
        let is_download = buffer.usage().contains(BufferUsages::MAP_READ);
        if buffer.size() > MOST_KEPT {
            return;
        }
        let pool = if is_download {
            buffer.unmap();
            &mut self.downloads
        } else {
            &mut self.uploads
        };
        pool.put(buffer);
        pool.trim(MOST_KEPT);
    }
}

fn size(len: usize) -> u64 {
    const LEAST: usize = 4096;

    crate::message::footprint(len.max(LEAST))
}
