//! The built-in operations. Each is a kernel file, in the same format as a user's.
//!
//! Where a family shares its text, a `$name` in it stands for what differs.

/// A file with these shaders from beside the caller, and these functions from its `cpu.rs`.
macro_rules! kernel_file {
    ($name:expr, $toml:expr, [$($source:literal),*], [$($function:ident),*]) => {
        crate::kernel::KernelFile::built_in(&format!("(built-in {})", $name), $toml)
            $(.source($source, include_str!($source)))*
            $(.function(stringify!($function), include_str!("cpu.rs"), cpu::$function))*
    };
}

mod attention;
mod conv2d;
mod elementwise;
mod matmul;
mod movement;
mod norm;
mod numbers;
mod reduce;
mod softmax;

use crate::kernel::KernelFile;

pub(crate) fn files() -> impl Iterator<Item = KernelFile> {
    (matmul::files().into_iter())
        .chain(elementwise::files())
        .chain([softmax::file(), attention::file(), conv2d::file()])
        .chain(norm::files())
        .chain(reduce::files())
        .chain(movement::files())
}
