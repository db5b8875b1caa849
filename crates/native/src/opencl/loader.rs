//! The functions, numbers and errors of cl.h. Every driver for OpenCL 1.2 or later has them.

use std::ffi::{c_char, c_void};

use kernelyard_core::error::{Error, Result};

use crate::library::{Handle, functions};

pub(crate) type Status = i32;

pub(crate) const SUCCESS: Status = 0;
const MEM_OBJECT_ALLOCATION_FAILURE: Status = -4;
pub(crate) const OUT_OF_RESOURCES: Status = -5;
const OUT_OF_HOST_MEMORY: Status = -6;
const INVALID_WORK_GROUP_SIZE: Status = -54;
const INVALID_WORK_ITEM_SIZE: Status = -55;
const INVALID_BUFFER_SIZE: Status = -61;

pub(crate) const DEVICE_TYPE_CPU: u64 = 1 << 1;
pub(crate) const DEVICE_TYPE_ALL: u64 = 0xffff_ffff;
pub(crate) const DEVICE_TYPE: u32 = 0x1000;
pub(crate) const DEVICE_MAX_WORK_GROUP_SIZE: u32 = 0x1004;
pub(crate) const DEVICE_MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
pub(crate) const DEVICE_MEM_BASE_ADDR_ALIGN: u32 = 0x1019;
pub(crate) const DEVICE_LOCAL_MEM_SIZE: u32 = 0x1023;
pub(crate) const DEVICE_COMPILER_AVAILABLE: u32 = 0x1028;
pub(crate) const DEVICE_NAME: u32 = 0x102b;
pub(crate) const DRIVER_VERSION: u32 = 0x102d;
pub(crate) const DEVICE_VERSION: u32 = 0x102f;
pub(crate) const DEVICE_EXTENSIONS: u32 = 0x1030;
pub(crate) const DEVICE_HOST_UNIFIED_MEMORY: u32 = 0x1035;
pub(crate) const DEVICE_KERNEL_EXEC_TIMEOUT_NV: u32 = 0x4005;
pub(crate) const DEVICE_PCI_BUS_INFO_KHR: u32 = 0x410f;
pub(crate) const PLATFORM_NAME: u32 = 0x0902;
pub(crate) const CONTEXT_PLATFORM: usize = 0x1084;
pub(crate) const QUEUE_PROFILING_ENABLE: u64 = 1 << 1;
pub(crate) const MEM_READ_WRITE: u64 = 1;
pub(crate) const MEM_ALLOC_HOST_PTR: u64 = 1 << 4;
pub(crate) const MAP_READ_AND_WRITE: u64 = 0b11;
pub(crate) const BUFFER_CREATE_TYPE_REGION: u32 = 0x1220;
pub(crate) const PROGRAM_BINARY_SIZES: u32 = 0x1165;
pub(crate) const PROGRAM_BINARIES: u32 = 0x1166;
pub(crate) const PROGRAM_BUILD_LOG: u32 = 0x1183;
pub(crate) const KERNEL_NUM_ARGS: u32 = 0x1191;
pub(crate) const KERNEL_ARG_ADDRESS_QUALIFIER: u32 = 0x1196;
pub(crate) const KERNEL_ARG_TYPE_NAME: u32 = 0x1198;
pub(crate) const KERNEL_ARG_ADDRESS_LOCAL: u32 = 0x119c;
pub(crate) const KERNEL_COMPILE_WORK_GROUP_SIZE: u32 = 0x11b1;
pub(crate) const EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11d3;
pub(crate) const PROFILING_COMMAND_START: u32 = 0x1282;
pub(crate) const PROFILING_COMMAND_END: u32 = 0x1283;

// `waits` and `wait_list` are always 0 and null, since the queue is in order. `notify` is null too.
functions!(Loader {
    fn clGetPlatformIDs(room: u32, platforms: *mut Handle, count: *mut u32) -> Status;
    fn clGetPlatformInfo(
        platform: Handle, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clGetDeviceIDs(
        platform: Handle, kinds: u64, room: u32, devices: *mut Handle, count: *mut u32,
    ) -> Status;
    fn clGetDeviceInfo(
        device: Handle, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clCreateContext(
        properties: *const usize, count: u32, devices: &Handle, notify: Handle, data: Handle,
        status: &mut Status,
    ) -> Handle;
    fn clCreateCommandQueue(
        context: Handle, device: Handle, properties: u64, status: &mut Status,
    ) -> Handle;
    fn clCreateBuffer(
        context: Handle, flags: u64, size: usize, host: *mut c_void, status: &mut Status,
    ) -> Handle;
    fn clCreateSubBuffer(
        buffer: Handle, flags: u64, kind: u32, region: &[usize; 2], status: &mut Status,
    ) -> Handle;
    fn clCreateProgramWithSource(
        context: Handle, count: u32, texts: &*const c_char, lengths: &usize, status: &mut Status,
    ) -> Handle;
    fn clCreateProgramWithBinary(
        context: Handle, count: u32, devices: &Handle, lengths: &usize, binaries: &*const u8,
        statuses: *mut Status, status: &mut Status,
    ) -> Handle;
    fn clBuildProgram(
        program: Handle, count: u32, devices: &Handle, options: *const c_char, notify: Handle,
        data: Handle,
    ) -> Status;
    fn clGetProgramInfo(
        program: Handle, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clGetProgramBuildInfo(
        program: Handle, device: Handle, name: u32, room: usize, value: *mut c_void,
        size: *mut usize,
    ) -> Status;
    fn clCreateKernel(program: Handle, name: *const c_char, status: &mut Status) -> Handle;
    fn clGetKernelInfo(
        kernel: Handle, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clGetKernelArgInfo(
        kernel: Handle, index: u32, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clGetKernelWorkGroupInfo(
        kernel: Handle, device: Handle, name: u32, room: usize, value: *mut c_void,
        size: *mut usize,
    ) -> Status;
    fn clSetKernelArg(kernel: Handle, index: u32, size: usize, value: *const c_void) -> Status;
    fn clEnqueueNDRangeKernel(
        queue: Handle, kernel: Handle, axes: u32, offset: *const usize, global: &[usize; 3],
        local: &[usize; 3], waits: u32, wait_list: *const Handle, event: *mut Handle,
    ) -> Status;
    fn clEnqueueFillBuffer(
        queue: Handle, buffer: Handle, pattern: *const c_void, pattern_size: usize, start: usize,
        size: usize, waits: u32, wait_list: *const Handle, event: *mut Handle,
    ) -> Status;
    fn clEnqueueCopyBuffer(
        queue: Handle, from: Handle, to: Handle, from_start: usize, to_start: usize, size: usize,
        waits: u32, wait_list: *const Handle, event: *mut Handle,
    ) -> Status;
    fn clEnqueueWriteBuffer(
        queue: Handle, buffer: Handle, blocks: u32, start: usize, size: usize, from: *const c_void,
        waits: u32, wait_list: *const Handle, event: *mut Handle,
    ) -> Status;
    fn clEnqueueReadBuffer(
        queue: Handle, buffer: Handle, blocks: u32, start: usize, size: usize, to: *mut c_void,
        waits: u32, wait_list: *const Handle, event: *mut Handle,
    ) -> Status;
    fn clEnqueueMapBuffer(
        queue: Handle, buffer: Handle, blocks: u32, flags: u64, start: usize, size: usize,
        waits: u32, wait_list: *const Handle, event: *mut Handle, status: &mut Status,
    ) -> *mut c_void;
    fn clEnqueueUnmapMemObject(
        queue: Handle, buffer: Handle, mapped: *mut c_void, waits: u32, wait_list: *const Handle,
        event: *mut Handle,
    ) -> Status;
    fn clEnqueueMarkerWithWaitList(
        queue: Handle, waits: u32, wait_list: *const Handle, event: *mut Handle,
    ) -> Status;
    fn clFlush(queue: Handle) -> Status;
    fn clFinish(queue: Handle) -> Status;
    fn clWaitForEvents(count: u32, events: &Handle) -> Status;
    fn clGetEventInfo(
        event: Handle, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clGetEventProfilingInfo(
        event: Handle, name: u32, room: usize, value: *mut c_void, size: *mut usize,
    ) -> Status;
    fn clRetainEvent(event: Handle) -> Status;
    fn clReleaseEvent(event: Handle) -> Status;
    fn clReleaseKernel(kernel: Handle) -> Status;
    fn clReleaseProgram(program: Handle) -> Status;
    fn clReleaseMemObject(buffer: Handle) -> Status;
    fn clReleaseCommandQueue(queue: Handle) -> Status;
    fn clReleaseContext(context: Handle) -> Status;
});

/// `action` says what was being done, as in "allocating memory".
pub(crate) fn check(action: &str, status: Status) -> Result<()> {
    let message = |name| format!("{action} failed with {name}");
    Err(match status {
        SUCCESS => return Ok(()),
        MEM_OBJECT_ALLOCATION_FAILURE => {
            Error::out_of_memory(message("CL_MEM_OBJECT_ALLOCATION_FAILURE"))
        }
        OUT_OF_HOST_MEMORY => Error::out_of_memory(message("CL_OUT_OF_HOST_MEMORY")),
        INVALID_BUFFER_SIZE => Error::out_of_memory(message("CL_INVALID_BUFFER_SIZE")),
        INVALID_WORK_GROUP_SIZE => Error::kernel(message("CL_INVALID_WORK_GROUP_SIZE")),
        INVALID_WORK_ITEM_SIZE => Error::kernel(message("CL_INVALID_WORK_ITEM_SIZE")),
        OUT_OF_RESOURCES => Error::device(message("CL_OUT_OF_RESOURCES")),
        _ => Error::device(message(&format!("OpenCL error {status}"))),
    })
}

/// A value of any length. `query` takes the room that it has, the place to fill, and a place for the
/// value's size.
pub(crate) fn bytes(query: impl Fn(usize, *mut c_void, *mut usize) -> Status) -> Result<Vec<u8>> {
    let mut size = 0;
    check("a query", query(0, std::ptr::null_mut(), &mut size))?;
    let mut bytes = vec![0u8; size];
    check("a query", query(size, bytes.as_mut_ptr().cast(), std::ptr::null_mut()))?;
    Ok(bytes)
}

/// A number, or an array of them. `query` is as for [`bytes`].
pub(crate) fn value<T: Copy + Default>(
    query: impl Fn(usize, *mut c_void, *mut usize) -> Status,
) -> Result<T> {
    let mut value = T::default();
    check("a query", query(size_of::<T>(), (&raw mut value).cast(), std::ptr::null_mut()))?;
    Ok(value)
}
