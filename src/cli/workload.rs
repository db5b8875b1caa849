//! The shapes to serve, and workload files that list them.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use kernelyard::{Operation, Problem, Result, Runtime, Value};
use serde::Deserialize;
use toml::Spanned;

use crate::{bad_file, table, wrong_call};

const BUILT_IN: &str = include_str!("../../config/workload.toml");

/// The most that a workload or a table of shapes may hold.
const MAX_BYTES: u64 = 16 << 20;

/// A problem, and the scalars that its jobs are given. The others are seeded.
pub struct Shape {
    pub problem: Problem,
    pub scalars: Vec<(String, Value)>,
}

impl Shape {
    pub fn new(operation: &Arc<Operation>, values: &[(String, Value)]) -> Result<Self> {
        let problem = Problem::new(
            operation,
            values.iter().map(|(name, value)| (name.as_str(), value.clone())),
        )?;
        let scalars = operation.scalars().iter().filter_map(|arg| {
            let given = values.iter().find(|(name, _)| *name == arg.name).cloned();
            given.or(arg.default.clone().map(|default| (arg.name.clone(), default)))
        });
        Ok(Self { problem, scalars: scalars.collect() })
    }

    /// From a command line's `NAME=VALUE`.
    pub fn typed(operation: &Arc<Operation>, values: &[(String, String)]) -> Result<Self> {
        let read = |(name, text): &(String, String)| {
            Ok((
                name.clone(),
                text.parse().map_err(|error| wrong_call(format!("`{name}`: {error}")))?,
            ))
        };
        Self::new(operation, &values.iter().map(read).collect::<Result<Vec<_>>>()?)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Workload {
    #[serde(default)]
    shape: Vec<Spanned<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    op: String,
    #[serde(flatten)]
    values: toml::Table,
}

/// The shapes of a workload file, of a table for `operation`, or with no file, the built-in ones.
pub fn load(
    runtime: &Runtime,
    path: Option<&Path>,
    operation: Option<&str>,
    filters: &[(String, String)],
) -> Result<Vec<Shape>> {
    let is_a = |path: &Path, extension| {
        path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(extension))
    };
    match (path, operation) {
        (None, _) => parse(runtime, Path::new("the built-in workload"), BUILT_IN),
        (Some(path), Some(_)) if is_a(path, "toml") => {
            Err(wrong_call("a workload names its own operations, so leave --op out"))
        }
        (Some(path), Some(operation)) => table::read(path, &runtime.operation(operation)?, filters),
        (Some(path), None) if is_a(path, "csv") => {
            Err(wrong_call("a table of shapes needs --op, to say which operation it is for"))
        }
        (Some(path), None) => parse(runtime, path, &read_text(path)?),
    }
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| bad_file(path, error))? as u64 > MAX_BYTES {
        return Err(bad_file(path, format!("the file is over {} MiB", MAX_BYTES >> 20)));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn parse(runtime: &Runtime, path: &Path, text: &str) -> Result<Vec<Shape>> {
    let fail = |start: usize, message: &dyn Display| {
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
        bad_file(path, format!("line {line}: {message}"))
    };
    let workload: Workload = toml::from_str(text)
        .map_err(|error| fail(error.span().unwrap_or_default().start, &error.message()))?;
    if workload.shape.is_empty() {
        return Err(bad_file(path, "the workload has no [[shape]]"));
    }
    let shape = |Entry { op, values }: &Entry| {
        let value = |(name, value): (&String, &toml::Value)| match value.clone().try_into() {
            Ok(value) => Ok((name.clone(), value)),
            Err(_) => {
                Err(wrong_call(format!("`{name}` is {value}, not a number, `true` or `false`")))
            }
        };
        Shape::new(&runtime.operation(op)?, &values.iter().map(value).collect::<Result<Vec<_>>>()?)
    };
    let located = |entry: &Spanned<Entry>| {
        shape(entry.get_ref()).map_err(|error| fail(entry.span().start, &error))
    };
    workload.shape.iter().map(located).collect()
}
