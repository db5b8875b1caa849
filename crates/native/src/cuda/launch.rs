//! Gives the driver a command, for a stream or for a node of a graph.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use kernelyard_core::error::Result;
use smallvec::SmallVec;

use super::context::{Cuda, start};
use super::driver::{self, Address, Driver, SUCCESS, Status};
use super::driver::{Geometry, KernelNode, LaunchAttribute, LaunchConfig};
use crate::api::{Api, Call, Command, Launch, Parameter, Pattern};
use crate::library::Handle;

/// The largest input that is prefetched while the kernel before runs. With larger ones, that costs
/// more than it gains.
const MOST_PREFETCHED: u32 = 4 << 20;

/// Where commands go.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub driver: &'a Driver,
    pub stream: Handle,
    /// Whether a translated shader starts before the kernel ahead of it has ended.
    pub overlaps: bool,
}

impl Target<'_> {
    /// # Safety
    ///
    /// As for [`Api::enqueue`], and the context must be current.
    pub unsafe fn submit(&self, command: &Command<Cuda>) -> Result<()> {
        let Self { driver, stream, .. } = *self;
        // SAFETY: the caller vouches for the ranges and the parameters.
        let status = unsafe {
            match command {
                Command::Library(call) => return (call.enqueue)(stream),
                Command::Launch(launch) => self.launch(launch),
                Command::Fill(to, Pattern::Byte(byte)) => {
                    driver.cuMemsetD8Async(start(to), *byte, to.bytes.len(), stream)
                }
                Command::Fill(to, Pattern::Word(word)) => {
                    driver.cuMemsetD32Async(start(to), *word, to.bytes.len() / 4, stream)
                }
                Command::Copy { from, to } => {
                    driver.cuMemcpyDtoDAsync_v2(start(to), start(from), to.bytes.len(), stream)
                }
                Command::Upload(from, to) => {
                    let from = Cuda::address(from).cast();
                    driver.cuMemcpyHtoDAsync_v2(start(to), from, to.bytes.len(), stream)
                }
                Command::Download(from, to) => {
                    let to = Cuda::address(to).cast();
                    driver.cuMemcpyDtoHAsync_v2(to, start(from), from.bytes.len(), stream)
                }
            }
        };
        driver.check("a launch or a copy", status)
    }

    /// Changes the launch that a node of an executable graph makes.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`]. The node must be a launch of the same function, with no constants.
    pub unsafe fn update(&self, graph: Handle, node: Handle, to: &Launch<Cuda>) -> Result<()> {
        let (function, unused) = (to.function.handle, [Handle::NULL; 3]);
        // SAFETY: the caller vouches for the launch and the node.
        let status = unsafe {
            self.with_parameters(to, |geometry, parameters| {
                let to = KernelNode { function, geometry, parameters, unused };
                self.driver.cuGraphExecKernelNodeSetParams_v2(graph, node, &to)
            })
        };
        self.driver.check("updating a graph", status)
    }

    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn launch(&self, launch: &Launch<Cuda>) -> Status {
        let (id, mut value) = (driver::PROGRAMMATIC_STREAM_SERIALIZATION, [0; 16]);
        value[0] = 1;
        let attributes = &LaunchAttribute { id, padding: 0, value };
        let count = (self.overlaps && launch.call.is_translated).into();
        // SAFETY: the caller vouches for the launch. A translated shader waits for the kernel ahead.
        unsafe {
            self.with_parameters(launch, |geometry, parameters| {
                let config = LaunchConfig { geometry, stream: self.stream, attributes, count };
                self.driver.cuLaunchKernelEx(
                    &config,
                    launch.function.handle,
                    parameters,
                    null_mut(),
                )
            })
        }
    }

    /// Prepares a launch, and gives `call` a pointer to each parameter's value. The driver copies
    /// those before it returns, and does not change them.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn with_parameters(
        &self,
        launch: &Launch<Cuda>,
        call: impl FnOnce(Geometry, *mut *mut c_void) -> Status,
    ) -> Status {
        // SAFETY: the caller vouches for the launch.
        let status = unsafe { self.prepare(launch) };
        if status != SUCCESS {
            return status;
        }
        let Call { ref parameters, workgroups, local_size, shared_bytes, .. } = launch.call;
        let addresses =
            SmallVec::<[Address; 32]>::from_iter(parameters.iter().map(|it| match it {
                Parameter::Pointer(slice) => start(slice),
                _ => 0,
            }));
        let locate = |(parameter, address): (&Parameter<_>, &Address)| match parameter {
            Parameter::Pointer(_) | Parameter::Local(_) => {
                std::ptr::from_ref(address).cast_mut().cast()
            }
            Parameter::Number(bytes, _) => bytes.as_ptr().cast_mut().cast(),
            Parameter::Value(bytes) => bytes.as_ptr().cast_mut().cast(),
        };
        let mut values =
            SmallVec::<[*mut c_void; 32]>::from_iter(parameters.iter().zip(&addresses).map(locate));
        let mut most_prefetched = if self.overlaps { MOST_PREFETCHED } else { 0 };
        if launch.call.is_translated {
            values.push((&raw mut most_prefetched).cast());
        }
        call(Geometry { grid: workgroups, block: local_size, shared_bytes }, values.as_mut_ptr())
    }

    /// Fills a launch's `__constant__` arrays, and allows its dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn prepare(&self, Launch { function, call }: &Launch<Cuda>) -> Status {
        let driver = self.driver;
        for (name, from) in call.constants.iter().filter(|(_, from)| !from.bytes.is_empty()) {
            let (mut to, mut room, len) = (0, 0, from.bytes.len());
            // SAFETY: the module is of the current context, and the copy fits the array.
            let status = unsafe {
                match driver.cuModuleGetGlobal_v2(
                    &mut to,
                    &mut room,
                    function.module,
                    name.as_ptr(),
                ) {
                    SUCCESS if len > room => driver::INVALID_VALUE,
                    SUCCESS => driver.cuMemcpyDtoDAsync_v2(to, start(from), len, self.stream),
                    failure => failure,
                }
            };
            if status != SUCCESS {
                return status;
            }
        }
        if call.shared_bytes == 0 {
            return SUCCESS;
        }
        // Without this, a workgroup gets at most 48 KiB.
        let (attribute, bytes) = (driver::FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES, call.shared_bytes);
        // SAFETY: the function is of the current context, and the driver checks the size.
        unsafe {
            driver.cuFuncSetAttribute(
                function.handle,
                attribute,
                bytes.try_into().unwrap_or(c_int::MAX),
            )
        }
    }
}
