//! As much of WGSL's syntax as the preprocessor needs.

use std::ops::Range;

use kernelyard_core::kernel::expression::is_name;

use crate::tokens::{self, Language, Token};

/// What declares a name at the top level.
const DECLARATORS: [&str; 6] = ["alias", "const", "fn", "override", "struct", "var"];

pub(super) fn tokens(text: &str) -> Vec<Token<'_>> {
    tokens::tokens(Language::Wgsl, text).collect()
}

/// The lines that are not empty. An `#import` goes on until its braces are closed.
pub(super) fn lines<'t, 'a>(mut rest: &'t [Token<'a>]) -> impl Iterator<Item = &'t [Token<'a>]> {
    std::iter::from_fn(move || {
        rest = &rest[rest.iter().position(|token| token.text != "\n")?..];
        let is_import = Directive::of(rest).is_some_and(|it| it.name == "import");
        let mut depth = 0;
        let end = rest.iter().position(|token| {
            depth += i32::from(token.text == "{") - i32::from(token.text == "}");
            token.text == "\n" && (depth <= 0 || !is_import)
        });
        let line;
        (line, rest) = rest.split_at(end.unwrap_or(rest.len()));
        Some(line)
    })
}

pub(super) struct Directive<'t, 'a> {
    pub name: &'a str,
    pub rest: &'t [Token<'a>],
}

impl<'t, 'a> Directive<'t, 'a> {
    pub fn of(line: &'t [Token<'a>]) -> Option<Self> {
        match line {
            [Token { text: "#", .. }, name, rest @ ..] if is_name(name.text) => {
                Some(Self { name: name.text, rest })
            }
            _ => None,
        }
    }
}

/// The name in a `#{NAME}` or a `#NAME` that these tokens start with, and how many tokens that takes.
pub(super) fn mark<'a>(tokens: &[Token<'a>]) -> Option<(&'a str, usize)> {
    match tokens {
        [hash, open, name, close, ..] if [hash.text, open.text, close.text] == ["#", "{", "}"] => {
            Some((name.text, 4))
        }
        [Token { text: "#", .. }, name, ..] if is_name(name.text) => Some((name.text, 2)),
        _ => None,
    }
}

/// What is between the quotes or the angle brackets that these tokens of a text start with, and the
/// tokens after those.
pub(super) fn quoted<'t, 'a>(
    text: &'a str,
    tokens: &'t [Token<'a>],
) -> Option<(&'a str, &'t [Token<'a>])> {
    let (open, rest) = tokens.split_first().filter(|(open, _)| matches!(open.text, "\"" | "<"))?;
    let close = rest.iter().position(|token| matches!(token.text, "\"" | ">"))?;
    Some((&text[open.at + 1..rest[close].at], &rest[close + 1..]))
}

fn text_at<'a>(tokens: &[Token<'a>], index: Option<usize>) -> &'a str {
    index.and_then(|index| tokens.get(index)).map_or("", |token| token.text)
}

/// Whether `::` starts at this index.
pub(super) fn is_separator(tokens: &[Token<'_>], index: usize) -> bool {
    [index, index + 1].map(|it| text_at(tokens, Some(it))) == [":", ":"]
}

/// Whether the token at this index is a name that its type follows.
fn is_typed(tokens: &[Token<'_>], index: usize) -> bool {
    text_at(tokens, Some(index + 1)) == ":"
        && !is_separator(tokens, index + 1)
        && text_at(tokens, index.checked_sub(1)) != "case"
}

/// Every name that is declared, at any level. A struct's members count too.
pub(super) fn declared_names<'a>(tokens: &[Token<'a>]) -> impl Iterator<Item = &'a str> {
    let is_declared = |&index: &usize| {
        let before = text_at(tokens, index.checked_sub(1));
        let is_assigned = before == ">"
            && text_at(tokens, Some(index + 1)) == "="
            && text_at(tokens, Some(index + 2)) != "=";
        DECLARATORS.contains(&before) || before == "let" || is_typed(tokens, index) || is_assigned
    };
    (0..tokens.len()).filter(is_declared).map(|index| tokens[index].text)
}

/// The indices of the words that are looked up in a scope, or are declared in one. Members, attributes
/// and the words that only a certain place gives a meaning are left out.
pub(super) fn references(tokens: &[Token<'_>]) -> impl Iterator<Item = usize> {
    let (mut skipped_until, mut is_in_struct) = (None, false);
    (0..tokens.len()).filter(move |&index| {
        let (before, text) = (text_at(tokens, index.checked_sub(1)), tokens[index].text);
        match (before, text) {
            _ if skipped_until == Some(text) => skipped_until = None,
            ("var", "<") => skipped_until = Some(">"),
            ("@", "builtin" | "interpolate" | "diagnostic") => skipped_until = Some(")"),
            (_, "enable" | "requires") => skipped_until = Some(";"),
            (_, "struct" | "}") => is_in_struct = text == "struct",
            _ => {}
        }
        text.starts_with(|first: char| first.is_alphabetic() || first == '_')
            && skipped_until.is_none()
            && !matches!(before, "." | "@")
            && !(is_in_struct && is_typed(tokens, index))
    })
}

/// Each declaration at the top level: its name, and its place in the text without its attributes.
pub(crate) fn declarations(text: &str) -> Vec<(&str, Range<usize>)> {
    let mut tokens = tokens(text);
    tokens.retain(|token| token.text != "\n");
    let (mut all, mut open, mut depth) = (Vec::new(), None::<(usize, &str)>, 0usize);
    for (index, token) in tokens.iter().enumerate() {
        let is_block = |index: usize| matches!(tokens[index].text, "fn" | "struct");
        match token.text {
            // Branches of a condition may open a brace each, so these start afresh.
            word if is_block(index) || (depth == 0 && DECLARATORS.contains(&word)) => {
                let mut after = tokens[index + 1..].iter().map(|token| token.text);
                let name = match after.next() {
                    Some("<") => after.skip_while(|text| *text != ">").nth(1),
                    name => name,
                };
                (open, depth) = (name.map(|name| (index, name)), 0);
            }
            "{" => depth += 1,
            "}" => depth = depth.saturating_sub(1),
            _ => {}
        }
        let ends = |&mut (first, _): &mut (usize, &str)| {
            depth == 0 && token.text == if is_block(first) { "}" } else { ";" }
        };
        if let Some((first, name)) = open.take_if(ends) {
            all.push((name, tokens[first].at..token.at + 1));
        }
    }
    all
}

/// The text with each `module::` left out.
pub(crate) fn without_paths(text: &str) -> String {
    let mut parts = Vec::from_iter(text.split("::"));
    let last = parts.pop().unwrap_or_default();
    let before =
        parts.iter().map(|it| it.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_'));
    before.chain([last]).collect()
}
