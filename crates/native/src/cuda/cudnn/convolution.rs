//! A convolution as a graph of one operation.

use std::ffi::c_int;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::library::{Request, RequestTensor};

use super::descriptor::*;

const FLOAT: c_int = 0;
const HALF: c_int = 2;
const BFLOAT16: c_int = 9;

/// The filter is not flipped.
const CROSS_CORRELATION: c_int = 1;

/// The most that any engine asks of a tensor's address.
const ALIGNMENT: i64 = 32;

#[derive(Debug)]
pub(super) struct Convolution {
    /// The images, the filters and the result, each with its shape. cuDNN infers the groups from the
    /// filters' channels.
    pub tensors: [(RequestTensor, [i64; 4]); 3],
    pub strides: [i64; 2],
    pub paddings: [i64; 2],
    pub dilations: [i64; 2],
}

impl Convolution {
    pub fn new(request: &Request<'_>) -> Result<Self> {
        let pair = |[first, second]: [&str; 2]| {
            Ok::<_, Error>([request.number(first)?, request.number(second)?])
        };
        let ([n, c], [h, w], [r, s]) = (pair(["n", "c"])?, pair(["h", "w"])?, pair(["r", "s"])?);
        let ([k, groups], [out_h, out_w]) = (pair(["k", "groups"])?, pair(["out_h", "out_w"])?);
        let tensor = |name, shape: [i64; 4]| request.tensor(name, &shape).map(|it| (it, shape));
        Ok(Self {
            tensors: [
                tensor("x", [n, c, h, w])?,
                tensor("weight", [k, c / groups.max(1), r, s])?,
                tensor("out", [n, k, out_h, out_w])?,
            ],
            strides: pair(["stride_h", "stride_w"])?,
            paddings: pair(["pad_h", "pad_w"])?,
            dilations: pair(["dilation_h", "dilation_w"])?,
        })
    }

    /// Each tensor's id is its position.
    pub fn operation(&self, cudnn: &Arc<Functions>) -> Result<Arc<Descriptor>> {
        let [x, weight, out] = self.tensors.map(|(tensor, shape @ [_, c, h, w])| {
            Descriptor::new(cudnn, Kind::Tensor)?
                .with(TENSOR_TYPE, &[kind(tensor.dtype)?])?
                .with(TENSOR_SHAPE, &shape)?
                .with(TENSOR_STRIDES, &[c * h * w, h * w, w, 1])?
                .with(TENSOR_ID, &[tensor.position as i64])?
                .with(TENSOR_ALIGNMENT, &[ALIGNMENT])?
                .finish()
        });
        let convolution = Descriptor::new(cudnn, Kind::Convolution)?
            .with(CONVOLUTION_COMPUTE_TYPE, &[FLOAT])?
            .with(CONVOLUTION_MODE, &[CROSS_CORRELATION])?
            .with(CONVOLUTION_AXES, &[2])?
            .with(CONVOLUTION_STRIDES, &self.strides)?
            .with(CONVOLUTION_PRE_PADDINGS, &self.paddings)?
            .with(CONVOLUTION_POST_PADDINGS, &self.paddings)?
            .with(CONVOLUTION_DILATIONS, &self.dilations)?
            .finish()?;
        Descriptor::new(cudnn, Kind::ConvolutionForward)?
            .with_parts(FORWARD_X, &[x?])?
            .with_parts(FORWARD_WEIGHT, &[weight?])?
            .with_parts(FORWARD_Y, &[out?])?
            .with_parts(FORWARD_CONVOLUTION, &[convolution])?
            .with(FORWARD_ALPHA, &[1.0])?
            .with(FORWARD_BETA, &[0.0])?
            .finish()
    }
}

fn kind(dtype: DType) -> Result<c_int> {
    match dtype {
        DType::F32 => Ok(FLOAT),
        DType::F16 => Ok(HALF),
        DType::BF16 => Ok(BFLOAT16),
        other => Err(Error::call(format!("it takes no {other}"))),
    }
}
