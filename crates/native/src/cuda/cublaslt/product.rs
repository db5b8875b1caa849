//! A product in cuBLASLt's terms, and the arithmetic that it may use. Nothing here calls the library.
//!
//! cuBLASLt's matrices are stored by columns, so it sees each of ours transposed. It is therefore
//! asked for cᵀ = bᵀ × aᵀ.

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::library::{Request, RequestTensor};

use super::functions::*;

/// `result = activation(left × right + bias + addend)`, for each of a batch.
#[derive(Debug, Clone, Copy)]
pub(super) struct Product {
    pub batch: i32,
    pub left: Matrix,
    pub right: Matrix,
    pub result: Matrix,
    /// The positions of a vector with a value for each row, and of a matrix like the result.
    pub bias: Option<usize>,
    pub addend: Option<usize>,
    pub epilogue: u32,
    /// Whether operands of f32 may be rounded to TF32.
    pub allows_tf32: bool,
}

/// A matrix as it is stored: by columns, with no gaps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Matrix {
    pub position: usize,
    pub kind: Type,
    pub rows: i64,
    pub columns: i64,
    pub is_transposed: bool,
}

impl Product {
    pub fn new(request: &Request<'_>) -> Result<Self> {
        let [batch, m, n, k] = ["batch", "m", "n", "k"].map(|name| request.number(name));
        let (batch, m, n, k) = (batch?, m?, n?, k?);
        let matrix = |name, [height, width]: [i64; 2], is_transposed| {
            let RequestTensor { position, dtype, .. } =
                request.tensor(name, &[batch, height, width])?;
            let [rows, columns] = if is_transposed { [height, width] } else { [width, height] };
            Ok::<_, Error>(Matrix { position, kind: kind(dtype)?, rows, columns, is_transposed })
        };
        let left = matrix("b", [k, n], request.number("b_t")? != 0)?;
        let right = matrix("a", [m, k], request.number("a_t")? != 0)?;
        let result = matrix("c", [m, n], false)?;
        let bias = request.optional_tensor("bias", &[n])?;
        let addend = request.optional_tensor("addend", &[batch, m, n])?;
        let is_like_result = |it: &RequestTensor| kind(it.dtype).is_ok_and(|it| it == result.kind);
        if left.kind != right.kind || !bias.iter().chain(&addend).all(is_like_result) {
            return Err(Error::call("it takes no such mix of types"));
        }

        let mut epilogue = if bias.is_some() { EPILOGUE_BIAS } else { 0 };
        for (name, flag) in [("relu", EPILOGUE_RELU), ("gelu", EPILOGUE_GELU)] {
            if request.flag(name) {
                epilogue |= flag;
            }
        }
        let [bias, addend] = [bias, addend].map(|tensor| tensor.map(|it| it.position));
        let (batch, epilogue) =
            (batch.try_into().map_err(Error::call)?, epilogue.max(EPILOGUE_NONE));
        let allows_tf32 = left.kind == Type::F32 && request.flag("tf32");
        Ok(Self { batch, left, right, result, bias, addend, epilogue, allows_tf32 })
    }

    /// The type of its sums, and that of the two factors `alpha` and `beta`.
    pub fn arithmetic(&self) -> (i32, Type) {
        match self.left.kind {
            Type::I8 => (COMPUTE_32I, Type::I32),
            _ if self.allows_tf32 => (COMPUTE_32F_FAST_TF32, Type::F32),
            _ => (COMPUTE_32F, Type::F32),
        }
    }

    /// The bits of `alpha`, which scales the product, and of `beta`, which scales the addend.
    pub fn factors(&self) -> [u32; 2] {
        let one = if self.left.kind == Type::I8 { 1 } else { 1f32.to_bits() };
        [one, if self.addend.is_some() { one } else { 0 }]
    }

    /// The ways to add up a split sum that lose no precision.
    pub fn allowed_reductions(&self) -> u32 {
        let is_wide = matches!(self.result.kind, Type::F32 | Type::I32);
        if is_wide { REDUCTION_ANY } else { REDUCTION_IN_COMPUTE_TYPE }
    }

    /// Tensor cores would round an f32, and the environment can turn them on whatever is asked for.
    pub fn allowed_numerics(&self) -> u64 {
        let rounding = match self.left.kind {
            Type::F32 if self.allows_tf32 => NUMERICAL_INPUTS_IN_16_BITS,
            Type::F32 => NUMERICAL_TENSOR_CORES,
            _ => 0,
        };
        !(rounding | NUMERICAL_SUMS_IN_F16)
    }
}

fn kind(dtype: DType) -> Result<Type> {
    match dtype {
        DType::F32 => Ok(Type::F32),
        DType::F16 => Ok(Type::F16),
        DType::I8 => Ok(Type::I8),
        DType::I32 => Ok(Type::I32),
        DType::BF16 => Ok(Type::Bf16),
        other => Err(Error::call(format!("it takes no {other}"))),
    }
}
