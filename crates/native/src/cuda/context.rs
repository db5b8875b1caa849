//! A stream in a card's primary context, which the host and its other libraries may share.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use kernelyard_core::error::{Error, Result};
use kernelyard_shader::{CFunction, Dialect};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::driver::{self, Address, Driver, FATAL_ERROR, NOT_READY, SUCCESS, Status};
use super::nvrtc::Nvrtc;
use crate::api::{Api, Build, Call, Command, Interval, Keep, Launch, Parameter, Pattern, Slice};
use crate::c_type::Module;
use crate::library::Handle;

/// What `cuMemAlloc` gives, and so what a kernel may assume of any pointer.
const ALIGNMENT: usize = 256;

pub(crate) struct Cuda {
    stream: Arc<Stream>,
    /// A helper process has none, since it is sent binaries.
    nvrtc: Option<Arc<Nvrtc>>,
}

struct Stream {
    driver: Arc<Driver>,
    /// Retained and never released, since the last release would reset it.
    context: Handle,
    handle: Handle,
    /// Events that are not in use, with their flags.
    spare_events: Mutex<Vec<(Handle, c_uint)>>,
}

impl Stream {
    /// Makes a call with the context current. Any thread may get here, the host's too, so that
    /// thread's own context is put back afterwards.
    fn call(&self, action: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        let (driver, mut popped) = (&*self.driver, Handle::NULL);
        // SAFETY: the context is never released.
        let entered = unsafe { driver.cuCtxPushCurrent_v2(self.context) };
        driver.check("entering the context", entered)?;
        let status = call(driver);
        // SAFETY: this thread has just pushed it.
        unsafe { driver.cuCtxPopCurrent_v2(&mut popped) };
        driver.check(action, status)
    }

    /// Frees something once the commands that may use it have run.
    fn free(&self, free: impl FnOnce(&Driver) -> Status) {
        let _ = self.call("freeing", |driver| {
            // SAFETY: the stream lives as long as `self`.
            unsafe { driver.cuStreamSynchronize(self.handle) };
            free(driver)
        });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let events = std::mem::take(self.spare_events.get_mut());
        // SAFETY: nothing else holds these. The driver keeps a stream until its work has ended.
        let _ = self.call("closing", |driver| unsafe {
            events.into_iter().for_each(|(event, _)| _ = driver.cuEventDestroy_v2(event));
            if self.handle == Handle::NULL {
                SUCCESS
            } else {
                driver.cuStreamDestroy_v2(self.handle)
            }
        });
    }
}

pub(crate) struct Buffer {
    address: Address,
    stream: Arc<Stream>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemAlloc`, and no command uses it any more.
        self.stream.free(|driver| unsafe { driver.cuMemFree_v2(self.address) });
    }
}

pub(crate) struct Pinned {
    /// The address, as a number so that it can move between threads.
    host: usize,
    stream: Arc<Stream>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it came from `cuMemHostAlloc`, and no command uses it any more.
        self.stream.free(|driver| unsafe { driver.cuMemFreeHost(Cuda::address(self).cast()) });
    }
}

pub(crate) struct Function {
    handle: Handle,
    module: Handle,
    stream: Arc<Stream>,
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: this is the module's only function in use, and no command uses it any more.
        self.stream.free(|driver| unsafe { driver.cuModuleUnload(self.module) });
    }
}

pub(crate) struct Event {
    handle: Handle,
    flags: c_uint,
    stream: Arc<Stream>,
}

impl Drop for Event {
    fn drop(&mut self) {
        self.stream.spare_events.lock().push((self.handle, self.flags));
    }
}

impl Cuda {
    pub(super) fn open(
        driver: Arc<Driver>,
        nvrtc: Option<Arc<Nvrtc>>,
        device: c_int,
    ) -> Result<Self> {
        if let Some(error) = FATAL_ERROR.get() {
            return Err(error.clone());
        }
        let (mut context, mut handle) = (Handle::NULL, Handle::NULL);
        // SAFETY: the device is the driver's.
        let status = unsafe { driver.cuDevicePrimaryCtxRetain(&mut context, device) };
        driver.check("making a context", status)?;
        let mut stream = Stream { driver, context, handle, spare_events: Mutex::default() };
        // SAFETY: the context is current.
        stream.call("making a stream", |driver| unsafe {
            driver.cuStreamCreate(&mut handle, driver::STREAM_NON_BLOCKING)
        })?;
        stream.handle = handle;
        Ok(Self { stream: Arc::new(stream), nvrtc })
    }

    /// Runs code with the context current, as a library needs it to be.
    pub(super) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut outcome = None;
        self.stream.call("a call", |_| {
            outcome = Some(work());
            SUCCESS
        })?;
        outcome.expect("the work runs unless the context cannot be entered")
    }

    fn nvrtc(&self) -> Result<&Nvrtc> {
        self.nvrtc.as_deref().ok_or_else(|| Error::device("NVRTC is not loaded"))
    }

    /// An event with these flags, which has yet to be recorded.
    fn event(&self, flags: c_uint) -> Result<Event> {
        let mut spare = self.stream.spare_events.lock();
        let mut handle = Handle::NULL;
        match spare.iter().rposition(|&(_, own)| own == flags) {
            Some(position) => (handle, _) = spare.swap_remove(position),
            // SAFETY: the context is current.
            None => self.stream.call("making an event", |driver| unsafe {
                driver.cuEventCreate(&mut handle, flags)
            })?,
        }
        Ok(Event { handle, flags, stream: self.stream.clone() })
    }

    fn record_event(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are of the current context.
        self.stream.call("recording an event", |driver| unsafe {
            driver.cuEventRecord(event.handle, self.stream.handle)
        })
    }

    /// # Safety
    ///
    /// As for [`Api::enqueue`], and the context must be current.
    unsafe fn submit(&self, driver: &Driver, command: &Command<Self>) -> Result<()> {
        let stream = self.stream.handle;
        // SAFETY: the caller vouches for the ranges and the parameters.
        let status = unsafe {
            match command {
                Command::Library(call) => return call(stream),
                Command::Launch(launch) => self.launch(driver, launch),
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
                    let from = Self::address(from).cast();
                    driver.cuMemcpyHtoDAsync_v2(start(to), from, to.bytes.len(), stream)
                }
                Command::Download(from, to) => {
                    let to = Self::address(to).cast();
                    driver.cuMemcpyDtoHAsync_v2(to, start(from), from.bytes.len(), stream)
                }
            }
        };
        driver.check("a launch or a copy", status)
    }

    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn launch(&self, driver: &Driver, launch: &Launch<Self>) -> Status {
        let Launch { function, call } = launch;
        let Call { parameters, workgroups: [x, y, z], local_size: [i, j, k], .. } = call;
        // SAFETY: the caller vouches for the launch.
        let status = unsafe { self.prepare(driver, launch) };
        if status != SUCCESS {
            return status;
        }
        let addresses =
            SmallVec::<[Address; 16]>::from_iter(parameters.iter().map(|it| match it {
                Parameter::Pointer(slice) => start(slice),
                Parameter::Value(_) | Parameter::Local(_) => 0,
            }));
        let locate = |(parameter, address): (&Parameter<_>, &Address)| match parameter {
            Parameter::Pointer(_) | Parameter::Local(_) => {
                std::ptr::from_ref(address).cast_mut().cast()
            }
            Parameter::Value(bytes) => bytes.as_ptr().cast_mut().cast(),
        };
        let mut values =
            SmallVec::<[*mut c_void; 16]>::from_iter(parameters.iter().zip(&addresses).map(locate));
        let (stream, values) = (self.stream.handle, values.as_mut_ptr());
        // SAFETY: each entry of `values` points to a parameter's value, which the driver copies
        // before it returns and does not change.
        unsafe {
            driver.cuLaunchKernel(
                function.handle,
                *x,
                *y,
                *z,
                *i,
                *j,
                *k,
                call.shared_bytes,
                stream,
                values,
                null_mut(),
            )
        }
    }

    /// Fills a launch's `__constant__` arrays, and allows its dynamic shared memory.
    ///
    /// # Safety
    ///
    /// As for [`Self::submit`].
    unsafe fn prepare(&self, driver: &Driver, Launch { function, call }: &Launch<Self>) -> Status {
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
                    SUCCESS => {
                        driver.cuMemcpyDtoDAsync_v2(to, start(from), len, self.stream.handle)
                    }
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

pub(super) fn start(slice: &Slice<Cuda>) -> Address {
    slice.buffer.address + slice.bytes.start as Address
}

impl Api for Cuda {
    const DIALECT: Dialect = Dialect::Cuda;

    type Buffer = Buffer;
    type Pinned = Pinned;
    type Function = Function;
    type Event = Event;

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn allocate(&self, size: usize) -> Result<Buffer> {
        let mut address = 0;
        // SAFETY: the context is current.
        self.stream.call(&format!("allocating {size} bytes"), |driver| unsafe {
            driver.cuMemAlloc_v2(&mut address, size)
        })?;
        Ok(Buffer { address, stream: self.stream.clone() })
    }

    fn allocate_pinned(&self, size: usize) -> Result<Pinned> {
        let mut host = null_mut();
        // SAFETY: the context is current.
        self.stream.call(&format!("pinning {size} bytes"), |driver| unsafe {
            driver.cuMemHostAlloc(&mut host, size, 0)
        })?;
        Ok(Pinned { host: host.expose_provenance(), stream: self.stream.clone() })
    }

    fn address(pinned: &Pinned) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(pinned.host)
    }

    fn compile(&self, source: &str, build: Build<'_>, keep: Keep<'_>) -> Result<Function> {
        let cubin = self.nvrtc()?.compile(source, build.options)?;
        if let Some(keep) = keep {
            keep(&cubin);
        }
        // SAFETY: NVRTC has just made it for this card.
        unsafe { self.load(&cubin, build) }
    }

    fn compile_c(&self, function: &CFunction) -> Result<Module> {
        self.nvrtc()?.compile_c(function)
    }

    fn constant_bytes(&self, function: &Function, name: &CStr) -> Result<usize> {
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module is of the current context.
        self.stream.call("finding it", |driver| unsafe {
            driver.cuModuleGetGlobal_v2(&mut address, &mut bytes, function.module, name.as_ptr())
        })?;
        Ok(bytes)
    }

    unsafe fn load(&self, binary: &[u8], build: Build<'_>) -> Result<Function> {
        let mut module = Handle::NULL;
        // SAFETY: the caller vouches that this is a whole cubin, which the driver copies.
        self.stream.call("loading the kernel", |driver| unsafe {
            driver.cuModuleLoadData(&mut module, binary.as_ptr().cast())
        })?;
        let mut function = Function { handle: Handle::NULL, module, stream: self.stream.clone() };
        // SAFETY: the module is of the current context.
        self.stream.call("finding the kernel's function", |driver| unsafe {
            driver.cuModuleGetFunction(&mut function.handle, module, build.entry.as_ptr())
        })?;
        Ok(function)
    }

    unsafe fn enqueue(&self, commands: &[Command<Self>]) -> Result<()> {
        let mut commands = commands.iter().filter(|command| !command.is_empty());
        // SAFETY: the context is current, and the caller vouches for the rest.
        self.enter(|| commands.try_for_each(|it| unsafe { self.submit(&self.stream.driver, it) }))
    }

    unsafe fn enqueue_timed(&self, commands: &[Command<Self>]) -> Result<Option<Interval<Self>>> {
        let [start, end] = [self.event(driver::EVENT_DEFAULT)?, self.event(driver::EVENT_DEFAULT)?];
        self.record_event(&start)?;
        // SAFETY: the caller vouches for the commands.
        unsafe { self.enqueue(commands) }?;
        self.record_event(&end)?;
        Ok(Some([start, end]))
    }

    fn record(&self) -> Result<Event> {
        let event = self.event(driver::EVENT_DISABLE_TIMING)?;
        self.record_event(&event).map(|()| event)
    }

    fn has_passed(&self, event: &Event) -> Result<bool> {
        let mut has_passed = true;
        self.stream.call("the stream", |driver| {
            // SAFETY: the event is of the current context.
            let status = unsafe { driver.cuEventQuery(event.handle) };
            has_passed = status != NOT_READY;
            if has_passed { status } else { SUCCESS }
        })?;
        Ok(has_passed)
    }

    fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: the event is of the current context.
        self.stream.call("the stream", |driver| unsafe { driver.cuEventSynchronize(event.handle) })
    }

    fn elapsed(&self, [start, end]: &Interval<Self>) -> Option<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the events are of the current context.
        let read = self.stream.call("reading the clock", |driver| unsafe {
            driver.cuEventElapsedTime(&mut milliseconds, start.handle, end.handle)
        });
        read.ok()?;
        Duration::try_from_secs_f32(milliseconds / 1e3).ok().filter(|time| !time.is_zero())
    }
}
