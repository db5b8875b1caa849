//! The back end for CUDA and OpenCL. Their libraries are loaded at run time.
//!
//! One device, `gpu`, serves both APIs through the trait in `api`. It runs WGSL, which
//! `kernelyard_shader` translates, and users' own .cu and .cl files. Those are tried in a `helper`
//! process. On CUDA it also calls cuBLASLt and cuDNN.
//!
//! This crate is a part of `kernelyard`, and has no stable API of its own.

#![warn(clippy::undocumented_unsafe_blocks)]

mod adapter;
mod api;
mod batch;
mod blocking;
mod c_pipeline;
mod c_type;
mod capture;
mod compile;
pub mod cuda;
mod encode;
mod gpu;
mod helper;
mod isolate;
mod library;
mod memory;
pub mod opencl;
mod share;
mod staging;
mod stream;
#[cfg(test)]
mod tests;

pub use adapter::{Adapter, Settings};
pub use helper::{serve_as_helper, set_helper_command};
