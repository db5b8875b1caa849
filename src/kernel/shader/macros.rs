//! Expands GLSL's macros ahead of naga, whose preprocessor has no limit, to learn their size.
//!
//! `#if` is not evaluated: every branch counts, and a macro stands for its longest definition.

use std::collections::{HashMap, HashSet};

use super::Fault;
use super::tokens::Token;

/// Tokens that macros take as arguments or give, in one shader.
const MOST_TOKENS: usize = 1_000_000;

/// Calls inside the arguments of calls. The preprocessor recurses for each.
const MOST_NESTED_CALLS: usize = 64;

/// The code as the parser will see it. What a macro gives has the place of the macro's use.
pub(super) fn expand<'a>(tokens: impl Iterator<Item = Token<'a>>) -> Result<Vec<Token<'a>>, Fault> {
    let mut macros = HashMap::<&str, Macro>::new();
    let mut code = Vec::new();
    for line in Vec::from_iter(tokens).split(|token| token.text == "\n") {
        match line {
            [Token { text: "#", .. }, Token { text: "define", .. }, name, rest @ ..] => {
                let new = Macro::new(*name, rest);
                if macros.get(name.text).is_none_or(|old| old.body.len() <= new.body.len()) {
                    macros.insert(name.text, new);
                }
            }
            [Token { text: "#", .. }, directive, rest @ ..] => {
                // These are expressions, so each counts as a statement.
                if matches!(directive.text, "if" | "elif" | "line") {
                    code.extend(rest);
                    code.push(Token { text: ";", ..*directive });
                }
            }
            _ => code.extend(line),
        }
    }
    Expander { macros: &macros, active: HashSet::new(), spent: 0 }.expand(&code, 0)
}

struct Macro<'a> {
    /// The position of each parameter, if it is used like a function.
    parameters: Option<HashMap<&'a str, usize>>,
    body: Vec<&'a str>,
}

impl<'a> Macro<'a> {
    fn new(name: Token<'a>, rest: &[Token<'a>]) -> Self {
        let mut words = rest.iter().map(|token| token.text);
        let touches = |next: &Token| next.text == "(" && next.at == name.at + name.text.len();
        let parameters = rest.first().is_some_and(touches).then(|| {
            let list = words.by_ref().skip(1).take_while(|word| *word != ")");
            list.filter(|word| *word != ",").zip(0..).collect()
        });
        Self { parameters, body: words.collect() }
    }
}

/// What is still to be read, last first.
enum Pending<'a> {
    Token(Token<'a>),
    EndOf(&'a str),
}

struct Expander<'a, 'm> {
    macros: &'m HashMap<&'a str, Macro<'a>>,
    /// A macro's name is a plain word inside its own expansion.
    active: HashSet<&'a str>,
    spent: usize,
}

impl<'a> Expander<'a, '_> {
    fn expand(&mut self, code: &[Token<'a>], depth: usize) -> Result<Vec<Token<'a>>, Fault> {
        let mut pending = Vec::from_iter(code.iter().rev().copied().map(Pending::Token));
        let mut expanded = Vec::new();
        while let Some(name) = self.next(&mut pending) {
            let Some(found) =
                self.macros.get(name.text).filter(|_| !self.active.contains(name.text))
            else {
                expanded.push(name);
                continue;
            };
            let mut arguments = Vec::new();
            if found.parameters.is_some() {
                let following = self.next(&mut pending);
                if following.is_none_or(|token| token.text != "(") {
                    pending.extend(following.map(Pending::Token));
                    expanded.push(name);
                    continue;
                }
                if depth == MOST_NESTED_CALLS {
                    return Err(name.fault(format!("macro calls nest over {depth} deep")));
                }
                for argument in self.arguments(&mut pending) {
                    self.spend(name, argument.len())?;
                    arguments.push(self.expand(&argument, depth + 1)?);
                }
            }
            self.active.insert(name.text);
            pending.push(Pending::EndOf(name.text));
            for &text in found.body.iter().rev() {
                let itself = [Token { text, ..name }];
                let position = found.parameters.as_ref().and_then(|all| all.get(text));
                let given = position.and_then(|&at| arguments.get(at)).map_or(&itself[..], |a| a);
                self.spend(name, given.len().max(1))?;
                pending.extend(given.iter().rev().copied().map(Pending::Token));
            }
        }
        Ok(expanded)
    }

    fn next(&mut self, pending: &mut Vec<Pending<'a>>) -> Option<Token<'a>> {
        loop {
            match pending.pop()? {
                Pending::Token(token) => return Some(token),
                Pending::EndOf(name) => self.active.remove(name),
            };
        }
    }

    /// Reads a call from after its opening bracket to its closing one.
    fn arguments(&mut self, pending: &mut Vec<Pending<'a>>) -> Vec<Vec<Token<'a>>> {
        let (mut all, mut current, mut open) = (Vec::new(), Vec::new(), 0);
        while let Some(token) = self.next(pending) {
            match token.text {
                ")" if open == 0 => break,
                "," if open == 0 => all.push(std::mem::take(&mut current)),
                text => {
                    open += i32::from(text == "(") - i32::from(text == ")");
                    current.push(token);
                }
            }
        }
        all.push(current);
        all
    }

    fn spend(&mut self, name: Token, tokens: usize) -> Result<(), Fault> {
        self.spent += tokens;
        if self.spent > MOST_TOKENS {
            return Err(name.fault(format!("macros expand to over {MOST_TOKENS} tokens")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::source::Language;
    use super::super::tokens::tokens;
    use super::*;

    #[test]
    fn macros_expand_as_naga_expands_them() {
        let text = "#define N (4) // four\n#define SQ(x) ((x)*(x))\n#define ALIAS SQ\n\
            #define MAD(a, b, c) \\\r\n  a*b+c\n#define v v.x /* itself /* */\n#define NONE()\n\
            MAD(f(1, 2), SQ(N),\n v); ALIAS(SQ(2)) NONE() SQ + 1";
        // From pp-rs, naga's preprocessor. Unlike C's, it expands `v` again after substituting it.
        let expected = "f(1,2)*(((4))*((4)))+v.x.x;((((2)*(2)))*(((2)*(2))))SQ+1";
        let expanded = expand(tokens(Language::Glsl, text)).unwrap();
        assert_eq!(String::from_iter(expanded.iter().map(|token| token.text)), expected);
    }
}
