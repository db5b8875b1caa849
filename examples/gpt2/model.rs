//! One token's way through GPT-2, recorded once as a sequence.

use kernelyard::{JobBuilder, Runtime, Sequence, Tensor};

use crate::language::{Result, check_length};
use crate::weights::{Affine, Weights};

/// Tokens that are submitted before any is read, so that the device never waits for the host.
const AHEAD: usize = 16;

pub struct Model {
    rt: Runtime,
    /// From a token to the blocks' output, and from that to the next token.
    body: Sequence,
    head: Sequence,
    positions: Tensor,
    /// For each block: its cache, with a row for each position, and the job that fills that row.
    /// The job after it attends.
    caches: Vec<(Tensor, usize)>,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the tests look"))]
    pub logits: Tensor,
}

impl Model {
    pub fn new(rt: &Runtime, weights: &Weights) -> Result<Self> {
        let config = weights.config;
        let (width, heads, length) = (config.n_embd, config.n_head, config.n_positions);
        let row = |cols| rt.zeros::<f32>([1, cols]);
        let (x, y, normed, query, attended) =
            (row(width)?, row(width)?, row(width)?, row(width)?, row(width)?);
        let (wide, logits, token) =
            (row(4 * width)?, row(config.vocab_size)?, rt.zeros::<u32>([1])?);
        let dim = width.checked_div(heads).ok_or("config.json: `n_head` is 0")?;
        let (by_head, attended_by_head) =
            (query.reshape([1, heads, dim])?, attended.reshape([1, heads, dim])?);

        let mut body = Sequence::new();
        body.push(
            rt.job("gather")
                .arg("table", &weights.tokens)
                .arg("indices", &token)
                .arg("out", &y)
                .prepare()?,
        );
        body.push(rt.job("add").arg("a", &y).arg("b", &normed).arg("out", &x).prepare()?);
        let mut caches = Vec::new();
        for block in &weights.blocks {
            let cache = rt.zeros::<f32>([length, 2 * width])?;
            let (first, kv) = (cache.rows(..1)?, cache.reshape([length, 2, heads, dim])?);
            caches.push((cache, body.len() + 2));
            for job in [
                norm(rt, &x, &block.attention_norm, &normed),
                linear(rt, &normed, &block.query, &query),
                linear(rt, &normed, &block.key_value, &first),
                rt.job("causal_attention")
                    .arg("q", &by_head)
                    .arg("kv", &kv)
                    .arg("out", &attended_by_head),
                linear(rt, &attended, &block.merge, &y).arg("residual", &x),
                norm(rt, &y, &block.mlp_norm, &normed),
                linear(rt, &normed, &block.expand, &wide).arg("gelu", true),
                linear(rt, &wide, &block.contract, &x).arg("residual", &y),
            ] {
                body.push(job.prepare()?);
            }
        }
        let head = [
            norm(rt, &x, &weights.last_norm, &normed),
            rt.job("matmul")
                .arg("a", &normed)
                .arg("b", &weights.tokens)
                .arg("b_t", true)
                .arg("c", &logits),
            rt.job("argmax_rows").arg("x", &logits).arg("out", &token),
        ];
        let head = head.iter().map(JobBuilder::prepare).collect::<kernelyard::Result<_>>()?;
        Ok(Self {
            rt: rt.clone(),
            body,
            head,
            positions: weights.positions.clone(),
            caches,
            logits,
        })
    }

    /// The prompt and `count` tokens more. `show` hears of all so far, every few.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        count: usize,
        mut show: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let length = check_length(prompt, count, self.positions.shape()[0])?;
        let mut tokens = prompt.to_vec();
        let token = |at: usize| self.rt.tensor([1], &[prompt.get(at).copied().unwrap_or(0)]);
        let on_device = (0..length).map(token).collect::<kernelyard::Result<Vec<_>>>()?;
        show(&tokens)?;
        for position in 0..length - 1 {
            self.step(
                position,
                &on_device[position],
                Some(&on_device[position + 1]).filter(|_| position + 1 >= prompt.len()),
            )?;
            if position + 2 == length.min(tokens.len() + AHEAD) {
                for token in &on_device[tokens.len()..position + 2] {
                    tokens.extend(token.read::<u32>()?);
                }
                show(&tokens)?;
            }
        }
        Ok(tokens)
    }

    /// Takes in the token at a position, and perhaps chooses the `next`.
    pub fn step(&mut self, position: usize, token: &Tensor, next: Option<&Tensor>) -> Result<()> {
        self.body[0].set("indices", token);
        self.body[1].set("b", &self.positions.rows(position..=position)?);
        for (cache, job) in &self.caches {
            self.body[*job].set("c", &cache.rows(position..=position)?);
            self.body[job + 1].set("past", position);
        }
        self.body.submit()?;
        if let Some(next) = next {
            self.head[2].set("out", next);
            self.head.submit()?;
        }
        Ok(())
    }
}

fn norm<'a>(rt: &'a Runtime, x: &'a Tensor, layer: &'a Affine, out: &'a Tensor) -> JobBuilder<'a> {
    rt.job("layer_norm")
        .arg("x", x)
        .arg("weight", &layer.weight)
        .arg("bias", &layer.bias)
        .arg("out", out)
}

fn linear<'a>(
    rt: &'a Runtime,
    x: &'a Tensor,
    layer: &'a Affine,
    out: &'a Tensor,
) -> JobBuilder<'a> {
    rt.job("matmul")
        .arg("a", x)
        .arg("b", &layer.weight)
        .arg("b_t", true)
        .arg("bias", &layer.bias)
        .arg("c", out)
}
