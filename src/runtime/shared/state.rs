//! What a tensor knows of being shared.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::guard::Guard;
use crate::error::{Error, Result};
use crate::kernel::DeviceKind;
use crate::message::DeviceId;
use crate::runtime::Tensor;
use crate::shared::{Home, Shared};

/// A tensor's views all have the same.
#[derive(Default)]
pub(in crate::runtime) struct SharingState {
    pub(super) sharing: OnceLock<Sharing>,
    /// Where it would best be shared, while it is not.
    origin: Mutex<Option<Home>>,
    pub(super) guards: OnceLock<Vec<Guard>>,
}

/// What marks a tensor as shared.
pub(super) struct Sharing {
    pub shared: Arc<Shared>,
    /// That of its latest import or export.
    pub stream: AtomicUsize,
}

impl From<Sharing> for SharingState {
    fn from(sharing: Sharing) -> Self {
        Self { sharing: sharing.into(), ..Self::default() }
    }
}

/// What keeps an imported tensor and its views from being written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::runtime) enum Protection {
    None,
    ReadOnly,
    /// Its strides show some element more than once.
    Overlapping,
}

impl Tensor {
    pub(super) fn sharing(&self) -> Option<&Sharing> {
        self.sharing_state().sharing.get()
    }

    /// Where it is shared, or else would best be.
    pub(super) fn origin(&self) -> Option<Home> {
        self.sharing().map(|it| it.shared.home).or_else(|| *self.sharing_state().origin.lock())
    }

    pub(in crate::runtime) fn set_origin(&self, home: Home) {
        *self.sharing_state().origin.lock() = Some(home);
    }

    /// Whether its whole tensor starts on a multiple of this. An import may start on any element.
    pub(in crate::runtime) fn is_aligned_to(&self, bytes: usize) -> bool {
        let region = self.sharing().and_then(|it| it.shared.region.get());
        region.is_none_or(|region| region.address.is_multiple_of(bytes))
    }

    /// Fails if it was imported, and cannot be written. The error calls it `name`.
    pub(in crate::runtime) fn check_writable(&self, name: impl fmt::Display) -> Result<()> {
        let why = match self.protection() {
            Protection::None => return Ok(()),
            Protection::ReadOnly => "is read-only",
            Protection::Overlapping => "has strides by which its elements overlap",
        };
        Err(Error::call(format!("{name} {why}, so it cannot be written")))
    }

    /// Fails if it is shared anywhere but in this device's memory.
    pub(in crate::runtime) fn check_home(&self, device: DeviceId) -> Result<()> {
        let info = &self.runtime().all_devices()[device.0];
        match self.sharing().map(|it| it.shared.home.gpu()) {
            None => Ok(()),
            Some(None) if info.kind == DeviceKind::Cpu => Ok(()),
            Some(Some(home)) if home == device => Ok(()),
            _ => {
                Err(Error::call(format!("the tensor is shared, and cannot move to {}", info.name)))
            }
        }
    }
}
