//! The command line.

use kernelyard::Runtime;

use super::{Decoder, Files, Model, Prompt, Result};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The text to go on from
    #[arg(long, default_value = "The fastest way to multiply two matrices is")]
    prompt: String,
    /// How many tokens to add
    #[arg(long, default_value_t = 20)]
    pub tokens: usize,
    /// A model on Hugging Face, or a folder with config.json, tokenizer.json and safetensors weights
    #[arg(long, value_name = "OWNER/NAME or FOLDER")]
    pub model: Option<String>,
    /// For speed runs: weights from this seed, and the prompt's bytes as tokens. Of --model, it reads only config.json
    #[arg(long, value_name = "SEED")]
    pub random_weights: Option<u64>,
    /// Generate this many times over, to see the speed rise as kernels are learned
    #[arg(long, default_value_t = 1)]
    repeat: usize,
    /// At the end, show what serves each job of a decoding step, and what fusion saves
    #[arg(long)]
    explain: bool,
    /// `cpu`, `gpu` or a device's name (repeatable) [default: every device]
    #[arg(long)]
    device: Vec<String>,
}

impl Options {
    pub fn runtime(&self) -> Result<Runtime> {
        Ok(Runtime::builder().devices(&self.device).build()?)
    }

    pub fn files(&self, default: &str) -> Result<Files> {
        Files::new(self.model.as_deref().unwrap_or(default))
    }

    pub fn prompt(&self, files: &Files) -> Result<Prompt> {
        let tokenizer = if self.random_weights.is_some() { None } else { Some(files.tokenizer()?) };
        Prompt::new(&self.prompt, tokenizer)
    }

    /// Prints the prompt's continuation, up to the first of `ends`.
    pub fn run(&self, prompt: &Prompt, decoder: &Decoder<impl Model>, ends: &[u32]) -> Result<()> {
        prompt.print_rounds(self.repeat, |show| {
            decoder.generate(&prompt.tokens, self.tokens, ends, show)
        })?;
        if self.explain {
            eprint!("{}", decoder.explain()?);
        }
        Ok(())
    }
}
