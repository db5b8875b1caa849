//! The expressions in kernel files.
//!
//! A [`Scope`] gives each name a number, its *slot*. A *frame* is a slice with a value for each
//! slot. A parsed expression refers to slots, so evaluating it needs no lookup by name.

mod node;
mod parse;
#[cfg(test)]
mod tests;

use std::fmt;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use toml::Spanned;

use super::{DType, Value};
use crate::document::Document;
use crate::error::{Error, Result};
pub use node::{FUNCTIONS, apply};

use node::Node;

/// When a name gets its value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    /// By the time that a kernel is chosen.
    Early,
    PerJob,
    PerDispatch,
}

/// The prefix of a hidden name. No valid name starts with it.
const HIDDEN: char = '#';

#[derive(Debug, Clone, Default)]
pub struct Scope(IndexMap<String, Known, RandomState>);

impl Scope {
    /// Gives a name the next slot.
    pub fn declare(&mut self, name: &str, known: Known) -> Result<usize, String> {
        check_name(name)?;
        match self.0.insert_full(name.into(), known) {
            (slot, None) => Ok(slot),
            _ => Err(format!("the name `{name}` is used twice")),
        }
    }

    /// Hides a slot's name, so that the name can be declared again. No slot is renumbered.
    pub fn hide(&mut self, slot: usize) {
        let _ = self.0.replace_index(slot, format!("{HIDDEN}{slot}"));
    }

    /// The names that are not hidden.
    pub fn visible(&self) -> impl Iterator<Item = (&str, Known)> {
        let all = self.0.iter().map(|(name, &known)| (name.as_str(), known));
        all.filter(|(name, _)| !name.starts_with(HIDDEN))
    }

    pub fn visible_before(&self, slot: usize) -> usize {
        self.names().take(slot).filter(|name| !name.starts_with(HIDDEN)).count()
    }

    pub fn slot(&self, name: &str) -> Option<usize> {
        self.0.get_index_of(name)
    }

    pub fn known(&self, slot: usize) -> Known {
        self.0[slot]
    }

    pub fn name(&self, slot: usize) -> &str {
        self.0.get_index(slot).map_or("", |(name, _)| name)
    }

    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.0.keys().map(String::as_str)
    }

    /// Parses an expression of a kernel file. Fails if it uses a name that is known later than
    /// `latest`.
    pub fn read(
        &self,
        formula: &Spanned<Value>,
        file: &Document,
        latest: Known,
    ) -> Result<Expression> {
        self.parse(&formula.to_string(), file.place(formula.span()), latest)
    }

    pub fn parse(&self, text: &str, place: String, latest: Known) -> Result<Expression> {
        let (root, slots) = parse::parse(text, self).map_err(|e| Error::kernel(e).at(&place))?;
        if let Some(&late) = slots.iter().find(|&&slot| self.known(slot) > latest) {
            let why = match self.known(late) {
                Known::PerDispatch => "which only `workgroups` and `bind` can use",
                _ => "which may change with every job, so no choice of kernel can depend on it",
            };
            let name = self.name(late);
            return Err(Error::kernel(format!("`{text}` uses `{name}`, {why}")).at(place));
        }
        let known = slots.iter().map(|&slot| self.known(slot)).max().unwrap_or(Known::Early);
        let uses = slots.into_iter().map(|slot| (self.name(slot).into(), slot)).collect();
        Ok(Expression { text: text.into(), known, place, uses, root })
    }
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub(super) fn check_name(name: &str) -> Result<(), String> {
    if !is_name(name) {
        return Err(format!("`{name}` is not a name: use a letter, then letters, digits and `_`"));
    }
    if parse::KEYWORDS.contains(&name) || DType::named(name).is_some() {
        return Err(format!("`{name}` has a meaning of its own in expressions, so it is no name"));
    }
    Ok(())
}

#[derive(Clone)]
pub struct Expression {
    pub text: String,
    /// When the last of its names gets a value.
    pub known: Known,
    /// The file and line that it came from.
    place: String,
    uses: Vec<(String, usize)>,
    root: Node,
}

impl Expression {
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.uses.iter().map(|&(_, slot)| slot)
    }

    pub fn value(&self, frame: &[Value]) -> Result<Value> {
        self.root.evaluate(frame).map_err(|why| self.error(frame, &format!("fails ({why})")))
    }

    pub fn holds(&self, frame: &[Value]) -> Result<bool> {
        node::truth(&self.value(frame)?).map_err(|why| self.error(frame, &format!("fails ({why})")))
    }

    pub fn number(&self, frame: &[Value]) -> Result<f64> {
        self.value(frame)?.as_f64().ok_or_else(|| self.error(frame, "is not a number"))
    }

    /// Its value as a non-negative integer. `things` names the unit in the error.
    pub fn count(&self, frame: &[Value], things: &str) -> Result<usize> {
        let value = self.value(frame)?;
        let count = value.as_i64().and_then(|count| usize::try_from(count).ok());
        count.ok_or_else(|| self.error(frame, &format!("is {value} {things}, which cannot be,")))
    }

    /// Fails if it is false. The error blames the call, since the file is not at fault.
    pub fn require(&self, frame: &[Value]) -> Result<()> {
        if self.holds(frame)? {
            Ok(())
        } else {
            Err(Error::call(self.error(frame, "does not hold")))
        }
    }

    /// "`expression` COMPLAINT with name = value, ...", at the expression's line.
    pub fn error(&self, frame: &[Value], complaint: &str) -> Error {
        let values = self.uses.iter().map(|(name, slot)| format!("{name} = {}", frame[*slot]));
        let message = match Vec::from_iter(values).join(", ") {
            none if none.is_empty() => complaint.trim_end_matches(',').into(),
            values => format!("{complaint} with {values}"),
        };
        Error::kernel(format!("`{}` {message}", self.text)).at(&self.place)
    }
}

/// The text alone, so that an expression which moves to another line is still the same.
impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
