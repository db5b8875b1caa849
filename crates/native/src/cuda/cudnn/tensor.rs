//! The tensors of a graph.

use std::ffi::c_int;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DType;

use super::descriptor::*;

/// `cudnnDataType_t`.
pub(super) const FLOAT: c_int = 0;
const HALF: c_int = 2;
pub(super) const INT32: c_int = 4;
const BFLOAT16: c_int = 9;
pub(super) const BOOLEAN: c_int = 11;

/// The most that any engine asks of a tensor's address.
const ALIGNMENT: i64 = 32;

/// Where a tensor's elements are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    Device,
    /// A single number, which is read when the call is enqueued.
    Host,
    /// It only passes from one operation to the next.
    Virtual,
}

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    /// One of a job's tensors has its position.
    pub id: i64,
    pub storage: Storage,
    pub kind: c_int,
    pub shape: [i64; 4],
    pub strides: [i64; 4],
}

impl Tensor {
    pub fn contiguous(id: i64, storage: Storage, kind: c_int, shape: [i64; 4]) -> Self {
        let [_, c, h, w] = shape;
        Self { id, storage, kind, shape, strides: [c * h * w, h * w, w, 1] }
    }

    /// Of the same shape, but with its second axis innermost in memory.
    pub fn channels_last(self) -> Self {
        let [_, c, h, w] = self.shape;
        Self { strides: [h * w * c, 1, w * c, c], ..self }
    }

    /// With its last two axes swapped.
    pub fn transposed(mut self) -> Self {
        self.shape.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }

    pub fn describe(self, cudnn: &Arc<Functions>) -> Result<Arc<Descriptor>> {
        let alignment = if self.storage == Storage::Host { 4 } else { ALIGNMENT };
        Descriptor::new(cudnn, Kind::Tensor)?
            .with(TENSOR_TYPE, &[self.kind])?
            .with(TENSOR_SHAPE, &self.shape)?
            .with(TENSOR_STRIDES, &self.strides)?
            .with(TENSOR_ID, &[self.id])?
            .with(TENSOR_ALIGNMENT, &[alignment])?
            .with(TENSOR_IS_VIRTUAL, &[self.storage == Storage::Virtual])?
            .with(TENSOR_IS_BY_VALUE, &[self.storage == Storage::Host])?
            .finish()
    }
}

pub(super) fn kind(dtype: DType) -> Result<c_int> {
    match dtype {
        DType::F32 => Ok(FLOAT),
        DType::F16 => Ok(HALF),
        DType::BF16 => Ok(BFLOAT16),
        other => Err(Error::call(format!("it takes no {other}"))),
    }
}
