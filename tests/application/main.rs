//! A runtime on the application's own wgpu device.

mod application;
mod buffers;
mod device;
mod styles;
#[expect(dead_code, reason = "most of it is for the tests of the API")]
#[path = "../api/support.rs"]
mod support;
mod textures;
