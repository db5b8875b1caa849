//! The model's files, from Hugging Face or from a folder.

use std::path::{Path, PathBuf};

use hf_hub::HFClientSync;
use tokenizers::Tokenizer;

use crate::Result;

const OWNER: &str = "openai-community";
const MODEL: &str = "gpt2";

/// A folder in Hugging Face's cache, which follows `HF_HOME`, once it has every file.
pub fn download() -> Result<PathBuf> {
    let (model, mut file) = (HFClientSync::new()?.model(OWNER, MODEL), PathBuf::new());
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        file = model.download_file().filename(name).send().map_err(|error| {
            format!("cannot download {name} of {OWNER}/{MODEL} (--model takes a folder instead): {error}")
        })?;
    }
    Ok(file.with_file_name(""))
}

pub fn read(folder: &Path, name: &str) -> Result<Vec<u8>> {
    let path = folder.join(name);
    Ok(std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?)
}

pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    Ok(Tokenizer::from_bytes(read(folder, "tokenizer.json")?)
        .map_err(|error| format!("tokenizer.json: {error}"))?)
}
