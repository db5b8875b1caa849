//! A convolution as a graph of one operation.

use std::ffi::c_int;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::library::{Request, RequestTensor};

use super::descriptor::*;
use super::tensor::{FLOAT, Storage, Tensor, kind};

/// The filter is not flipped.
const CROSS_CORRELATION: c_int = 1;

#[derive(Debug)]
pub(super) struct Convolution {
    /// The images, the filters and the result, each with its shape. cuDNN infers the groups from the
    /// filters' channels.
    pub tensors: [(RequestTensor, [i64; 4]); 3],
    pub strides: [i64; 2],
    pub paddings: [i64; 2],
    pub dilations: [i64; 2],
    pub has_channels_last: bool,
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
            has_channels_last: request.flag("nhwc"),
        })
    }

    pub fn operation(&self, cudnn: &Arc<Functions>) -> Result<Arc<Descriptor>> {
        let [x, weight, out] = self.tensors.map(|(tensor, shape)| {
            let (id, kind) = (tensor.position as i64, kind(tensor.dtype)?);
            let tensor = Tensor::contiguous(id, Storage::Device, kind, shape);
            if self.has_channels_last { tensor.channels_last() } else { tensor }.describe(cudnn)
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
