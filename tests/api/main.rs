//! The library, through its public API.

mod calls;
mod kernel_files;
mod learning;
mod lifecycle;
mod operations;
mod ordering;
mod profiles;
mod support;
