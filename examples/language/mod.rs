//! What the language models share: their options, their files, and the way from a prompt to text.

pub mod checkpoint;
mod decoder;
mod files;
mod options;
mod text;

use std::process::ExitCode;

pub use checkpoint::Checkpoint;
pub use decoder::{Decoder, Model, out};
pub use files::Files;
pub use options::Options;
pub use text::{Prompt, check_length};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub fn exit_code(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
