//! A GPU's buffers: those of its tensors, those of the current order, and a pool of free ones.

use foldhash::HashMap;

use super::Pool;
use crate::error::Result;
use crate::message::{Operand, TensorId, footprint};

/// Past this many bytes in the pool, the oldest buffers are dropped until half is left.
const MAX_POOLED_BYTES: u64 = 1 << 30;

/// Where a back end's buffers come from. Dropping the last clone of a buffer frees it.
pub trait Allocator {
    type Buffer: Clone;

    /// Whether a buffer holds zeros when it is allocated.
    const ZEROES: bool;

    fn allocate(&mut self, size: u64) -> Result<Self::Buffer>;

    /// Some free buffers have been dropped, so whatever may keep them alive must be dropped too.
    fn forget_buffers(&mut self) {}

    /// Makes the driver take back the memory of the buffers that have been dropped.
    fn reclaim(&mut self);
}

pub struct Buffers<A: Allocator> {
    pub allocator: A,
    /// The scheduler keeps `used_bytes` under this limit, and the pool may hold the remainder.
    pub limit: u64,
    used_bytes: u64,
    max_pooled_bytes: u64,
    pool: Pool<A::Buffer>,
    /// Each buffer is kept with its size.
    tensors: HashMap<TensorId, (A::Buffer, u64)>,
    temporaries: Vec<(A::Buffer, u64)>,
    /// Tensors' new buffers that may hold old data. They must be cleared before their first use.
    pub needs_clearing: Vec<(A::Buffer, u64)>,
}

impl<A: Allocator> Buffers<A> {
    pub fn new(allocator: A, limit: Option<u64>) -> Self {
        let (pool, tensors, temporaries, needs_clearing) = Default::default();
        let limit = limit.unwrap_or(u64::MAX);
        Self {
            allocator,
            limit,
            used_bytes: 0,
            max_pooled_bytes: MAX_POOLED_BYTES,
            pool,
            tensors,
            temporaries,
            needs_clearing,
        }
    }

    /// A tensor's buffer, which is zero on first use.
    pub fn tensor(&mut self, tensor: &Operand) -> Result<A::Buffer> {
        if let Some((buffer, _)) = self.tensors.get(&tensor.part.tensor) {
            return Ok(buffer.clone());
        }
        let size = footprint(tensor.host.len());
        let (buffer, is_zero) = self.take(size)?;
        if !is_zero {
            self.needs_clearing.push((buffer.clone(), size));
        }
        self.tensors.insert(tensor.part.tensor, (buffer.clone(), size));
        Ok(buffer)
    }

    /// A buffer for the current order only. Its contents are undefined.
    pub fn temporary(&mut self, len: usize) -> Result<A::Buffer> {
        let size = footprint(len);
        let (buffer, _) = self.take(size)?;
        self.temporaries.push((buffer.clone(), size));
        Ok(buffer)
    }

    pub fn has_temporaries(&self) -> bool {
        !self.temporaries.is_empty()
    }

    /// Releases the current order's temporaries. That is safe before it has run, since the GPU runs
    /// orders in sequence.
    pub fn end_order(&mut self) {
        while let Some((buffer, size)) = self.temporaries.pop() {
            self.release(buffer, size);
        }
    }

    pub fn free(&mut self, tensor: TensorId) {
        if let Some((buffer, size)) = self.tensors.remove(&tensor) {
            self.release(buffer, size);
        }
    }

    pub fn stop_pooling(&mut self) {
        self.max_pooled_bytes = 0;
        self.trim(0);
    }

    pub fn pooled_bytes(&self) -> u64 {
        self.pool.bytes
    }

    /// A buffer, and whether it is known to hold zeros.
    fn take(&mut self, size: u64) -> Result<(A::Buffer, bool)> {
        let taken = match self.pool.take(size) {
            Some(buffer) => (buffer, false),
            None => (self.create(size)?, A::ZEROES),
        };
        self.used_bytes += size;
        Ok(taken)
    }

    fn create(&mut self, size: u64) -> Result<A::Buffer> {
        self.trim(self.limit.saturating_sub(self.used_bytes + size));
        self.allocator.allocate(size).or_else(|_| {
            self.trim(0);
            self.allocator.reclaim();
            self.allocator.allocate(size)
        })
    }

    fn release(&mut self, buffer: A::Buffer, size: u64) {
        self.used_bytes -= size;
        self.pool.put(buffer, size);
        if self.pool.bytes > self.max_pooled_bytes {
            self.trim(self.max_pooled_bytes / 2);
        }
    }

    fn trim(&mut self, bytes: u64) {
        if self.pool.trim(bytes) {
            self.allocator.forget_buffers();
        }
    }
}
