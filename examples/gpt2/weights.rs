//! GPT-2's parameters as tensors.

use kernelyard::{DType, Runtime, Tensor};
use serde::Deserialize;

use crate::language::{Checkpoint, Files, Result};

#[derive(Clone, Copy, Deserialize)]
pub struct Config {
    pub n_layer: usize,
    pub n_head: usize,
    pub n_embd: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
}

impl Config {
    pub const SMALL: Self =
        Self { n_layer: 12, n_head: 12, n_embd: 768, n_positions: 1024, vocab_size: 50_257 };
}

/// A norm's, or a linear layer's with a row for each output.
pub struct Affine {
    pub weight: Tensor,
    pub bias: Tensor,
}

pub struct Block {
    pub attention_norm: Affine,
    pub query: Affine,
    pub key_value: Affine,
    pub merge: Affine,
    pub mlp_norm: Affine,
    pub expand: Affine,
    pub contract: Affine,
}

pub struct Weights {
    pub config: Config,
    pub tokens: Tensor,
    pub positions: Tensor,
    pub blocks: Vec<Block>,
    pub last_norm: Affine,
}

impl Weights {
    pub fn load(rt: &Runtime, files: &Files) -> Result<Self> {
        let (config, checkpoint) = (files.json("config.json")?, Checkpoint::open(files)?);
        // transformers saves them under this prefix.
        let prefix = if checkpoint.has("transformer.wte.weight") { "transformer." } else { "" };
        Self::new(rt, config, |name, shape| {
            checkpoint.read(&format!("{prefix}{name}"), shape)?.upload(rt, DType::F32)
        })
    }

    pub fn random(rt: &Runtime, config: Config, seed: u64) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        Self::new(rt, config, |name, shape| {
            let centre = if shape.len() == 1 && name.ends_with("weight") { 1.0 } else { 0.0 };
            let values = (0..shape.iter().product()).map(|_| centre + 0.2 * (random.f32() - 0.5));
            Ok(rt.tensor(shape, &Vec::<f32>::from_iter(values))?)
        })
    }

    fn new(
        rt: &Runtime,
        config: Config,
        mut tensor: impl FnMut(&str, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        let width = config.n_embd;
        let (tokens, positions) = (
            tensor("wte.weight", &[config.vocab_size, width])?,
            tensor("wpe.weight", &[config.n_positions, width])?,
        );
        let mut affine = |name: String, shape: &[usize]| -> Result<Affine> {
            let mut weight = tensor(&format!("{name}.weight"), shape)?;
            // A product with one row is fastest where each output's weights lie together.
            if let &[inputs, outputs] = shape {
                let stored = std::mem::replace(&mut weight, rt.zeros::<f32>([outputs, inputs])?);
                rt.job("transpose").arg("x", &stored).arg("out", &weight).submit()?;
            }
            Ok(Affine { weight, bias: tensor(&format!("{name}.bias"), &shape[shape.len() - 1..])? })
        };
        let block = |index| {
            let mut part = |name: &str, shape: &[usize]| affine(format!("h.{index}.{name}"), shape);
            let all = part("attn.c_attn", &[width, 3 * width])?;
            let rows = |rows: std::ops::Range<usize>| -> Result<Affine> {
                Ok(Affine { weight: all.weight.rows(rows.clone())?, bias: all.bias.rows(rows)? })
            };
            Ok(Block {
                attention_norm: part("ln_1", &[width])?,
                query: rows(0..width)?,
                key_value: rows(width..3 * width)?,
                merge: part("attn.c_proj", &[width, width])?,
                mlp_norm: part("ln_2", &[width])?,
                expand: part("mlp.c_fc", &[width, 4 * width])?,
                contract: part("mlp.c_proj", &[4 * width, width])?,
            })
        };
        let blocks = (0..config.n_layer).map(block).collect::<Result<_>>()?;
        Ok(Self { config, tokens, positions, blocks, last_norm: affine("ln_f".into(), &[width])? })
    }
}
