//! Generates text with GPT-2, greedily, from built-in operations alone.

#[path = "../language/mod.rs"]
mod language;
mod model;
#[cfg(test)]
mod tests;
mod weights;

use std::process::ExitCode;

use clap::Parser;

use language::{Decoder, Options, Result, check_length};
use model::Gpt2;
use weights::{Config, Weights};

const MODEL: &str = "openai-community/gpt2";

/// Continues a prompt with GPT-2, by default openai-community/gpt2
#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

fn main() -> ExitCode {
    language::exit_code(run(&Command::parse().options))
}

fn run(options: &Options) -> Result<()> {
    let (rt, files) = (options.runtime()?, options.files(MODEL)?);
    let prompt = options.prompt(&files)?;
    let weights = match (options.random_weights, &options.model) {
        (Some(seed), None) => Weights::random(&rt, Config::SMALL, seed)?,
        (Some(seed), Some(_)) => Weights::random(&rt, files.json("config.json")?, seed)?,
        (None, _) => Weights::load(&rt, &files)?,
    };
    let length = check_length(&prompt.tokens, options.tokens, weights.config.n_positions)?;
    options.run(&prompt, &Decoder::new(&rt, Gpt2::new(&rt, weights, length)?, length)?, &[])
}
