//! Pinned host memory, which every transfer goes through.

use std::sync::Arc;

use kernelyard_core::device::Pool;
use kernelyard_core::error::Result;

use super::api::Api;

/// A large transfer goes in chunks of this size, so that the host copies one while the device
/// copies another.
pub(crate) const CHUNK_BYTES: usize = 16 << 20;

/// With more than this in use, a transfer waits for earlier ones. Pinning memory is slower than
/// copying it, and takes it from the rest of the system.
const MAX_USED_BYTES: usize = 3 * CHUNK_BYTES;
const MAX_POOLED_BYTES: u64 = 128 << 20;

/// One page, which is the least that can be pinned.
const MIN_BYTES: usize = 4096;

pub(crate) struct Staging<A: Api> {
    api: Arc<A>,
    pool: Pool<Arc<A::Pinned>>,
    pub used_bytes: usize,
}

/// The first `len` bytes of some pinned memory.
pub(crate) struct Staged<A: Api> {
    pub memory: Arc<A::Pinned>,
    len: usize,
}

impl<A: Api> Staging<A> {
    pub fn new(api: Arc<A>) -> Self {
        Self { api, pool: Pool::default(), used_bytes: 0 }
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.used_bytes + size(len) <= MAX_USED_BYTES
    }

    pub fn acquire(&mut self, len: usize) -> Result<Staged<A>> {
        let memory = match self.pool.take(size(len) as u64) {
            Some(memory) => memory,
            None => Arc::new(self.api.allocate_pinned(size(len))?),
        };
        self.used_bytes += size(len);
        Ok(Staged { memory, len })
    }

    /// Takes back memory that the device has finished with.
    pub fn release(&mut self, Staged { memory, len }: Staged<A>) {
        self.used_bytes -= size(len);
        self.pool.put(memory, size(len) as u64);
        self.pool.trim(MAX_POOLED_BYTES);
    }
}

impl<A: Api> Staged<A> {
    /// # Safety
    ///
    /// No command that uses it may be waiting to run.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory has at least `len` bytes, and lives as long as `self`. `Staging` lends
        // it to one `Staged` at a time, and the caller keeps the device away.
        unsafe { std::slice::from_raw_parts_mut(A::address(&self.memory), self.len) }
    }
}

fn size(len: usize) -> usize {
    len.max(MIN_BYTES).next_power_of_two()
}
