//! The structs that a kernel file can name.

use std::collections::HashMap;

use naga::{Handle, Module, Span, Type, TypeInner};

use super::fault::Fault;
use super::source::ShaderSource;
use super::stack::try_with_stack_for;
use super::template::has_template_syntax;
use super::tokens::{Language, tokens, words};
use super::{layout, preprocess, wgsl};
use kernelyard_core::document::Document;
use kernelyard_core::error::{Error, Result};
use kernelyard_core::kernel::DType;
use kernelyard_core::kernel::dtype::Layout;

/// A struct's layout. Only files that declare it are parsed, and an error in one is reported only
/// if no other gives the layout.
pub(super) fn layout(source: &ShaderSource, name: &str) -> Result<Option<Layout>> {
    let mut outcome = Ok(None);
    for (path, document) in documents(source) {
        if declared(document).any(|own| own == name) {
            match read(source, path, document, name) {
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
                found => return found,
            }
        }
    }
    outcome
}

pub(super) fn names(source: &ShaderSource) -> impl Iterator<Item = &str> {
    documents(source).flat_map(|(_, document)| declared(document))
}

fn documents(source: &ShaderSource) -> impl Iterator<Item = (&String, &Document)> {
    source.documents.iter().chain(source.included())
}

fn declared(document: &Document) -> impl Iterator<Item = &str> {
    let pairs = words(&document.text).zip(words(&document.text).skip(1));
    pairs.filter(|&(word, _)| word == "struct").map(|(_, name)| name)
}

fn read(
    source: &ShaderSource,
    path: &str,
    document: &Document,
    name: &str,
) -> Result<Option<Layout>> {
    if source.engine.is_some() && has_template_syntax(&document.text) {
        let advice = "a struct that an argument holds cannot be in a template; move it to a file that the template includes";
        return Err(Error::kernel(advice).at(&document.name));
    }
    let find = || {
        let (module, found) = match source.language {
            Language::Glsl => in_glsl(source, path, &document.text, name)?,
            _ => {
                let module = in_wgsl(source, document, name)?;
                let found = module
                    .types
                    .iter()
                    .find_map(|(ty, _)| Some((ty, span_if_named(&module, ty, name)?)));
                (module, found)
            }
        };
        let describe = |(ty, size): (Handle<Type>, u32)| {
            let layout = layout::of_struct(&module, ty)
                .map_err(|why| (Span::UNDEFINED, format!("`{name}`: {why}")))?;
            Ok(Layout { dtype: DType::Struct(size as usize), ..layout })
        };
        found.map(describe).transpose()
    };
    try_with_stack_for(document.text.len(), find).map_err(|(span, why)| match span.to_range() {
        Some(range) => document.error(range, why),
        None => Error::kernel(why).at(&document.name),
    })
}

/// A file that needs the preprocessor cannot be parsed as it is. Then only the struct is, with the
/// declarations that it names.
fn in_wgsl(source: &ShaderSource, document: &Document, name: &str) -> Result<Module, Fault> {
    let fault = match wgsl::parse(&document.text) {
        Err(fault) if source.wgsl.has_directives || !source.wgsl.undeclared.is_empty() => fault,
        outcome => return outcome,
    };
    let mut declared = HashMap::new();
    for file in [document].into_iter().chain(documents(source).map(|(_, it)| it)) {
        for (name, place) in preprocess::declarations(&file.text) {
            declared.entry(name).or_insert(&file.text[place]);
        }
    }
    let is_type_or_size =
        |text: &&str| ["struct", "alias", "const"].iter().any(|it| text.starts_with(it));
    let (mut text, mut wanted) = (String::new(), vec![name]);
    while let Some(name) = wanted.pop() {
        if let Some(declaration) = declared.remove(name).filter(is_type_or_size) {
            text += &(preprocess::without_paths(declaration) + "\n");
            wanted.extend(tokens(Language::Wgsl, declaration).map(|token| token.text));
        }
    }
    wgsl::parse(&text).map_err(|(_, why)| {
        if !source.wgsl.has_directives {
            return fault;
        }
        (Span::UNDEFINED, format!("`{name}` is read with no macros or conditions: {why}"))
    })
}

/// A module, and a struct in it with its size.
type Found = (Module, Option<(Handle<Type>, u32)>);

/// GLSL lays out a struct only when a buffer holds it, so this compiles the text with one added.
fn in_glsl(source: &ShaderSource, path: &str, text: &str, name: &str) -> Result<Found, Fault> {
    let has = |word: &str| tokens(Language::Glsl, text).any(|token| token.text == word);
    let version = if has("version") { "" } else { "#version 450\n#line 1\n" };
    let main = if has("main") { "" } else { "void main() {}" };
    let whole =
        format!("{version}{text}\nlayout(std430) buffer Probe_ {{ {name} probe_[]; }};\n{main}");
    let mut code =
        source.glsl.compile(path, &whole, std::iter::empty()).map_err(|(span, why)| {
            let start =
                span.to_range().map(|range| range.start.saturating_sub(version.len()) as u32);
            let why = format!(
                "{why} (to read `{name}`, its file is compiled alone, with no parameters; \
                 if it needs any, move the struct to a file of its own)"
            );
            (start.map_or(span, |start| Span::new(start, start + 1)), why)
        })?;
    let mut module = Module::default();
    code.specialize(&[])
        .and_then(|_| code.describe_variables(&mut module, |_| true, |_| Span::UNDEFINED))
        .map_err(|why| (Span::UNDEFINED, why))?;
    let found = module.types.iter().find_map(|(_, ty)| match ty.inner {
        TypeInner::Array { base, stride, size: naga::ArraySize::Dynamic } => {
            span_if_named(&module, base, name).map(|_| (base, stride))
        }
        _ => None,
    });
    Ok((module, found))
}

fn span_if_named(module: &Module, ty: Handle<Type>, name: &str) -> Option<u32> {
    match &module.types[ty] {
        Type { name: Some(own), inner: TypeInner::Struct { span, .. } } if own == name => {
            Some(*span)
        }
        _ => None,
    }
}
