//! A GPU's buffers.

use std::collections::HashMap;

use wgpu::BufferUsages;

use super::checked;
use crate::error::{Error, Result};
use crate::message::{Operand, TensorId};

/// An empty buffer cannot be bound, so an empty tensor gets room for one `vec4`.
const EMPTY_TENSOR_BYTES: usize = 16;

/// Distinct uniforms kept. A scalar that changes with every job would otherwise pile them up.
const MOST_UNIFORMS: usize = 1024;

pub(super) struct Memory {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    tensors: HashMap<TensorId, wgpu::Buffer>,
    /// Keyed by their contents, and never written again.
    uniforms: HashMap<Vec<u8>, wgpu::Buffer>,
}

impl Memory {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Self {
        Self { device, queue, tensors: HashMap::new(), uniforms: HashMap::new() }
    }

    /// A tensor's buffer, which is new and zero on first use.
    pub fn tensor(&mut self, tensor: &Operand) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.tensors.get(&tensor.id) {
            return Ok(buffer.clone());
        }
        let size = if tensor.host.len() == 0 { EMPTY_TENSOR_BYTES } else { tensor.host.len() };
        let buffer = self.allocate(size as u64, BufferUsages::STORAGE | BufferUsages::COPY_SRC)?;
        self.tensors.insert(tensor.id, buffer.clone());
        Ok(buffer)
    }

    pub fn uniform(&mut self, contents: Vec<u8>) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.uniforms.get(&contents) {
            return Ok(buffer.clone());
        }
        if self.uniforms.len() == MOST_UNIFORMS {
            self.uniforms.clear();
        }
        let buffer = self.allocate(contents.len() as u64, BufferUsages::UNIFORM)?;
        self.queue.write_buffer(&buffer, 0, &contents);
        self.uniforms.insert(contents, buffer.clone());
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
