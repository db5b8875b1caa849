//! The model's files, from Hugging Face or from a folder.

use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use etcetera::BaseStrategy;
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::Tokenizer;
use ureq::tls::{RootCerts, TlsConfig};

use crate::Result;

const SOURCE: &str = "https://huggingface.co/openai-community/gpt2/resolve/main";

/// A folder in the user's cache, once it has every file.
pub fn download() -> Result<PathBuf> {
    let folder = etcetera::choose_base_strategy()?.cache_dir().join("kernelyard/gpt2");
    std::fs::create_dir_all(&folder)?;
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let (url, path) = (format!("{SOURCE}/{name}"), folder.join(name));
        if !path.exists() {
            fetch(&url, &path).map_err(|error| {
                format!("cannot download {url} (--model takes a folder instead): {error}")
            })?;
        }
    }
    Ok(folder)
}

pub fn read(folder: &Path, name: &str) -> Result<Vec<u8>> {
    let path = folder.join(name);
    Ok(std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?)
}

pub fn tokenizer(folder: &Path) -> Result<Tokenizer> {
    Ok(Tokenizer::from_bytes(read(folder, "tokenizer.json")?)
        .map_err(|error| format!("tokenizer.json: {error}"))?)
}

fn fetch(url: &str, path: &Path) -> Result<()> {
    let trust = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
    let body = ureq::get(url).config().tls_config(trust).build().call()?.into_body();
    let style = ProgressStyle::with_template("{bar:24} {bytes}/{total_bytes} {msg}")?;
    let bar = ProgressBar::new(body.content_length().unwrap_or(0))
        .with_style(style)
        .with_message(url.to_owned());
    let mut file = AtomicWriteFile::open(path)?;
    std::io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)?;
    Ok(file.commit()?)
}
