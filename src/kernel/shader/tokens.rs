//! A rough reading of WGSL and GLSL as words and signs, good enough to measure a shader by.

use naga::Span;

use super::Fault;
use super::source::Language;

/// A word, one sign, or the end of a line.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub at: usize,
    pub text: &'a str,
}

impl Token<'_> {
    pub fn span(self) -> Span {
        Span::new(self.at as u32, self.at as u32 + 1)
    }

    pub fn fault(self, message: String) -> Fault {
        (self.span(), message)
    }
}

/// The text without its spaces and comments, with continued lines joined.
pub(super) fn tokens(language: Language, text: &str) -> impl Iterator<Item = Token<'_>> {
    let in_word = |character: char| character.is_alphanumeric() || character == '_';
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let rest = &text[at..];
            let first = rest.chars().next()?;
            let (length, kept) = match rest.as_bytes() {
                [b'/', b'/', ..] => (rest.find('\n').unwrap_or(rest.len()), false),
                [b'/', b'*', ..] => (block_comment(language, rest.as_bytes()), false),
                [b'\\', b'\n', ..] => (2, false),
                [b'\\', b'\r', b'\n', ..] => (3, false),
                _ if in_word(first) => (rest.find(|c| !in_word(c)).unwrap_or(rest.len()), true),
                _ => (first.len_utf8(), first == '\n' || !first.is_whitespace()),
            };
            at += length;
            if kept {
                return Some(Token { at: at - length, text: &rest[..length] });
            }
        }
    })
}

/// The length of the comment that the text starts with. Only WGSL's nest.
fn block_comment(language: Language, text: &[u8]) -> usize {
    let (mut at, mut open) = (2, 1);
    while open > 0 && at < text.len() {
        (at, open) = match text[at..] {
            [b'*', b'/', ..] => (at + 2, open - 1),
            [b'/', b'*', ..] if language == Language::Wgsl => (at + 2, open + 1),
            _ => (at + 1, open),
        };
    }
    at
}
