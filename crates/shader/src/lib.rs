//! From the text of a shader to something that a device can compile.
//!
//! A [`ShaderSource`] is a file of WGSL, GLSL or SPIR-V. For each variant it is expanded as a
//! template, preprocessed, parsed, and bound to the operation's arguments, which gives a [`Shader`]. For
//! CUDA and OpenCL, [`translate`] turns that into C. A back end keeps what it compiles in
//! [`CompiledKernels`], and its [`LaunchCache`] turns each job into commands.
//!
//! A [`CSource`] is a user's own file of CUDA or OpenCL. Each variant of it gives a [`CFunction`],
//! which is kept and launched in the same way.
//!
//! This crate is a part of `kernelyard`, and has no stable API of its own.

#![warn(clippy::undocumented_unsafe_blocks)]

mod access;
mod binary_cache;
mod bind;
mod c;
mod c_source;
mod compiled;
mod complexity;
mod conditions;
mod draft;
mod encode;
mod error_flags;
mod expand;
mod fault;
mod glsl;
mod guard;
mod include;
mod launch;
mod launch_cache;
mod layout;
mod memory;
mod preprocess;
mod reflect;
mod scatter;
mod shader;
mod source;
mod spirv;
mod stack;
mod structs;
mod template;
mod texture;
mod tokens;
mod tool;
mod uniform;
mod wgsl;

pub use self::spirv::{Requirement, Spirv};
pub use binary_cache::{BinaryCache, BinaryKey};
pub use bind::{Binding, Extent, PADDING, Resource, Values, padded};
pub use c::{Barriers, Dialect, ENTRY, Options, barriers, translate};
pub use c_source::{CArgument, CFunction, CSource};
pub use compiled::{Compiled, CompiledKernels, Pass, ShaderCompiler};
pub use draft::draft;
pub use encode::{Argument, Arguments, Commands, EncodedRun, Encoder, Purpose, Run};
pub use error_flags::{FlagWords, SOFTWARE_LOOP_ITERATIONS, TOO_MANY_WORKGROUPS, check_flags};
pub use fault::Fault;
pub use launch::{c_functions, dry_run, shaders};
pub use launch_cache::LaunchCache;
pub use memory::Memory;
pub use shader::{Code, Shader};
pub use source::ShaderSource;
pub use stack::{MAX_STACK_BYTES, with_stack_for};
pub use template::render;
pub use texture::{Dimension, TextureSpec, TextureVariable, sampled_kind};
pub use wgsl::read_wgsl;
