//! A GPU's buffers.

use std::collections::HashMap;

use wgpu::BufferUsages;

use super::checked;
use crate::error::{Error, Result};
use crate::message::{Operand, TensorId};

/// A tensor's buffer ends in zeros up to a multiple of this, which is one `vec4`.
pub(super) const PADDING: usize = 16;

/// Distinct sets of values kept. A scalar that changes with every job would otherwise pile them up.
const MOST_VALUES: usize = 1024;

pub(super) fn padded(len: usize) -> usize {
    len.max(1).next_multiple_of(PADDING)
}

pub(super) struct Memory {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    tensors: HashMap<TensorId, wgpu::Buffer>,
    /// Keyed by their contents, and never written again.
    values: HashMap<Vec<u8>, wgpu::Buffer>,
    /// By position among a kernel's. Jobs run in order, so all can share them.
    scratch: HashMap<usize, wgpu::Buffer>,
}

impl Memory {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self {
            device,
            queue,
            tensors: HashMap::new(),
            values: HashMap::new(),
            scratch: HashMap::new(),
        }
    }

    /// A tensor's buffer, which is new and zero on first use.
    pub fn tensor(&mut self, tensor: &Operand) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.tensors.get(&tensor.id) {
            return Ok(buffer.clone());
        }
        let buffer = self.storage(tensor.host.len())?;
        self.tensors.insert(tensor.id, buffer.clone());
        Ok(buffer)
    }

    /// A buffer of at least this size, with anything in it.
    pub fn scratch(&mut self, position: usize, len: usize) -> Result<wgpu::Buffer> {
        let kept =
            self.scratch.remove(&position).filter(|buffer| buffer.size() >= padded(len) as u64);
        let buffer = kept.map_or_else(|| self.storage(len), Ok)?;
        self.scratch.insert(position, buffer.clone());
        Ok(buffer)
    }

    /// A new buffer of zeros.
    pub fn storage(&self, len: usize) -> Result<wgpu::Buffer> {
        self.allocate(padded(len) as u64, BufferUsages::STORAGE | BufferUsages::COPY_SRC)
    }

    pub fn values(&mut self, contents: Vec<u8>) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.values.get(&contents) {
            return Ok(buffer.clone());
        }
        if self.values.len() == MOST_VALUES {
            self.values.clear();
        }
        let buffer =
            self.allocate(contents.len() as u64, BufferUsages::UNIFORM | BufferUsages::STORAGE)?;
        self.queue.write_buffer(&buffer, 0, &contents);
        self.values.insert(contents, buffer.clone());
        Ok(buffer)
    }

    /// A buffer that the host can read.
    pub fn readback(&self, size: u64) -> Result<wgpu::Buffer> {
        self.allocate(size, BufferUsages::MAP_READ)
    }

    /// Commands that are queued keep the buffer until they have run.
    pub fn free(&mut self, tensor: TensorId) {
        self.tensors.remove(&tensor);
    }

    fn allocate(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let usage = usage | BufferUsages::COPY_DST;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        checked(&self.device, || self.device.create_buffer(&descriptor))
            .map_err(|cause| Error::device(format!("cannot allocate {size} bytes: {cause}")))
    }
}
