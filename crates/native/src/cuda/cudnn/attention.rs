//! Attention as a graph. cuDNN recognises this very pattern of operations, and compiles one kernel
//! for it.

use std::ffi::c_int;
use std::sync::Arc;

use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::library::Request;

use super::descriptor::*;
use super::tensor::{BOOLEAN, FLOAT, INT32, Storage, Tensor, kind};

/// `cudnnPointwiseMode_t`.
const ADD: c_int = 0;
const MULTIPLY: c_int = 1;
const DIVIDE: c_int = 6;
const SUBTRACT: c_int = 9;
const EXP: c_int = 13;
const LOG: c_int = 15;
const AT_LEAST: c_int = 303;
const INDEX: c_int = 501;
const SELECT: c_int = 601;

/// `cudnnReduceTensorOp_t`.
const SUM: c_int = 0;
const MAXIMUM: c_int = 3;

/// The ids of the numbers on the host, which are past any position. Virtual tensors follow them.
const SCALE: i64 = 100;
const HIDDEN: i64 = 101;

#[derive(Clone, Copy)]
pub(super) struct Attention {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    /// For each row, the logarithm of its softmax's denominator.
    log_totals: Tensor,
    is_causal: bool,
}

impl Attention {
    pub fn new(request: &Request<'_>) -> Result<Self> {
        let [batch, heads, kv_heads, queries, keys, dim] =
            ["batch", "heads", "kv_heads", "queries", "keys", "dim"].map(|it| request.number(it));
        let (batch, heads, queries, dim) = (batch?, heads?, queries?, dim?);
        let (rows, cache) = ([batch, heads, queries, dim], [batch, kv_heads?, keys?, dim]);
        let tensor = |name, shape: [i64; 4]| {
            let tensor = request.tensor(name, &shape)?;
            let (id, kind) = (tensor.position as i64, kind(tensor.dtype)?);
            Ok::<_, Error>(Tensor::contiguous(id, Storage::Device, kind, shape))
        };
        Ok(Self {
            q: tensor("q", rows)?,
            k: tensor("k", cache)?,
            v: tensor("v", cache)?,
            out: tensor("out", rows)?,
            log_totals: tensor("log_totals", [batch, heads, queries, 1])?,
            is_causal: request.flag("causal"),
        })
    }

    /// The id and the value of each number on the host. A job's one value is its scale.
    pub fn numbers(&self, values: &[Value]) -> Result<Vec<(i64, f32)>> {
        let scale = values.first().and_then(Value::as_f64);
        let scale = scale.ok_or_else(|| Error::kernel("`attention` needs a job's `scale`"))?;
        let mut numbers = vec![(SCALE, scale as f32)];
        if self.is_causal {
            numbers.push((HIDDEN, f32::NEG_INFINITY));
        }
        Ok(numbers)
    }

    pub fn operations(&self, cudnn: &Arc<Functions>) -> Result<Vec<Arc<Descriptor>>> {
        let mut graph = Builder { cudnn, operations: Vec::new() };
        let [batch, heads, queries, _] = self.q.shape;
        let (each_key, each_row) =
            ([batch, heads, queries, self.k.shape[2]], self.log_totals.shape);
        let number = |id| Tensor::contiguous(id, Storage::Host, FLOAT, [1; 4]);
        let mut id = HIDDEN;
        let mut next = |kind, shape| {
            id += 1;
            Tensor::contiguous(id, Storage::Virtual, kind, shape)
        };

        let products = graph.product([self.q, self.k.transposed()], next(FLOAT, each_key))?;
        let mut scores = graph.map(MULTIPLY, &[products, number(SCALE)], next(FLOAT, each_key))?;
        if self.is_causal {
            let query = graph.index(2, scores, next(INT32, each_key))?;
            let key = graph.index(3, scores, next(INT32, each_key))?;
            let is_seen = graph.map(AT_LEAST, &[query, key], next(BOOLEAN, each_key))?;
            scores =
                graph.map(SELECT, &[scores, number(HIDDEN), is_seen], next(FLOAT, each_key))?;
        }
        let peaks = graph.reduce(MAXIMUM, scores, next(FLOAT, each_row))?;
        let lowered = graph.map(SUBTRACT, &[scores, peaks], next(FLOAT, each_key))?;
        let weights = graph.map(EXP, &[lowered], next(FLOAT, each_key))?;
        let totals = graph.reduce(SUM, weights, next(FLOAT, each_row))?;
        let logarithms = graph.map(LOG, &[totals], next(FLOAT, each_row))?;
        graph.map(ADD, &[peaks, logarithms], self.log_totals)?;
        let shares = graph.map(DIVIDE, &[weights, totals], next(self.q.kind, each_key))?;
        graph.product([shares, self.v], self.out)?;
        Ok(graph.operations)
    }
}

/// Each of its methods adds an operation, and returns the `result` that it was given.
struct Builder<'a> {
    cudnn: &'a Arc<Functions>,
    operations: Vec<Arc<Descriptor>>,
}

impl Builder<'_> {
    fn product(&mut self, [a, b]: [Tensor; 2], result: Tensor) -> Result<Tensor> {
        let how =
            Descriptor::new(self.cudnn, Kind::Product)?.with(PRODUCT_COMPUTE_TYPE, &[FLOAT])?;
        let tensors = [(PRODUCT_A, a), (PRODUCT_B, b), (PRODUCT_C, result)];
        self.add(Kind::ProductOperation, (PRODUCT_HOW, how), tensors).map(|()| result)
    }

    fn reduce(&mut self, operator: c_int, x: Tensor, result: Tensor) -> Result<Tensor> {
        let how = Descriptor::new(self.cudnn, Kind::Reduction)?
            .with(REDUCTION_OPERATOR, &[operator])?
            .with(REDUCTION_COMPUTE_TYPE, &[FLOAT])?;
        let tensors = [(REDUCTION_X, x), (REDUCTION_Y, result)];
        self.add(Kind::ReductionOperation, (REDUCTION_HOW, how), tensors).map(|()| result)
    }

    fn map(&mut self, mode: c_int, inputs: &[Tensor], result: Tensor) -> Result<Tensor> {
        let how = self.pointwise(mode, if result.kind == BOOLEAN { BOOLEAN } else { FLOAT })?;
        let tensors =
            [POINTWISE_X, POINTWISE_B, POINTWISE_T].into_iter().zip(inputs.iter().copied());
        let tensors = tensors.chain([(POINTWISE_Y, result)]);
        self.add(Kind::PointwiseOperation, (POINTWISE_HOW, how), tensors).map(|()| result)
    }

    /// The index of each element of `x` along an axis.
    fn index(&mut self, axis: i64, x: Tensor, result: Tensor) -> Result<Tensor> {
        let how = self.pointwise(INDEX, FLOAT)?.with(POINTWISE_AXIS, &[axis])?;
        let tensors = [(POINTWISE_X, x), (POINTWISE_Y, result)];
        self.add(Kind::PointwiseOperation, (POINTWISE_HOW, how), tensors).map(|()| result)
    }

    fn pointwise(&self, mode: c_int, compute_type: c_int) -> Result<Descriptor> {
        Descriptor::new(self.cudnn, Kind::Pointwise)?
            .with(POINTWISE_MODE, &[mode])?
            .with(POINTWISE_COMPUTE_TYPE, &[compute_type])
    }

    fn add(
        &mut self,
        kind: Kind,
        (attribute, how): (Part, Descriptor),
        tensors: impl IntoIterator<Item = (Part, Tensor)>,
    ) -> Result<()> {
        let mut operation =
            Descriptor::new(self.cudnn, kind)?.with_parts(attribute, &[how.finish()?])?;
        for (attribute, tensor) in tensors {
            operation = operation.with_parts(attribute, &[tensor.describe(self.cudnn)?])?;
        }
        self.operations.push(operation.finish()?);
        Ok(())
    }
}
