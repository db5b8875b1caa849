//! The application's memory and streams, in the card's primary context.
//!
//! A job on shared memory is launched on the application's stream itself, which costs less than events
//! to and from another. The device's commands still run in one order: where two in a row are on
//! different streams, the second stream waits for an event on the first.

use std::ffi::CStr;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};

use super::context::{Buffer, Cuda, Event, Function, Stream};
use super::driver::{self, Address, Driver, SUCCESS, Status};
use super::graph::Standalone;
use crate::api::{Api, Build, Call, Command, Executable, Interop, Launch, Parameter, Slice};
use crate::library::Handle;

/// The id of the default stream, which is never destroyed or captured.
const DEFAULT_STREAM: u64 = u64::MAX;

/// `CU_STREAM_PER_THREAD`. Here it would be the wrong thread's. Every such stream is ordered with the
/// default one, so that stands in for it, and for `CU_STREAM_LEGACY` below it.
const PER_THREAD: usize = 2;

/// Sets every bit of some 16-bit words, if either of two flags is set. That is NaN in every float type.
/// Its first thread also copies all four flags to `report`, if there is one, with those two last.
const SPOIL: &CStr = c"
.version 7.0
.target sm_50
.address_size 64
.visible .entry kernelyard_spoil(.param .u64 flags, .param .u64 start, .param .u64 bytes, .param .u64 report) {
    .reg .u32 first, second, thread, block;
    .reg .u64 address, at, end, offset, flag_pair;
    .reg .u16 ones;
    .reg .pred is_done, is_silent;
    ld.param.u64 address, [flags];
    ld.global.u32 first, [address];
    ld.global.u32 second, [address+4];
    or.b32 first, first, second;
    setp.eq.u32 is_done, first, 0;
    @is_done ret;
    mov.u32 thread, %tid.x;
    mov.u32 block, %ctaid.x;
    mad.lo.u32 thread, block, 256, thread;
    ld.param.u64 at, [report];
    setp.eq.u64 is_silent, at, 0;
    setp.ne.or.u32 is_silent, thread, 0, is_silent;
    @is_silent bra reported;
    ld.global.u64 flag_pair, [address+8];
    st.volatile.u64 [at+8], flag_pair;
    membar.sys;
    ld.global.u64 flag_pair, [address];
    st.volatile.u64 [at], flag_pair;
reported:
    ld.param.u64 at, [start];
    ld.param.u64 end, [bytes];
    add.u64 end, end, at;
    mul.wide.u32 offset, thread, 2;
    add.u64 at, at, offset;
    mov.u16 ones, 0xffff;
again:
    setp.ge.u64 is_done, at, end;
    @is_done ret;
    st.global.u16 [at], ones;
    add.u64 at, at, 32768;
    bra again;
}";

/// The blocks and threads that `SPOIL` is written for.
const SPOIL_GRID: [u32; 2] = [64, 256];

/// Which stream has the end of the device's commands.
#[derive(Default)]
pub(super) struct Order {
    /// The application's stream that commands go to now.
    joined: Option<Handle>,
    /// The id of the application's stream that is known to be behind every command so far.
    latest: Option<u64>,
    /// An event at the end of that stream, if the device's own has yet to wait for it. The event may
    /// be used again meanwhile, but only to mark a later command.
    owed: Option<Handle>,
}

impl Stream {
    /// The stream that the next command goes to, which is behind all earlier ones.
    ///
    /// # Safety
    ///
    /// The context must be current.
    pub unsafe fn next(&self, is_work: bool) -> Result<Handle> {
        let mut order = self.order.lock();
        if let Some(joined) = order.joined {
            return Ok(joined);
        }
        if is_work {
            order.latest = None;
        }
        // SAFETY: the caller vouches for the context.
        self.driver.check("ordering two streams", unsafe { self.catch_up(&mut order) })?;
        Ok(self.handle)
    }

    /// Waits for every command so far.
    ///
    /// # Safety
    ///
    /// The context must be current.
    pub unsafe fn synchronize(&self) {
        let mut order = self.order.lock();
        // SAFETY: the caller vouches for the context. A joined stream lives while the lock is held.
        unsafe {
            self.catch_up(&mut order);
            if let Some(joined) = order.joined {
                put_behind(&self.driver, self.handle, joined);
            }
            drop(order);
            self.driver.cuStreamSynchronize(self.handle);
        }
    }

    /// # Safety
    ///
    /// The context must be current.
    unsafe fn catch_up(&self, order: &mut Order) -> Status {
        // SAFETY: events are destroyed only with this stream.
        let wait = |event| unsafe { self.driver.cuStreamWaitEvent(self.handle, event, 0) };
        order.owed.take().map_or(SUCCESS, wait)
    }
}

pub(super) fn handle_of(stream: usize) -> Handle {
    if stream <= PER_THREAD { Handle::NULL } else { Handle::at(stream) }
}

/// Makes one stream wait for all that another has now.
///
/// # Safety
///
/// Both must be of the current context.
unsafe fn put_behind(driver: &Driver, later: Handle, earlier: Handle) -> Status {
    let mut event = Handle::NULL;
    // SAFETY: the caller vouches for the streams. The driver keeps an event until its waits have ended.
    unsafe {
        let made = driver.cuEventCreate(&mut event, driver::EVENT_DISABLE_TIMING);
        if made != SUCCESS {
            return made;
        }
        let status = match driver.cuEventRecord(event, earlier) {
            SUCCESS => driver.cuStreamWaitEvent(later, event, 0),
            failure => failure,
        };
        driver.cuEventDestroy_v2(event);
        status
    }
}

impl Cuda {
    /// # Safety
    ///
    /// As for [`Interop::join`], and the context must be current.
    unsafe fn identify(&self, stream: Handle) -> Result<u64> {
        if stream == Handle::NULL {
            return Ok(DEFAULT_STREAM);
        }
        let (driver, mut capture, mut id) = (&self.stream.driver, 0, 0);
        // SAFETY: the caller vouches for the stream.
        unsafe {
            driver.check("joining a stream", driver.cuStreamIsCapturing(stream, &mut capture))?;
            if capture != 0 {
                return Err(Error::call(
                    "the stream is capturing a CUDA graph, in which no job can run; \
                     record a graph of kernelyard's own instead",
                ));
            }
            driver.check("joining a stream", driver.cuStreamGetId(stream, &mut id)).map(|()| id)
        }
    }

    fn spoil(&self) -> Result<Arc<Function>> {
        let build = Build { options: &[], entry: c"kernelyard_spoil" };
        // SAFETY: the driver takes text that ends in a NUL in place of a binary, and checks it.
        let load = || unsafe { self.load(SPOIL.to_bytes_with_nul(), build) }.map(Arc::new);
        self.spoil.get_or_init(load).clone()
    }
}

impl Interop<Self> for Cuda {
    fn import(&self, address: usize) -> Buffer {
        Buffer { address: address as Address, stream: None }
    }

    fn address_of(&self, buffer: &Buffer) -> usize {
        buffer.address as usize
    }

    fn ignore_captures(&self) {
        let mut mode = driver::STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it changes only a setting of this thread.
        let relax =
            |driver: &Driver| unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
        let _ = self.stream.call("ignoring captures", relax);
    }

    unsafe fn join(&self, stream: usize) -> Result<u64> {
        let stream = handle_of(stream);
        let (own, driver) = (&*self.stream, &*self.stream.driver);
        // SAFETY: the context is current, and the caller vouches for the stream.
        self.enter(|| unsafe {
            let (id, mut order) = (self.identify(stream)?, own.order.lock());
            if order.latest != Some(id) {
                driver.check("ordering two streams", own.catch_up(&mut order))?;
                driver.check("ordering two streams", put_behind(driver, stream, own.handle))?;
            }
            (order.joined, order.latest) = (Some(stream), Some(id));
            Ok(id)
        })
    }

    fn leave(&self, release: &dyn Fn()) -> Result<Event> {
        let is_default = self.stream.order.lock().joined == Some(Handle::NULL);
        if is_default {
            release();
        }
        let end = self.record();
        let mut order = self.stream.order.lock();
        (order.joined, order.owed) = (None, end.as_ref().ok().map(|event| event.handle));
        drop(order);
        if !is_default && end.is_ok() {
            release();
        }
        end
    }

    fn spoiler(
        &self,
        flags: Slice<Self>,
        floats: Slice<Self>,
        report: usize,
    ) -> Result<Command<Self>> {
        let [bytes, report] =
            [floats.bytes.len(), report].map(|it| Parameter::value(&(it as u64).to_ne_bytes()));
        let call = Call {
            parameters: vec![Parameter::Pointer(flags), Parameter::Pointer(floats), bytes, report],
            workgroups: [SPOIL_GRID[0], 1, 1],
            local_size: [SPOIL_GRID[1], 1, 1],
            shared_bytes: 0,
            constants: Vec::new(),
            is_translated: false,
        };
        Ok(Command::Launch(Launch { function: self.spoil()?, call }))
    }

    unsafe fn instantiate(&self, commands: &[&Command<Self>]) -> Result<Box<dyn Executable>> {
        let graphs = self.graphs.as_ref().map_err(Error::clone)?;
        // SAFETY: the context is current, and the caller vouches for the commands.
        let graph = self.enter(|| unsafe { graphs.lock().instantiate(commands) })?;
        Ok(Box::new(Standalone { graph, end: self.event(driver::EVENT_DISABLE_TIMING)? }))
    }
}
