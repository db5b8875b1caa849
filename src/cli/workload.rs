//! Workloads: the lists of shapes that `run` and `tune` work through.

use std::fmt::Display;
use std::path::Path;

use kernelyard::{Result, Runtime};
use serde::Deserialize;
use toml::Spanned;

use crate::error::{file_error, usage_error};
use crate::files::read_text;
use crate::shape::Shape;
use crate::table;

const BUILT_IN: &str = include_str!("../../config/workload.toml");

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

/// Reads a workload file, or a table of shapes if `operation` is given. With no path, returns the
/// built-in workload.
pub fn load(
    runtime: &Runtime,
    path: Option<&Path>,
    operation: Option<&str>,
    filters: &[(String, String)],
) -> Result<Vec<Shape>> {
    let has_extension = |path: &Path, extension| {
        path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(extension))
    };
    match (path, operation) {
        (None, _) => parse(runtime, Path::new("the built-in workload"), BUILT_IN),
        (Some(path), Some(_)) if has_extension(path, "toml") => {
            Err(usage_error("a workload names its own operations, so leave --op out"))
        }
        (Some(path), Some(operation)) => table::read(path, &runtime.operation(operation)?, filters),
        (Some(path), None) if has_extension(path, "csv") => {
            Err(usage_error("a table of shapes needs --op, to say which operation it is for"))
        }
        (Some(path), None) => parse(runtime, path, &read_text(path)?),
    }
}

fn parse(runtime: &Runtime, path: &Path, text: &str) -> Result<Vec<Shape>> {
    let fail = |start: usize, message: &dyn Display| {
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
        file_error(path, format!("line {line}: {message}"))
    };
    let workload: Workload = toml::from_str(text)
        .map_err(|error| fail(error.span().unwrap_or_default().start, &error.message()))?;
    if workload.shape.is_empty() {
        return Err(file_error(path, "the workload has no [[shape]]"));
    }
    let shape = |Entry { op, values }: &Entry| {
        let value = |(name, value): (&String, &toml::Value)| match value.clone().try_into() {
            Ok(value) => Ok((name.clone(), value)),
            Err(_) => {
                Err(usage_error(format!("`{name}` is {value}, not a number, `true` or `false`")))
            }
        };
        Shape::new(&runtime.operation(op)?, &values.iter().map(value).collect::<Result<Vec<_>>>()?)
    };
    let located = |entry: &Spanned<Entry>| {
        shape(entry.get_ref()).map_err(|error| fail(entry.span().start, &error))
    };
    workload.shape.iter().map(located).collect()
}
