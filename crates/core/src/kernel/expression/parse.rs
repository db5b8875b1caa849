//! From an expression's text to its nodes. The grammar is a subset of Python's.

use super::node::{Arithmetic, COMPARISONS, FUNCTIONS, Node, PRODUCTS, SUMS};
use super::{Scope, is_name};
use crate::error::suggest;
use crate::kernel::{DType, Value};

const MAX_LENGTH: usize = 1024;
const MAX_DEPTH: usize = 32;

pub(super) const KEYWORDS: [&str; 7] = ["and", "or", "not", "if", "else", "true", "false"];

/// Operators of other languages, each with what to write in its place.
const FOREIGN: [(&str, &str); 7] = [
    ("/", "`//` or `ceil_div`"),
    ("&&", "`and`"),
    ("||", "`or`"),
    ("!", "`not`"),
    ("=", "`==`"),
    ("**", "`pow`"),
    ("?", "`A if CONDITION else B`"),
];

type Parsed = Result<Node, String>;

/// The root, and the slots that it reads.
pub(super) fn parse(text: &str, scope: &Scope) -> Result<(Node, Vec<usize>), String> {
    if text.len() > MAX_LENGTH {
        return Err(format!("the expression is over {MAX_LENGTH} characters"));
    }
    let mut parser = Parser { rest: text, scope, slots: Vec::new(), depth: 0 };
    let root = parser.conditional().and_then(|root| parser.expect("").map(|()| root));
    Ok((root.map_err(|why| format!("`{text}` {why}"))?, parser.slots))
}

struct Parser<'a> {
    rest: &'a str,
    scope: &'a Scope,
    slots: Vec<usize>,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn conditional(&mut self) -> Parsed {
        let value = self.disjunction()?;
        if !self.eat("if") {
            return Ok(value);
        }
        let condition = self.disjunction()?;
        self.expect("else")?;
        Ok(Node::Choose(Box::new([condition, value, self.nested(Self::conditional)?])))
    }

    fn disjunction(&mut self) -> Parsed {
        self.joined("or", Node::Any, |parser| parser.joined("and", Node::All, Self::negation))
    }

    fn joined(
        &mut self,
        word: &str,
        join: fn(Vec<Node>) -> Node,
        part: fn(&mut Self) -> Parsed,
    ) -> Parsed {
        let mut parts = self.separated(word, part)?;
        Ok(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
    }

    fn separated(&mut self, by: &str, part: fn(&mut Self) -> Parsed) -> Result<Vec<Node>, String> {
        let mut parts = vec![part(self)?];
        while self.eat(by) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn negation(&mut self) -> Parsed {
        if self.eat("not") {
            return Ok(Node::Not(self.nested(Self::negation)?.into()));
        }
        let (first, mut links) = (self.sum()?, Vec::new());
        while let Some(&(_, comparison)) = COMPARISONS.iter().find(|(sign, _)| self.eat(sign)) {
            links.push((comparison, self.sum()?));
        }
        Ok(if links.is_empty() { first } else { Node::Compare(first.into(), links) })
    }

    fn sum(&mut self) -> Parsed {
        self.fold(&SUMS, |parser| parser.fold(&PRODUCTS, Self::operand))
    }

    fn fold(
        &mut self,
        signs: &[(&'static str, Arithmetic)],
        operand: fn(&mut Self) -> Parsed,
    ) -> Parsed {
        let (first, mut steps) = (operand(self)?, Vec::new());
        while let Some(&(sign, step)) = signs.iter().find(|(sign, _)| self.eat(sign)) {
            steps.push((sign, step, operand(self)?));
        }
        Ok(if steps.is_empty() { first } else { Node::Fold(first.into(), steps) })
    }

    fn operand(&mut self) -> Parsed {
        if self.eat("(") {
            let inner = self.nested(Self::conditional)?;
            return self.expect(")").map(|()| inner);
        }
        if self.eat("-") {
            let negated = ("-", SUMS[1].1, self.nested(Self::operand)?);
            return Ok(Node::Fold(Node::Constant(0.into()).into(), vec![negated]));
        }
        let token = self.peek();
        let quoted =
            ['\'', '"'].iter().find_map(|&mark| token.strip_prefix(mark)?.strip_suffix(mark));
        let constant = match token {
            "true" | "false" => Some((token == "true").into()),
            _ if token.starts_with(|c: char| c.is_ascii_digit()) => Some(number(token)?),
            _ => quoted.map(Value::from).or(DType::named(token).map(Value::Type)),
        };
        if constant.is_none() && (!is_name(token) || KEYWORDS.contains(&token)) {
            return Err(self.unexpected("a value"));
        }
        self.eat(token);
        match constant {
            Some(value) => Ok(Node::Constant(value)),
            None if self.eat("(") => self.call(token),
            None => self.variable(token),
        }
    }

    fn call(&mut self, name: &str) -> Parsed {
        let mut arguments = self.separated(",", |parser| parser.nested(Self::conditional))?;
        self.expect(")")?;
        let first = Box::new(arguments.remove(0));
        match (FUNCTIONS.iter().find(|(known, _)| *known == name), name, arguments.len()) {
            (_, "size_of", 0) => Ok(Node::SizeOf(first)),
            (Some(&(name, step)), "min" | "max", 1..) | (Some(&(name, step)), _, 1) => Ok(
                Node::Fold(first, arguments.into_iter().map(|node| (name, step, node)).collect()),
            ),
            (Some(_), ..) | (_, "size_of", _) => {
                Err(format!("gives `{name}` the wrong number of arguments"))
            }
            (None, ..) => {
                let hint =
                    suggest(name, FUNCTIONS.iter().map(|(name, _)| *name).chain(["size_of"]));
                Err(format!("calls `{name}`, which is no function{hint}"))
            }
        }
    }

    fn variable(&mut self, name: &str) -> Parsed {
        let slot = self.scope.slot(name).ok_or_else(|| {
            let hint = suggest(name, self.scope.names());
            format!("uses `{name}`, which is no dimension or parameter{hint}")
        })?;
        if !self.slots.contains(&slot) {
            self.slots.push(slot);
        }
        Ok(Node::Slot(slot))
    }

    fn nested(&mut self, part: fn(&mut Self) -> Parsed) -> Parsed {
        if self.depth == MAX_DEPTH {
            return Err(format!("nests more than {MAX_DEPTH} deep"));
        }
        self.depth += 1;
        let node = part(self);
        self.depth -= 1;
        node
    }

    /// The next token, which is empty at the end.
    fn peek(&self) -> &'a str {
        const PAIRS: [&str; 8] = ["//", "==", "!=", "<=", ">=", "&&", "||", "**"];

        let text = self.rest.trim_start();
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let end = match text.chars().next() {
            None => None,
            Some(mark @ ('\'' | '"')) => text[1..].find(mark).map(|inside| inside + 2),
            Some('0'..='9') => {
                let is_exponent = |at: usize| text[..at].ends_with(['e', 'E']);
                let goes_on = |&(at, c): &(usize, char)| {
                    is_word(c) || c == '.' || (matches!(c, '+' | '-') && is_exponent(at))
                };
                text.char_indices().find(|next| !goes_on(next)).map(|(at, _)| at)
            }
            Some(first) if is_word(first) => text.find(|c| !is_word(c)),
            Some(_) if PAIRS.iter().any(|pair| text.starts_with(pair)) => Some(2),
            Some(first) => Some(first.len_utf8()),
        };
        &text[..end.unwrap_or(text.len())]
    }

    fn eat(&mut self, token: &str) -> bool {
        let is_next = self.peek() == token;
        if is_next {
            self.rest = &self.rest.trim_start()[token.len()..];
        }
        is_next
    }

    fn expect(&mut self, token: &str) -> Result<(), String> {
        match token {
            _ if self.eat(token) => Ok(()),
            "" => Err(self.unexpected("an operator")),
            _ => Err(self.unexpected(&format!("`{token}`"))),
        }
    }

    fn unexpected(&self, wanted: &str) -> String {
        let token = self.peek();
        match FOREIGN.iter().find(|(foreign, _)| *foreign == token) {
            Some((_, ours)) => format!("has `{token}`; write {ours}"),
            None if token.is_empty() => format!("ends where {wanted} should be"),
            None => format!("has `{token}` where {wanted} should be"),
        }
    }
}

fn number(token: &str) -> Result<Value, String> {
    let digits = token.replace('_', "");
    let value = if digits.contains(['.', 'e', 'E']) {
        digits.parse().map(Value::Float).ok()
    } else {
        digits.parse().map(Value::Int).ok()
    };
    value.ok_or_else(|| format!("has `{token}`, which is no 64-bit number"))
}
