//! A stack that is deep enough for a compiler, which recurses as deep as its input nests.

use kernelyard_core::error::{Error, Result, panic_message};
use naga::Span;

use super::fault::Fault;

/// A short input cannot nest far, so the stack grows with the input's length.
const STACK_BYTES_PER_BYTE: usize = 8 << 10;
const MIN_STACK_BYTES: usize = 16 << 20;

/// Enough for the most deeply nested input that is accepted.
pub const MAX_STACK_BYTES: usize = 256 << 20;

/// Compiles an input of this many bytes on a stack that is large enough, whatever the caller's is.
pub fn with_stack_for<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> Result<T> {
    let size = bytes.saturating_mul(STACK_BYTES_PER_BYTE).saturating_add(MIN_STACK_BYTES);
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(size.min(MAX_STACK_BYTES))
            .spawn_scoped(scope, work);
        let thread = thread.map_err(|error| {
            Error::device(format!("cannot start a thread: {error}")).with_source(error)
        })?;
        thread.join().map_err(|panic| {
            Error::kernel(format!("the shader compiler panicked: {}", panic_message(&*panic)))
        })
    })
}

/// [`with_stack_for`], for work that fails with a [`Fault`]. A panic becomes a fault too.
pub(super) fn try_with_stack_for<T: Send>(
    bytes: usize,
    work: impl FnOnce() -> Result<T, Fault> + Send,
) -> Result<T, Fault> {
    with_stack_for(bytes, work).map_err(|error| (Span::UNDEFINED, error.to_string()))?
}
