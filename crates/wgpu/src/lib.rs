//! The back end for Vulkan, Metal and Direct3D 12, through wgpu.
//!
//! This crate is a part of `kernelyard`, and has no stable API of its own.

#![warn(clippy::undocumented_unsafe_blocks)]

mod adapter;
mod adopted;
mod application;
mod batch;
mod blit;
mod compile;
mod encode;
mod error_scope;
mod gpu;
mod memory;
mod pipeline;
mod pipeline_cache;
mod staging;
mod status;
mod stopwatch;
mod submitted;
#[cfg(test)]
mod tests;
mod texture;
mod texture_copy;
mod timestamps;

pub use adapter::{Adapter, adapters, useful_features};
pub use application::{Application, buffer_of};
pub use gpu::Gpu;
