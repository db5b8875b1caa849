//! Refuses WGSL that would overflow even naga's large stack, or keep it busy for minutes.

use super::fault::Fault;
use super::tokens::{Language, Token, tokens};

/// The depth of one expression, in operators. naga recurses once for each.
const MAX_OPERATORS: usize = 8192;

/// Brackets of any kind that are open at once. naga's WGSL parser gives up soon after.
const MAX_BRACKETS: usize = 190;

/// Statements in one function. naga's time grows with their square.
const MAX_STATEMENTS: usize = 10_000;

/// naga nests each `else if` inside the previous one, and so recurses once for each.
const MAX_ELSE_IFS: usize = 1024;

pub(super) fn check(text: &str) -> Result<(), Fault> {
    // For each open bracket: the operator count where it opened, and the highest count that any of
    // its comma-separated items has reached.
    let (mut operators, mut open) = (0, Vec::<(usize, usize)>::new());
    let (mut statements, mut else_ifs, mut previous) = (0, 0, "");
    for token @ Token { text, .. } in
        tokens(Language::Wgsl, text).filter(|token| token.text != "\n")
    {
        match text {
            "(" | "[" | "{" => open.push((if text == "{" { 0 } else { operators }, 0)),
            ")" | "]" | "}" => {
                operators = open
                    .pop()
                    .map_or(0, |(_, highest)| if text == "}" { 0 } else { highest.max(operators) })
            }
            "," => {
                if let Some((before, highest)) = open.last_mut() {
                    (*highest, operators) = (operators.max(*highest), *before);
                }
            }
            ";" => operators = 0,
            "if" => else_ifs += usize::from(previous == "else"),
            _ => operators += usize::from(text.starts_with(|c| "+-*/%&|^<>=!~.?".contains(c))),
        }
        previous = text;
        operators += usize::from(text == "[");
        statements = if open.is_empty() { 0 } else { statements + usize::from(text == ";") };
        if else_ifs > MAX_ELSE_IFS {
            return Err(token.fault(format!("the shader has over {MAX_ELSE_IFS} `else if`")));
        }
        if operators > MAX_OPERATORS {
            return Err(token.fault(format!("a statement has over {MAX_OPERATORS} operators")));
        }
        if statements > MAX_STATEMENTS {
            return Err(token.fault(format!("a function has over {MAX_STATEMENTS} statements")));
        }
        if open.len() > MAX_BRACKETS {
            return Err(token.fault(format!("brackets nest over {MAX_BRACKETS} deep")));
        }
    }
    Ok(())
}
