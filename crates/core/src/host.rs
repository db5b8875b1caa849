//! A tensor's bytes in the host's memory.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::packed::PackedCopies;
use crate::shared::{Home, Region, Shared, Window};

/// A cache line, so that no SIMD load straddles two.
pub const ALIGNMENT: usize = 64;

/// Aligned bytes, or the application's own.
pub struct Bytes {
    // Aligned by hand, since the system zeroes an allocation lazily only if it needs no special
    // alignment.
    padded: Vec<u8>,
    start: usize,
    /// If this is set, the bytes are these.
    window: Option<Window>,
    pub(crate) packed: PackedCopies,
}

impl Bytes {
    pub fn zeroed(len: usize) -> Result<Self> {
        let mut padded = bytemuck::try_zeroed_vec::<u8>(len + ALIGNMENT).map_err(|()| {
            Error::out_of_memory(format!("the host has no memory for {len} bytes"))
        })?;
        let start = padded.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        padded.truncate(start + len);
        Ok(Self { padded, start, window: None, packed: PackedCopies::allowed() })
    }

    pub fn copied(source: &[u8]) -> Result<Self> {
        let mut bytes = Self::zeroed(source.len())?;
        bytes.copy_from_slice(source);
        Ok(bytes)
    }

    /// The application writes these unseen, so they can have no packed copies.
    fn shared(window: Window) -> Self {
        Self { padded: Vec::new(), start: 0, window: Some(window), packed: PackedCopies::default() }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.window {
            Some(window) => window,
            None => &self.padded[self.start..],
        }
    }
}

impl DerefMut for Bytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.packed.clear();
        match &mut self.window {
            Some(window) => window,
            None => &mut self.padded[self.start..],
        }
    }
}

/// The host's copy of a tensor: zeros until it is written. Clones are the same buffer.
///
/// Contents are copied on write, so a slow reader never holds up the next writer. Only a shared tensor
/// whose home is the host is changed in place. If its home is a GPU, the host has no copy.
#[derive(Clone)]
pub struct HostBuffer {
    len: usize,
    contents: Arc<Mutex<Option<Arc<Bytes>>>>,
    shared: Option<Arc<Shared>>,
}

impl HostBuffer {
    pub fn zeros(len: usize) -> Self {
        Self { len, contents: Arc::default(), shared: None }
    }

    /// The buffer of a shared tensor, which must have its region.
    pub fn of_shared(shared: Arc<Shared>) -> Self {
        let len = shared.region.get().map_or(0, |region| region.len);
        Self { shared: Some(shared), ..Self::zeros(len) }
    }

    pub fn home(&self) -> Option<Home> {
        self.shared.as_ref().map(|shared| shared.home)
    }

    /// The tensor's memory, if it is shared on a GPU.
    pub fn gpu_region(&self) -> Option<&Region> {
        let shared = self.shared.as_ref()?;
        shared.home.gpu().and(shared.region.get())
    }

    /// Whether both are different tensors in one object of a GPU's API.
    pub fn shares_resource(&self, other: &Self) -> bool {
        let id = |it: &Self| it.gpu_region()?.resource_id();
        id(self).is_some() && id(self) == id(other) && !self.is(other)
    }

    /// The tensor's memory, if it is shared on the host.
    pub fn host_region(&self) -> Option<&Region> {
        let shared = self.shared.as_ref()?;
        if shared.home.gpu().is_none() { shared.region.get() } else { None }
    }

    /// Gives up its contents, for the application to share.
    pub fn lend(&self) -> Result<Region> {
        let mut contents = self.take()?;
        let bytes = Arc::get_mut(&mut contents).expect("`take` leaves no other reference");
        let address = bytes.as_mut_ptr().expose_provenance();
        Ok(Region { resource: None, address, len: self.len, owner: Box::new(contents) })
    }

    fn window(&self) -> Option<Window> {
        let shared = self.shared.as_ref()?;
        if let Home::Host(open) = shared.home { Some(open(shared)) } else { None }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether both are the very same buffer.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.contents, &other.contents)
    }

    /// A separate buffer with the current contents. Later writes to this one do not affect it.
    /// This one must not be shared.
    pub fn snapshot(&self) -> Self {
        let contents = Arc::new(Mutex::new(self.contents.lock().clone()));
        Self { len: self.len, contents, shared: None }
    }

    /// Takes another's contents, of the same length, with no copy. Neither may be shared.
    pub fn share(&self, other: &Self) {
        let contents = other.contents.lock().clone();
        let _replaced = std::mem::replace(&mut *self.contents.lock(), contents);
    }

    pub fn load(&self) -> Result<Arc<Bytes>> {
        if let Some(window) = self.window() {
            return Ok(Bytes::shared(window).into());
        }
        let contents = self.contents.lock().clone();
        contents.map_or_else(|| Bytes::zeroed(self.len).map(Arc::new), Ok)
    }

    /// Takes the contents out to change them, so that [`Arc::get_mut`] succeeds on them.
    /// [`Self::store`] puts them back.
    pub fn take(&self) -> Result<Arc<Bytes>> {
        let contents = self.contents.lock().take();
        let Some(contents) = contents else { return self.load() };
        // The contents are out of the buffer, so nobody can clone the `Arc` after this check.
        if Arc::strong_count(&contents) == 1 {
            return Ok(contents);
        }
        Bytes::copied(&contents).map(Arc::new).inspect_err(|_| self.store(contents))
    }

    pub fn store(&self, bytes: impl Into<Arc<Bytes>>) {
        let bytes: Arc<Bytes> = bytes.into();
        if bytes.window.is_some() {
            return;
        }
        if let Some(mut window) = self.window() {
            return window.copy_from_slice(&bytes);
        }
        // Freed after the lock is released.
        let _replaced = self.contents.lock().replace(bytes);
    }

    pub fn change(&self, change: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut contents = self.take()?;
        if let Some(bytes) = Arc::get_mut(&mut contents) {
            change(bytes);
        }
        self.store(contents);
        Ok(())
    }
}

impl From<Bytes> for HostBuffer {
    fn from(bytes: Bytes) -> Self {
        let buffer = Self::zeros(bytes.len());
        buffer.store(bytes);
        buffer
    }
}
