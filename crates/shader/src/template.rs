//! The template engine, MiniJinja, as shaders and the built-in kernel files use it.

use std::collections::HashSet;

use indexmap::IndexMap;
use kernelyard_core::document::{Document, MAX_BYTES};
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::expression::{FUNCTIONS, apply};
use minijinja::value::{Rest, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior};

use super::include::join;
use super::tokens::words;

/// Steps that one expansion may take: twenty times what the largest built-in needs.
const FUEL: u64 = 2_000_000;

/// How deeply macros and includes may nest, in the engine's own units.
const MAX_RECURSION: usize = 100;

/// The engine's compiler recurses for each operator in a tag and for each `elif`. These two limits
/// keep it within the stack.
const MAX_TAG_BYTES: usize = 8192;
const MAX_ELIFS: usize = 1024;

/// Renders the first of `files`, which may include the others. Each is a path and its text.
///
/// A name that has no value is an error. The size of a tag is not checked, so this is not for
/// users' templates.
pub fn render(files: &[(&str, &str)], values: &[(&str, &str)]) -> Result<String> {
    let Some(&(main, _)) = files.first() else { return Ok(String::new()) };
    let fail = |error: minijinja::Error| Error::kernel(format!("{error:#}"));
    let mut engine = environment();
    for &(path, text) in files {
        engine.add_template(path, text).map_err(fail)?;
    }
    let context = minijinja::Value::from_pairs(values.iter().copied());
    let template = engine.get_template(main).map_err(fail)?;
    template.render(context).map_err(fail)
}

fn environment<'source>() -> Environment<'source> {
    let refuse = |why: String| minijinja::Error::new(ErrorKind::InvalidOperation, why);
    let mut engine = Environment::new();
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    engine.set_auto_escape_callback(|_| AutoEscape::None);
    engine.set_fuel(Some(FUEL));
    engine.set_recursion_limit(MAX_RECURSION);
    engine.set_path_join_callback(|name, parent| join(name, parent).into());
    engine.set_formatter(move |out, state, value| match value.kind() {
        // The engine would write Python's `True`.
        ValueKind::Bool => Ok(write!(out, "{}", value.is_true())?),
        // A macro's output is built in memory, where the limit on the final output cannot see it.
        _ if value.as_str().is_some_and(|text| text.len() > MAX_BYTES) => Err(refuse(too_large())),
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
    engine
}

/// A template and the files that it includes, compiled.
pub(super) struct Engine(Environment<'static>);

impl Engine {
    pub fn new(documents: &IndexMap<String, Document>) -> Result<Self> {
        let mut engine = environment();
        for (path, document) in documents {
            check_tags(document)?;
            engine.add_template_owned(path.clone(), document.text.clone()).map_err(|error| {
                let advice = "if the shader is no template, write `template = false`";
                let message = format!("{} ({advice})", describe(&error));
                document.error(error.range().unwrap_or_default(), message).with_source(error)
            })?;
        }
        Ok(Self(engine))
    }

    pub fn file(&self, path: &str) -> Option<minijinja::Template<'_, '_>> {
        self.0.get_template(path).ok()
    }

    /// The names that any of its files reads and does not set.
    pub fn variables(&self) -> HashSet<String> {
        self.0.templates().flat_map(|(_, template)| template.undeclared_variables(false)).collect()
    }
}

fn check_tags(document: &Document) -> Result<()> {
    let text = &document.text;
    let refuse = |tag: &str, why: String| {
        let at = tag.as_ptr().addr() - text.as_ptr().addr();
        Err(document.error(at..at, why))
    };
    let printed = text.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0));
    if let Some(tag) = tags(text).chain(printed).find(|tag| tag.len() > MAX_TAG_BYTES) {
        return refuse(tag, format!("a tag is over {MAX_TAG_BYTES} characters long"));
    }
    let elif = tags(text).filter(|tag| words(tag).next() == Some("elif")).nth(MAX_ELIFS);
    elif.map_or(Ok(()), |tag| refuse(tag, format!("the template has over {MAX_ELIFS} `elif`")))
}

pub(super) fn describe(error: &minijinja::Error) -> String {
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

/// Splits a template into its code and its tags. In the code, each `{{ value }}` becomes `_`.
///
/// This must come before comments are stripped: a tag inside a comment still runs, and `//` inside
/// a tag is a division.
pub(super) fn split_tags(mut text: &str) -> (String, Vec<&str>) {
    let (mut code, mut tags) = (String::new(), Vec::new());
    while let Some((before, rest)) = text.split_once('{') {
        code += before;
        let (end, placeholder) = match rest.as_bytes().first() {
            Some(b'{') => ("}}", " _ "),
            Some(b'%') => ("%}", " "),
            Some(b'#') => ("#}", " "),
            _ => ("", "{"),
        };
        let (tag, after) = rest.split_once(end).unwrap_or((rest, ""));
        if !tag.is_empty() && !tag.starts_with('#') {
            tags.push(tag);
        }
        code += placeholder;
        text = after;
    }
    (code + text, tags)
}

pub(super) fn has_template_syntax(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|mark| text.contains(mark))
}

/// The text between each `{%` and its `%}`.
pub(super) fn tags(text: &str) -> impl Iterator<Item = &str> {
    text.split("{%").skip(1).filter_map(|rest| rest.split("%}").next())
}

/// Each quoted name in a tag that brings in another file.
pub(super) fn included(text: &str) -> impl Iterator<Item = &str> {
    tags(text)
        .filter(|tag| matches!(words(tag).next(), Some("include" | "import" | "from" | "extends")))
        .flat_map(|tag| tag.split(['"', '\'']).skip(1).step_by(2))
}
