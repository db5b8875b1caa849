//! Refuses WGSL that would overflow even naga's large stack, or keep it busy for minutes.

use super::Fault;
use super::source::Language;
use super::tokens::{Token, tokens};

/// Operators that one value passes through. naga takes a call for each.
const MOST_OPERATORS: usize = 8192;

/// Brackets of any kind that are open at once. naga's WGSL parser gives up soon after.
const MOST_BRACKETS: usize = 190;

/// Statements in one function. naga's time grows with their square.
const MOST_STATEMENTS: usize = 10_000;

/// naga nests each in the one before.
const MOST_ELSE_IFS: usize = 1024;

pub(super) fn check(text: &str) -> Result<(), Fault> {
    // For each open bracket, the count before it, and the highest of the items in it so far.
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
                    .map_or(0, |(_, most)| if text == "}" { 0 } else { most.max(operators) })
            }
            "," => {
                if let Some((before, most)) = open.last_mut() {
                    (*most, operators) = (operators.max(*most), *before);
                }
            }
            ";" => operators = 0,
            "if" => else_ifs += usize::from(previous == "else"),
            _ => operators += usize::from(text.starts_with(|c| "+-*/%&|^<>=!~.?".contains(c))),
        }
        previous = text;
        operators += usize::from(text == "[");
        statements = if open.is_empty() { 0 } else { statements + usize::from(text == ";") };
        if else_ifs > MOST_ELSE_IFS {
            return Err(token.fault(format!("the shader has over {MOST_ELSE_IFS} `else if`")));
        }
        if operators > MOST_OPERATORS {
            return Err(token.fault(format!("a statement has over {MOST_OPERATORS} operators")));
        }
        if statements > MOST_STATEMENTS {
            return Err(token.fault(format!("a function has over {MOST_STATEMENTS} statements")));
        }
        if open.len() > MOST_BRACKETS {
            return Err(token.fault(format!("brackets nest over {MOST_BRACKETS} deep")));
        }
    }
    Ok(())
}
