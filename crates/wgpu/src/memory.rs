//! A GPU's buffers, and the bind groups made of them.

use foldhash::HashMap;
use smallvec::SmallVec;
use wgpu::BufferUsages;

use super::error_scope::allocate;
use super::pipeline::{BufferRange, Launch, Pipeline};
use super::pool::Pool;
use kernelyard_core::error::Result;
use kernelyard_core::message::{Operand, TensorId, footprint};
use kernelyard_shader::padded;

/// How many uniform buffers are cached. A scalar that changes with every job would otherwise pile
/// them up.
const MAX_UNIFORMS: usize = 1024;
const MAX_BIND_GROUPS: usize = 8192;

/// Past this many bytes in the pool, the oldest buffers are dropped until half is left.
const MAX_POOLED_BYTES: u64 = 1 << 30;

pub(super) type BufferRanges = SmallVec<[BufferRange; 4]>;

pub(super) struct Memory {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The scheduler keeps `used_bytes` under this limit, and the pool may hold the remainder.
    pub limit: u64,
    used_bytes: u64,
    pub pool: Pool,
    tensors: HashMap<TensorId, wgpu::Buffer>,
    temporaries: Vec<wgpu::Buffer>,
    /// Tensors' buffers that came from the pool with old data. They must be cleared before their
    /// first use.
    pub needs_clearing: Vec<wgpu::Buffer>,
    /// Keyed by their contents, and never written again.
    uniforms: HashMap<Vec<u8>, wgpu::Buffer>,
    /// Bind groups keep their buffers alive, so this is cleared whenever a buffer is dropped.
    bind_groups: HashMap<(wgpu::BindGroupLayout, BufferRanges), wgpu::BindGroup>,
}

impl Memory {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, limit: Option<u64>) -> Self {
        let (pool, tensors, temporaries, needs_clearing, uniforms, bind_groups) =
            Default::default();
        let limit = limit.unwrap_or(u64::MAX);
        Self {
            device,
            queue,
            limit,
            used_bytes: 0,
            pool,
            tensors,
            temporaries,
            needs_clearing,
            uniforms,
            bind_groups,
        }
    }

    /// A tensor's buffer, which is zero on first use.
    pub fn tensor(&mut self, tensor: &Operand) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.tensors.get(&tensor.part.tensor) {
            return Ok(buffer.clone());
        }
        let (buffer, is_reused) = self.take(tensor.host.len())?;
        if is_reused {
            self.needs_clearing.push(buffer.clone());
        }
        self.tensors.insert(tensor.part.tensor, buffer.clone());
        Ok(buffer)
    }

    /// A buffer for the current order only. Its contents are undefined.
    pub fn temporary(&mut self, len: usize) -> Result<wgpu::Buffer> {
        let (buffer, _) = self.take(len)?;
        self.temporaries.push(buffer.clone());
        Ok(buffer)
    }

    pub fn has_temporaries(&self) -> bool {
        !self.temporaries.is_empty()
    }

    /// Releases the current order's temporaries. That is safe before it has run, since the GPU runs
    /// orders in sequence.
    pub fn end_order(&mut self) {
        while let Some(buffer) = self.temporaries.pop() {
            self.release(buffer);
        }
    }

    pub fn free(&mut self, tensor: TensorId) {
        if let Some(buffer) = self.tensors.remove(&tensor) {
            self.release(buffer);
        }
    }

    /// A read-only buffer with these contents.
    pub fn uniform(&mut self, contents: Vec<u8>) -> Result<BufferRange> {
        if let Some(buffer) = self.uniforms.get(&contents) {
            return Ok(BufferRange::all(buffer));
        }
        if self.uniforms.len() == MAX_UNIFORMS {
            self.uniforms.clear();
            self.bind_groups.clear();
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::STORAGE | BufferUsages::COPY_DST;
        let buffer = allocate(&self.device, contents.len() as u64, usage, false)?;
        self.queue.write_buffer(&buffer, 0, &contents);
        Ok(BufferRange::all(self.uniforms.entry(contents).or_insert(buffer)))
    }

    /// A dispatch of a pipeline on these buffers, with a cached bind group if there is one.
    pub fn launch(
        &mut self,
        pipeline: &Pipeline,
        ranges: BufferRanges,
        workgroups: [u32; 3],
    ) -> Result<Launch> {
        let key = (pipeline.layout.clone(), ranges);
        if let Some(group) = self.bind_groups.get(&key) {
            return Ok(Launch { pipeline: pipeline.raw.clone(), group: group.clone(), workgroups });
        }
        if self.bind_groups.len() == MAX_BIND_GROUPS {
            self.bind_groups.clear();
        }
        let group = pipeline.bind(&self.device, &key.1)?;
        self.bind_groups.insert(key, group.clone());
        Ok(Launch { pipeline: pipeline.raw.clone(), group, workgroups })
    }

    /// A buffer, and whether it has been used before.
    fn take(&mut self, len: usize) -> Result<(wgpu::Buffer, bool)> {
        let size = footprint(padded(len));
        let reused = self.pool.take(size);
        let is_reused = reused.is_some();
        let buffer = reused.map_or_else(|| self.create(size), Ok)?;
        self.used_bytes += size;
        Ok((buffer, is_reused))
    }

    fn create(&mut self, size: u64) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.trim(self.limit.saturating_sub(self.used_bytes + size));
        allocate(&self.device, size, usage, false).or_else(|_| {
            // wgpu gives memory back when it is next polled.
            self.trim(0);
            let _ = self.device.poll(wgpu::PollType::Poll);
            allocate(&self.device, size, usage, false)
        })
    }

    fn release(&mut self, buffer: wgpu::Buffer) {
        self.used_bytes -= buffer.size();
        self.pool.put(buffer);
        if self.pool.bytes > MAX_POOLED_BYTES {
            self.trim(MAX_POOLED_BYTES / 2);
        }
    }

    fn trim(&mut self, bytes: u64) {
        if self.pool.trim(bytes) {
            self.bind_groups.clear();
        }
    }
}
