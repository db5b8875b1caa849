//! A tensor becomes a capsule, which another library takes.

use std::ptr::with_exposed_provenance_mut;

use kernelyard::{MemoryLocation, SharedMemory, Tensor};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::abi::{self, Array, Legacy, Managed, Versioned};
use crate::process::ProcessLocal;
use crate::wait::wait_if_needed;

/// A managed array, and all that it points to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _numbers: [Vec<i64>; 2],
    _memory: ProcessLocal<SharedMemory>,
}

/// A location's device type and number.
pub fn device(location: MemoryLocation) -> (i32, i32) {
    if let MemoryLocation::Cuda { card, .. } = location {
        (abi::CUDA, card as i32)
    } else {
        (abi::CPU, 0)
    }
}

/// Shares a tensor on a card and one of its streams, or else on the host.
pub fn to_capsule<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    cuda: Option<(usize, usize)>,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let Some(&(_, code)) = abi::TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()) else {
        return Err(PyBufferError::new_err(format!("DLPack cannot hold {}", tensor.dtype())));
    };
    let location =
        cuda.map_or(MemoryLocation::Host, |(card, stream)| MemoryLocation::Cuda { card, stream });
    // SAFETY: the consumer vouches for its stream during this call. Later jobs go on the current stream,
    // and their calls wait for the handover.
    let memory = wait_if_needed(py, unsafe { tensor.export_async(location) })?;
    if is_versioned {
        wrap::<Versioned>(py, memory, code)
    } else if memory.is_read_only {
        Err(PyBufferError::new_err("it is read-only, which only DLPack 1.0 and later can say"))
    } else {
        wrap::<Legacy>(py, memory, code)
    }
}

fn wrap<M: Managed>(py: Python, memory: SharedMemory, code: u8) -> PyResult<Bound<PyAny>> {
    let shape = Vec::from_iter(memory.shape.iter().map(|&len| len as i64));
    let strides = Vec::from_iter(memory.strides.iter().flatten().map(|&stride| stride as i64));
    let (device_type, device_id) = device(memory.location);
    let array = Array {
        data: with_exposed_provenance_mut(memory.address),
        device_type,
        device_id,
        rank: shape.len() as i32,
        code,
        bits: memory.dtype.size() as u8 * 8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let exported = Box::into_raw(Box::new(Exported {
        managed: M::new(array, memory.is_read_only, Some(delete::<M>)),
        _numbers: [shape, strides],
        _memory: ProcessLocal::new(memory),
    }));
    // SAFETY: the name is static. Either the capsule deletes the array, or its consumer does.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(exported.cast(), M::NAMES[0].as_ptr(), Some(drop_unused::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete::<M>(exported.cast()))
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first member of a box from `wrap`, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

unsafe extern "C" fn drop_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    let name = M::NAMES[0].as_ptr();
    // SAFETY: while the capsule has its first name, no consumer has taken the array.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, name) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, name).cast());
        }
    }
}
