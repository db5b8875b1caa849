//! The library, through its public API.

mod calls;
mod check;
mod compiling;
mod constraints;
mod kernel_files;
mod learning;
mod lifecycle;
mod limits;
mod operations;
mod ordering;
mod passes;
mod profiles;
mod registry;
mod reload;
mod shaders;
mod signatures;
mod support;
mod templates;
mod wrong_kernels;
