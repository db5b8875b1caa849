//! A text file that a user wrote, with errors that point at its lines.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result, suggest};

/// The most that a config file, kernel file or shader may hold.
const MAX_BYTES: u64 = 4 << 20;

#[derive(Debug, Clone)]
pub(crate) struct Document {
    pub name: String,
    pub text: String,
    /// The kind of every error about this file.
    kind: ErrorKind,
}

impl Document {
    pub fn new(name: &str, text: &str, kind: ErrorKind) -> Self {
        Self { name: name.into(), text: text.trim_start_matches('\u{feff}').into(), kind }
    }

    pub fn read(path: &Path, kind: ErrorKind) -> Result<Self> {
        let name = path.display().to_string();
        let mut text = String::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_string(&mut text)) {
            Err(error) => Err(Error::new(kind, error).at(name)),
            Ok(bytes) if bytes as u64 > MAX_BYTES => {
                Err(Error::new(kind, format!("the file is over {} MiB", MAX_BYTES >> 20)).at(name))
            }
            Ok(_) => Ok(Self::new(&name, &text, kind)),
        }
    }

    pub fn parse_toml<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let message = reword(error.message().trim_end());
            self.error(error.span().unwrap_or_default(), message)
        })
    }

    /// `name:line` for a range of bytes.
    pub fn place(&self, span: Range<usize>) -> String {
        let breaks = self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{}:{}", self.name, breaks + 1)
    }

    pub fn error(&self, span: Range<usize>, message: impl std::fmt::Display) -> Error {
        Error::new(self.kind, message).at(self.place(span))
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into a suggestion.
fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(key) if message.starts_with("unknown field") => {
            format!("unknown key `{key}`{}", suggest(key, quoted))
        }
        _ => message.into(),
    }
}
