//! The functions, numbers and errors of cuda.h. Every driver for CUDA 12 or 13 has them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use kernelyard_core::error::{Error, Result};

use crate::library::{Handle, functions};

pub(crate) type Status = c_int;
pub(crate) type Address = u64;

pub(crate) const SUCCESS: Status = 0;
pub(crate) const NOT_READY: Status = 600;
const OUT_OF_MEMORY: Status = 2;
const LAUNCH_OUT_OF_RESOURCES: Status = 701;
pub(crate) const INVALID_VALUE: Status = 1;

/// The errors after which every call in the process fails.
const FATAL: [Status; 14] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

pub(crate) const STREAM_NON_BLOCKING: c_uint = 1;
pub(crate) const EVENT_DEFAULT: c_uint = 0;
pub(crate) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(crate) const FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub(crate) const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub(crate) const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;

/// How the message of a fatal error ends.
pub(crate) const RESTART_ADVICE: &str = ", which it cannot recover from; restart the process";

#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Attribute {
    MaxThreadsPerBlock = 1,
    MaxSharedMemoryPerBlock = 8,
    KernelExecTimeout = 17,
    Integrated = 18,
    ComputeCapabilityMajor = 75,
    ComputeCapabilityMinor = 76,
}

/// The first members of both structs below.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig<'a> {
    pub geometry: Geometry,
    pub stream: Handle,
    pub attributes: &'a LaunchAttribute,
    pub count: c_uint,
}

/// `CUlaunchAttribute`, whose value is a union of 64 bytes.
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute {
    pub id: c_int,
    pub padding: c_int,
    pub value: [c_int; 16],
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNode {
    pub function: Handle,
    pub geometry: Geometry,
    pub parameters: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`.
    pub unused: [Handle; 3],
}

// The header's `cuEventElapsedTime` is `_v2` from 12.8 on, but earlier drivers have only the first.
functions!(Driver {
    fn cuInit(flags: c_uint) -> Status;
    fn cuDriverGetVersion(version: &mut c_int) -> Status;
    fn cuGetErrorName(status: Status, name: &mut *const c_char) -> Status;
    fn cuDeviceGetCount(count: &mut c_int) -> Status;
    fn cuDeviceGet(device: &mut c_int, ordinal: c_int) -> Status;
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> Status;
    fn cuDeviceGetPCIBusId(address: *mut c_char, len: c_int, device: c_int) -> Status;
    fn cuDeviceGetAttribute(value: &mut c_int, attribute: Attribute, device: c_int) -> Status;
    fn cuDeviceTotalMem_v2(bytes: &mut usize, device: c_int) -> Status;
    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int) -> Status;
    fn cuCtxGetCurrent(context: &mut Handle) -> Status;
    fn cuCtxPushCurrent_v2(context: Handle) -> Status;
    fn cuCtxPopCurrent_v2(context: &mut Handle) -> Status;
    fn cuStreamCreate(stream: &mut Handle, flags: c_uint) -> Status;
    fn cuStreamSynchronize(stream: Handle) -> Status;
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint) -> Status;
    fn cuStreamIsCapturing(stream: Handle, status: &mut c_int) -> Status;
    fn cuStreamGetId(stream: Handle, id: &mut u64) -> Status;
    fn cuThreadExchangeStreamCaptureMode(mode: &mut c_int) -> Status;
    fn cuStreamDestroy_v2(stream: Handle) -> Status;
    fn cuMemAlloc_v2(address: &mut Address, bytes: usize) -> Status;
    fn cuMemFree_v2(address: Address) -> Status;
    fn cuMemHostAlloc(host: &mut *mut c_void, bytes: usize, flags: c_uint) -> Status;
    fn cuMemFreeHost(host: *mut c_void) -> Status;
    fn cuMemcpyHtoDAsync_v2(to: Address, from: *const c_void, bytes: usize, stream: Handle) -> Status;
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: Address, bytes: usize, stream: Handle) -> Status;
    fn cuMemcpyDtoDAsync_v2(to: Address, from: Address, bytes: usize, stream: Handle) -> Status;
    fn cuMemsetD8Async(to: Address, byte: u8, count: usize, stream: Handle) -> Status;
    fn cuMemsetD32Async(to: Address, word: c_uint, count: usize, stream: Handle) -> Status;
    fn cuModuleLoadData(module: &mut Handle, image: *const c_void) -> Status;
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) -> Status;
    fn cuModuleGetGlobal_v2(
        address: &mut Address, bytes: &mut usize, module: Handle, name: *const c_char,
    ) -> Status;
    fn cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int) -> Status;
    fn cuModuleUnload(module: Handle) -> Status;
    fn cuLaunchKernelEx(
        config: &LaunchConfig, function: Handle, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    ) -> Status;
    fn cuStreamBeginCapture_v2(stream: Handle, mode: c_int) -> Status;
    fn cuStreamGetCaptureInfo_v2(
        stream: Handle,
        status: &mut c_int,
        id: *mut u64,
        graph: *mut Handle,
        last_nodes: &mut *const Handle,
        count: &mut usize,
    ) -> Status;
    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> Status;
    fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64) -> Status;
    fn cuGraphExecKernelNodeSetParams_v2(executable: Handle, node: Handle, to: &KernelNode) -> Status;
    fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status;
    fn cuGraphExecDestroy(executable: Handle) -> Status;
    fn cuGraphDestroy(graph: Handle) -> Status;
    fn cuEventCreate(event: &mut Handle, flags: c_uint) -> Status;
    fn cuEventRecord(event: Handle, stream: Handle) -> Status;
    fn cuEventQuery(event: Handle) -> Status;
    fn cuEventSynchronize(event: Handle) -> Status;
    fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) -> Status;
    fn cuEventDestroy_v2(event: Handle) -> Status;
});

/// The first fatal error in this process. No device opens after it. Resetting the context might
/// clear it, but would destroy the memory of whatever else shares that context.
pub(crate) static FATAL_ERROR: OnceLock<Error> = OnceLock::new();

impl Driver {
    /// `action` says what was being done, as in "allocating memory".
    pub fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        let name = self.error_name(status);
        let message = format!("{action} failed with {name}");
        Err(match status {
            // Such an error is an earlier kernel's, and not the fault of this call.
            _ if FATAL.contains(&status) => {
                let message = format!("CUDA reported {name}{RESTART_ADVICE}");
                FATAL_ERROR.get_or_init(|| Error::device(message)).clone()
            }
            OUT_OF_MEMORY => Error::out_of_memory(message),
            LAUNCH_OUT_OF_RESOURCES | INVALID_VALUE => Error::kernel(message),
            _ => Error::device(message),
        })
    }

    fn error_name(&self, status: Status) -> String {
        let mut name = std::ptr::null();
        // SAFETY: it needs no context. It gives a static string, or null for an unknown status.
        unsafe {
            self.cuGetErrorName(status, &mut name);
            if name.is_null() {
                return format!("CUDA error {status}");
            }
            CStr::from_ptr(name).to_string_lossy().into()
        }
    }
}
