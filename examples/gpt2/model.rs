//! GPT-2's forward pass.

use kernelyard::{JobBuilder, Result, Runtime, Symbol, Tensor};

use crate::language::{Model, out};
use crate::weights::{Affine, Weights};

pub struct Gpt2 {
    rt: Runtime,
    weights: Weights,
    /// Each block's keys and values, with a row for each position.
    caches: Vec<Tensor>,
}

impl Gpt2 {
    /// A model for texts of up to `length` tokens.
    pub fn new(rt: &Runtime, weights: Weights, length: usize) -> crate::language::Result<Self> {
        let heads = weights.config.n_head;
        let dim = weights.config.n_embd.checked_div(heads).ok_or("config.json: `n_head` is 0")?;
        let caches = weights.blocks.iter().map(|_| rt.zeros::<f32>([length, 2, heads, dim]));
        Ok(Self { rt: rt.clone(), caches: caches.collect::<Result<_>>()?, weights })
    }

    fn norm(&self, x: &Tensor, layer: &Affine) -> Result<Tensor> {
        let job = self.rt.job("layer_norm").arg("x", x);
        out(job.arg("weight", &layer.weight).arg("bias", &layer.bias))
    }

    fn linear<'a>(&'a self, x: &'a Tensor, layer: &'a Affine) -> JobBuilder<'a> {
        let job = self.rt.job("matmul").arg("a", x).arg("b", &layer.weight);
        job.arg("b_t", true).arg("bias", &layer.bias)
    }
}

impl Model for Gpt2 {
    fn forward(&self, tokens: &Tensor, past: &Symbol) -> Result<Tensor> {
        let (rt, weights, count) = (&self.rt, &self.weights, tokens.shape()[0]);
        let (width, heads) = (weights.config.n_embd, weights.config.n_head);
        let product = |job: JobBuilder<'_>| job.call()?.tensor("c");

        let x = out(rt.job("gather").arg("table", &weights.tokens).arg("indices", tokens))?;
        let positions = weights.positions.narrow(0, past, count)?;
        let mut x = out(rt.job("add").arg("a", &x).arg("b", &positions))?;
        for (block, cache) in weights.blocks.iter().zip(&self.caches) {
            let rows = cache.narrow(0, past, count)?.reshape([count, 2 * width])?;
            let normed = self.norm(&x, &block.attention_norm)?;
            let query = product(self.linear(&normed, &block.query))?;
            self.linear(&normed, &block.key_value).arg("c", &rows).submit()?;
            let query = query.reshape([count, heads, width / heads])?;
            let attention = rt.job("causal_attention").arg("q", &query).arg("kv", cache);
            let attended = out(attention.arg("past", past))?.reshape([count, width])?;
            x = product(self.linear(&attended, &block.merge).arg("residual", &x))?;

            let normed = self.norm(&x, &block.mlp_norm)?;
            let wide = product(self.linear(&normed, &block.expand).arg("gelu", true))?;
            x = product(self.linear(&wide, &block.contract).arg("residual", &x))?;
        }
        let last = self.norm(&x.rows(count - 1..)?, &weights.last_norm)?;
        product(rt.job("matmul").arg("a", &last).arg("b", &weights.tokens).arg("b_t", true))
    }
}
