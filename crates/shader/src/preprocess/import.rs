//! What an `#import` names, and where its file may be.

use kernelyard_core::kernel::expression::is_name;

use super::syntax::{self, Directive};
use crate::include::join;
use crate::tokens::Token;

/// How deeply the braces of one `#import` may nest.
const MAX_DEPTH: usize = 16;

pub(super) struct Import {
    /// A module's, or an item's in one. A file's name keeps its quotes.
    pub path: Vec<String>,
    /// What the importing file calls it.
    pub name: String,
}

/// Reads what follows `#import` in a text, such as `a::b::{c, d as e}`.
pub(super) fn parse<'a>(text: &'a str, tokens: &[Token<'a>]) -> Option<Vec<Import>> {
    let tokens = Vec::from_iter(tokens.iter().copied().filter(|it| !matches!(it.text, "\n" | ";")));
    let mut imports = Vec::new();
    let rest = list(text, &tokens, &[], 0, &mut imports)?;
    if rest.is_empty() && !imports.is_empty() { Some(imports) } else { None }
}

/// Reads paths that commas part, each after `prefix`. Returns the tokens after the last.
fn list<'t, 'a>(
    text: &'a str,
    mut rest: &'t [Token<'a>],
    prefix: &[String],
    depth: usize,
    imports: &mut Vec<Import>,
) -> Option<&'t [Token<'a>]> {
    let mut path = prefix.to_vec();
    loop {
        match rest {
            [] | [Token { text: "}", .. }, ..] if path == prefix => return Some(rest),
            [Token { text: "{", .. }, inner @ ..] if depth < MAX_DEPTH => {
                rest = list(text, inner, &path, depth + 1, imports)?.get(1..)?;
            }
            _ => {
                let (segment, after) = match syntax::quoted(text, rest) {
                    Some((file, after)) => (format!("\"{file}\""), after),
                    None => (rest.first().filter(|it| is_name(it.text))?.text.into(), &rest[1..]),
                };
                path.push(segment.clone());
                if syntax::is_separator(after, 0) {
                    rest = &after[2..];
                    continue;
                }
                let name;
                (name, rest) = match after {
                    [Token { text: "as", .. }, name, after @ ..] => (name.text.into(), after),
                    // The older form, `#import module first, second`.
                    [item, ..] if is_name(item.text) && depth == 0 => {
                        return list(text, after, &path, depth + 1, imports);
                    }
                    _ => (segment, after),
                };
                imports.push(Import { path: path.clone(), name });
            }
        }
        match rest {
            [Token { text: ",", .. }, after @ ..] => (rest, path) = (after, prefix.to_vec()),
            _ => return Some(rest),
        }
    }
}

/// The name that a file gives itself with `#define_import_path`.
pub(super) fn declared_path(text: &str) -> Option<String> {
    let line = text.lines().find(|line| line.trim_start().starts_with("#define_import_path"))?;
    let tokens = syntax::tokens(line);
    Some(Directive::of(&tokens)?.rest.iter().map(|token| token.text).collect())
}

/// The paths at which a module is looked for, if the file at `parent` names it.
pub(super) fn places(module: &[String], parent: &str, main: &str) -> Vec<String> {
    match module {
        [] => Vec::new(),
        // Bevy counts from the folder of assets, which is usually one above the shader's.
        [file] if file.starts_with('"') => {
            let file = file.trim_matches('"');
            vec![join(file, parent), join(file, ""), join(&format!("../{file}"), parent)]
        }
        [first, ..] if first.starts_with('"') => Vec::new(),
        [.., last] => [&module.join("/"), last].map(|it| join(&format!("{it}.wgsl"), main)).into(),
    }
}
