//! Building programs for one device, from source or from a binary.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_shader::CFunction;
use parking_lot::Mutex;

use super::loader::{self, Loader, SUCCESS, Status, check};
use super::object::Object;
use super::signature;
use crate::api::{Build, Keep};
use crate::c_type::Module;
use crate::library::{self, Handle};

#[derive(Clone)]
pub(super) struct Compiler {
    pub loader: Arc<Loader>,
    pub device: Handle,
    pub context: Arc<Object>,
    /// Whether a user's function is passed on as a binary, and not as its source.
    pub exports_binaries: bool,
}

impl Compiler {
    pub fn compile(&self, source: &str, build: Build<'_>, keep: Keep<'_>) -> Result<Mutex<Object>> {
        let program = self.source(source)?;
        let kernel = self.build(&program, build)?;
        if let Some(keep) = keep
            && let Ok(binary) = self.binary(&program)
        {
            keep(&binary);
        }
        Ok(kernel)
    }

    pub fn compile_c(&self, function: &CFunction) -> Result<Module> {
        let symbol = CString::new(&*function.interface.name).map_err(Error::kernel)?;
        let options = function.options.iter().map(String::as_str).chain(["-cl-kernel-arg-info"]);
        let (options, text) = (Vec::from_iter(options), &function.interface.text);
        let program = self.source(text)?;
        let kernel =
            self.build(&program, Build { options: &options, entry: &symbol })?.into_inner();
        let parameters = signature::resolve(&self.declarations(&kernel)?, |probes, names| {
            self.required_sizes(&format!("{text}{probes}"), &options, names)
        })?;
        let is_source = !self.exports_binaries;
        let binary = if is_source { text.clone().into() } else { self.binary(&program)? };
        Ok(Module { binary, is_source, symbol, parameter_count: parameters.len(), parameters })
    }

    /// # Safety
    ///
    /// As for [`Api::load`](crate::api::Api::load).
    pub unsafe fn load(&self, binary: &[u8], build: Build<'_>) -> Result<Mutex<Object>> {
        let (context, bytes, len) = (self.context.handle, binary.as_ptr(), binary.len());
        // SAFETY: the caller vouches for the binary, which has the length that is passed.
        let program = self.program(|cl, status| unsafe {
            cl.clCreateProgramWithBinary(context, 1, &self.device, &len, &bytes, null_mut(), status)
        })?;
        self.build(&program, build)
    }

    fn program(&self, create: impl FnOnce(&Loader, &mut Status) -> Handle) -> Result<Object> {
        Object::new(&self.loader, "reading the kernel", Loader::clReleaseProgram, create)
    }

    /// Builds a program, and gives its entry point.
    fn build(
        &self,
        program: &Object,
        Build { options, entry }: Build<'_>,
    ) -> Result<Mutex<Object>> {
        let (cl, program, none) = (&self.loader, program.handle, Handle::NULL);
        let options = CString::new(options.join(" ")).map_err(Error::kernel)?;
        // SAFETY: the program is of this device's context, and the options end in a zero.
        let status =
            unsafe { cl.clBuildProgram(program, 1, &self.device, options.as_ptr(), none, none) };
        if status != SUCCESS {
            let name = loader::PROGRAM_BUILD_LOG;
            // SAFETY: as above, and `bytes` passes the room that it has.
            let log = loader::bytes(|room, value, size| unsafe {
                cl.clGetProgramBuildInfo(program, self.device, name, room, value, size)
            });
            let log = library::text(&log.unwrap_or_default());
            return Err(Error::kernel(format!(
                "OpenCL's compiler failed with error {status}: {log}"
            )));
        }
        self.kernel(program, entry).map(Mutex::new)
    }

    fn kernel(&self, built: Handle, name: &CStr) -> Result<Object> {
        let action = format!("finding the `__kernel` function `{}`", name.to_string_lossy());
        // SAFETY: the program is built, and the kernel keeps it alive.
        let kernel =
            Object::new(&self.loader, &action, Loader::clReleaseKernel, |cl, status| unsafe {
                cl.clCreateKernel(built, name.as_ptr(), status)
            });
        kernel.map_err(Error::kernel)
    }

    fn source(&self, source: &str) -> Result<Object> {
        let (context, text) = (self.context.handle, source.as_ptr().cast());
        // SAFETY: the text has the length that is passed.
        self.program(|cl, status| unsafe {
            cl.clCreateProgramWithSource(context, 1, &text, &source.len(), status)
        })
    }

    /// The name of each parameter's type, and whether it points to `__local` memory.
    fn declarations(&self, kernel: &Object) -> Result<Vec<(String, bool)>> {
        let (cl, kernel) = (&self.loader, kernel.handle);
        // SAFETY: the kernel is alive, and `value` passes the room that it has.
        let count: u32 = loader::value(|room, value, size| unsafe {
            cl.clGetKernelInfo(kernel, loader::KERNEL_NUM_ARGS, room, value, size)
        })?;
        let declaration = |index| {
            let query = |name| {
                // SAFETY: as above, and so does `bytes`.
                move |room, value, size| unsafe {
                    cl.clGetKernelArgInfo(kernel, index, name, room, value, size)
                }
            };
            let space: u32 = loader::value(query(loader::KERNEL_ARG_ADDRESS_QUALIFIER))?;
            let name = library::text(&loader::bytes(query(loader::KERNEL_ARG_TYPE_NAME))?);
            Ok((name, space == loader::KERNEL_ARG_ADDRESS_LOCAL))
        };
        (0..count).map(declaration).collect()
    }

    /// Builds a source, and gives the `reqd_work_group_size` of each of these functions.
    fn required_sizes(
        &self,
        source: &str,
        options: &[&str],
        names: &[CString],
    ) -> Result<Vec<[usize; 3]>> {
        let program = self.source(source)?;
        self.build(&program, Build { options, entry: &names[0] })?;
        let size = |name: &CString| {
            let (kernel, key) =
                (self.kernel(program.handle, name)?, loader::KERNEL_COMPILE_WORK_GROUP_SIZE);
            // SAFETY: the kernel is built for this device, and `value` passes the room that it has.
            loader::value(|room, value, size| unsafe {
                self.loader.clGetKernelWorkGroupInfo(
                    kernel.handle,
                    self.device,
                    key,
                    room,
                    value,
                    size,
                )
            })
        };
        names.iter().map(size).collect()
    }

    fn binary(&self, program: &Object) -> Result<Vec<u8>> {
        // SAFETY: the program has one device, so each list has one entry. `room` is that of `value`.
        let query = |name, room, value, size| unsafe {
            self.loader.clGetProgramInfo(program.handle, name, room, value, size)
        };
        let len =
            loader::value(|room, len, size| query(loader::PROGRAM_BINARY_SIZES, room, len, size))?;
        let mut binary = vec![0u8; len];
        let mut list = [binary.as_mut_ptr()];
        let status = query(
            loader::PROGRAM_BINARIES,
            size_of_val(&list),
            list.as_mut_ptr().cast(),
            null_mut(),
        );
        check("reading the binary", status).map(|()| binary)
    }
}
