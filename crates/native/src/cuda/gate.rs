//! Keeps the host's time out of a measurement.
//!
//! On an idle stream an event passes at once, so the time between two events would include all that
//! the host does to launch the work between them. A library takes longer over that than a short
//! kernel runs. So a timed order waits behind a small kernel until all of it is enqueued.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kernelyard_core::error::Result;

use super::context::{Cuda, Function, Pinned};
use crate::api::{Api, Build, Call, Command, Launch, Parameter};

/// Spins until the counter has reached a ticket. It gives up after 250 µs, because the host may itself
/// be waiting for the device, as it does to load a library's kernel. It is PTX so that a helper
/// process, which has no NVRTC, can load it.
const SOURCE: &CStr = c"
.version 7.0
.target sm_50
.address_size 64
.visible .entry kernelyard_gate(.param .u64 counter, .param .u64 ticket) {
    .reg .u64 address, wanted, reached, now, deadline;
    .reg .pred is_shut;
    ld.param.u64 address, [counter];
    ld.param.u64 wanted, [ticket];
    mov.u64 now, %globaltimer;
    add.u64 deadline, now, 250000;
again:
    ld.volatile.u64 reached, [address];
    mov.u64 now, %globaltimer;
    setp.lt.u64 is_shut, reached, wanted;
    setp.lt.and.u64 is_shut, now, deadline, is_shut;
    @is_shut bra again;
    ret;
}";

pub(super) struct Gate {
    function: Arc<Function>,
    /// How often it has been opened. The device reads it where it is.
    counter: Pinned,
}

impl Gate {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let build = Build { options: &[], entry: c"kernelyard_gate" };
        // SAFETY: the driver takes text that ends in a NUL in place of a binary, and checks it.
        let function = Arc::new(unsafe { cuda.load(SOURCE.to_bytes_with_nul(), build) }?);
        let counter = cuda.allocate_pinned(size_of::<u64>())?;
        // SAFETY: the memory is as large as a u64, starts a page, and is not shared yet.
        unsafe { Cuda::address(&counter).cast::<u64>().write(0) };
        Ok(Self { function, counter })
    }

    /// The stream starts nothing that `enqueue` gives it until that has returned.
    pub fn hold(&self, cuda: &Cuda, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        let address = Cuda::address(&self.counter);
        // SAFETY: it is aligned and initialised, and the host reaches it only as an atomic.
        let counter = unsafe { AtomicU64::from_ptr(address.cast()) };
        let ticket = counter.load(Ordering::Relaxed) + 1;
        let values = [address.addr() as u64, ticket];
        let call = Call {
            parameters: values.map(|value| Parameter::Value(value.to_ne_bytes().into())).into(),
            workgroups: [1; 3],
            local_size: [1; 3],
            shared_bytes: 0,
            constants: Vec::new(),
            is_translated: false,
        };
        let launch = Command::Launch(Launch { function: self.function.clone(), call });
        // SAFETY: those are its two parameters. Pinned memory has the same address on the device, and
        // is freed only once the stream is idle.
        let outcome = unsafe { cuda.enqueue(&[launch]) }.and_then(|()| enqueue());
        counter.store(ticket, Ordering::Release);
        outcome
    }
}
