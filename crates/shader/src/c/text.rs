//! C source, indented by its braces.

/// Deeper code is not indented further, which keeps the text's size linear in the shader's.
const MAX_INDENT: usize = 12;

#[derive(Default)]
pub(super) struct Text {
    pub source: String,
    depth: usize,
}

impl Text {
    pub fn line(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        self.source.extend(std::iter::repeat_n("  ", self.depth.min(MAX_INDENT)));
        self.source.extend([line, "\n"]);
        self.depth += usize::from(line.ends_with('{'));
    }
}

/// Adds a formatted line to a [`Text`].
macro_rules! emit {
    ($text:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $text.line(&line)
    }};
}
pub(super) use emit;

pub(super) fn join(items: impl IntoIterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(items).join(separator)
}
