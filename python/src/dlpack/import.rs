//! Another library's array becomes a tensor.

use std::ptr::null_mut;
use std::slice;

use kernelyard::{DType, MemoryLocation, Runtime, SharedMemory, Tensor};
use pyo3::ffi;
use pyo3::prelude::*;

use super::abi::{self, Legacy, Managed, Versioned};
use super::owner::Owner;
use super::torch::{Layout, Torch};
use crate::error::{CallError, raise};

/// The two flags say what a capsule cannot, if it is of the old form or comes from NumPy.
pub fn from_capsule(
    runtime: &Runtime,
    capsule: &Bound<PyAny>,
    is_read_only: bool,
    is_bf16: bool,
) -> PyResult<Tensor> {
    let memory = take::<Versioned>(capsule, is_bf16).or_else(|| take::<Legacy>(capsule, is_bf16));
    let mut memory = memory
        .unwrap_or_else(|| Err(CallError::new_err("its `__dlpack__` gave no unused capsule")))?;
    memory.is_read_only |= is_read_only;
    import(runtime, memory)
}

/// Imports a tensor that has a [`Layout`], without a call of Python code.
pub fn from_torch(runtime: &Runtime, torch: &Torch, tensor: &Bound<PyAny>) -> PyResult<Tensor> {
    let (exchange, mut managed) = (torch.exchange, null_mut());
    // SAFETY: the table is that of the tensor's type. The array that it gives is for us to delete.
    let memory = unsafe {
        if (exchange.managed_from_object)(tensor.as_ptr(), &mut managed) != 0 {
            return Err(PyErr::fetch(tensor.py()));
        }
        describe(managed, false)?
    };
    import(runtime, memory)
}

/// An import that has no owner.
///
/// # Safety
///
/// A tensor of that layout must live until each job that uses the import has ended.
pub unsafe fn from_layout(runtime: &Runtime, layout: &Layout) -> PyResult<Tensor> {
    let (shape, strides): (Vec<_>, _) =
        layout.axes.iter().map(|&(length, stride)| (length as usize, stride as isize)).unzip();
    let (location, dtype) = (location(layout.device)?, dtype(layout.dtype)?);
    let mut memory = SharedMemory::new(location, layout.address, dtype, shape);
    memory.strides = Some(strides);
    import(runtime, memory)
}

fn import(runtime: &Runtime, memory: SharedMemory) -> PyResult<Tensor> {
    // SAFETY: the array's library vouches for the memory until its deleter is called. Every call from
    // Python waits for its handover. Another thread that writes the array meanwhile breaks that library's
    // own rule.
    unsafe { runtime.import(memory) }.map_err(raise)
}

/// Takes the array out of a capsule, if that has one of this form.
fn take<M: Managed>(capsule: &Bound<PyAny>, is_bf16: bool) -> Option<PyResult<SharedMemory>> {
    let (capsule, [name, used]) = (capsule.as_ptr(), M::NAMES.map(|name| name.as_ptr()));
    // SAFETY: a capsule of that name holds an `M`. With the other name, it no longer deletes that.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, name) == 0 {
            return None;
        }
        let managed = ffi::PyCapsule_GetPointer(capsule, name).cast::<M>();
        ffi::PyCapsule_SetName(capsule, used);
        Some(describe(managed, is_bf16))
    }
}

/// # Safety
///
/// As for [`Owner::new`].
unsafe fn describe<M: Managed>(managed: *mut M, is_bf16: bool) -> PyResult<SharedMemory> {
    // SAFETY: the caller vouches for it, and the owner keeps it alive.
    let (owner, contents) = unsafe { (Owner::new(managed), (*managed).contents()) };
    let (array, is_read_only) =
        contents.ok_or_else(|| CallError::new_err("it is of a newer version of DLPack"))?;
    let numbers = |first: *const i64| match usize::try_from(array.rank) {
        // SAFETY: an array has a length for each axis, and a stride unless it has no strides.
        Ok(rank @ 1..) if !first.is_null() => unsafe { slice::from_raw_parts(first, rank) },
        _ => &[],
    };
    let dtype = if is_bf16 { DType::BF16 } else { dtype((array.code, array.bits, array.lanes))? };
    let (address, device) = (array.address(), (array.device_type, array.device_id));
    let shape = Vec::from_iter(numbers(array.shape).iter().map(|&len| len as usize));
    let mut memory = SharedMemory::new(location(device)?, address, dtype, shape);
    if !array.strides.is_null() {
        // CuPy divides a negative stride in bytes as if it were unsigned. Wrapping back to bytes undoes that.
        let size = dtype.size() as isize;
        let stride = |&given: &i64| (given as isize).wrapping_mul(size) / size;
        memory.strides = Some(numbers(array.strides).iter().map(stride).collect());
    }
    (memory.is_read_only, memory.owner) = (is_read_only, Box::new(owner));
    Ok(memory)
}

fn location((kind, card): (i32, i32)) -> PyResult<MemoryLocation> {
    match kind {
        abi::CPU | abi::CUDA_HOST => Ok(MemoryLocation::Host),
        // The runtime follows the current stream.
        abi::CUDA | abi::CUDA_MANAGED => {
            Ok(MemoryLocation::Cuda { card: card as usize, stream: 0 })
        }
        other => Err(CallError::new_err(format!(
            "it is on a device of DLPack's type {other}, and only the CPU's and CUDA's memory is shared"
        ))),
    }
}

fn dtype((code, bits, lanes): (u8, u8, u16)) -> PyResult<DType> {
    let is_it = |(dtype, own): &&(DType, u8)| (*own, dtype.size() * 8) == (code, bits.into());
    if let (Some(&(dtype, _)), 1) = (abi::TYPES.iter().find(is_it), lanes) {
        return Ok(dtype);
    }
    let name = match code {
        0 => format!("int{bits}"),
        1 => format!("uint{bits}"),
        5 => format!("complex{bits}"),
        _ => format!("these floats of {bits} bits"),
    };
    let choices = abi::TYPES.map(|(dtype, _)| dtype.to_string()).join(", ");
    Err(CallError::new_err(format!("a tensor cannot hold {name}; convert it to one of {choices}")))
}
