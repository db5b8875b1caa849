//! What config.json says of a model. A key that is missing has transformers' default.

use std::f64::consts::TAU;
use std::num::NonZeroU32;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::language::{Files, Result, check_length};

/// The widest head that `causal_attention` takes.
const MAX_HEAD_DIM: usize = 256;

#[derive(Clone)]
pub struct Config {
    pub vocab: usize,
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub context: usize,
    pub eps: f32,
    pub is_tied: bool,
    pub has_attention_bias: bool,
    pub has_mlp_bias: bool,
    /// By how many radians each pair of a head turns from one position to the next.
    pub frequencies: Vec<f32>,
}

impl Config {
    pub fn parse(json: &Value) -> Result<Self> {
        Ok(Self::from_keys(json).map_err(|error| format!("config.json: {error}"))?)
    }

    fn from_keys(json: &Value) -> Result<Self> {
        required::<String>(json, "model_type")?;
        only(json, "model_type", &[json!("llama")])?;
        only(json, "architectures", &[json!(["LlamaForCausalLM"]), json!(["LLaMAForCausalLM"])])?;
        only(json, "hidden_act", &[json!("silu"), json!("swish")])?;
        only(json, "rope_interleaved", &[json!(false)])?;
        if !json["quantization_config"].is_null() {
            return Err("weights that are stored quantised are not supported; \
                        pass --q4 with the original model"
                .into());
        }

        let size = |key: &str, default: usize| -> Result<usize> {
            Ok(optional::<NonZeroU32>(json, key)?.map_or(default, |size| size.get() as usize))
        };
        let flag = |key: &str| optional::<bool>(json, key).map(Option::unwrap_or_default);
        let (width, heads) = (size("hidden_size", 4096)?, size("num_attention_heads", 32)?);
        let (kv_heads, head_dim) =
            (size("num_key_value_heads", heads)?, size("head_dim", width / heads)?);
        if heads % kv_heads != 0 {
            return Err(
                format!("{heads} heads cannot share {kv_heads} heads of keys evenly").into()
            );
        }
        if head_dim % 2 != 0 || !(2..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(format!(
                "`head_dim` is {head_dim}, but must be even, and from 2 to {MAX_HEAD_DIM}"
            )
            .into());
        }
        let context = size("max_position_embeddings", 2048)?;
        Ok(Self {
            vocab: size("vocab_size", 32_000)?,
            width,
            mlp_width: size("intermediate_size", 11_008)?,
            layers: size("num_hidden_layers", 32)?,
            heads,
            kv_heads,
            head_dim,
            context,
            eps: optional(json, "rms_norm_eps")?.unwrap_or(1e-6),
            is_tied: flag("tie_word_embeddings")?,
            has_attention_bias: flag("attention_bias")?,
            has_mlp_bias: flag("mlp_bias")?,
            frequencies: frequencies(json, head_dim / 2, context)?,
        })
    }

    /// The length of the prompt with `count` tokens more, if the model can take that.
    pub fn check_prompt(&self, prompt: &[u32], count: usize) -> Result<usize> {
        let vocab = self.vocab;
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= vocab) {
            return Err(format!("the prompt has token {token}, but the model only {vocab}").into());
        }
        check_length(prompt, count, self.context)
    }
}

fn frequencies(json: &Value, pairs: usize, context: usize) -> Result<Vec<f32>> {
    // transformers 4 writes `rope_scaling` with `rope_theta` beside it, and 5 `rope_parameters`.
    let is_old = json["rope_scaling"].as_object().is_some_and(|keys| !keys.is_empty());
    let rope = &json[if is_old { "rope_scaling" } else { "rope_parameters" }];
    let number = |key: &str, default: Option<f64>| -> Result<f64> {
        match optional(rope, key)?.or(optional(json, key)?).or(default) {
            Some(number) if number > 0.0 => Ok(number),
            _ => Err(format!("rope needs a `{key}` above 0").into()),
        }
    };
    if number("partial_rotary_factor", Some(1.0))? != 1.0 {
        return Err("a `partial_rotary_factor` other than 1 is not supported".into());
    }

    let theta = number("rope_theta", Some(10_000.0))?;
    let plain = (0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64));
    let kind: Option<String> = optional(rope, "rope_type")?.or(optional(rope, "type")?);
    match kind.as_deref().unwrap_or("default") {
        "default" => Ok(plain.map(|frequency| frequency as f32).collect()),
        "linear" => {
            let factor = number("factor", None)?;
            Ok(plain.map(|frequency| (frequency / factor) as f32).collect())
        }
        // Pairs that turned few times over the original context are slowed by the factor, those that
        // turned many times are kept, and those between are blended.
        "llama3" => {
            let (few, many) = (number("low_freq_factor", None)?, number("high_freq_factor", None)?);
            let original = number("original_max_position_embeddings", Some(context as f64))?;
            let factor = number("factor", None)?;
            if many < few {
                return Err("`high_freq_factor` is below `low_freq_factor`".into());
            }
            let scaled = plain.map(|frequency| {
                let kept = ((original * frequency / TAU - few) / (many - few)).clamp(0.0, 1.0);
                (frequency * (kept + (1.0 - kept) / factor)) as f32
            });
            Ok(scaled.collect())
        }
        other => Err(format!(
            "the rope type `{other}` is not supported, only default, linear and llama3"
        )
        .into()),
    }
}

/// The tokens that end a text. Those of generation_config.json come before those of config.json.
pub fn end_tokens(files: &Files) -> Result<Vec<u32>> {
    for file in ["generation_config.json", "config.json"] {
        if files.find(file)?.is_none() {
            continue;
        }
        let ends = match &files.json::<Value>(file)?["eos_token_id"] {
            Value::Null => continue,
            list @ Value::Array(_) => Vec::deserialize(list),
            one => u32::deserialize(one).map(|end| vec![end]),
        };
        return Ok(ends.map_err(|error| format!("{file}: `eos_token_id`: {error}"))?);
    }
    Ok(Vec::new())
}

fn optional<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    Ok(Option::deserialize(&json[key]).map_err(|error| format!("`{key}`: {error}"))?)
}

fn required<T: DeserializeOwned>(json: &Value, key: &str) -> Result<T> {
    Ok(optional(json, key)?.ok_or_else(|| format!("`{key}` is missing"))?)
}

/// Refuses a key that would make the model compute something else.
fn only(json: &Value, key: &str, supported: &[Value]) -> Result<()> {
    let given = &json[key];
    if given.is_null() || supported.contains(given) {
        return Ok(());
    }
    Err(format!("`{key}` is {given}, but only {} is supported", supported[0]).into())
}
