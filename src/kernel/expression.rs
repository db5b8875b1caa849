//! The expressions in kernel files and the expansion of shader templates. Only this file names
//! the engine behind them.

use std::sync::LazyLock;

use minijinja::value::{Rest, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, UndefinedBehavior};

use crate::document::Document;
use crate::error::{Error, Result, suggest};

const FUNCTIONS: [&str; 3] = ["min", "max", "ceil_div"];

/// Steps that one expansion may take: a hundred times what the largest built-in needs.
const FUEL: u64 = 10_000_000;

/// Characters in one expression, which also bounds how deeply it nests.
const MAX_LENGTH: usize = 1024;

static ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut engine = Environment::new();
    engine.set_undefined_behavior(UndefinedBehavior::Strict);
    engine.set_auto_escape_callback(|_| AutoEscape::None);
    engine.set_fuel(Some(FUEL));
    engine.add_function("min", |first: i64, rest: Rest<i64>| {
        rest.iter().fold(first, |a, &b| a.min(b))
    });
    engine.add_function("max", |first: i64, rest: Rest<i64>| {
        rest.iter().fold(first, |a, &b| a.max(b))
    });
    engine.add_function("ceil_div", |a: i64, b: i64| match (u64::try_from(a), u64::try_from(b)) {
        (Ok(a), Ok(b @ 1..)) => Ok(a.div_ceil(b)),
        _ => Err(minijinja::Error::new(ErrorKind::InvalidOperation, format!("ceil_div({a}, {b})"))),
    });
    engine
});

/// Named integers, in the form that expressions read.
pub(super) struct Scope(minijinja::Value);

impl Scope {
    pub fn new<'a>(values: impl IntoIterator<Item = (&'a str, i64)>) -> Self {
        Self(minijinja::Value::from_pairs(values))
    }
}

/// An integer expression. A comparison is 1 when it holds, and 0 when not.
pub(super) struct Expression {
    pub text: String,
    /// The file and line that it came from.
    place: String,
    /// The names that it uses, sorted.
    names: Vec<String>,
    compiled: minijinja::Expression<'static, 'static>,
}

impl Expression {
    /// Compiles `text`, which may use the `known` names alone.
    pub fn parse(text: &str, place: String, known: &[&str]) -> Result<Self> {
        let fail = |message: String| Error::kernel(message).at(&place);
        if text.len() > MAX_LENGTH {
            return Err(fail(format!("the expression is over {MAX_LENGTH} characters")));
        }
        let compiled = ENGINE
            .compile_expression_owned(text.to_owned())
            .map_err(|error| fail(format!("`{text}`: {}", describe(&error))))?;
        let mut names: Vec<String> = compiled.undeclared_variables(false).into_iter().collect();
        names.retain(|name| !FUNCTIONS.contains(&name.as_str()));
        names.sort();
        if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
            let hint = suggest(name, known.iter().copied().chain(FUNCTIONS));
            return Err(fail(format!(
                "`{text}` uses `{name}`, which is no dimension or parameter{hint}"
            )));
        }
        Ok(Self { text: text.into(), place, names, compiled })
    }

    pub fn evaluate(&self, scope: &Scope) -> Result<i64> {
        match self.compiled.eval(&scope.0) {
            Err(error) => Err(self.error(scope, &format!("fails ({})", describe(&error)))),
            Ok(value) if value.kind() == ValueKind::Bool => Ok(value.is_true().into()),
            Ok(value) => (value.as_i64().filter(|_| value.is_integer())).ok_or_else(|| {
                self.error(
                    scope,
                    &format!(
                        "is {value}, which is no 64-bit integer (divide with `//` or `ceil_div`),"
                    ),
                )
            }),
        }
    }

    /// "`expression` COMPLAINT with name = value, ...", at the expression's line.
    pub fn error(&self, scope: &Scope, complaint: &str) -> Error {
        let value =
            |name: &String| format!("{name} = {}", scope.0.get_attr(name).unwrap_or_default());
        let values: Vec<String> = self.names.iter().map(value).collect();
        let with = if values.is_empty() { "" } else { " with " };
        Error::kernel(format!("`{}` {complaint}{with}{}", self.text, values.join(", ")))
            .at(&self.place)
    }
}

/// Fills in a shader's source. One with no template syntax comes back as it is.
pub(super) fn expand(source: &Document, scope: &Scope) -> Result<String> {
    if !source.text.contains("{%") && !source.text.contains("{{") {
        return Ok(source.text.clone());
    }
    ENGINE.render_named_str(&source.name, &source.text, &scope.0).map_err(|error| {
        let span = error.range().unwrap_or_default();
        let quoted = source.text.get(span.clone()).and_then(|text| text.lines().next());
        source.error(span, format!("{}, in `{}`", describe(&error), quoted.unwrap_or_default()))
    })
}

fn describe(error: &minijinja::Error) -> String {
    error.detail().map_or_else(|| error.kind().to_string(), str::to_owned)
}
