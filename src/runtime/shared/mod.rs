//! Tensors in memory that the application uses too.
//!
//! [`import`] and [`export`] make them, and [`state`] marks them. Before a call is submitted, [`aliases`]
//! joins those of its imports that overlap, [`guard`] asks their owners, and [`usage`] finds the stream that it
//! goes on. On the application's wgpu device, [`adopted`] imports and exports.

mod adopted;
mod aliases;
mod export;
mod guard;
mod import;
mod state;
mod usage;
mod window;

use std::any::Any;
use std::fmt;

use super::Runtime;
use crate::error::{Error, Result};
use crate::kernel::{DType, DeviceInfo};
use crate::message::DeviceId;
use crate::shared::Home;
use state::Sharing;

pub use adopted::SharedBuffer;
pub(super) use aliases::{Alias, merge};
pub(super) use state::{Protection, SharingState};
pub(super) use usage::{CurrentStream, LateFailures, Usage};

/// Where shared memory is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryLocation {
    /// This process's ordinary memory.
    Host,
    /// A card's memory, in its primary context.
    Cuda {
        /// As in the name `cuda0`.
        card: usize,
        /// The `CUstream` or `cudaStream_t` that the memory's jobs go on. 0 is the default stream.
        stream: usize,
    },
    /// The [wgpu device](crate::RuntimeBuilder::wgpu_device) that the runtime has adopted. Its memory has
    /// no addresses, so use [`Runtime::import_buffer`] and
    /// [`Tensor::export_buffer`](crate::Tensor::export_buffer).
    Wgpu,
}

/// An array in memory that the application and a runtime both use. [`Runtime::import`] takes one, and
/// [`Tensor::export`](crate::Tensor::export) gives one.
#[non_exhaustive]
pub struct SharedMemory {
    /// Where it is.
    pub location: MemoryLocation,
    /// That of the element whose indices are all 0.
    pub address: usize,
    /// The type of its elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// For each axis, the distance from one element to the next, in elements. `None` is row-major
    /// order with no gaps.
    pub strides: Option<Vec<isize>>,
    /// Whether jobs may only read it.
    pub is_read_only: bool,
    /// Keeps the memory alive. A runtime drops it, on any thread, once the tensor and its views have
    /// been dropped and their last job has ended.
    pub owner: Box<dyn Any + Send + Sync>,
}

impl SharedMemory {
    /// A writable array in row-major order, with no owner.
    pub fn new(
        location: MemoryLocation,
        address: usize,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
    ) -> Self {
        let (shape, owner) = (shape.into(), Box::new(()));
        Self { location, address, dtype, shape, strides: None, is_read_only: false, owner }
    }
}

impl fmt::Debug for SharedMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { location, address, dtype, shape, .. } = self;
        write!(f, "SharedMemory({dtype}, {shape:?}, at {address:#x} in {location:?})")
    }
}

/// The card that a device is, if it is CUDA's.
fn card(device: &DeviceInfo) -> Option<usize> {
    device.name.strip_prefix("cuda")?.parse().ok()
}

impl Runtime {
    /// The home and the stream of memory that is in this location.
    fn home_at(&self, location: MemoryLocation) -> Result<(Home, usize)> {
        let (wanted, stream) = match location {
            MemoryLocation::Host => return Ok((window::HOST, 0)),
            MemoryLocation::Cuda { card, stream } => (card, stream),
            MemoryLocation::Wgpu => {
                return Err(Error::call(
                    "wgpu's memory has no addresses; use `import_buffer` or `export_buffer`",
                ));
            }
        };
        let Some(index) = self.all_devices().iter().position(|it| card(it) == Some(wanted)) else {
            let names = Vec::from_iter(self.devices().iter().map(|it| it.name.as_str()));
            return Err(Error::call(format!(
                "cuda{wanted} is not among this runtime's devices, which are `{}`",
                names.join("`, `")
            )));
        };
        self.activate(DeviceId(index))?;
        Ok((Home::Gpu(DeviceId(index)), stream))
    }

    /// The home that a tensor would have if it were shared on this device.
    pub(super) fn home_on(&self, device: DeviceId) -> Home {
        card(&self.all_devices()[device.0]).map_or(window::HOST, |_| Home::Gpu(device))
    }

    fn card_of(&self, home: Home) -> Option<usize> {
        card(&self.all_devices()[home.gpu()?.0])
    }
}
