//! Refuses an `#if` that tests a name from the kernel file which the preprocessor cannot
//! evaluate. The preprocessor would silently read that name as 0.

use std::collections::{HashMap, HashSet};

use naga::Span;

use super::expand::Expansion;
use super::fault::Fault;
use super::tokens::{Language, Token, tokens, words};
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::expression::Scope;

/// In WGSL, every name that is known at compile time can be tested.
pub(super) fn check_wgsl(expansion: &Expansion<'_>, scope: &Scope) -> Result<(), Fault> {
    let is_late = |name: &&str| {
        expansion.source.wgsl.tested.contains(*name)
            && expansion.constants.iter().all(|(constant, _)| constant != name)
    };
    match scope.names().find(is_late) {
        Some(name) => Err((
            Span::UNDEFINED,
            format!("`{name}` may change with each job, so no directive can see it; use a uniform"),
        )),
        None => Ok(()),
    }
}

pub(super) fn check(expansion: &Expansion<'_>, scope: &Scope) -> Result<(), Fault> {
    let headers = expansion.source.glsl.headers.values();
    let included = headers.flat_map(|header| {
        tokens(Language::Glsl, "\n").chain(tokens(Language::Glsl, &header.text))
    });
    // A fault in an included file is reported at the shader's first line.
    let included = included.map(|token| Token { at: 0, ..token });
    let tokens = Vec::from_iter(tokens(Language::Glsl, &expansion.text).chain(included));
    let (mut macros, mut pending) = (HashMap::<&str, Vec<&[Token]>>::new(), Vec::new());
    for line in tokens.split(|token| token.text == "\n") {
        match line {
            [Token { text: "#", .. }, Token { text: "define", .. }, name, body @ ..] => {
                macros.entry(name.text).or_default().push(body)
            }
            [Token { text: "#", .. }, directive, ..]
                if matches!(directive.text, "if" | "elif" | "ifdef" | "ifndef") =>
            {
                pending.push(&line[1..])
            }
            _ => {}
        }
    }

    let (defines, mut visited) = (HashMap::<_, _>::from_iter(expansion.defines()), HashSet::new());
    let is_number = |value: &Value| {
        let is_known = |word: &str| word.starts_with(char::is_numeric) || macros.contains_key(word);
        value.as_i64().is_some() || words(&value.to_string()).all(is_known)
    };
    while let Some(condition) = pending.pop() {
        let mut previous = "";
        for &token @ Token { text: name, .. } in condition.iter().filter(|token| token.text != "(")
        {
            let before = std::mem::replace(&mut previous, name);
            let asks_if_defined = matches!(before, "defined" | "ifdef" | "ifndef");
            let bodies = macros.get(name);
            if !asks_if_defined && visited.insert(name) {
                pending.extend(bodies.into_iter().flatten());
            }
            let reason = match defines.get(name) {
                Some(Value::Bool(_)) if asks_if_defined && bodies.is_none() => {
                    "is defined even when it is false, so test it with `#if`"
                }
                Some(value) if !asks_if_defined && !is_number(value) => {
                    "is no whole number, so `#if` cannot compare it; use a template's `{% if %}`"
                }
                None if scope.slot(name).is_some() && (asks_if_defined || bodies.is_none()) => {
                    "is no `#define`, so `#if` cannot see it; use a template's `{% if %}`"
                }
                _ => continue,
            };
            return Err(token.fault(format!("`{name}` {reason}")));
        }
    }
    Ok(())
}
