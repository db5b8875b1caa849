//! Whole buffers that are not in use, kept by their size.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Pool {
    /// Keyed by a counter, so the oldest comes first.
    buffers: BTreeMap<u64, wgpu::Buffer>,
    /// Each buffer's size, and its key in `buffers`.
    sizes: BTreeSet<(u64, u64)>,
    last_key: u64,
    pub bytes: u64,
}

impl Pool {
    pub fn put(&mut self, buffer: wgpu::Buffer) {
        self.last_key += 1;
        self.bytes += buffer.size();
        self.sizes.insert((buffer.size(), self.last_key));
        self.buffers.insert(self.last_key, buffer);
    }

    /// Takes the newest buffer of this size, since its bind groups are the likeliest to be cached.
    pub fn take(&mut self, size: u64) -> Option<wgpu::Buffer> {
        let &(_, key) = self.sizes.range((size, 0)..=(size, u64::MAX)).next_back()?;
        self.remove(key)
    }

    /// Drops the oldest until at most this many bytes are left. Returns whether it dropped any.
    pub fn trim(&mut self, bytes: u64) -> bool {
        let is_over = self.bytes > bytes;
        while self.bytes > bytes
            && let Some(&key) = self.buffers.keys().next()
        {
            self.remove(key);
        }
        is_over
    }

    fn remove(&mut self, key: u64) -> Option<wgpu::Buffer> {
        let buffer = self.buffers.remove(&key)?;
        self.sizes.remove(&(buffer.size(), key));
        self.bytes -= buffer.size();
        Some(buffer)
    }
}
