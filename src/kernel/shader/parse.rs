//! naga's front ends and its validator, with their errors in one form.

use naga::front::{glsl, spv, wgsl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Module, ShaderStage, Span};

use super::Fault;
use super::expand::Expansion;
use super::source::{Language, words};
use crate::error::{panic_message, suggest_nearest};
use crate::kernel::Value;
use crate::kernel::expression::is_name;

/// Operators in one statement, not counting signs. naga takes a call for each.
const MOST_OPERATORS: usize = 8192;

/// Brackets of any kind that are open at once. naga's WGSL parser gives up soon after.
const MOST_BRACKETS: usize = 190;

/// Room for that many calls. Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Runs naga on a thread whose stack is large enough, and where a panic is only an error.
pub(super) fn with_room<T: Send>(
    work: impl FnOnce() -> Result<T, Fault> + Send,
) -> Result<T, Fault> {
    std::thread::scope(|scope| {
        let builder =
            std::thread::Builder::new().name("kernelyard-naga".into()).stack_size(STACK_BYTES);
        let thread = builder
            .spawn_scoped(scope, work)
            .map_err(|error| (Span::UNDEFINED, error.to_string()))?;
        thread.join().unwrap_or_else(|panic| {
            Err((
                Span::UNDEFINED,
                format!("the shader compiler panicked: {}", panic_message(&*panic)),
            ))
        })
    })
}

pub(super) fn module(expansion: &Expansion<'_>) -> Result<Module, Fault> {
    let Expansion { source, constants, text } = expansion;
    let defines = constants.iter().filter(|(name, _)| source.defines(name));
    match source.language {
        Language::Spirv => spirv(&source.spirv),
        language => self::text(language, text, defines.copied()),
    }
}

pub(super) fn text<'a>(
    language: Language,
    text: &str,
    defines: impl Iterator<Item = (&'a str, &'a Value)>,
) -> Result<Module, Fault> {
    check_statements(text)?;
    if let Some(at) = text.find("local_size_x_id").filter(|_| language == Language::Glsl) {
        let advice = "`local_size_x_id` is not supported; `local_size_x = NAME` takes a parameter";
        return Err((Span::new(at as u32, at as u32 + 1), advice.into()));
    }
    let parsed = if language == Language::Glsl {
        let defines = defines.map(|(name, value)| {
            // The preprocessor's `#if` knows only numbers.
            (name.into(), value.as_i64().map_or(value.to_string(), |number| number.to_string()))
        });
        let options = glsl::Options { stage: ShaderStage::Compute, defines: defines.collect() };
        glsl::Frontend::default().parse(&options, text).map_err(|all| {
            all.errors
                .first()
                .map_or_else(Fault::default, |first| (first.meta, first.kind.to_string()))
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
    const ABOUT_NAMES: [&str; 3] = ["no definition", "invalid field", "unknown"];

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

/// Refuses a statement that would overflow even the large stack.
fn check_statements(text: &str) -> Result<(), Fault> {
    let (mut operators, mut depth, mut before) = (0, 0usize, b';');
    for (at, byte) in text.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()) {
        let follows_operand = before.is_ascii_alphanumeric() || b"_)]".contains(&before);
        match byte {
            b';' => operators = 0,
            b'.' if before.is_ascii_digit() => {}
            _ if follows_operand && b"+-*/%&|^<>=![.?".contains(&byte) => operators += 1,
            _ => {}
        }
        match byte {
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        let refuse = |message| Err((Span::new(at as u32, at as u32 + 1), message));
        if operators > MOST_OPERATORS {
            return refuse(format!("a statement has over {MOST_OPERATORS} operators"));
        }
        if depth > MOST_BRACKETS {
            return refuse(format!("brackets nest over {MOST_BRACKETS} deep"));
        }
        before = byte;
    }
    Ok(())
}
