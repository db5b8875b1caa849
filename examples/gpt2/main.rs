//! Generates text with GPT-2, greedily, from built-in operations alone.

mod files;
mod model;
#[cfg(test)]
mod tests;
mod weights;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use kernelyard::Runtime;

use model::Model;
use weights::{Config, Weights};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
struct Options {
    /// The text to go on from
    #[arg(long, default_value = "The fastest way to multiply two matrices is")]
    prompt: String,
    /// How many tokens to add
    #[arg(long, default_value_t = 20)]
    tokens: usize,
    /// A folder with config.json, model.safetensors and tokenizer.json [default: a download of openai-community/gpt2]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// For speed runs: weights from this seed, the prompt's bytes as tokens, and no download
    #[arg(long, value_name = "SEED", conflicts_with = "model")]
    random_weights: Option<u64>,
    /// Generate this many times over, to see the speed rise as kernels are learned
    #[arg(long, default_value_t = 1)]
    repeat: usize,
    /// `cpu`, `gpu` or a device's name (repeatable) [default: every device]
    #[arg(long)]
    device: Vec<String>,
}

fn main() -> ExitCode {
    run(&Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(options: &Options) -> Result<()> {
    let rt = Runtime::builder().devices(&options.device).build()?;
    let (weights, tokenizer) = match options.random_weights {
        Some(seed) => (Weights::random(&rt, Config::SMALL, seed)?, None),
        None => {
            let folder = options.model.clone().map_or_else(files::download, Ok)?;
            (Weights::load(&rt, &folder)?, Some(files::tokenizer(&folder)?))
        }
    };
    let prompt = match &tokenizer {
        Some(tokenizer) => tokenizer.encode(options.prompt.as_str(), false)?.get_ids().to_vec(),
        None => options.prompt.bytes().map(u32::from).collect(),
    };
    let mut model = Model::new(&rt, &weights)?;

    let mut first = None;
    for round in 0..options.repeat {
        let (started, mut shown) = (Instant::now(), 0);
        let tokens = model.generate(&prompt, options.tokens, |tokens| {
            let Some(tokenizer) = tokenizer.as_ref().filter(|_| round == 0) else { return Ok(()) };
            // A token may end in the middle of a character.
            let text = tokenizer.decode(tokens, false)?;
            let whole = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
            write!(std::io::stdout(), "{}", whole.get(shown..).unwrap_or_default())?;
            shown = whole.len();
            Ok(std::io::stdout().flush()?)
        })?;
        let speed = (tokens.len() - 1) as f64 / started.elapsed().as_secs_f64();
        match (round, &tokenizer) {
            (0, Some(_)) => writeln!(std::io::stdout())?,
            (0, None) => writeln!(std::io::stdout(), "{:?}", &tokens[prompt.len()..])?,
            _ => {}
        }
        eprintln!("{speed:.1} tokens/s, with the prompt's");
        if *first.get_or_insert_with(|| tokens.clone()) != tokens {
            eprintln!("These tokens differ from the first round's.");
        }
    }
    Ok(())
}
