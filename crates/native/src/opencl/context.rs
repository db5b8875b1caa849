//! A context of its own on one device, with an in-order queue.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::time::Duration;

use kernelyard_core::error::{Error, Result};
use kernelyard_shader::{CFunction, Dialect};
use parking_lot::Mutex;

use super::compiler::Compiler;
use super::loader::{self, Loader, SUCCESS, Status, check};
use super::object::Object;
use crate::api::{Api, Build, Command, Interval, Keep, Launch, Parameter, Pattern, Slice};
use crate::c_type::Module;
use crate::library::Handle;

/// A buffer in the host's memory that stays mapped, which is how OpenCL pins memory.
pub(crate) struct Pinned {
    /// The address, as a number so that it can move between threads.
    host: usize,
    buffer: Object,
    queue: Arc<Object>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let (cl, queue, host) = (&self.buffer.loader, self.queue.handle, OpenCl::address(self));
        // SAFETY: it is mapped at this address. The queue unmaps it after the commands that use it.
        unsafe {
            cl.clEnqueueUnmapMemObject(
                queue,
                self.buffer.handle,
                host.cast(),
                0,
                null(),
                null_mut(),
            );
            cl.clFinish(queue);
        }
    }
}

#[derive(Clone)]
pub(crate) struct OpenCl {
    loader: Arc<Loader>,
    alignment: usize,
    compiler: Compiler,
    queue: Arc<Object>,
    /// Mapping blocks, so it has a queue on which it waits for nothing else.
    mapping_queue: Arc<Object>,
    context: Arc<Object>,
}

impl OpenCl {
    pub(super) fn open(
        loader: &Arc<Loader>,
        [platform, device]: [Handle; 2],
        alignment: usize,
        exports_binaries: bool,
    ) -> Result<Self> {
        let properties = [loader::CONTEXT_PLATFORM, platform.address(), 0];
        // SAFETY: the device is the platform's, and the list of properties ends in a zero.
        let context = Object::new(
            loader,
            "making a context",
            Loader::clReleaseContext,
            |cl, status| unsafe {
                cl.clCreateContext(
                    properties.as_ptr(),
                    1,
                    &device,
                    Handle::NULL,
                    Handle::NULL,
                    status,
                )
            },
        )?;
        let context = Arc::new(context);
        let queue = |properties| {
            // SAFETY: the device is the context's.
            Object::new(
                loader,
                "making a queue",
                Loader::clReleaseCommandQueue,
                |cl, status| unsafe {
                    cl.clCreateCommandQueue(context.handle, device, properties, status)
                },
            )
        };
        Ok(Self {
            loader: loader.clone(),
            alignment,
            compiler: Compiler {
                loader: loader.clone(),
                device,
                context: context.clone(),
                exports_binaries,
            },
            queue: Arc::new(queue(loader::QUEUE_PROFILING_ENABLE)?),
            mapping_queue: Arc::new(queue(0)?),
            context,
        })
    }

    fn buffer(&self, action: &str, flags: u64, size: usize) -> Result<Object> {
        // SAFETY: no flag asks for a pointer of the host's.
        Object::new(&self.loader, action, Loader::clReleaseMemObject, |cl, status| unsafe {
            cl.clCreateBuffer(self.context.handle, flags, size, null_mut(), status)
        })
    }

    /// `enqueue` gets a place for its command's event.
    fn event(&self, enqueue: impl FnOnce(*mut Handle) -> Result<()>) -> Result<Object> {
        let mut handle = Handle::NULL;
        enqueue(&mut handle)?;
        Ok(Object { handle, release: Loader::clReleaseEvent, loader: self.loader.clone() })
    }

    /// # Safety
    ///
    /// As for [`Api::enqueue`], and `event` must be null or a place for the command's event.
    unsafe fn submit(&self, command: &Command<Self>, event: *mut Handle) -> Result<()> {
        let (cl, queue) = (&self.loader, self.queue.handle);
        let place =
            |slice: &Slice<Self>| (slice.buffer.handle, slice.bytes.start, slice.bytes.len());
        // SAFETY: the caller vouches for the ranges and the parameters. A pattern is copied before
        // the call returns.
        let status = unsafe {
            match command {
                Command::Launch(launch) => return self.launch(launch, event),
                Command::Library(_) => return Err(Error::kernel("OpenCL has no libraries")),
                Command::Fill(to, pattern) => {
                    let (to, start, len) = place(to);
                    let (pattern, size) = match pattern {
                        Pattern::Byte(byte) => (std::ptr::from_ref(byte).cast(), size_of_val(byte)),
                        Pattern::Word(word) => (std::ptr::from_ref(word).cast(), size_of_val(word)),
                    };
                    cl.clEnqueueFillBuffer(queue, to, pattern, size, start, len, 0, null(), event)
                }
                Command::Copy { from, to } => {
                    let ((from, offset, _), (to, start, len)) = (place(from), place(to));
                    cl.clEnqueueCopyBuffer(queue, from, to, offset, start, len, 0, null(), event)
                }
                Command::Upload(from, to) => {
                    let (from, (to, start, len)) = (Self::address(from).cast(), place(to));
                    cl.clEnqueueWriteBuffer(queue, to, 0, start, len, from, 0, null(), event)
                }
                Command::Download(from, to) => {
                    let ((from, start, len), to) = (place(from), Self::address(to).cast());
                    cl.clEnqueueReadBuffer(queue, from, 0, start, len, to, 0, null(), event)
                }
            }
        };
        check("a copy or a fill", status)
    }

    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn launch(&self, launch: &Launch<Self>, event: *mut Handle) -> Result<()> {
        let (cl, kernel, mut views) = (&self.loader, launch.function.lock(), Vec::new());
        for (index, parameter) in (0..).zip(&launch.call.parameters) {
            let pointer;
            let (size, value) = match parameter {
                Parameter::Number(bytes, len) => (*len, bytes.as_ptr().cast()),
                Parameter::Value(bytes) => (bytes.len(), bytes.as_ptr().cast()),
                Parameter::Local(bytes) => (*bytes, null()),
                Parameter::Pointer(slice) if slice.bytes.start == 0 => {
                    (size_of::<Handle>(), (&raw const slice.buffer.handle).cast())
                }
                Parameter::Pointer(slice) => {
                    let view = self.view(slice)?;
                    pointer = view.handle;
                    views.push(view);
                    (size_of::<Handle>(), (&raw const pointer).cast())
                }
            };
            // SAFETY: the value has this size, and the lock keeps other threads from the kernel.
            check("passing an argument", unsafe {
                cl.clSetKernelArg(kernel.handle, index, size, value)
            })?;
        }
        let local = launch.call.local_size.map(|size| size as usize);
        let global =
            std::array::from_fn(|axis| local[axis] * launch.call.workgroups[axis] as usize);
        // SAFETY: the caller vouches for the parameters, and the driver keeps the views alive.
        check("a launch", unsafe {
            cl.clEnqueueNDRangeKernel(
                self.queue.handle,
                kernel.handle,
                3,
                null(),
                &global,
                &local,
                0,
                null(),
                event,
            )
        })
    }

    /// A kernel takes only whole buffers, so a part of one needs a buffer object of its own.
    fn view(&self, Slice { buffer, bytes }: &Slice<Self>) -> Result<Object> {
        let (kind, region) = (loader::BUFFER_CREATE_TYPE_REGION, [bytes.start, bytes.len()]);
        // SAFETY: the region is a `cl_buffer_region`, which the driver checks.
        Object::new(
            &self.loader,
            "making a view",
            Loader::clReleaseMemObject,
            |cl, status| unsafe { cl.clCreateSubBuffer(buffer.handle, 0, kind, &region, status) },
        )
    }
}

impl Api for OpenCl {
    const DIALECT: Dialect = Dialect::OpenCl;

    type Buffer = Object;
    type Pinned = Pinned;
    /// A kernel object holds its arguments, so only one thread at a time may launch it.
    type Function = Mutex<Object>;
    type Event = Object;

    fn alignment(&self, _: bool) -> usize {
        self.alignment
    }

    /// A driver may put off finding the memory until its first use, so it is used at once.
    fn allocate(&self, size: usize) -> Result<Object> {
        let action = format!("allocating {size} bytes");
        let buffer = self.buffer(&action, loader::MEM_READ_WRITE, size)?;
        let (queue, zero) = (self.queue.handle, std::ptr::from_ref(&0u8).cast());
        // SAFETY: the buffer has at least one byte, and so has the pattern.
        let status = unsafe {
            self.loader.clEnqueueFillBuffer(
                queue,
                buffer.handle,
                zero,
                1,
                0,
                1,
                0,
                null(),
                null_mut(),
            )
        };
        match check(&action, status) {
            Err(error) if status == loader::OUT_OF_RESOURCES => Err(Error::out_of_memory(error)),
            result => result.map(|()| buffer),
        }
    }

    fn allocate_pinned(&self, size: usize) -> Result<Pinned> {
        let action = format!("pinning {size} bytes");
        let buffer =
            self.buffer(&action, loader::MEM_READ_WRITE | loader::MEM_ALLOC_HOST_PTR, size)?;
        let (queue, flags, mut status) =
            (self.mapping_queue.handle, loader::MAP_READ_AND_WRITE, SUCCESS);
        // SAFETY: the range is the whole buffer, and the call blocks until it is mapped.
        let host = unsafe {
            self.loader.clEnqueueMapBuffer(
                queue,
                buffer.handle,
                1,
                flags,
                0,
                size,
                0,
                null(),
                null_mut(),
                &mut status,
            )
        };
        check(&action, status)?;
        Ok(Pinned { host: host.expose_provenance(), buffer, queue: self.queue.clone() })
    }

    fn address(pinned: &Pinned) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(pinned.host)
    }

    fn compile(&self, source: &str, build: Build<'_>, keep: Keep<'_>) -> Result<Mutex<Object>> {
        self.compiler.compile(source, build, keep)
    }

    fn compile_c(&self, function: &CFunction) -> Result<Module> {
        self.compiler.compile_c(function)
    }

    fn constant_bytes(&self, _: &Self::Function, _: &CStr) -> Result<usize> {
        Err(Error::kernel("OpenCL takes `__constant` memory as an argument"))
    }

    unsafe fn load(&self, binary: &[u8], build: Build<'_>) -> Result<Mutex<Object>> {
        // SAFETY: the caller vouches for the binary.
        unsafe { self.compiler.load(binary, build) }
    }

    unsafe fn enqueue(&self, commands: &[Command<Self>]) -> Result<()> {
        let mut commands = commands.iter().filter(|command| !command.is_empty());
        // SAFETY: the caller vouches for the commands.
        commands.try_for_each(|command| unsafe { self.submit(command, null_mut()) })
    }

    /// It uses the commands' own events, since some drivers give a marker no time.
    unsafe fn enqueue_timed(&self, commands: &[Command<Self>]) -> Result<Option<Interval<Self>>> {
        let commands = Vec::from_iter(commands.iter().filter(|command| !command.is_empty()));
        let [first, rest @ ..] = &commands[..] else { return Ok(None) };
        // SAFETY: the caller vouches for the commands.
        let submit = |command, event| unsafe { self.submit(command, event) };
        let start = self.event(|event| submit(first, event))?;
        let [middle @ .., last] = rest else {
            // SAFETY: the event is alive. This adds the reference that the second object gives up.
            check("keeping an event", unsafe { self.loader.clRetainEvent(start.handle) })?;
            return Ok(Some([Object { loader: self.loader.clone(), ..start }, start]));
        };
        middle.iter().try_for_each(|command| submit(command, null_mut()))?;
        Ok(Some([start, self.event(|event| submit(last, event))?]))
    }

    fn record(&self) -> Result<Object> {
        let (cl, queue) = (&self.loader, self.queue.handle);
        // SAFETY: the queue is alive, and `event` is a place for one.
        let marker = self.event(|event| unsafe {
            check("the queue", cl.clEnqueueMarkerWithWaitList(queue, 0, null(), event))
        })?;
        // SAFETY: the queue is alive.
        check("the queue", unsafe { cl.clFlush(queue) }).map(|()| marker)
    }

    fn has_passed(&self, event: &Object) -> Result<bool> {
        // SAFETY: the event is alive, and `value` passes the room that it has.
        let state: Status = loader::value(|room, value, size| unsafe {
            self.loader.clGetEventInfo(
                event.handle,
                loader::EVENT_COMMAND_EXECUTION_STATUS,
                room,
                value,
                size,
            )
        })?;
        // It counts down to 0, and is an error if it is negative.
        check("the queue", state.min(SUCCESS)).map(|()| state == 0)
    }

    fn wait(&self, event: &Object) -> Result<()> {
        // SAFETY: the list has one event, which is alive.
        check("the queue", unsafe { self.loader.clWaitForEvents(1, &event.handle) })
    }

    fn elapsed(&self, [first, last]: &Interval<Self>) -> Option<Duration> {
        let time = |event: &Object, name| {
            // SAFETY: the event is alive, and `value` passes the room that it has.
            let time = loader::value::<u64>(|room, value, size| unsafe {
                self.loader.clGetEventProfilingInfo(event.handle, name, room, value, size)
            });
            time.ok().filter(|&nanoseconds| nanoseconds != 0)
        };
        let (start, end) = (
            time(first, loader::PROFILING_COMMAND_START)?,
            time(last, loader::PROFILING_COMMAND_END)?,
        );
        if start < end { Some(Duration::from_nanos(end - start)) } else { None }
    }
}
