//! A model's files, from Hugging Face or from a folder.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use hf_hub::{HFClientSync, HFError};
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

use super::Result;

pub enum Files {
    Folder(PathBuf),
    /// Each file is downloaded when it is first needed, into the cache that `HF_HOME` names.
    Hub {
        owner: String,
        name: String,
    },
}

impl Files {
    pub fn new(model: &str) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Ok(Self::Folder(model.into()));
        }
        let is_name = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
        };
        match model.split_once('/') {
            Some((owner, name)) if is_name(owner) && is_name(name) => {
                Ok(Self::Hub { owner: owner.into(), name: name.into() })
            }
            _ => {
                Err(format!("`{model}` is neither a folder nor OWNER/NAME on Hugging Face").into())
            }
        }
    }

    /// Where a file is, if the model has it.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Self::Hub { owner, name } => {
                // Each download makes its link in the cache anew, so that is followed at once.
                static DOWNLOADING: Mutex<()> = Mutex::new(());
                let (model, _turn) = (HFClientSync::new()?.model(owner, name), DOWNLOADING.lock());
                match model.download_file().filename(file).send() {
                    Ok(link) => Ok(Some(link.canonicalize()?)),
                    Err(HFError::EntryNotFound { .. }) => Ok(None),
                    Err(error) => Err(format!(
                        "{self} is not a folder, and its {file} cannot be downloaded: {error}"
                    )
                    .into()),
                }
            }
        }
    }

    pub fn path(&self, file: &str) -> Result<PathBuf> {
        Ok(self.find(file)?.ok_or_else(|| format!("{self} has no {file}"))?)
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        let path = self.path(file)?;
        let read = || -> Result<T> { Ok(serde_json::from_slice(&std::fs::read(&path)?)?) };
        Ok(read().map_err(|error| format!("{}: {error}", path.display()))?)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let path = self.path("tokenizer.json")?;
        let mut tokenizer =
            Tokenizer::from_file(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        // Some files keep these from training, and they would change the prompt.
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(tokenizer)
    }
}

impl std::fmt::Display for Files {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => write!(out, "{}", folder.display()),
            Self::Hub { owner, name } => write!(out, "{owner}/{name}"),
        }
    }
}
