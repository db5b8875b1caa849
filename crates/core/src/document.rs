//! A text file that a user wrote, with errors that point at its lines.

use std::ops::Range;

use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result, suggest};

/// The size limit of a config file, a kernel file, a shader or a template's expansion.
pub const MAX_BYTES: usize = 4 << 20;

/// A file's bytes, and its name for error messages.
#[derive(Clone)]
pub struct Contents {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Contents {
    pub fn check_size(&self, kind: ErrorKind) -> Result<()> {
        if self.bytes.len() <= MAX_BYTES {
            return Ok(());
        }
        Err(Error::new(kind, format!("the file is over {} MiB", MAX_BYTES >> 20)).at(&self.name))
    }
}

pub struct Document {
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
            .with_source(error)
        })
    }

    /// A hint, if this offset's line has a non-ASCII space or quote, as pasted from a word
    /// processor.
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
