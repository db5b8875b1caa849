use std::collections::BTreeMap;
use std::path::Path;

use clap::Parser;
use kernelyard::{Constraints, Runtime, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::config::{Config, end_tokens};
use crate::language::{Decoder, Files, Model, Prompt};
use crate::model::Llama;
use crate::weights::{Precision, Weights};
use crate::{Command, MODEL, seeded};

const F32: Precision = Precision { f32: true, q4: false };
const BF16: Precision = Precision { f32: false, q4: false };
const Q4: Precision = Precision { f32: false, q4: true };

/// The relative error that bf16 may add to a tiny model's logits. Each rounding is up to 0.004.
const CLOSE: f32 = 0.05;

/// What record.py wrote.
#[derive(Deserialize)]
struct Record {
    text: String,
    seed: u64,
    real: Run,
    /// With the weights rounded to 4 bits.
    real_quantized: Run,
    tiny: Vec<Tiny>,
}

#[derive(Deserialize)]
struct Run {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    /// One in every `stride` of the logits that chose the last token.
    logits: Vec<f32>,
    stride: usize,
}

#[derive(Deserialize)]
struct Tiny {
    config: Value,
    /// How the test stores its weights.
    dtype: Dtype,
    shards: usize,
    shapes: BTreeMap<String, Vec<usize>>,
    exact: Run,
    quantized: Run,
}

fn record() -> Record {
    serde_json::from_str(include_str!("recorded.json")).unwrap()
}

fn on(device: &str) -> Runtime {
    Runtime::builder().devices([device]).without_profile().build().unwrap()
}

fn write(folder: &Path, name: &str, json: &Value) {
    std::fs::write(folder.join(name), json.to_string()).unwrap();
}

impl Tiny {
    fn save(&self, seed: u64) -> (TempDir, Files) {
        let folder = TempDir::new().unwrap();
        let store = |value: f32| match self.dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let tensors = Vec::from_iter(self.shapes.iter().map(|(name, shape)| {
            let values = seeded::values(seed, name, shape).unwrap().floats();
            (name, shape, Vec::from_iter(values.into_iter().flat_map(store)))
        }));
        let mut index = BTreeMap::new();
        for (shard, tensors) in tensors.chunks(tensors.len().div_ceil(self.shards)).enumerate() {
            let suffix = if self.shards == 1 { String::new() } else { format!("-{shard}") };
            let file = format!("model{suffix}.safetensors");
            index.extend(tensors.iter().map(|(name, ..)| (*name, file.clone())));
            let views = tensors.iter().map(|(name, shape, bytes)| {
                (name.as_str(), TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &folder.path().join(file)).unwrap();
        }
        if self.shards > 1 {
            write(folder.path(), "model.safetensors.index.json", &json!({ "weight_map": index }));
        }
        write(folder.path(), "config.json", &self.config);
        let files = Files::Folder(folder.path().into());
        (folder, files)
    }
}

impl Run {
    fn load(&self, rt: &Runtime, files: &Files, precision: Precision) -> Decoder<Llama> {
        let config = Config::parse(&files.json("config.json").unwrap()).unwrap();
        let weights = Weights::load(rt, &config, precision, files).unwrap();
        let length = self.prompt.len() + self.tokens.len();
        Decoder::new(rt, Llama::new(rt, &config, weights, length).unwrap(), length).unwrap()
    }

    fn generate(&self, decoder: &Decoder<Llama>, ends: &[u32]) -> Vec<u32> {
        let tokens = decoder.generate(&self.prompt, self.tokens.len(), ends, |_| Ok(()));
        tokens.unwrap().split_off(self.prompt.len())
    }

    /// The relative error of the last logits, with the text from `past` on taken in as one batch.
    fn error(&self, rt: &Runtime, decoder: &Decoder<Llama>, past: usize) -> f32 {
        let text = [&self.prompt, &self.tokens[..self.tokens.len() - 1]].concat().split_off(past);
        let text = rt.tensor([text.len()], &text).unwrap();
        let logits = decoder.model.forward(&text, &past.into()).unwrap();
        let logits = rt.job("cast").arg("x", &logits).arg("U", "f32").call().unwrap();
        let logits = logits.tensor("out").unwrap().read::<f32>().unwrap();
        let pairs = logits.iter().step_by(self.stride).zip(&self.logits);
        let squares: f32 = pairs.map(|(ours, theirs)| (ours - theirs).powi(2)).sum();
        (squares / self.logits.iter().map(|logit| logit * logit).sum::<f32>()).sqrt()
    }

    fn assert_equal(&self, rt: &Runtime, files: &Files, precision: Precision) {
        let model = self.load(rt, files, precision);
        assert_eq!(self.generate(&model, &[]), self.tokens, "{precision:?}");
        let error = self.error(rt, &model, self.prompt.len() + self.tokens.len() - 2);
        assert!(error < 1e-4, "{error} with {precision:?}");
    }

    fn assert_close(&self, rt: &Runtime, files: &Files, precision: Precision) {
        let error = self.error(rt, &self.load(rt, files, precision), 0);
        assert!(error < CLOSE, "{error} with {precision:?}");
    }
}

#[test]
fn smollm2_gives_the_tokens_of_transformers_in_f32_and_close_logits_in_fewer_bits() {
    let (Record { text, real, real_quantized, .. }, files) = (record(), Files::new(MODEL).unwrap());
    assert_eq!(Prompt::new(&text, Some(files.tokenizer().unwrap())).unwrap().tokens, real.prompt);
    assert_eq!(end_tokens(&files).unwrap(), [2]);
    let rt = on("cpu");
    real.assert_equal(&rt, &files, F32);

    // Thirty layers add up far more rounding than two, and each kernel rounds in its own way.
    let error = real.error(&rt, &real.load(&rt, &files, BF16), 0);
    assert!(error < 3.0 * CLOSE, "{error}");

    // The rounding itself moves so small a model's logits a long way, in transformers too. Unrelated
    // logits would have an error of 1 or more.
    let model = real.load(&rt, &files, Precision { q4: true, ..F32 });
    let errors = [&real_quantized, &real].map(|run| run.error(&rt, &model, 0));
    assert!(errors[0] < 1e-4 && errors[1] < 0.5, "{errors:?}");
}

#[test]
fn smollm2_gives_the_tokens_of_transformers_on_a_gpu() {
    // The reference product, which serves first, takes a software driver many seconds a token.
    let parameters = [("LANES", 8.into()), ("TEAMS", 8.into()), ("UNROLL", 1.into())];
    let thin = Constraints::new().pin("thin", &parameters).only_for("matmul", &[]);
    let rt = Runtime::builder().devices(["gpu"]).constrain(thin).without_profile().build().unwrap();
    record().real.assert_equal(&rt, &Files::new(MODEL).unwrap(), F32);
}

#[test]
fn every_variant_of_the_architecture_agrees_with_transformers() {
    let (record, rt) = (record(), on("cpu"));
    for tiny in &record.tiny {
        let (_folder, files) = tiny.save(record.seed);
        tiny.exact.assert_equal(&rt, &files, F32);
        tiny.exact.assert_close(&rt, &files, BF16);
        tiny.quantized.assert_equal(&rt, &files, Precision { q4: true, ..F32 });
        tiny.quantized.assert_close(&rt, &files, Q4);
    }
}

#[test]
fn a_gpu_agrees_with_transformers_in_fewer_bits() {
    let (record, rt) = (record(), on("gpu"));
    let (tiny, (_folder, files)) = (&record.tiny[1], record.tiny[1].save(record.seed));
    tiny.exact.assert_close(&rt, &files, BF16);
    tiny.quantized.assert_close(&rt, &files, Q4);
}

#[test]
fn the_text_stops_before_the_first_end_token() {
    let (record, rt) = (record(), on("cpu"));
    let (run, (folder, files)) = (&record.tiny[0].exact, record.tiny[0].save(record.seed));
    let model = run.load(&rt, &files, F32);
    let generate = || run.generate(&model, &end_tokens(&files).unwrap());
    assert_eq!(generate(), run.tokens);
    write(folder.path(), "config.json", &json!({ "eos_token_id": run.tokens[5] }));
    assert_eq!(generate(), run.tokens[..5]);
    let ends = [run.tokens[7], run.tokens[6]];
    write(folder.path(), "generation_config.json", &json!({ "eos_token_id": ends }));
    assert_eq!(generate(), run.tokens[..6]);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let refused: Vec<(Value, String)> = serde_json::from_str(include_str!("refused.json")).unwrap();
    for (mut config, message) in refused {
        config.as_object_mut().unwrap().entry("model_type").or_insert("llama".into());
        let error = Config::parse(&config).err().unwrap().to_string();
        assert!(error.starts_with("config.json: ") && error.contains(&message), "{error}");
    }
}

#[test]
fn a_bad_prompt_or_folder_gets_a_message_that_names_the_cause() {
    let (record, rt) = (record(), on("cpu"));
    let (tiny, (folder, files)) = (&record.tiny[1], record.tiny[1].save(record.seed));
    let config = Config::parse(&tiny.config).unwrap();
    let says = |error: Option<Box<dyn std::error::Error + Send + Sync>>, message: &str| {
        let error = error.unwrap().to_string();
        assert!(error.contains(message), "{error}");
    };
    let load = |config: &Config| Weights::load(&rt, config, F32, &files).err();

    says(Prompt::new("", None).err(), "the prompt is empty");
    assert_eq!(config.check_prompt(&[1, 2], config.context - 2).unwrap(), config.context);
    says(config.check_prompt(&[1, 2], config.context - 1).err(), "exceed the model's context");
    says(config.check_prompt(&[1, 2], usize::MAX).err(), "exceed the model's context");
    says(config.check_prompt(&[config.vocab as u32], 1).err(), "the prompt has token");
    let command = Command::parse_from(["llama", "--model=./no/such/folder"]);
    says(command.options.files(MODEL).err(), "is neither a folder nor");
    says(files.tokenizer().err(), "has no tokenizer.json");

    says(load(&Config { layers: 9, ..config.clone() }), "lack `model.layers.2.input_layernorm");
    says(load(&Config { mlp_width: 9, ..config.clone() }), "but config.json gives [9, ");
    let shard = folder.path().join("model-1.safetensors");
    let bytes = std::fs::read(&shard).unwrap();
    for length in [bytes.len() - 1, 20, 0] {
        std::fs::write(&shard, &bytes[..length]).unwrap();
        says(load(&config), "model-1.safetensors: it is cut short");
    }
    std::fs::remove_file(shard).unwrap();
    says(load(&config), "has no model-1.safetensors");
    std::fs::remove_file(folder.path().join("model.safetensors.index.json")).unwrap();
    says(load(&config), "has no model.safetensors, and");
}
