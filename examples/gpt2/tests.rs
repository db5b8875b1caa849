use kernelyard::Runtime;
use serde::Deserialize;

use crate::MODEL;
use crate::language::{Decoder, Files, Model};
use crate::model::Gpt2;
use crate::weights::{Config, Weights};

/// What record.py wrote.
#[derive(Deserialize)]
struct Record {
    text: String,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    stride: usize,
    logits: Vec<Vec<f32>>,
}

fn on(device: &str) -> Runtime {
    Runtime::builder().devices([device]).without_profile().build().unwrap()
}

fn decoder(rt: &Runtime, weights: Weights, length: usize) -> Decoder<Gpt2> {
    Decoder::new(rt, Gpt2::new(rt, weights, length).unwrap(), length).unwrap()
}

/// The logits that follow one of the tokens that a decoder has generated.
fn logits(rt: &Runtime, decoder: &Decoder<Gpt2>, tokens: &[u32], position: usize) -> Vec<f32> {
    let token = rt.tensor([1], &[tokens[position]]).unwrap();
    decoder.model.forward(&token, &position.into()).unwrap().read().unwrap()
}

#[test]
fn the_greedy_tokens_and_the_logits_are_those_of_transformers() {
    let record: Record = serde_json::from_str(include_str!("recorded.json")).unwrap();
    let (rt, files) = (on("cpu"), Files::new(MODEL).unwrap());
    assert_eq!(
        files.tokenizer().unwrap().encode(record.text, false).unwrap().get_ids(),
        record.prompt
    );

    let length = record.prompt.len() + record.tokens.len();
    let decoder = decoder(&rt, Weights::load(&rt, &files).unwrap(), length);
    let tokens = decoder.generate(&record.prompt, record.tokens.len(), &[], |_| Ok(())).unwrap();
    assert_eq!(tokens[record.prompt.len()..], record.tokens);
    for (position, recorded) in (record.prompt.len() - 1..).zip(&record.logits) {
        let logits = logits(&rt, &decoder, &tokens, position).into_iter().step_by(record.stride);
        assert!(
            logits.zip(recorded).all(|(ours, theirs)| (ours - theirs).abs() < 2e-3),
            "at {position}"
        );
    }
}

#[test]
fn a_gpu_gives_the_cpus_tokens_and_logits() {
    let config = Config { n_layer: 2, n_head: 3, n_embd: 60, n_positions: 40, vocab_size: 1001 };
    let [(cpu, cpu_logits), (gpu, gpu_logits)] = ["cpu", "gpu"].map(on).map(|rt| {
        let decoder = decoder(&rt, Weights::random(&rt, config, 3).unwrap(), 40);
        let tokens = decoder.generate(&[5, 1000, 77], 37, &[], |_| Ok(())).unwrap();
        (tokens.clone(), logits(&rt, &decoder, &tokens, 38))
    });
    assert_eq!((cpu.len(), &cpu), (40, &gpu));
    assert!(cpu_logits.iter().zip(gpu_logits).all(|(a, b)| (a - b).abs() < 1e-4));
}
