//! The built-in operations. Each is a kernel file, registered as a user's would be.

mod add;
mod matmul;
mod softmax;

use crate::kernel::KernelFile;

pub(crate) fn files() -> [KernelFile; 3] {
    [matmul::file(), add::file(), softmax::file()]
}
