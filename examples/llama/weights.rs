//! A Llama model's parameters as tensors.

use kernelyard::{DType, Runtime, Tensor};

use crate::config::Config;
use crate::language::checkpoint::Values;
use crate::language::{Checkpoint, Files, Result};
use crate::quantize::{Quantized, quantize};
use crate::seeded;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Precision {
    /// Compute in f32, and not in bf16
    #[arg(long)]
    pub f32: bool,
    /// Quantise the products' weights to 4 bits while loading them
    #[arg(long)]
    pub q4: bool,
}

/// Has a row for each output.
pub enum Matrix {
    Dense(Tensor),
    Quantized { levels: Tensor, scales: Tensor, group: usize },
}

pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Tensor>,
}

pub struct Layer {
    pub attention_norm: Tensor,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub mlp_norm: Tensor,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

pub struct Weights {
    /// What the model computes in.
    pub dtype: DType,
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub last_norm: Tensor,
    pub head: Linear,
}

impl Weights {
    pub fn load(
        rt: &Runtime,
        config: &Config,
        precision: Precision,
        files: &Files,
    ) -> Result<Self> {
        let checkpoint = Checkpoint::open(files)?;
        // As in transformers, a head that is stored is used, whatever config.json says.
        let is_tied = config.is_tied && !checkpoint.has("lm_head.weight");
        Loader { rt, precision, read: &|name, shape| checkpoint.read(name, shape) }
            .weights(config, is_tied)
    }

    pub fn random(rt: &Runtime, config: &Config, precision: Precision, seed: u64) -> Result<Self> {
        Loader { rt, precision, read: &|name, shape| seeded::values(seed, name, shape) }
            .weights(config, config.is_tied)
    }
}

/// Gives the values of a name, which must have this shape.
type Read<'a> = &'a dyn Fn(&str, &[usize]) -> Result<Values>;

struct Loader<'a> {
    rt: &'a Runtime,
    precision: Precision,
    read: Read<'a>,
}

impl Loader<'_> {
    fn weights(&self, config: &Config, is_tied: bool) -> Result<Weights> {
        let shape = [config.vocab, config.width];
        let table = (self.read)("model.embed_tokens.weight", &shape)?;
        let embedding = self.dense(&table)?;
        let head = if !is_tied {
            self.linear("lm_head", shape, false)?
        } else if self.precision.q4 {
            Linear { matrix: self.quantized(&table)?, bias: None }
        } else {
            Linear { matrix: Matrix::Dense(embedding.clone()), bias: None }
        };
        let layers = (0..config.layers).map(|index| self.layer(config, index));
        Ok(Weights {
            dtype: self.dtype(),
            embedding,
            layers: layers.collect::<Result<_>>()?,
            last_norm: self.vector("model.norm.weight", config.width)?,
            head,
        })
    }

    fn layer(&self, config: &Config, index: usize) -> Result<Layer> {
        let Config { width, mlp_width, .. } = *config;
        let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let layer = format!("model.layers.{index}");
        let norm = |name: &str| self.vector(&format!("{layer}.{name}_layernorm.weight"), width);
        let attention = |name: &str, shape| {
            self.linear(&format!("{layer}.self_attn.{name}_proj"), shape, config.has_attention_bias)
        };
        let mlp = |name: &str, shape| {
            self.linear(&format!("{layer}.mlp.{name}_proj"), shape, config.has_mlp_bias)
        };
        Ok(Layer {
            attention_norm: norm("input")?,
            query: attention("q", [queries, width])?,
            key: attention("k", [keys, width])?,
            value: attention("v", [keys, width])?,
            output: attention("o", [width, queries])?,
            mlp_norm: norm("post_attention")?,
            gate: mlp("gate", [mlp_width, width])?,
            up: mlp("up", [mlp_width, width])?,
            down: mlp("down", [width, mlp_width])?,
        })
    }

    fn linear(&self, name: &str, shape: [usize; 2], has_bias: bool) -> Result<Linear> {
        let values = (self.read)(&format!("{name}.weight"), &shape)?;
        let matrix = if self.precision.q4 {
            self.quantized(&values)?
        } else {
            Matrix::Dense(self.dense(&values)?)
        };
        let bias =
            if has_bias { Some(self.vector(&format!("{name}.bias"), shape[0])?) } else { None };
        Ok(Linear { matrix, bias })
    }

    fn vector(&self, name: &str, length: usize) -> Result<Tensor> {
        (self.read)(name, &[length])?.upload(self.rt, self.dtype())
    }

    /// A product in f32 takes bf16 weights as they are, which halves their memory and loses nothing.
    fn dense(&self, values: &Values) -> Result<Tensor> {
        values.upload(self.rt, if values.dtype == DType::BF16 { DType::BF16 } else { self.dtype() })
    }

    fn quantized(&self, values: &Values) -> Result<Matrix> {
        let (rows, columns) = (values.shape[0], values.shape[1]);
        if columns % 2 != 0 {
            return Err(format!("--q4 needs rows of an even length, and not {columns}").into());
        }
        let Quantized { levels, scales, group } = quantize(&values.floats(), columns);
        let (shape, bytes) = (vec![rows, columns / group], bytemuck::cast_slice(&scales).to_vec());
        Ok(Matrix::Quantized {
            levels: self.rt.tensor([rows, columns / 2], &levels)?,
            scales: Values { shape, dtype: DType::BF16, bytes }.upload(self.rt, self.dtype())?,
            group,
        })
    }

    fn dtype(&self) -> DType {
        if self.precision.f32 { DType::F32 } else { DType::BF16 }
    }
}
