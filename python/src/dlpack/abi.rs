//! The structs and numbers of dlpack.h, version 1.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use kernelyard::DType;
use pyo3::ffi::{PyCapsule_GetPointer, PyObject};
use pyo3::prelude::*;

pub const MAJOR_VERSION: u32 = 1;

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const CUDA_MANAGED: i32 = 13;

const READ_ONLY: u64 = 1;

/// Each type with its code. Its bits follow from its size.
pub const TYPES: [(DType, u8); 10] = [
    (DType::F32, 2),
    (DType::BF16, 4),
    (DType::F16, 2),
    (DType::F64, 2),
    (DType::I64, 0),
    (DType::I32, 0),
    (DType::I8, 0),
    (DType::U32, 1),
    (DType::U8, 1),
    (DType::Bool, 6),
];

/// `DLTensor`.
#[repr(C)]
pub struct Array {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub rank: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    /// Null for row-major order.
    pub strides: *const i64,
    pub byte_offset: u64,
}

impl Array {
    /// That of the element whose indices are all 0.
    pub fn address(&self) -> usize {
        self.data.expose_provenance().wrapping_add(self.byte_offset as usize)
    }
}

pub type Deleter<M> = Option<unsafe extern "C" fn(*mut M)>;

/// `DLManagedTensor`, from before version 1.
#[repr(C)]
pub struct Legacy {
    array: Array,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    array: Array,
}

/// An array with the function that gives it back, in either form.
pub trait Managed: Sized + 'static {
    /// The name of its capsule, and the name once a consumer has taken it out.
    const NAMES: [&'static CStr; 2];

    fn new(array: Array, is_read_only: bool, deleter: Deleter<Self>) -> Self;

    /// The array, and whether it is read-only. `None` if it is of an unknown version.
    fn contents(&self) -> Option<(&Array, bool)>;

    fn deleter(&self) -> Deleter<Self>;
}

impl Managed for Legacy {
    const NAMES: [&'static CStr; 2] = [c"dltensor", c"used_dltensor"];

    fn new(array: Array, _: bool, deleter: Deleter<Self>) -> Self {
        Self { array, context: null_mut(), deleter }
    }

    fn contents(&self) -> Option<(&Array, bool)> {
        Some((&self.array, false))
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAMES: [&'static CStr; 2] = [c"dltensor_versioned", c"used_dltensor_versioned"];

    fn new(array: Array, is_read_only: bool, deleter: Deleter<Self>) -> Self {
        let flags = if is_read_only { READ_ONLY } else { 0 };
        Self { version: [MAJOR_VERSION, 0], context: null_mut(), deleter, flags, array }
    }

    fn contents(&self) -> Option<(&Array, bool)> {
        if self.version[0] == MAJOR_VERSION {
            Some((&self.array, self.flags & READ_ONLY != 0))
        } else {
            None
        }
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

/// `dltensor_from_py_object_no_sync`.
pub type Describe = unsafe extern "C" fn(*mut PyObject, *mut Array) -> c_int;

/// `DLPackExchangeAPI`. Its functions return 0, or else set a Python exception.
#[repr(C)]
pub struct Exchange {
    pub version: [u32; 2],
    /// `prev_api` and `managed_tensor_allocator`.
    _before: [usize; 2],
    pub managed_from_object: unsafe extern "C" fn(*mut PyObject, &mut *mut Versioned) -> c_int,
    /// `managed_tensor_to_py_object_no_sync`.
    _between: usize,
    pub describe: Option<Describe>,
    pub current_stream: unsafe extern "C" fn(i32, i32, &mut usize) -> c_int,
}

impl Exchange {
    /// The table in a library's capsule. `None` if it is of an unknown version.
    pub fn of(capsule: &Bound<PyAny>) -> PyResult<Option<&'static Self>> {
        // SAFETY: this checks that it is a capsule of that name. Such a table lives as long as the
        // process, and begins with its version.
        unsafe {
            let table = PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            if table.is_null() {
                return Err(PyErr::fetch(capsule.py()));
            }
            Ok(if *table.cast::<u32>() == MAJOR_VERSION { Some(&*table.cast()) } else { None })
        }
    }
}
