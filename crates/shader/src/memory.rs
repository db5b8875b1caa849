//! The memory that a shader needs besides its buffers.

/// The sizes of a shader's own variables.
#[derive(Default)]
pub struct Memory {
    pub workgroup_bytes: u32,
    /// All the variables that are private to a thread.
    pub private_bytes: u32,
    /// All the large arrays and structs that a thread holds as values, as after `let copy = table`.
    pub value_bytes: u32,
    /// The largest variable that is private to a thread.
    pub(super) largest_private_bytes: u32,
}

impl Memory {
    /// NVIDIA's limit for a whole thread. A far larger variable can make a driver use up all of the
    /// host's memory.
    pub(super) const MAX_PRIVATE_BYTES: u32 = 512 << 10;

    pub(super) fn add_shared(&mut self, bytes: u32) {
        self.workgroup_bytes = self.workgroup_bytes.saturating_add(bytes);
    }

    pub(super) fn add_value(&mut self, bytes: u32) {
        /// A compiler breaks smaller ones up, and keeps only the parts that are used.
        const MIN_BYTES: u32 = 512;

        if bytes >= MIN_BYTES {
            self.value_bytes = self.value_bytes.saturating_add(bytes);
        }
    }

    pub(super) fn add_private(&mut self, bytes: u32) {
        self.private_bytes = self.private_bytes.saturating_add(bytes);
        self.largest_private_bytes = self.largest_private_bytes.max(bytes);
    }
}
