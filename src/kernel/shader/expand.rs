//! Filling in a template, and finding the way back to its lines. Only this file names MiniJinja.

use std::collections::HashSet;
use std::io;

use indexmap::IndexMap;
use minijinja::value::{Rest, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, OutputSpanKind, UndefinedBehavior};
use naga::Span;

use super::Constants;
use super::source::{Language, Source, join, tags, words};
use super::tokens::tokens;
use crate::document::{Document, MAX_BYTES};
use crate::error::{Error, Result, suggest};
use crate::kernel::Value;
use crate::kernel::expression::{FUNCTIONS, apply};

/// Steps that one expansion may take: twenty times what the largest built-in needs.
const FUEL: u64 = 2_000_000;

/// How deeply macros and includes may nest, in the engine's own units.
const RECURSION: usize = 100;

/// The engine's compiler takes a call for each operator in a tag, and for each `elif`.
const LONGEST_TAG: usize = 8192;
const MOST_ELIFS: usize = 1024;

/// A template and the files that it includes, compiled.
pub(super) struct Engine(Environment<'static>);

impl Engine {
    pub fn new(documents: &IndexMap<String, Document>) -> Result<Self> {
        let refuse = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
        let mut engine = Environment::new();
        engine.set_undefined_behavior(UndefinedBehavior::Strict);
        engine.set_auto_escape_callback(|_| AutoEscape::None);
        engine.set_fuel(Some(FUEL));
        engine.set_recursion_limit(RECURSION);
        engine.set_path_join_callback(|name, parent| join(name, parent).into());
        engine.set_formatter(move |out, state, value| match value.kind() {
            // The engine would write Python's `True`.
            ValueKind::Bool => Ok(write!(out, "{}", value.is_true())?),
            // What a macro gives is held in memory, out of sight of the limit on the whole.
            _ if value.as_str().is_some_and(|text| text.len() > MAX_BYTES) => {
                Err(refuse(too_large()))
            }
            _ => minijinja::escape_formatter(out, state, value),
        });
        for (name, step) in FUNCTIONS {
            engine.add_function(name, move |first: i64, rest: Rest<i64>| {
                let folded = rest.iter().try_fold(Value::Int(first), |left, &right| {
                    apply(name, step, &left, &right.into())
                });
                folded.map(|value| value.as_i64()).map_err(refuse)
            });
        }
        for (path, document) in documents {
            check_tags(document)?;
            engine.add_template_owned(path.clone(), document.text.clone()).map_err(|error| {
                let advice = "if the shader is no template, write `template = false`";
                document.error(
                    error.range().unwrap_or_default(),
                    format!("{} ({advice})", describe(&error)),
                )
            })?;
        }
        Ok(Self(engine))
    }

    /// The names that any of its files reads and does not set.
    pub fn variables(&self) -> HashSet<String> {
        self.0.templates().flat_map(|(_, template)| template.undeclared_variables(false)).collect()
    }
}

/// A shader with its constants filled in.
pub(super) struct Expansion<'a> {
    pub source: &'a Source,
    pub constants: Constants<'a>,
    pub text: String,
}

impl<'a> Expansion<'a> {
    pub fn new(source: &'a Source, constants: Constants<'a>) -> Result<Self> {
        let mut expansion =
            Self { source, constants, text: source.text().unwrap_or_default().into() };
        if let Some(template) = expansion.template() {
            let mut output = Limited(Vec::new());
            let rendered = template.render_captured_to(expansion.context(), &mut output);
            rendered.map_err(|error| expansion.template_error(&error))?;
            expansion.text = String::from_utf8_lossy(&output.0).into_owned();
        }
        if let Some(rewrite) = source.rewrite {
            let rewritten = rewrite(&expansion.text);
            expansion.text = rewritten.map_err(|(_, why)| Error::kernel(why).at(&source.name))?;
        }
        Ok(expansion)
    }

    pub fn bytes(&self) -> &[u8] {
        if self.source.language == Language::Spirv {
            &self.source.spirv
        } else {
            self.text.as_bytes()
        }
    }

    /// The constants that GLSL is given as macros.
    pub fn defines(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.constants.iter().copied().filter(|(name, _)| self.source.defines(name))
    }

    /// The file and line that a span of the expanded text came from.
    pub fn place(&self, span: Span) -> String {
        let origin = span.to_range().and_then(|range| self.origin(range.start));
        origin.map_or(self.source.name.clone(), |(document, at)| document.place(at..at))
    }

    /// A template's line may stand for many, so the expanded line is quoted too.
    pub fn error(&self, span: Span, message: &str) -> Error {
        const QUOTED: usize = 120;

        let start =
            span.to_range().filter(|_| self.source.engine.is_some()).map(|range| range.start);
        let line = start.and_then(|start| {
            let begins = self.text.get(..start)?.rfind('\n').map_or(0, |at| at + 1);
            Some(String::from_iter(self.text[begins..].lines().next()?.trim().chars().take(QUOTED)))
        });
        let quote = line.map(|line| format!(" (the line expands to `{line}`)")).unwrap_or_default();
        Error::kernel(format!("{message}{quote}")).at(self.place(span))
    }

    /// naga keeps no span for an entry point.
    pub fn entry_span(&self, name: &str) -> Span {
        let keyword = if self.source.language == Language::Wgsl { "fn" } else { "void" };
        let start = self.text.find(&format!("{keyword} {name}("));
        start.map_or(Span::UNDEFINED, |start| Span::new(start as u32, start as u32 + 1))
    }

    /// Where a name first stands, which in GLSL is its declaration.
    pub fn name_span(&self, name: &str) -> Span {
        let first = tokens(self.source.language, &self.text).find(|token| token.text == name);
        first.map_or(Span::UNDEFINED, |token| token.span())
    }

    fn origin(&self, offset: usize) -> Option<(&Document, usize)> {
        let Some(template) = self.template() else {
            return Some((self.source.documents.first()?.1, offset));
        };
        let (_, spans) = template.render_with_spans(self.context()).ok()?;
        let span = spans.iter().rfind(|span| span.output_range().start <= offset)?;
        let inside = match span.kind() {
            OutputSpanKind::Expression => 0,
            _ => offset - span.output_range().start,
        };
        Some((self.source.documents.get(span.name())?, span.source_range().start + inside))
    }

    fn template(&self) -> Option<minijinja::Template<'a, 'a>> {
        self.source.engine.as_ref()?.0.get_template(self.source.documents.first()?.0).ok()
    }

    fn context(&self) -> minijinja::Value {
        let convert = |value: &Value| match *value {
            Value::Bool(flag) => minijinja::Value::from(flag),
            Value::Int(number) => number.into(),
            Value::Float(number) => number.into(),
            _ => value.to_string().into(),
        };
        minijinja::Value::from_pairs(
            self.constants.iter().map(|&(name, value)| (name, convert(value))),
        )
    }

    fn template_error(&self, outer: &minijinja::Error) -> Error {
        // An error in an included file comes wrapped in one about the `include`.
        let causes = std::iter::successors(Some(outer), |&error| {
            std::error::Error::source(error)?.downcast_ref()
        });
        let error = causes.last().unwrap_or(outer);
        let Some(document) = error.name().and_then(|name| self.source.documents.get(name)) else {
            return Error::kernel(describe(error)).at(&self.source.name);
        };
        let span = error.range().unwrap_or_default();
        let quoted = document
            .text
            .get(span.clone())
            .and_then(|text| text.lines().next())
            .unwrap_or_default();
        let known = || self.constants.iter().map(|&(name, _)| name);
        let is_unknown = |word: &&str| {
            let is_function = *word == "range" || FUNCTIONS.iter().any(|(name, _)| name == word);
            !is_function && self.source.fixes(word) && known().all(|name| name != *word)
        };
        // An undefined value may fail only once it is used, somewhere later on its line.
        let line = document.text.lines().nth(error.line().unwrap_or(1) - 1).unwrap_or_default();
        let unknown = words(quoted).chain(words(line)).find(is_unknown);
        let message = match unknown.filter(|_| error.to_string().contains("undefined")) {
            Some(name) => format!(
                "the template uses `{name}`, which is no parameter, type or dimension{} (a value that changes with each job needs a uniform)",
                suggest(name, known())
            ),
            None if error.kind() == ErrorKind::UnknownFunction => {
                let (name, all) = (words(quoted).next(), FUNCTIONS.iter().map(|&(name, _)| name));
                describe(error) + &suggest(name.unwrap_or_default(), all.chain(["range"]))
            }
            None => format!("{}, in `{quoted}`", describe(error)),
        };
        document.error(span, message)
    }
}

fn check_tags(document: &Document) -> Result<()> {
    let text = &document.text;
    let refuse = |tag: &str, why: String| {
        let at = tag.as_ptr().addr() - text.as_ptr().addr();
        Err(document.error(at..at, why))
    };
    let printed = text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0));
    if let Some(tag) = tags(text).chain(printed).find(|tag| tag.len() > LONGEST_TAG) {
        return refuse(tag, format!("a tag is over {LONGEST_TAG} characters long"));
    }
    let elif = tags(text).filter(|tag| words(tag).next() == Some("elif")).nth(MOST_ELIFS);
    elif.map_or(Ok(()), |tag| refuse(tag, format!("the template has over {MOST_ELIFS} `elif`")))
}

fn describe(error: &minijinja::Error) -> String {
    match error.kind() {
        ErrorKind::WriteFailure => too_large(),
        ErrorKind::OutOfFuel => format!("the expansion takes over {FUEL} steps"),
        ErrorKind::TemplateNotFound => {
            "the included file cannot be read, or its name is not in quotes".into()
        }
        kind => error.detail().map_or_else(|| kind.to_string(), str::to_owned),
    }
}

fn too_large() -> String {
    format!("the expansion is over {} MiB", MAX_BYTES >> 20)
}

struct Limited(Vec<u8>);

impl io::Write for Limited {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
