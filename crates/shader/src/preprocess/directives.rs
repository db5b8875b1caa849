//! Running one file's directives: its conditions, its macros and its includes.

use std::collections::HashMap;

use kernelyard_core::document::MAX_BYTES;
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::expression::is_name;

use super::import::{self, Import};
use super::syntax::{self, Directive};
use super::{Failure, Files, Origin, condition};
use crate::include::join;
use crate::tokens::Token;

/// How deeply includes may nest, and macros.
const MAX_DEPTH: usize = 32;

pub(super) type Macros = HashMap<String, Macro>;

#[derive(Clone)]
pub(super) struct Macro {
    body: String,
    /// Whether its name alone stands for it in code, as in C.
    is_bare: bool,
    /// A kernel file's value takes the place of the shader's own `#define`.
    is_parameter: bool,
}

impl Macro {
    pub fn parameter(value: &Value, is_bare: bool) -> Self {
        Self { body: value.to_string(), is_bare, is_parameter: true }
    }

    /// A flag that is false is not defined, so that one which `#ifdef` tests can be tuned.
    fn is_defined(&self) -> bool {
        !(self.is_parameter && self.body == "false")
    }
}

/// A file with its directives run, but for its imports.
#[derive(Default)]
pub(super) struct Unit {
    pub text: String,
    /// One for each line of the text.
    pub origins: Vec<Origin>,
    pub imports: Vec<Import>,
}

pub(super) struct Interpreter<'a> {
    pub files: Files<'a>,
    pub macros: Macros,
    /// The bytes that have been read and expanded, for all files together.
    pub work: usize,
}

/// An `#if` that is open.
struct Branch {
    origin: Origin,
    is_active: bool,
    /// Whether no later arm may be taken.
    is_decided: bool,
}

impl Interpreter<'_> {
    /// Adds a file's lines to a unit.
    pub fn run(&mut self, file: usize, unit: &mut Unit, depth: usize) -> Result<(), Failure> {
        let (path, text) = self.files.get(file);
        self.spend(text.len()).map_err(|why| ((file, 0), why))?;
        let (tokens, mut branches) = (syntax::tokens(text), Vec::<Branch>::new());
        for line in syntax::lines(&tokens) {
            let origin = (file, line[0].at);
            let fail = |why: String| (origin, why);
            let is_active = branches.last().is_none_or(|branch| branch.is_active);
            let Directive { name, rest } =
                Directive::of(line).unwrap_or(Directive { name: "", rest: line });
            match name {
                "if" | "ifdef" | "ifndef" => {
                    let holds = is_active && self.test(name, rest).map_err(fail)?;
                    let is_decided = holds || !is_active;
                    branches.push(Branch { origin, is_active: holds, is_decided });
                }
                "elif" | "else" | "endif" => {
                    let open =
                        branches.pop().ok_or_else(|| fail(format!("`#{name}` has no `#if`")))?;
                    let holds = match (name, rest) {
                        ("endif", _) => continue,
                        _ if open.is_decided => false,
                        ("elif", _) => self.test("if", rest).map_err(fail)?,
                        (_, [kind, rest @ ..]) => self.test(kind.text, rest).map_err(fail)?,
                        (_, []) => true,
                    };
                    let is_decided = holds || open.is_decided;
                    branches.push(Branch { is_active: holds, is_decided, ..open });
                }
                _ if !is_active => {}
                "define" | "undef" => self.define(name, rest).map_err(fail)?,
                "include" => {
                    let found = syntax::quoted(text, rest).map(|(name, _)| join(name, path));
                    match found.and_then(|path| self.files.find(&path)) {
                        Some(_) if depth == MAX_DEPTH => {
                            return Err(fail(format!("includes nest over {MAX_DEPTH} deep")));
                        }
                        Some(included) => self.run(included, unit, depth + 1)?,
                        None => return Err(fail("the included file cannot be read".into())),
                    }
                }
                "import" => unit.imports.extend(
                    import::parse(text, rest).ok_or_else(|| fail("this is no import".into()))?,
                ),
                "define_import_path" => {}
                "error" => return Err(fail(format!("#error {}", spelled(rest)))),
                _ if name.is_empty() || self.macros.contains_key(name) => {
                    self.expand(line, false, &mut Vec::new(), &mut unit.text).map_err(fail)?;
                    unit.text.push('\n');
                    unit.origins.push(origin);
                }
                _ => return Err(fail(format!("`#{name}` is no directive"))),
            }
        }
        branches.pop().map_or(Ok(()), |open| Err((open.origin, "`#if` has no `#endif`".into())))
    }

    fn define(&mut self, directive: &str, rest: &[Token<'_>]) -> Result<(), String> {
        let Some((name, body)) = rest.split_first().filter(|(name, _)| is_name(name.text)) else {
            return Err(format!("`#{directive}` needs a name"));
        };
        if body.first().is_some_and(|it| it.text == "(" && it.at == name.at + name.text.len()) {
            return Err(format!("`{}` has arguments, which a macro cannot", name.text));
        }
        if self.macros.get(name.text).is_some_and(|it| it.is_parameter) {
            return Ok(());
        }
        if directive == "undef" {
            self.macros.remove(name.text);
        } else {
            let is_bare = !self.files.preprocessor.marked.contains(name.text);
            let defined = Macro { body: spelled(body), is_bare, is_parameter: false };
            self.macros.insert(name.text.into(), defined);
        }
        Ok(())
    }

    fn is_defined(&self, name: &str) -> bool {
        self.macros.get(name).is_some_and(Macro::is_defined)
    }

    fn test(&mut self, kind: &str, rest: &[Token<'_>]) -> Result<bool, String> {
        let mut text = String::new();
        let outcome = match (kind, rest) {
            ("ifdef" | "ifndef", [name]) => Some(self.is_defined(name.text) == (kind == "ifdef")),
            ("if", _) => {
                self.expand(rest, true, &mut Vec::new(), &mut text)?;
                condition::holds(&text)
            }
            _ => None,
        };
        outcome
            .ok_or_else(|| format!("`{kind} {}` is no condition on whole numbers", spelled(rest)))
    }

    /// Writes tokens with their macros expanded, but for those that are `open` already.
    fn expand(
        &mut self,
        tokens: &[Token<'_>],
        is_condition: bool,
        open: &mut Vec<String>,
        output: &mut String,
    ) -> Result<(), String> {
        let mut index = 0;
        while let Some(token) = tokens.get(index) {
            let before = index.checked_sub(1).map(|before| tokens[before]);
            if before.is_some_and(|it| it.at + it.text.len() < token.at) {
                output.push(' ');
            }
            if is_condition && let Some((name, length)) = defined_test(&tokens[index..]) {
                output.push(if self.is_defined(name) { '1' } else { '0' });
                index += length;
                continue;
            }
            let mark = syntax::mark(&tokens[index..]);
            let (name, length) = mark.unwrap_or((token.text, 1));
            index += length;
            let is_member = before.is_some_and(|it| it.text == ".");
            let body = match self.macros.get(name) {
                Some(_) if open.iter().any(|it| it == name) => None,
                Some(it) if it.body.is_empty() && (is_condition || mark.is_some()) => Some("true"),
                Some(it) if is_condition || mark.is_some() => Some(&*it.body),
                Some(it) if it.is_bare && !(it.is_parameter && is_member) => Some(&*it.body),
                None if mark.is_some() => {
                    return Err(format!("`{name}` is no parameter, and has no `#define`"));
                }
                _ => None,
            };
            let Some(body) = body.map(String::from) else {
                output.push_str(name);
                continue;
            };
            self.spend(body.len() + 1)?;
            if open.len() == MAX_DEPTH {
                return Err(format!("macros nest over {MAX_DEPTH} deep"));
            }
            // Two minus signs side by side would be a decrement.
            if body.starts_with('-') {
                output.push(' ');
            }
            open.push(name.into());
            self.expand(&syntax::tokens(&body), is_condition, open, output)?;
            open.pop();
        }
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.work += bytes.max(1);
        if self.work > MAX_BYTES {
            return Err(format!("the expansion is over {} MiB", MAX_BYTES >> 20));
        }
        Ok(())
    }
}

/// The name in a `defined NAME` or a `defined(NAME)` that these tokens start with, and its length.
fn defined_test<'a>(tokens: &[Token<'a>]) -> Option<(&'a str, usize)> {
    match tokens {
        [word, open, name, close, ..]
            if [word.text, open.text, close.text] == ["defined", "(", ")"] =>
        {
            Some((name.text, 4))
        }
        [Token { text: "defined", .. }, name, ..] => Some((name.text, 2)),
        _ => None,
    }
}

/// Tokens as text, with a space wherever they had a gap.
fn spelled(tokens: &[Token<'_>]) -> String {
    let mut end = tokens.first().map_or(0, |first| first.at);
    let parts = tokens.iter().flat_map(|token| {
        let has_gap = std::mem::replace(&mut end, token.at + token.text.len()) < token.at;
        [if has_gap { " " } else { "" }, token.text]
    });
    parts.collect()
}
