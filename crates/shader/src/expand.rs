//! Expanding a shader for one variant, and tracing an error back to the line that it came from.

use std::io;

use kernelyard_core::document::{Document, MAX_BYTES};
use kernelyard_core::error::{Error, Result, suggest};
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::expression::FUNCTIONS;
use kernelyard_core::kernel::source::Source;
use minijinja::{ErrorKind, OutputSpanKind};
use naga::Span;

use super::preprocess::{Origin, original_names};
use super::source::ShaderSource;
use super::template::describe;
use super::tokens::{Language, tokens, words};

/// The names that are fixed when a shader is compiled, with their values.
type Constants<'a> = Vec<(&'a str, &'a Value)>;

/// A shader with its constants filled in.
pub(super) struct Expansion<'a> {
    pub source: &'a ShaderSource,
    pub constants: Constants<'a>,
    pub text: String,
    /// Where each line came from, if the preprocessor has run.
    origins: Vec<Origin>,
}

impl<'a> Expansion<'a> {
    pub fn new(source: &'a ShaderSource, constants: Constants<'a>) -> Result<Self> {
        let text = source.text().unwrap_or_default().into();
        let mut expansion = Self { source, constants, text, origins: Vec::new() };
        if let Some(template) = expansion.template() {
            let mut output = LimitedWriter(Vec::new());
            let rendered = template.render_captured_to(expansion.context(), &mut output);
            rendered.map_err(|error| expansion.template_error(&error).with_source(error))?;
            expansion.text = String::from_utf8_lossy(&output.0).into_owned();
        }
        let is_wgsl = source.language == Language::Wgsl;
        if source.wgsl.has_directives || (is_wgsl && expansion.defines().next().is_some()) {
            let plain = source.wgsl.run((source.path(), &expansion.text), &expansion.constants);
            (expansion.text, expansion.origins) =
                plain.map_err(|(origin, why)| Error::kernel(why).at(expansion.place_of(origin)))?;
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

    /// The constants that it is given as macros.
    pub fn defines(&self) -> impl Iterator<Item = (&'a str, &'a Value)> {
        self.constants.iter().copied().filter(|(name, _)| self.source.defines(name))
    }

    /// The file and line that a span of the expanded text came from.
    pub fn place(&self, span: Span) -> String {
        let Some(offset) = span.to_range().map(|range| range.start) else {
            return self.source.name.clone();
        };
        let line = || self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let last = self.origins.len().checked_sub(1);
        self.place_of(last.map_or((0, offset), |last| self.origins[line().min(last)]))
    }

    fn place_of(&self, (file, offset): Origin) -> String {
        let origin = match file.checked_sub(1) {
            Some(included) => Some((&self.source.wgsl.files[included], offset)),
            None => self.origin(offset),
        };
        origin.map_or(self.source.name.clone(), |(document, at)| document.place(at..at))
    }

    /// An error at a span. One template line may expand to many, so the expanded line is quoted
    /// too.
    pub fn error(&self, span: Span, message: &str) -> Error {
        const MAX_QUOTED_CHARS: usize = 120;

        let quote = match self.line_at(span) {
            Some(line) if self.source.engine.is_some() || !self.origins.is_empty() => {
                let line = String::from_iter(line.trim().chars().take(MAX_QUOTED_CHARS));
                format!(" (the line expands to `{line}`)")
            }
            _ => String::new(),
        };
        Error::kernel(original_names(&format!("{message}{quote}"))).at(self.place(span))
    }

    /// Finds an entry point in the text, since naga keeps no span for it.
    pub fn entry_span(&self, name: &str) -> Span {
        let keyword = if self.source.language == Language::Wgsl { "fn" } else { "void" };
        let start = self.text.find(&format!("{keyword} {name}("));
        start.map_or(Span::UNDEFINED, |start| Span::new(start as u32, start as u32 + 1))
    }

    /// The first occurrence of a name, which in GLSL is its declaration.
    pub fn name_span(&self, name: &str) -> Span {
        let first = tokens(self.source.language, &self.text).find(|token| token.text == name);
        first.map_or(Span::UNDEFINED, |token| token.span())
    }

    /// The line of the expanded text on which a span starts.
    fn line_at(&self, span: Span) -> Option<&str> {
        let before = self.text.get(..span.to_range()?.start)?;
        let start = before.rfind('\n').map_or(0, |at| at + 1);
        self.text[start..].lines().next()
    }

    /// The file, and the offset in it, that produced an offset of the template's output.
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
        self.source.engine.as_ref()?.file(self.source.documents.first()?.0)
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
        let message = match unknown {
            Some(name) if error.to_string().contains("undefined") => format!(
                "the template uses `{name}`, which is no parameter, type or dimension{} (a value that changes with each job needs a uniform)",
                suggest(name, known())
            ),
            _ if error.kind() == ErrorKind::UnknownFunction => {
                let (name, all) = (words(quoted).next(), FUNCTIONS.iter().map(|&(name, _)| name));
                describe(error) + &suggest(name.unwrap_or_default(), all.chain(["range"]))
            }
            _ => format!("{}, in `{quoted}`", describe(error)),
        };
        document.error(span, message)
    }
}

/// Collects output, and fails once it would pass [`MAX_BYTES`].
struct LimitedWriter(Vec<u8>);

impl io::Write for LimitedWriter {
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
