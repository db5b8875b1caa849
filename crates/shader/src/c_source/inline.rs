//! Puts each included file in the place of its `#include`, so that a compiler gets exactly the text
//! that was hashed. `#line` keeps the compiler's messages pointing at the user's own files.

use std::fmt::Write;
use std::ops::Range;

use indexmap::IndexMap;
use kernelyard_core::document::{Document, MAX_BYTES};
use kernelyard_core::error::{Error, Result};

use crate::include::join;
use crate::tokens::{Language, tokens};

/// Files that include each other many times could otherwise grow without bound.
const MAX_INLINED_BYTES: usize = 4 * MAX_BYTES;

enum Directive<'a> {
    Include(&'a str),
    PragmaOnce,
    /// A `#define` or an `#undef` of a macro that takes no arguments.
    Macro(&'a str),
    /// It may end skipped text, in which a `#line` has no effect.
    EndOfBranch,
}

/// The directives that matter here, each with its bytes up to the end of its line.
fn directives(text: &str) -> Vec<(Range<usize>, Directive<'_>)> {
    let (mut found, mut line) = (Vec::new(), Vec::new());
    let all = tokens(Language::Glsl, text).map(|token| (token.at, token.text));
    for (end, word) in all.chain([(text.len(), "\n")]) {
        if word != "\n" {
            line.push((end, word));
            continue;
        }
        let directive = match line[..] {
            [(_, "#"), (_, "include"), (at, "\"" | "<"), ..] => {
                text[at + 1..end].split(['"', '>']).next().map(Directive::Include)
            }
            [(_, "#"), (_, "define" | "undef"), (at, name), ..]
                if !text[at + name.len()..].starts_with('(') =>
            {
                Some(Directive::Macro(name))
            }
            [(_, "#"), (_, "pragma"), (_, "once")] => Some(Directive::PragmaOnce),
            [(_, "#"), (_, "else" | "elif" | "endif"), ..] => Some(Directive::EndOfBranch),
            _ => None,
        };
        found.extend(directive.map(|directive| (line[0].0..end, directive)));
        line.clear();
    }
    found
}

/// The paths of the files that the file at `path` includes.
pub(super) fn includes(text: &str, path: &str) -> Vec<String> {
    let included = |(_, directive)| match directive {
        Directive::Include(name) => Some(join(name, path)),
        _ => None,
    };
    directives(text).into_iter().filter_map(included).collect()
}

/// The text without its own definitions of these macros. Every line keeps its number.
pub(super) fn without_macros(text: &str, is_dropped: impl Fn(&str) -> bool) -> String {
    let (mut kept, mut written) = (String::new(), 0);
    for (bytes, directive) in directives(text) {
        if matches!(directive, Directive::Macro(name) if is_dropped(name)) {
            kept += &text[written..bytes.start];
            kept.extend(text[bytes.clone()].matches('\n'));
            written = bytes.end;
        }
    }
    kept + &text[written..]
}

/// Whether the text has an `#include "..."`, which a compiler also seeks in the working folder.
pub(super) fn has_quoted_include(text: &str) -> bool {
    directives(text).into_iter().any(|(bytes, directive)| {
        matches!(directive, Directive::Include(_)) && text[bytes].contains('"')
    })
}

/// The first file's text. An `#include` of a file that is not among these is left to the compiler.
pub(super) fn inline(documents: &IndexMap<String, Document>) -> Result<String> {
    let directives = documents.values().map(|document| directives(&document.text)).collect();
    let mut inliner =
        Inliner { documents, directives: &directives, open: Vec::new(), text: String::new() };
    inliner.write(0)?;
    Ok(inliner.text)
}

type Directives<'a> = Vec<Vec<(Range<usize>, Directive<'a>)>>;

struct Inliner<'a> {
    documents: &'a IndexMap<String, Document>,
    directives: &'a Directives<'a>,
    /// The files that are being written. One that includes itself again relies on its guard.
    open: Vec<usize>,
    text: String,
}

impl Inliner<'_> {
    fn write(&mut self, index: usize) -> Result<()> {
        let (documents, directives) = (self.documents, &self.directives[index]);
        let Some((path, Document { name, text, .. })) = documents.get_index(index) else {
            return Ok(());
        };
        let is_once = directives.iter().any(|(_, it)| matches!(it, Directive::PragmaOnce));
        if is_once {
            let _ = write!(self.text, "#ifndef KERNELYARD_{index}\n#define KERNELYARD_{index}\n");
        }
        // `?` could start a trigraph.
        let name =
            name.replace('\\', "/").replace(|c: char| c.is_control() || "\"?".contains(c), "_");
        let _ = writeln!(self.text, "#line 1 \"{name}\"");
        self.open.push(index);
        let (mut written, mut line) = (0, 1);
        for (bytes, directive) in directives {
            let included = match directive {
                Directive::Macro(_) => continue,
                Directive::Include(name) => documents.get_index_of(&join(name, path)),
                _ => None,
            };
            let is_dropped = included.is_some() || matches!(directive, Directive::PragmaOnce);
            self.text += &text[written..if is_dropped { bytes.start } else { bytes.end }];
            self.text.push('\n');
            if let Some(included) = included
                && !self.open.contains(&included)
            {
                self.write(included)?;
            }
            line += text[written..bytes.end].matches('\n').count();
            written = bytes.end;
            let _ = write!(self.text, "#line {} \"{name}\"", line + 1);
        }
        self.open.pop();
        self.text += &text[written..];
        self.text += if is_once { "\n\n#endif\n" } else { "\n\n" };
        if self.text.len() > MAX_INLINED_BYTES {
            return Err(Error::kernel(format!(
                "with its includes it has over {MAX_INLINED_BYTES} bytes"
            )));
        }
        Ok(())
    }
}
