//! The copy to or from a strided view, which the runtime adds around kernels that cannot read one.

mod cpu;

use crate::kernel::KernelFile;

pub(super) fn file() -> KernelFile {
    kernel_file!("kernelyard.strided_copy", include_str!("kernels.toml"), ["copy.wgsl"], [rows])
}
