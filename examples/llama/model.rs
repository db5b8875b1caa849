//! Llama's forward pass.

use kernelyard::{DType, JobBuilder, Runtime, Symbol, Tensor, bf16};

use crate::config::Config;
use crate::language::{Model, Result, out};
use crate::weights::{Linear, Matrix, Weights};

pub struct Llama {
    rt: Runtime,
    config: Config,
    weights: Weights,
    frequencies: Tensor,
    caches: Vec<Cache>,
}

/// A layer's keys and values, with a row for each position.
struct Cache {
    both: Tensor,
    /// Views of `both`, in the shapes that `rope` and the product write.
    keys: Tensor,
    values: Tensor,
}

impl Cache {
    fn new(rt: &Runtime, config: &Config, dtype: DType, length: usize) -> Result<Self> {
        let Config { kv_heads, head_dim, .. } = *config;
        let shape = [length, 2, kv_heads, head_dim];
        let both =
            if dtype == DType::F32 { rt.zeros::<f32>(shape)? } else { rt.zeros::<bf16>(shape)? };
        Ok(Self {
            keys: both.slice(1, ..1)?.reshape([length, kv_heads, head_dim])?,
            values: both.slice(1, 1..)?.reshape([length, kv_heads * head_dim])?,
            both,
        })
    }
}

impl Llama {
    /// A model for texts of up to `length` tokens.
    pub fn new(rt: &Runtime, config: &Config, weights: Weights, length: usize) -> Result<Self> {
        let caches = (0..config.layers).map(|_| Cache::new(rt, config, weights.dtype, length));
        Ok(Self {
            rt: rt.clone(),
            config: config.clone(),
            frequencies: rt.tensor([config.frequencies.len()], &config.frequencies)?,
            caches: caches.collect::<Result<_>>()?,
            weights,
        })
    }

    fn norm(&self, x: &Tensor, weight: &Tensor) -> kernelyard::Result<Tensor> {
        out(self.rt.job("rms_norm").arg("x", x).arg("weight", weight).arg("eps", self.config.eps))
    }

    /// `x × matrixᵀ + bias + residual`, in `into` or else in a new tensor.
    fn linear(
        &self,
        x: &Tensor,
        layer: &Linear,
        residual: Option<&Tensor>,
        into: Option<&Tensor>,
    ) -> kernelyard::Result<Tensor> {
        let (rt, bias) = (&self.rt, layer.bias.as_ref());
        match &layer.matrix {
            Matrix::Dense(matrix) => {
                let job = rt.job("matmul").arg("a", x).arg("b", matrix).arg("b_t", true);
                with(job, &[("bias", bias), ("residual", residual), ("c", into)])
                    .call()?
                    .tensor("c")
            }
            Matrix::Quantized { levels, scales, group } => {
                let job = rt.job("matmul_quantized").arg("a", x).arg("weights", levels);
                let job = job.arg("scales", scales).arg("group", *group);
                // This product adds nothing itself. The last job is the one that writes `into`.
                let mut terms = bias.into_iter().chain(residual).peekable();
                let target = |is_last: bool| if is_last { into } else { None };
                let mut sum =
                    with(job, &[("c", target(terms.peek().is_none()))]).call()?.tensor("c")?;
                while let Some(term) = terms.next() {
                    let add = rt.job("add").arg("a", &sum).arg("b", term);
                    sum = out(with(add, &[("out", target(terms.peek().is_none()))]))?;
                }
                Ok(sum)
            }
        }
    }
}

impl Model for Llama {
    fn forward(&self, tokens: &Tensor, past: &Symbol) -> kernelyard::Result<Tensor> {
        let (rt, weights, count) = (&self.rt, &self.weights, tokens.shape()[0]);
        let Config { heads, kv_heads, head_dim, .. } = self.config;
        let rope = || rt.job("rope").arg("frequencies", &self.frequencies).arg("past", past);

        let mut x = out(rt.job("gather").arg("table", &weights.embedding).arg("indices", tokens))?;
        if x.dtype() != weights.dtype {
            x = out(rt.job("cast").arg("x", &x).arg("U", weights.dtype))?;
        }
        for (layer, cache) in weights.layers.iter().zip(&self.caches) {
            let keys = cache.keys.narrow(0, past, count)?;
            let values = cache.values.narrow(0, past, count)?;
            let normed = self.norm(&x, &layer.attention_norm)?;
            let query = self.linear(&normed, &layer.query, None, None)?;
            let key = self.linear(&normed, &layer.key, None, None)?;
            self.linear(&normed, &layer.value, None, Some(&values))?;
            let query = out(rope().arg("x", &query.reshape([count, heads, head_dim])?))?;
            rope()
                .arg("x", &key.reshape([count, kv_heads, head_dim])?)
                .arg("out", &keys)
                .submit()?;
            let attention = rt.job("causal_attention").arg("q", &query).arg("kv", &cache.both);
            let attended = out(attention.arg("past", past))?.reshape([count, heads * head_dim])?;
            x = self.linear(&attended, &layer.output, Some(&x), None)?;

            let normed = self.norm(&x, &layer.mlp_norm)?;
            let gate = self.linear(&normed, &layer.gate, None, None)?;
            let up = self.linear(&normed, &layer.up, None, None)?;
            let gate = out(rt.job("silu").arg("x", &gate))?;
            let gated = out(rt.job("mul").arg("a", &gate).arg("b", &up))?;
            x = self.linear(&gated, &layer.down, Some(&x), None)?;
        }
        let last = self.norm(&x.rows(count - 1..)?, &weights.last_norm)?;
        self.linear(&last, &weights.head, None, None)
    }
}

/// The job with those of these arguments that are given.
fn with<'a>(job: JobBuilder<'a>, arguments: &[(&'a str, Option<&'a Tensor>)]) -> JobBuilder<'a> {
    arguments.iter().fold(job, |job, &(name, tensor)| match tensor {
        Some(tensor) => job.arg(name, tensor),
        None => job,
    })
}
