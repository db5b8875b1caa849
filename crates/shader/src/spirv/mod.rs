//! Reading and rewriting SPIR-V. The driver compiles it, so it is changed as little as possible on
//! the way.

mod access;
mod bind;
mod constants;
mod guard;
mod module;
mod parse;
mod reflect;
#[cfg(test)]
mod tests;
mod translate;
mod writer;
mod zero;

pub use module::{Requirement, Spirv};
pub(super) use parse::validate;
