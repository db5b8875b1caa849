//! Generates text with a model of Llama's architecture, greedily, from built-in operations alone.
//! main.py is the same program in Python.

mod config;
#[path = "../language/mod.rs"]
mod language;
mod model;
mod quantize;
mod seeded;
#[cfg(test)]
mod tests;
mod weights;

use std::process::ExitCode;

use clap::Parser;

use config::Config;
use language::{Decoder, Options, Result};
use model::Llama;
use weights::{Precision, Weights};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// That model's shape, so that random weights need no download.
const SHAPE: &str = include_str!("shapes/smollm2-135m/config.json");

/// Continues a prompt with a Llama model, by default HuggingFaceTB/SmolLM2-135M-Instruct
#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    precision: Precision,
}

fn main() -> ExitCode {
    language::exit_code(run(&Command::parse()))
}

fn run(Command { options, precision }: &Command) -> Result<()> {
    let (rt, files) = (options.runtime()?, options.files(MODEL)?);
    let config = match (options.random_weights, &options.model) {
        (Some(_), None) => Config::parse(&serde_json::from_str(SHAPE)?)?,
        _ => Config::parse(&files.json("config.json")?)?,
    };
    let prompt = options.prompt(&files)?;
    let length = config.check_prompt(&prompt.tokens, options.tokens)?;
    let (weights, ends) = match options.random_weights {
        // A speed run goes on to its last token.
        Some(seed) => (Weights::random(&rt, &config, *precision, seed)?, Vec::new()),
        None => (Weights::load(&rt, &config, *precision, &files)?, config::end_tokens(&files)?),
    };
    let model = Llama::new(&rt, &config, weights, length)?;
    options.run(&prompt, &Decoder::new(&rt, model, length)?, &ends)
}
