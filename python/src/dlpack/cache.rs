//! The imports of torch's tensors that calls have used lately.
//!
//! An import costs a third of a call on a card, and torch's allocator gives out the same addresses again
//! and again. So there an import is only a description that owns no memory, and serves any later tensor
//! that fits it. Each job keeps its own tensors alive.

use std::hash::BuildHasher;
use std::sync::{Mutex, PoisonError};

use foldhash::fast::FixedState;
use kernelyard::{Runtime, Tensor};
use pyo3::intern;
use pyo3::prelude::*;

use super::abi;
use super::import::{from_layout, from_torch};
use super::owner::Borrowed;
use super::torch::{Layout, Torch};

/// Enough for a large model's weights and activations. A layout has one slot, by its hash.
const SLOTS: usize = 4096;

#[derive(Default)]
pub struct ImportCache(Mutex<Vec<Option<(Layout, Tensor)>>>);

impl ImportCache {
    /// `None` unless this is a plain tensor of torch's that a job can take. The package then converts
    /// it, or says what is wrong. The result's memory may live only as long as `borrowed`.
    pub fn import(
        &self,
        runtime: &Runtime,
        given: &Bound<PyAny>,
        borrowed: &mut Borrowed,
    ) -> Option<Tensor> {
        let torch = Torch::get()?;
        let layout = torch.layout(given)?;
        if torch.requires_grad(given)? && torch.is_grad_enabled(given.py())? {
            return None;
        }
        // An import of the host's memory owns it, since a CPU kernel that hangs outlives its job.
        if layout.device.0 != abi::CUDA {
            check_storage(given, &layout)?;
            return from_torch(runtime, torch, given).ok();
        }
        borrowed.add(given);
        let slots = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = FixedState::default().hash_one(&layout) as usize % SLOTS;
        if let Some(Some((known, tensor))) = slots().get(slot)
            && *known == layout
        {
            return Some(tensor.clone());
        }
        check_storage(given, &layout)?;
        // SAFETY: a job gets it only through this function, which borrows a tensor in that memory.
        let tensor = unsafe { from_layout(runtime, &layout) }.ok()?;
        let mut slots = slots();
        slots.resize(SLOTS, None);
        slots[slot] = Some((layout, tensor.clone()));
        Some(tensor)
    }
}

/// `None` for a view of a tensor that has no memory. Its address is only its offset.
fn check_storage(tensor: &Bound<PyAny>, layout: &Layout) -> Option<()> {
    let offset = tensor.call_method0(intern!(tensor.py(), "storage_offset")).ok()?;
    let bytes = offset.extract::<usize>().ok()?.checked_mul(usize::from(layout.dtype.1) / 8)?;
    if layout.address > bytes { Some(()) } else { None }
}
