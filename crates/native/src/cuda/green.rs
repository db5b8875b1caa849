//! A stream to capture graphs on, which the application cannot disturb.
//!
//! While a stream of a context is capturing, waiting for that whole context is an error, on any thread.
//! So the application's `cudaDeviceSynchronize` could fail. That does not reach a green context, which
//! shares the primary one's memory and functions.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use parking_lot::Mutex;

use super::context::Stream;
use super::driver::{Driver, STREAM_NON_BLOCKING, Status};
use crate::library::{Handle, Library, functions};

const MULTIPROCESSORS: c_int = 1;
const DEFAULT_STREAM: c_uint = 1;

/// Each card's. Like its primary context, it is never destroyed.
static ALL: Mutex<Vec<(c_int, &'static Mutex<Green>)>> = Mutex::new(Vec::new());

/// A green context that has the whole card. Only one thread may use it at a time.
pub(super) struct Green {
    context: Handle,
    pub stream: Arc<Stream>,
}

/// `CUdevResource`, with room to spare. Only the driver reads it.
#[repr(C, align(8))]
pub(crate) struct Resource([u8; 512]);

// The first driver with all of these is for CUDA 12.5.
functions!(Functions {
    fn cuDeviceGetDevResource(device: c_int, resource: &mut Resource, kind: c_int) -> Status;
    fn cuDevResourceGenerateDesc(made: &mut Handle, resources: &mut Resource, count: c_uint) -> Status;
    fn cuGreenCtxCreate(made: &mut Handle, resources: Handle, device: c_int, flags: c_uint) -> Status;
    fn cuCtxFromGreenCtx(made: &mut Handle, green: Handle) -> Status;
    fn cuGreenCtxStreamCreate(made: &mut Handle, green: Handle, flags: c_uint, priority: c_int) -> Status;
});

impl Green {
    /// That of a card, whose primary context is given.
    pub fn of(
        driver: &Arc<Driver>,
        device: c_int,
        primary: Handle,
    ) -> Result<&'static Mutex<Self>> {
        let mut all = ALL.lock();
        if let Some(&(_, known)) = all.iter().find(|(card, _)| *card == device) {
            return Ok(known);
        }
        let new = &*Box::leak(Box::new(Mutex::new(Self::new(driver, device, primary)?)));
        all.push((device, new));
        Ok(new)
    }

    fn new(driver: &Arc<Driver>, device: c_int, primary: Handle) -> Result<Self> {
        let library = Library::open(super::DRIVER).ok_or_else(|| Error::device("it is not found"));
        let api = library.and_then(Functions::load).map_err(|error| error.at("the driver"))?;
        let check = |status| driver.check("making a green context", status);
        let (mut all, [mut resources, mut green, mut context, mut stream]) =
            (Resource([0; 512]), [Handle::NULL; 4]);
        // SAFETY: the device is the driver's, and each call gets what an earlier one has made.
        unsafe {
            check(api.cuDeviceGetDevResource(device, &mut all, MULTIPROCESSORS))?;
            check(api.cuDevResourceGenerateDesc(&mut resources, &mut all, 1))?;
            check(api.cuGreenCtxCreate(&mut green, resources, device, DEFAULT_STREAM))?;
            check(api.cuCtxFromGreenCtx(&mut context, green))?;
            check(api.cuGreenCtxStreamCreate(&mut stream, green, STREAM_NON_BLOCKING, 0))?;
        }
        Ok(Self { context, stream: Stream::with_handle(driver, primary, stream).into() })
    }

    /// Runs code with it current. The driver changes a node of a graph that was captured here only so.
    pub fn enter(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let driver = &self.stream.driver;
        // SAFETY: it is never destroyed, and its lock keeps other threads out.
        driver.check("entering a context", unsafe { driver.cuCtxPushCurrent_v2(self.context) })?;
        let outcome = work();
        // SAFETY: this thread has just pushed it.
        unsafe { driver.cuCtxPopCurrent_v2(&mut Handle::default()) };
        outcome
    }
}
