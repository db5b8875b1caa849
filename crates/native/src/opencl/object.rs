//! Ownership of OpenCL's objects.

use std::sync::Arc;

use kernelyard_core::error::Result;

use super::loader::{Loader, SUCCESS, Status, check};
use crate::library::Handle;

type Release = unsafe fn(&Loader, Handle) -> Status;

/// A counted reference to one of OpenCL's objects. The driver keeps the object for as long as an
/// enqueued command or another object needs it.
pub(crate) struct Object {
    pub(super) handle: Handle,
    pub(super) release: Release,
    pub(super) loader: Arc<Loader>,
}

impl Object {
    /// `create` returns a handle that `release` applies to, and sets the status.
    pub(super) fn new(
        loader: &Arc<Loader>,
        action: &str,
        release: Release,
        create: impl FnOnce(&Loader, &mut Status) -> Handle,
    ) -> Result<Self> {
        let mut status = SUCCESS;
        let handle = create(loader, &mut status);
        check(action, status).map(|()| Self { handle, release, loader: loader.clone() })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: this holds one reference, and gives it up once.
        unsafe { (self.release)(&self.loader, self.handle) };
    }
}
