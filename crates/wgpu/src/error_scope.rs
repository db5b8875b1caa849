//! Turning the errors that wgpu raises out of band into `Result`s.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use kernelyard_core::error::{Error, ErrorKind, Result};

pub(super) fn allocate(
    device: &wgpu::Device,
    size: u64,
    usage: wgpu::BufferUsages,
    mapped_at_creation: bool,
) -> Result<wgpu::Buffer> {
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation };
    capture_errors(device, || device.create_buffer(&descriptor)).map_err(|error| {
        from_wgpu(ErrorKind::OutOfMemory, error).at(format!("cannot allocate {size} bytes"))
    })
}

/// Makes wgpu calls on this thread, and returns the first error that they raise.
pub(super) fn capture_errors<T>(
    device: &wgpu::Device,
    calls: impl FnOnce() -> T,
) -> Result<T, wgpu::Error> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};

    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let value = calls();
    // Outside a browser a scope's future is ready at once, so it needs no executor.
    let pop = |scope: wgpu::ErrorScopeGuard| match pin!(scope.pop())
        .poll(&mut Context::from_waker(Waker::noop()))
    {
        Poll::Ready(error) => error,
        Poll::Pending => None,
    };
    scopes.into_iter().rev().map(pop).fold(None, Option::or).map_or(Ok(value), Err)
}

pub(super) fn from_wgpu(kind: ErrorKind, error: wgpu::Error) -> Error {
    // wgpu spreads a message over many indented lines.
    let one_line = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    Error::new(kind, one_line).with_source(error)
}
