//! Giving imported arrays back.
//!
//! An array's deleter takes the GIL, and the runtime's threads never wait for that. So they only list
//! the array, and a Python thread deletes it: the next one that makes a call, or else the main thread.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use smallvec::SmallVec;

use super::abi::Managed;

/// The address of a managed array or of a Python object, and what deletes it.
type Entry = (usize, unsafe fn(usize));

struct Returned {
    entries: Vec<Entry>,
    /// Whether the main thread has been asked to delete them, or can no longer be.
    is_requested: bool,
    is_stopped: bool,
}

static RETURNED: Mutex<Returned> =
    Mutex::new(Returned { entries: Vec::new(), is_requested: false, is_stopped: false });
static HAS_ENTRIES: AtomicBool = AtomicBool::new(false);

fn returned() -> MutexGuard<'static, Returned> {
    RETURNED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Owner(Entry);

impl Owner {
    /// # Safety
    ///
    /// `managed` must be valid, and nothing else may delete it.
    pub unsafe fn new<M: Managed>(managed: *mut M) -> Self {
        unsafe fn delete<M: Managed>(address: usize) {
            let managed = with_exposed_provenance_mut::<M>(address);
            // SAFETY: an entry is deleted once, and its array is valid until then.
            unsafe { (*managed).deleter().map_or((), |deleter| deleter(managed)) }
        }
        Self((managed.expose_provenance(), delete::<M>))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        give_back(&[self.0]);
    }
}

/// References to the tensors of one call.
#[derive(Default)]
pub struct Borrowed(SmallVec<[Entry; 4]>);

impl Borrowed {
    pub fn add(&mut self, tensor: &Bound<PyAny>) {
        unsafe fn release(address: usize) {
            // SAFETY: the entry owns a reference, and is deleted with the GIL held.
            unsafe { pyo3::ffi::Py_DecRef(with_exposed_provenance_mut(address)) }
        }
        self.0.push((tensor.clone().into_ptr().expose_provenance(), release));
    }

    pub fn hold_for(self, job: &kernelyard::Job) {
        if !self.0.is_empty() {
            job.keep_alive(Box::new(self));
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            give_back(&self.0);
        }
    }
}

fn give_back(entries: &[Entry]) {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        if !crate::process::is_forked() {
            returned().is_requested = false;
            Python::try_attach(release_returned);
        }
        0
    }
    let mut returned = returned();
    returned.entries.extend_from_slice(entries);
    HAS_ENTRIES.store(true, Ordering::Release);
    if !returned.is_requested && !returned.is_stopped {
        // SAFETY: it needs no GIL, and the interpreter runs until `stop_releasing`.
        let status = unsafe { pyo3::ffi::Py_AddPendingCall(Some(on_main_thread), null_mut()) };
        returned.is_requested = status == 0;
    }
}

/// Deletes the arrays that no tensor or job uses any more.
pub fn release_returned(_: Python) {
    if HAS_ENTRIES.load(Ordering::Acquire) {
        HAS_ENTRIES.store(false, Ordering::Release);
        let entries = std::mem::take(&mut returned().entries);
        // SAFETY: each has just left the list, which it joined once.
        entries.into_iter().for_each(|(address, delete)| unsafe { delete(address) });
    }
}

/// Called at the interpreter's exit.
pub fn stop_releasing(py: Python) {
    returned().is_stopped = true;
    release_returned(py);
}
