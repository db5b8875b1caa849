//! A GPU's buffers, and the bind groups made of them.

use foldhash::HashMap;
use smallvec::SmallVec;
use wgpu::BufferUsages;

use super::allocate;
use super::batch::Launch;
use super::pool::Pool;
use super::stage::{Stage, View};
use crate::error::Result;
use crate::message::{Operand, TensorId, footprint};

/// Distinct sets of values kept. A scalar that changes with every job would otherwise pile them up.
const MOST_VALUES: usize = 1024;
const MOST_GROUPS: usize = 8192;

/// Past this many bytes in the pool, the older half goes.
const MOST_POOLED: u64 = 1 << 30;

pub(super) type Views = SmallVec<[View; 4]>;

pub(super) struct Memory {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The scheduler keeps what is `taken` under it, and the pool gets what is left.
    pub limit: u64,
    taken: u64,
    pub pool: Pool,
    tensors: HashMap<TensorId, wgpu::Buffer>,
    temporaries: Vec<wgpu::Buffer>,
    /// Tensors' buffers that came from the pool, and must be cleared before anything else.
    pub soiled: Vec<wgpu::Buffer>,
    /// Keyed by their contents, and never written again.
    values: HashMap<Vec<u8>, wgpu::Buffer>,
    /// These keep their buffers alive, so they go whenever a buffer does.
    groups: HashMap<(wgpu::BindGroupLayout, Views), wgpu::BindGroup>,
}

impl Memory {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, limit: Option<u64>) -> Self {
        let (pool, tensors, temporaries, soiled, values, groups) = Default::default();
        let limit = limit.unwrap_or(u64::MAX);
        Self { device, queue, limit, taken: 0, pool, tensors, temporaries, soiled, values, groups }
    }

    /// A tensor's buffer, which is zero on first use.
    pub fn tensor(&mut self, tensor: &Operand) -> Result<wgpu::Buffer> {
        if let Some(buffer) = self.tensors.get(&tensor.part.tensor) {
            return Ok(buffer.clone());
        }
        let (buffer, is_reused) = self.take(tensor.host.len())?;
        self.soiled.extend(is_reused.then(|| buffer.clone()));
        self.tensors.insert(tensor.part.tensor, buffer.clone());
        Ok(buffer)
    }

    /// A buffer for the present order alone, with anything in it.
    pub fn temporary(&mut self, len: usize) -> Result<wgpu::Buffer> {
        let (buffer, _) = self.take(len)?;
        self.temporaries.push(buffer.clone());
        Ok(buffer)
    }

    pub fn has_temporaries(&self) -> bool {
        !self.temporaries.is_empty()
    }

    /// Orders run in turn, so the next may have these before this one has run.
    pub fn end_order(&mut self) {
        while let Some(buffer) = self.temporaries.pop() {
            self.give_back(buffer);
        }
    }

    pub fn free(&mut self, tensor: TensorId) {
        self.tensors.remove(&tensor).into_iter().for_each(|buffer| self.give_back(buffer));
    }

    pub fn values(&mut self, contents: Vec<u8>) -> Result<View> {
        if let Some(buffer) = self.values.get(&contents) {
            return Ok(View::all(buffer));
        }
        if self.values.len() == MOST_VALUES {
            self.values.clear();
            self.groups.clear();
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::STORAGE | BufferUsages::COPY_DST;
        let buffer = allocate(&self.device, contents.len() as u64, usage, false)?;
        self.queue.write_buffer(&buffer, 0, &contents);
        Ok(View::all(self.values.entry(contents).or_insert(buffer)))
    }

    pub fn launch(&mut self, stage: &Stage, views: Views, workgroups: [u32; 3]) -> Result<Launch> {
        let (key, pipeline) = ((stage.layout.clone(), views), stage.pipeline.clone());
        if let Some(group) = self.groups.get(&key) {
            return Ok(Launch { pipeline, group: group.clone(), workgroups });
        }
        if self.groups.len() == MOST_GROUPS {
            self.groups.clear();
        }
        let group = stage.bind(&self.device, &key.1)?;
        self.groups.insert(key, group.clone());
        Ok(Launch { pipeline, group, workgroups })
    }

    /// A buffer, and whether it has been used before.
    fn take(&mut self, len: usize) -> Result<(wgpu::Buffer, bool)> {
        let size = footprint(len);
        let reused = self.pool.take(size);
        let is_reused = reused.is_some();
        let buffer = reused.map_or_else(|| self.create(size), Ok)?;
        self.taken += size;
        Ok((buffer, is_reused))
    }

    fn create(&mut self, size: u64) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.trim(self.limit.saturating_sub(self.taken + size));
        allocate(&self.device, size, usage, false).or_else(|_| {
            // wgpu gives memory back when it is next polled.
            self.trim(0);
            let _ = self.device.poll(wgpu::PollType::Poll);
            allocate(&self.device, size, usage, false)
        })
    }

    fn give_back(&mut self, buffer: wgpu::Buffer) {
        self.taken -= buffer.size();
        self.pool.put(buffer);
        if self.pool.bytes > MOST_POOLED {
            self.trim(MOST_POOLED / 2);
        }
    }

    fn trim(&mut self, bytes: u64) {
        if self.pool.trim(bytes) {
            self.groups.clear();
        }
    }
}
