//! Errors whose position is not yet traced back to a file and a line.

use std::collections::BTreeSet;

use kernelyard_core::error::suggest_nearest;
use kernelyard_core::kernel::expression::is_name;
use naga::Span;

use super::tokens::{Token, words};

/// A mistake in a shader, at a place in its expanded text.
pub type Fault = (Span, String);

impl Token<'_> {
    pub fn fault(self, message: String) -> Fault {
        (self.span(), message)
    }
}

/// Appends a suggestion to `message`: the word of `text` that is most like the unknown `name`.
pub(super) fn with_suggestion(message: String, name: &str, text: &str) -> String {
    let others = BTreeSet::from_iter(words(text).filter(|word| *word != name && is_name(word)));
    message + &suggest_nearest(name, others)
}
