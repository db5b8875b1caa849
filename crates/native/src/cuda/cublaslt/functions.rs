//! The functions and numbers of cublasLt.h. Every release for CUDA 12 or 13 has them.

use std::ffi::{CStr, c_char, c_int, c_void};

use kernelyard_core::error::{Error, Result};

use crate::cuda::driver::Address;
use crate::library::{Handle, functions};

pub(super) type Status = c_int;

/// `cudaDataType`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(i32)]
pub(crate) enum Type {
    F32 = 0,
    F16 = 2,
    I8 = 3,
    I32 = 10,
    Bf16 = 14,
}

/// Neither allows TF32, or sums in 16 bits.
pub(super) const COMPUTE_32F: c_int = 68;
pub(super) const COMPUTE_32I: c_int = 72;

pub(super) const COMPUTE_32F_FAST_TF32: c_int = 77;

pub(super) const LAYOUT_BATCH_COUNT: c_int = 5;
pub(super) const LAYOUT_BATCH_OFFSET: c_int = 6;

pub(super) const DESC_TRANSPOSE_A: c_int = 3;
pub(super) const DESC_TRANSPOSE_B: c_int = 4;
pub(super) const DESC_EPILOGUE: c_int = 7;
pub(super) const DESC_BIAS_POINTER: c_int = 8;

pub(super) const EPILOGUE_NONE: u32 = 1;
pub(super) const EPILOGUE_RELU: u32 = 2;
pub(super) const EPILOGUE_BIAS: u32 = 4;
pub(super) const EPILOGUE_GELU: u32 = 32;

pub(super) const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
pub(super) const PREF_REDUCTION_MASK: c_int = 3;
pub(super) const PREF_NUMERICAL_MASK: c_int = 12;

/// How the parts of a split sum are added up. All but this one round each to the output's type.
pub(super) const REDUCTION_IN_COMPUTE_TYPE: u32 = 2;
pub(super) const REDUCTION_ANY: u32 = 7;

pub(super) const CAP_NUMERICAL_FLAGS: c_int = 15;
pub(super) const NUMERICAL_TENSOR_CORES: u64 = 0xfe;
pub(super) const NUMERICAL_SUMS_IN_F16: u64 = 1 << 8;
pub(super) const NUMERICAL_INPUTS_IN_16_BITS: u64 = 3 << 16;

/// `cublasLtMatmulAlgo_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Algorithm([u64; 8]);

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Suggestion {
    pub algorithm: Algorithm,
    pub workspace_bytes: usize,
    pub status: Status,
    waves: f32,
    reserved: [c_int; 4],
}

functions!(Functions {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusName(status: Status) -> *const c_char;
    fn cublasLtCreate(handle: &mut Handle) -> Status;
    fn cublasLtDestroy(handle: Handle) -> Status;
    fn cublasLtMatrixLayoutCreate(
        layout: &mut Handle, kind: Type, rows: u64, columns: u64, leading: i64,
    ) -> Status;
    fn cublasLtMatrixLayoutSetAttribute(
        layout: Handle, attribute: c_int, value: *const c_void, bytes: usize,
    ) -> Status;
    fn cublasLtMatrixLayoutDestroy(layout: Handle) -> Status;
    fn cublasLtMatmulDescCreate(operation: &mut Handle, compute: c_int, scale: Type) -> Status;
    fn cublasLtMatmulDescSetAttribute(
        operation: Handle, attribute: c_int, value: *const c_void, bytes: usize,
    ) -> Status;
    fn cublasLtMatmulDescDestroy(operation: Handle) -> Status;
    fn cublasLtMatmulPreferenceCreate(preference: &mut Handle) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(
        preference: Handle, attribute: c_int, value: *const c_void, bytes: usize,
    ) -> Status;
    fn cublasLtMatmulPreferenceDestroy(preference: Handle) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: Handle, operation: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
        preference: Handle, wanted: c_int, suggestions: *mut Suggestion, count: &mut c_int,
    ) -> Status;
    fn cublasLtMatmulAlgoInit(
        handle: Handle, compute: c_int, scale: Type, a: Type, b: Type, c: Type, d: Type,
        id: c_int, algorithm: &mut Algorithm,
    ) -> Status;
    fn cublasLtMatmulAlgoConfigSetAttribute(
        algorithm: &mut Algorithm, attribute: c_int, value: *const c_void, bytes: usize,
    ) -> Status;
    fn cublasLtMatmulAlgoConfigGetAttribute(
        algorithm: &Algorithm, attribute: c_int, value: *mut c_void, bytes: usize,
        written: &mut usize,
    ) -> Status;
    fn cublasLtMatmulAlgoCapGetAttribute(
        algorithm: &Algorithm, attribute: c_int, value: *mut c_void, bytes: usize,
        written: &mut usize,
    ) -> Status;
    fn cublasLtMatmulAlgoCheck(
        handle: Handle, operation: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
        algorithm: &Algorithm, result: &mut Suggestion,
    ) -> Status;
    fn cublasLtMatmul(
        handle: Handle, operation: Handle,
        alpha: *const c_void, a: Address, a_layout: Handle, b: Address, b_layout: Handle,
        beta: *const c_void, c: Address, c_layout: Handle, d: Address, d_layout: Handle,
        algorithm: &Algorithm, workspace: Address, workspace_bytes: usize, stream: Handle,
    ) -> Status;
});

impl Functions {
    /// `action` says what was being done, as in "choosing an algorithm".
    pub fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let name = unsafe { CStr::from_ptr(self.cublasLtGetStatusName(status)) };
        Err(Error::kernel(format!("{action} failed with {}", name.to_string_lossy())))
    }
}
