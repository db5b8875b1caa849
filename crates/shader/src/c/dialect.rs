//! The two languages that WGSL is translated to.

use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// CUDA C++, as NVRTC 12 takes it. Subgroups need `sm_70`, and cooperative matrices `sm_80`.
    Cuda,
    /// OpenCL C 1.2.
    OpenCl,
}

impl Dialect {
    /// They allow fused multiply-adds and division to 2 ulp, as WGSL does. They keep NaN
    /// and infinities.
    pub fn compiler_options(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["--std=c++17", "--prec-div=false", "--prec-sqrt=false", "-w"],
            Self::OpenCl => &["-cl-std=CL1.2", "-cl-mad-enable", "-w"],
        }
    }

    /// Both preludes define the same names.
    pub(super) fn prelude(self) -> &'static str {
        match self {
            Self::Cuda => include_str!("prelude/cuda.cuh"),
            Self::OpenCl => include_str!("prelude/opencl.cl"),
        }
    }
}

impl fmt::Display for Dialect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Cuda => "CUDA",
            Self::OpenCl => "OpenCL C",
        })
    }
}
