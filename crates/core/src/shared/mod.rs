//! Memory that the application uses too, such as a tensor of PyTorch's.
//!
//! A shared tensor has one *home*, and is never evicted from it, moved or padded. The application may
//! change it between any two calls, so no other copy outlives the task that it was made for. Each call
//! that uses it has a [`Handover`], which says when the application may go on.

mod handover;
mod launcher;

use std::any::Any;
use std::ops::DerefMut;
use std::sync::{Arc, OnceLock};

use crate::kernel::texture::Format;
use crate::message::DeviceId;

pub use handover::{Handover, Stream};
pub use launcher::{Launcher, LauncherSlot};

/// The bytes of a region in the host's memory.
pub type Window = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Home {
    /// With the function that reaches its bytes, which takes unsafe code.
    Host(fn(&Arc<Shared>) -> Window),
    Gpu(DeviceId),
}

impl Home {
    pub fn gpu(self) -> Option<DeviceId> {
        if let Self::Gpu(device) = self { Some(device) } else { None }
    }
}

pub struct Shared {
    pub home: Home,
    /// An imported tensor has one from the start. One of the runtime's own gets it when it is lent.
    pub region: OnceLock<Region>,
}

/// A tensor's bytes, from its first element to its last.
pub struct Region {
    /// Set for an API that has no addresses. `address` is then an offset in this.
    pub resource: Option<Resource>,
    pub address: usize,
    pub len: usize,
    /// Keeps the memory alive.
    pub owner: Box<dyn Any + Send + Sync>,
}

impl Region {
    /// Two regions can overlap only if this is the same for both.
    pub fn resource_id(&self) -> Option<u64> {
        self.resource.as_ref().map(|resource| resource.id)
    }
}

/// An object of a GPU's API that holds memory, such as a buffer of wgpu's.
#[derive(Clone)]
pub struct Resource {
    /// The same for each import of one object.
    pub id: u64,
    /// Set if it is a texture.
    pub format: Option<Format>,
    /// Only its back end knows the type.
    pub handle: Arc<dyn Any + Send + Sync>,
}
