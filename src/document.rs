//! A text file that a user wrote, with errors that point at its lines.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result, suggest};

/// The most that a config file, a kernel file, a shader or a template's expansion may hold.
pub(crate) const MAX_BYTES: usize = 4 << 20;

/// A file's bytes under the name that errors call it by.
#[derive(Clone)]
pub(crate) struct Contents {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Contents {
    /// Reads no more than it takes to see that a file is past the limit.
    pub fn read(path: &Path, kind: ErrorKind) -> Result<Self> {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::new(kind, error).at(&name))?;
        Ok(Self { name, bytes })
    }

    pub fn check_size(&self, kind: ErrorKind) -> Result<()> {
        if self.bytes.len() <= MAX_BYTES {
            return Ok(());
        }
        Err(Error::new(kind, format!("the file is over {} MiB", MAX_BYTES >> 20)).at(&self.name))
    }
}

pub(crate) struct Document {
    pub name: String,
    pub text: String,
    /// The offset of each line break.
    breaks: Vec<usize>,
    /// The kind of every error about this file.
    kind: ErrorKind,
}

impl Document {
    pub fn new(contents: &Contents, kind: ErrorKind) -> Result<Self> {
        contents.check_size(kind)?;
        // A checkout on Windows must give a kernel the same identity.
        let text = encoding_rs::UTF_8.decode(&contents.bytes).0.replace("\r\n", "\n");
        let breaks = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Ok(Self { name: contents.name.clone(), text, breaks, kind })
    }

    pub fn parse_toml<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            self.error(
                span.clone(),
                reword(&error) + &self.lookalike(span.start).unwrap_or_default(),
            )
        })
    }

    /// Names a character on this offset's line that a word processor puts for a space or a quote.
    fn lookalike(&self, offset: usize) -> Option<String> {
        let line = self.text.lines().nth(self.breaks.partition_point(|&at| at < offset))?;
        let found =
            line.chars().find(|&c| (c.is_whitespace() && !c.is_ascii()) || "“”‘’".contains(c))?;
        Some(format!("; the line has U+{:04X}, which is no plain space or quote", u32::from(found)))
    }

    /// `name:line` for a range of bytes.
    pub fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.name, self.breaks.partition_point(|&at| at < span.start) + 1)
    }

    pub fn error(&self, span: Range<usize>, message: impl std::fmt::Display) -> Error {
        Error::new(self.kind, message).at(self.place(span))
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into a suggestion.
pub(crate) fn reword(error: &toml::de::Error) -> String {
    let message = error.message().trim_end();
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next() {
        Some(key) if message.starts_with("unknown field") => {
            format!("unknown key `{key}`{}", suggest(key, quoted))
        }
        Some(word) if message.starts_with("unknown variant") => {
            format!("unknown value `{word}`{}", suggest(word, quoted))
        }
        _ => message.into(),
    }
}
