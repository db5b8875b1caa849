//! The library, through its public API.

mod calls;
mod check;
mod compiling;
mod constraints;
mod elementwise;
mod faults;
mod fuzz;
mod glsl;
mod hard_data;
mod kernel_files;
mod learning;
mod lifecycle;
mod limits;
mod memory;
mod misbinding;
#[path = "../support/mutate.rs"]
mod mutate;
mod native;
mod numbers;
mod operations;
mod ordering;
mod passes;
mod planted;
mod prepared;
mod profiles;
mod registry;
mod reload;
mod revisions;
mod scheduling;
mod shaders;
mod signatures;
mod support;
mod templates;
mod trace;
mod views;
mod wrong_kernels;
