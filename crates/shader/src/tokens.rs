//! A rough tokenizer for WGSL, GLSL and C, good enough to find names and to count operators.

use naga::Span;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Language {
    Wgsl,
    Glsl,
    Spirv,
}

/// A word, one punctuation character, or the end of a line.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub at: usize,
    pub text: &'a str,
}

impl Token<'_> {
    pub fn span(self) -> Span {
        Span::new(self.at as u32, self.at as u32 + 1)
    }
}

/// The text without its spaces and comments, with continued lines joined.
pub(super) fn tokens(language: Language, text: &str) -> impl Iterator<Item = Token<'_>> {
    let in_word = |character: char| character.is_alphanumeric() || character == '_';
    let (mut at, mut quote_end) = (0, 0);
    std::iter::from_fn(move || {
        loop {
            let rest = &text[at..];
            let first = rest.chars().next()?;
            let (length, kept) = match rest.as_bytes() {
                [b'/', ..] if at < quote_end => (1, true),
                [b'"' | b'\'', ..] if at >= quote_end && language != Language::Wgsl => {
                    quote_end = at + quoted(rest.as_bytes());
                    (1, true)
                }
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

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// The length of the string or the character that the text starts with. No comment starts in one.
fn quoted(text: &[u8]) -> usize {
    match text {
        [b'\'', b'\\', _, b'\'', ..] => return 4,
        [b'\'', _, b'\'', ..] => return 3,
        // It may only part the digits of a number.
        [b'\'', ..] => return 1,
        _ => {}
    }
    let mut at = 1;
    while at < text.len() && !matches!(text[at], b'"' | b'\n') {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    at + 1
}

/// The length of the comment that the text starts with. Block comments nest only in WGSL.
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
