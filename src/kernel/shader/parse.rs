//! naga's front ends and its validator, with their errors in one form.

use naga::front::{glsl, spv, wgsl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Module, ShaderStage, Span};

use super::expand::Expansion;
use super::source::{Language, words};
use super::{Fault, bounds};
use crate::error::suggest_nearest;
use crate::kernel::Value;
use crate::kernel::expression::is_name;
use crate::thread::with_large_stack;

/// Runs naga on a thread whose stack is large enough, and where a panic is only an error.
pub(super) fn with_room<T: Send>(
    work: impl FnOnce() -> Result<T, Fault> + Send,
) -> Result<T, Fault> {
    with_large_stack(work).map_err(|error| (Span::UNDEFINED, error.to_string()))?
}

pub(super) fn module(expansion: &Expansion<'_>) -> Result<Module, Fault> {
    match expansion.source.language {
        Language::Spirv => spirv(&expansion.source.spirv),
        language => text(language, &expansion.text, expansion.defines()),
    }
}

pub(super) fn text<'a>(
    language: Language,
    text: &str,
    defines: impl Iterator<Item = (&'a str, &'a Value)>,
) -> Result<Module, Fault> {
    bounds::check(language, text)?;
    let parsed = if language == Language::Glsl {
        let defines = defines.map(|(name, value)| {
            // The preprocessor's `#if` knows only numbers.
            (name.into(), value.as_i64().map_or(value.to_string(), |number| number.to_string()))
        });
        let options = glsl::Options { stage: ShaderStage::Compute, defines: defines.collect() };
        glsl::Frontend::default().parse(&options, &as_version_450(text)).map_err(|all| {
            let (span, message) = all
                .errors
                .first()
                .map_or_else(Fault::default, |first| (first.meta, first.kind.to_string()));
            let advice = match span.to_range().and_then(|range| text.get(range)).unwrap_or_default()
            {
                culprit if culprit.contains("local_size_x_id") => {
                    " (`local_size_x = NAME` takes a parameter)"
                }
                _ if message.starts_with("Unknown function") => {
                    " (if GLSL has it, compile the shader to SPIR-V first)"
                }
                _ if message == "DefineRedefined" => {
                    " (put `#ifndef` around the default of a parameter)"
                }
                _ if message == "UnknownDirective" => " (for `#include`, write `{% include %}`)",
                _ => "",
            };
            (span, message + advice)
        })
    } else {
        wgsl::parse_str(text).map_err(|error| {
            let notes = error.notes().map(|note| format!(" ({})", note.trim_end_matches('.')));
            let message = error.message().to_owned() + &String::from_iter(notes);
            (error.labels().next().map_or(Span::UNDEFINED, |(span, _)| span), message)
        })
    };
    parsed.map_err(|(span, message)| (span, with_near_name(message, span, text)))
}

pub(super) fn spirv(bytes: &[u8]) -> Result<Module, Fault> {
    let options = spv::Options {
        adjust_coordinate_space: false,
        strict_capabilities: false,
        ..Default::default()
    };
    spv::parse_u8_slice(bytes, &options)
        .map_err(|error| (Span::UNDEFINED, format!("cannot read it as SPIR-V: {}", causes(&error))))
}

pub(super) fn validate(module: &Module, capabilities: Capabilities) -> Result<ModuleInfo, Fault> {
    // The bindings are numbered anew, so two that share a number do no harm.
    let flags = ValidationFlags::all() - ValidationFlags::BINDINGS;
    Validator::new(flags, capabilities).validate(module).map_err(|error| {
        (error.spans().last().map_or(Span::UNDEFINED, |(span, _)| *span), causes(error.as_inner()))
    })
}

pub(super) fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(chain.map(|error| error.to_string())).join(": ")
}

fn with_near_name(message: String, span: Span, text: &str) -> String {
    const ABOUT_NAMES: [&str; 3] = ["no definition", "invalid field", "unknown "];

    let name = span.to_range().and_then(|range| words(text.get(range)?).last());
    match name.filter(|_| ABOUT_NAMES.iter().any(|start| message.to_lowercase().starts_with(start)))
    {
        Some(name) => {
            let others = std::collections::BTreeSet::from_iter(
                words(text).filter(|word| *word != name && is_name(word)),
            );
            message + &suggest_nearest(name, others)
        }
        None => message,
    }
}

/// naga reads only the latest versions, which accept what compute shaders of earlier ones say.
/// Offsets stay as they are.
fn as_version_450(text: &str) -> String {
    let older = ["430 core", "430", "310 es", "320 es"]
        .into_iter()
        .map(|version| format!("#version {version}"));
    older.fold(text.into(), |text, line| {
        text.replacen(&line, &format!("{:1$}", "#version 450", line.len()), 1)
    })
}
