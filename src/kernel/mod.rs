//! Kernel files on disk and formulas, on top of the core's operations and kernels.

mod elementwise;
mod file;
mod load;
#[cfg(test)]
mod tests;

pub use file::KernelFile;
pub use kernelyard_core::kernel::*;

pub(crate) use elementwise::{
    EXP_SOURCE, MAX_FORMULAS, MAX_STRIDED_RANK, exp, formula_function, formula_library,
};
pub(crate) use file::FileStamps;
pub(crate) use kernelyard_shader as shader;
