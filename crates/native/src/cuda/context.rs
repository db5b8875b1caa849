//! A stream in a card's primary context, which the host and its other libraries may share.

use std::ffi::{CStr, c_int, c_uint};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kernelyard_core::error::{Error, Result};
use kernelyard_shader::{CFunction, Dialect};
use parking_lot::Mutex;

use super::driver::{self, Address, Attribute, Driver, FATAL_ERROR, NOT_READY, SUCCESS, Status};
use super::gate::Gate;
use super::graph::Graphs;
use super::green::Green;
use super::interop::Order;
use super::launch::Target;
use super::nvrtc::Nvrtc;
use crate::api::{Api, Build, Command, Interop, Interval, Keep, Slice};
use crate::c_type::Module;
use crate::library::Handle;

/// What `cuMemAlloc` gives, and so what a kernel may assume of any pointer.
const ALIGNMENT: usize = 256;

/// What a translated shader needs: that of a cooperative matrix.
const SHADER_ALIGNMENT: usize = 32;

/// The first cards on which kernels can overlap.
const OVERLAP_MAJOR: c_int = 9;

pub(crate) struct Cuda {
    pub(super) graphs: Result<Mutex<Graphs>>,
    pub(super) stream: Arc<Stream>,
    /// A helper process has none, since it is sent binaries.
    nvrtc: Option<Arc<Nvrtc>>,
    /// The first timed order loads it.
    gate: OnceLock<Option<Gate>>,
    pub(super) spoil: OnceLock<Result<Arc<Function>>>,
}

pub(super) struct Stream {
    pub driver: Arc<Driver>,
    /// Retained and never released, since the last release would reset it.
    context: Handle,
    pub handle: Handle,
    pub order: Mutex<Order>,
    /// Events that are not in use, with their flags.
    spare_events: Mutex<Vec<(Handle, c_uint)>>,
}

impl Stream {
    fn new(driver: &Arc<Driver>, context: Handle) -> Result<Self> {
        let mut handle = Handle::NULL;
        let mut stream = Self::with_handle(driver, context, handle);
        // SAFETY: the context is current.
        stream.call("making a stream", |driver| unsafe {
            driver.cuStreamCreate(&mut handle, driver::STREAM_NON_BLOCKING)
        })?;
        stream.handle = handle;
        Ok(stream)
    }

    pub fn with_handle(driver: &Arc<Driver>, context: Handle, handle: Handle) -> Self {
        let (order, spare_events) = Default::default();
        Self { driver: driver.clone(), context, handle, order, spare_events }
    }

    /// Makes a call with the context current. Any thread may get here, the host's too, so that
    /// thread's own context is put back afterwards.
    pub fn call(&self, action: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        let (driver, mut current) = (&*self.driver, Handle::NULL);
        // SAFETY: it only reads a setting of this thread.
        if unsafe { driver.cuCtxGetCurrent(&mut current) } == SUCCESS && current == self.context {
            return driver.check(action, call(driver));
        }
        // SAFETY: the context is never released.
        let entered = unsafe { driver.cuCtxPushCurrent_v2(self.context) };
        driver.check("entering the context", entered)?;
        let status = call(driver);
        // SAFETY: this thread has just pushed it.
        unsafe { driver.cuCtxPopCurrent_v2(&mut current) };
        driver.check(action, status)
    }

    /// Frees something once the commands that may use it have run.
    fn free(&self, free: impl FnOnce(&Driver) -> Status) {
        let _ = self.call("freeing", |driver| {
            // SAFETY: the context is current.
            unsafe { self.synchronize() };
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
    pub(super) address: Address,
    /// An imported buffer has none.
    pub(super) stream: Option<Arc<Stream>>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            // SAFETY: it came from `cuMemAlloc`, and no command uses it any more.
            stream.free(|driver| unsafe { driver.cuMemFree_v2(self.address) });
        }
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
    pub(super) handle: Handle,
    pub(super) module: Handle,
    stream: Arc<Stream>,
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: this is the module's only function in use, and no command uses it any more.
        self.stream.free(|driver| unsafe { driver.cuModuleUnload(self.module) });
    }
}

pub(crate) struct Event {
    pub(super) handle: Handle,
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
        let (mut context, mut major) = (Handle::NULL, 0);
        // SAFETY: the device is the driver's.
        let status = unsafe {
            driver.cuDeviceGetAttribute(&mut major, Attribute::ComputeCapabilityMajor, device);
            driver.cuDevicePrimaryCtxRetain(&mut context, device)
        };
        driver.check("making a context", status)?;
        let overlaps = major >= OVERLAP_MAJOR;
        let log = |error: &Error| tracing::info!("no CUDA graph is used: {error}");
        let green = Green::of(&driver, device, context).inspect_err(log);
        let graphs = green.map(|green| Graphs::new(green, overlaps).into());
        Ok(Self {
            graphs,
            stream: Stream::new(&driver, context)?.into(),
            nvrtc,
            gate: OnceLock::new(),
            spoil: OnceLock::new(),
        })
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

    fn gate(&self) -> Option<&Gate> {
        let warn = |error: &Error| tracing::warn!("short kernels will be timed roughly: {error}");
        self.gate.get_or_init(|| Gate::new(self).inspect_err(warn).ok()).as_ref()
    }

    /// An event with these flags, which has yet to be recorded.
    pub(super) fn event(&self, flags: c_uint) -> Result<Event> {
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
        let driver = &self.stream.driver;
        // SAFETY: the event and the stream are of the current context.
        self.enter(|| unsafe {
            let status = driver.cuEventRecord(event.handle, self.stream.next(false)?);
            driver.check("recording an event", status)
        })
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

    fn alignment(&self, is_translated: bool) -> usize {
        if is_translated { SHADER_ALIGNMENT } else { ALIGNMENT }
    }

    fn allocate(&self, size: usize) -> Result<Buffer> {
        let mut address = 0;
        // SAFETY: the context is current.
        self.stream.call(&format!("allocating {size} bytes"), |driver| unsafe {
            driver.cuMemAlloc_v2(&mut address, size)
        })?;
        Ok(Buffer { address, stream: Some(self.stream.clone()) })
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
        self.enter(|| unsafe {
            let (driver, stream) = (&*self.stream.driver, self.stream.next(true)?);
            let target = Target { driver, stream, overlaps: false };
            commands.try_for_each(|it| target.submit(it))
        })
    }

    unsafe fn enqueue_again(&self, place: usize, commands: &[&Command<Self>]) -> usize {
        let Ok(graphs) = &self.graphs else { return 0 };
        // SAFETY: the context is current, and the caller vouches for the rest.
        let launch =
            || unsafe { Ok(graphs.lock().launch(place, commands, self.stream.next(true)?)) };
        self.enter(launch).unwrap_or(0)
    }

    unsafe fn enqueue_timed(&self, commands: &[Command<Self>]) -> Result<Option<Interval<Self>>> {
        let [start, end] = [self.event(driver::EVENT_DEFAULT)?, self.event(driver::EVENT_DEFAULT)?];
        let enqueue = || {
            self.record_event(&start)?;
            // SAFETY: the caller vouches for the commands.
            unsafe { self.enqueue(commands) }?;
            self.record_event(&end)
        };
        match self.gate() {
            Some(gate) => gate.hold(self, enqueue)?,
            None => enqueue()?,
        }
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

    fn interop(&self) -> Result<&dyn Interop<Self>> {
        Ok(self)
    }
}
