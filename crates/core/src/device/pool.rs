//! Whole buffers that are not in use, kept by their size.

use std::collections::{BTreeMap, BTreeSet};

pub struct Pool<B> {
    /// Each with its size. Keyed by a counter, so the oldest comes first.
    buffers: BTreeMap<u64, (B, u64)>,
    /// Each buffer's size, and its key in `buffers`.
    sizes: BTreeSet<(u64, u64)>,
    last_key: u64,
    pub bytes: u64,
}

impl<B> Default for Pool<B> {
    fn default() -> Self {
        Self { buffers: BTreeMap::new(), sizes: BTreeSet::new(), last_key: 0, bytes: 0 }
    }
}

impl<B> Pool<B> {
    pub fn put(&mut self, buffer: B, size: u64) {
        self.last_key += 1;
        self.bytes += size;
        self.sizes.insert((size, self.last_key));
        self.buffers.insert(self.last_key, (buffer, size));
    }

    /// Takes the newest buffer of this size, which is the likeliest to be in any cache.
    pub fn take(&mut self, size: u64) -> Option<B> {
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

    fn remove(&mut self, key: u64) -> Option<B> {
        let (buffer, size) = self.buffers.remove(&key)?;
        self.sizes.remove(&(size, key));
        self.bytes -= size;
        Some(buffer)
    }
}
