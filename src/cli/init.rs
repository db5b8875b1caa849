//! `kernelyard init`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use kernelyard::{KernelFile, Result};
use serde_json::json;

use crate::error::file_error;
use crate::output;

#[derive(Args)]
pub struct Init {
    /// The kernel file is written beside it, with the extension .toml
    shader: PathBuf,
}

impl Init {
    pub fn execute(&self, json: bool) -> Result<()> {
        let (text, path) = (KernelFile::draft(&self.shader)?, self.shader.with_extension("toml"));
        // It may hold the author's edits, so one that exists is left alone.
        let written = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|error| file_error(&path, error))?;
        let (path, guesses) = (path.display().to_string(), text.matches("# TODO").count());
        if json {
            return output::print_json(&json!({ "file": path, "guesses": guesses }));
        }
        output::print(&format!(
            "Wrote {path}. Go through its {guesses} lines marked TODO, then run `kernelyard check {path}`."
        ))
    }
}
