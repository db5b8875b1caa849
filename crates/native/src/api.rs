//! What the device needs of CUDA or OpenCL, and the commands that it gives them.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::Value;
use kernelyard_shader::{CFunction, Dialect};
use serde::{Deserialize, Serialize};

use super::c_type::Module;
use super::library::Handle;

/// One device of an API, with one stream that runs its commands in order.
///
/// Any thread may call it, and may drop what it has made. Dropping something that an enqueued
/// command uses is safe, and may wait for the stream.
pub(crate) trait Api: Sized + Send + Sync + 'static {
    const DIALECT: Dialect;

    type Buffer: Send + Sync;
    /// Host memory that the device can copy to and from at full speed.
    type Pinned: Send + Sync;
    type Function: Send + Sync;
    /// A point in the stream.
    type Event: Send;

    /// A kernel can be given a buffer's bytes from any multiple of this. A translated shader may
    /// need less than others.
    fn alignment(&self, is_translated: bool) -> usize;

    /// A buffer whose contents are undefined.
    fn allocate(&self, size: usize) -> Result<Self::Buffer>;

    fn allocate_pinned(&self, size: usize) -> Result<Self::Pinned>;

    /// Where the host finds the bytes, for as long as `pinned` lives.
    fn address(pinned: &Self::Pinned) -> *mut u8;

    /// Compiles source text, and gives its entry point. If there is a `keep`, it gets the binary.
    fn compile(&self, source: &str, build: Build<'_>, keep: Keep<'_>) -> Result<Self::Function>;

    /// Compiles a user's function, and finds the types of its parameters.
    fn compile_c(&self, function: &CFunction) -> Result<Module>;

    /// The size of one of the `__constant__` arrays beside a function.
    fn constant_bytes(&self, function: &Self::Function, name: &CStr) -> Result<usize>;

    /// # Safety
    ///
    /// `binary` must be all that a compile gave, for this model of device and this build.
    unsafe fn load(&self, binary: &[u8], build: Build<'_>) -> Result<Self::Function>;

    /// # Safety
    ///
    /// Each range must lie within its memory, and the host must leave pinned memory alone until the
    /// command has run. A launch's parameters must match its function's, which must stay within
    /// them.
    unsafe fn enqueue(&self, commands: &[Command<Self>]) -> Result<()>;

    /// Enqueues in few launches commands that are much like those of an earlier call with this `place`.
    /// It returns how many it has enqueued, and the caller must enqueue the rest.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    unsafe fn enqueue_again(&self, _place: usize, _commands: &[&Command<Self>]) -> usize {
        0
    }

    /// Enqueues commands, and returns the events for [`Self::elapsed`], if there is work to time.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    unsafe fn enqueue_timed(&self, commands: &[Command<Self>]) -> Result<Option<Interval<Self>>>;

    /// Marks the end of all that is enqueued, and makes sure that the device will get there.
    fn record(&self) -> Result<Self::Event>;

    fn has_passed(&self, event: &Self::Event) -> Result<bool>;

    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// The length of an interval that has passed, if the device's clock gave a sane answer.
    fn elapsed(&self, interval: &Interval<Self>) -> Option<Duration>;

    /// What shares memory with the application, if this API can.
    fn interop(&self) -> Result<&dyn Interop<Self>> {
        Err(Error::call("this device cannot share memory"))
    }
}

/// The application's memory and streams on the same device.
pub(crate) trait Interop<A: Api> {
    /// A buffer that starts at this address. Dropping it frees nothing.
    fn import(&self, address: usize) -> A::Buffer;

    fn address_of(&self, buffer: &A::Buffer) -> usize;

    /// Keeps this thread's calls from spoiling any CUDA graph that the application captures.
    fn ignore_captures(&self);

    /// Until [`Self::leave`], commands go on the application's stream, behind all earlier ones. Returns
    /// an id that no other stream has had.
    ///
    /// # Safety
    ///
    /// The stream must be of this device's context, and must live until then.
    unsafe fn join(&self, stream: usize) -> Result<u64>;

    /// Marks the end of all that is enqueued, and goes back to the device's own stream. It calls
    /// `release` as soon as the application's may be destroyed.
    fn leave(&self, release: &dyn Fn()) -> Result<A::Event>;

    /// A command that does nothing unless an error flag is set. It then fills some floats with NaN, and
    /// copies the flags to the pinned memory at the address `report`, unless that is 0.
    fn spoiler(&self, flags: Slice<A>, floats: Slice<A>, report: usize) -> Result<Command<A>>;

    /// # Safety
    ///
    /// As for [`Api::enqueue`], at each of the result's launches. No command may be empty.
    unsafe fn instantiate(&self, commands: &[&Command<A>]) -> Result<Box<dyn Executable>>;
}

/// Commands as one launch. Dropping it waits for it.
pub(crate) trait Executable: Send + Sync {
    /// # Safety
    ///
    /// The stream must be of its device's context, and the same at each launch.
    unsafe fn launch(&self, stream: usize) -> Result<()>;

    fn is_idle(&self) -> bool;

    /// Waits until it is idle.
    fn wait(&self);
}

#[derive(Clone, Copy)]
pub(crate) struct Build<'a> {
    pub options: &'a [&'a str],
    pub entry: &'a CStr,
}

/// It is optional because a binary is not free: PoCL compiles a second time to make one.
pub(crate) type Keep<'a> = Option<&'a dyn Fn(&[u8])>;

pub(crate) type Interval<A> = [<A as Api>::Event; 2];

/// Some of a buffer's bytes.
pub(crate) struct Slice<A: Api> {
    pub buffer: Arc<A::Buffer>,
    pub bytes: Range<usize>,
}

impl<A: Api> Slice<A> {
    pub fn new(buffer: &Arc<A::Buffer>, bytes: Range<usize>) -> Self {
        Self { buffer: buffer.clone(), bytes }
    }
}

pub(crate) enum Command<A: Api> {
    Launch(Launch<A>),
    Library(LibraryCall),
    Fill(Slice<A>, Pattern),
    /// The two have the same length, and do not overlap.
    Copy {
        from: Slice<A>,
        to: Slice<A>,
    },
    /// Copies from the start of pinned memory.
    Upload(Arc<A::Pinned>, Slice<A>),
    /// Copies to the start of pinned memory.
    Download(Slice<A>, Arc<A::Pinned>),
}

#[derive(Clone)]
pub(crate) struct LibraryCall {
    /// Has a vendor's library enqueue its work on the stream with this handle.
    pub enqueue: Arc<dyn Fn(Handle) -> Result<()> + Send + Sync>,
    /// Equal for two calls if they do the same work on the same memory.
    pub identity: Vec<u64>,
}

/// Makes the command for a library's prepared call, given each argument and scratch tensor, and the
/// values that only a job knows.
pub(crate) struct Launcher<A: Api>(pub Box<MakeCommand<A>>);

type MakeCommand<A> = dyn Fn(Vec<Slice<A>>, Vec<Value>) -> Result<Command<A>> + Send + Sync;

#[derive(Clone, Copy)]
pub(crate) enum Pattern {
    Byte(u8),
    /// Only for a range of whole words.
    Word(u32),
}

pub(crate) struct Launch<A: Api> {
    pub function: Arc<A::Function>,
    pub call: Call<Slice<A>>,
}

/// What a function is launched with. A `P` stands for some memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct Call<P> {
    pub parameters: Vec<Parameter<P>>,
    pub workgroups: [u32; 3],
    pub local_size: [u32; 3],
    /// CUDA's dynamic shared memory.
    pub shared_bytes: u32,
    /// What is first copied to each of CUDA's `__constant__` arrays, which must have room for it.
    pub constants: Vec<(CString, P)>,
    /// Whether the function is a shader that the translator wrote.
    pub is_translated: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Parameter<P> {
    /// A pointer to these bytes, which start at a multiple of [`Api::alignment`].
    Pointer(P),
    /// A struct, passed by value.
    Value(Vec<u8>),
    /// A number, which is this many of these bytes. A launch has many, so they take no allocation.
    Number([u8; 8], usize),
    /// OpenCL's pointer to this many bytes of `__local` memory.
    Local(usize),
}

impl<P> Parameter<P> {
    pub fn value(bytes: &[u8]) -> Self {
        let mut number = [0; 8];
        let Some(start) = number.get_mut(..bytes.len()) else { return Self::Value(bytes.into()) };
        start.copy_from_slice(bytes);
        Self::Number(number, bytes.len())
    }
}

impl<P> Call<P> {
    /// The same call on other memory.
    pub fn map<Q>(&self, locate: impl Fn(&P) -> Q) -> Call<Q> {
        let Self { workgroups, local_size, shared_bytes, is_translated, .. } = *self;
        let parameters = self.parameters.iter().map(|parameter| match parameter {
            Parameter::Pointer(memory) => Parameter::Pointer(locate(memory)),
            Parameter::Value(bytes) => Parameter::Value(bytes.clone()),
            Parameter::Number(bytes, len) => Parameter::Number(*bytes, *len),
            Parameter::Local(bytes) => Parameter::Local(*bytes),
        });
        let constants = self.constants.iter().map(|(name, memory)| (name.clone(), locate(memory)));
        let (parameters, constants) = (parameters.collect(), constants.collect());
        Call { parameters, workgroups, local_size, shared_bytes, constants, is_translated }
    }
}

impl<A: Api> Command<A> {
    /// Whether it would do nothing. The APIs refuse such commands, so they skip them.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Launch(launch) => launch.call.workgroups.contains(&0),
            Self::Library(_) => false,
            Self::Fill(slice, _)
            | Self::Copy { to: slice, .. }
            | Self::Upload(_, slice)
            | Self::Download(slice, _) => slice.bytes.is_empty(),
        }
    }
}
