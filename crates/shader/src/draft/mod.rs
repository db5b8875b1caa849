//! A first kernel file for a shader, from the shader's own declarations.

mod outline;
mod signature;

use std::path::Path;

use indexmap::IndexMap;
use kernelyard_core::error::Result;
use kernelyard_core::kernel::Value;
use kernelyard_core::kernel::expression::is_name;
use naga::ScalarKind;

use super::source::ShaderSource;
use outline::{Axis, Entry, GUESSED_SIZE, Outline};
use signature::Signature;

/// The sizes to try for a workgroup of one, two and three axes. Each fits every device.
const SIZES: [&[u32]; 3] = [&[64, 32, 128, 256], &[8, 4, 16], &[4, 2]];

/// The text of a kernel file for a shader that is beside it. Each guess is marked `TODO`.
pub fn draft(source: &ShaderSource) -> Result<String> {
    let Outline { entries, macros: mut params } = Outline::read(source)?;
    let (mut tune, mut constants) = (IndexMap::new(), IndexMap::new());
    for entry in &entries {
        add_overrides(entry, &mut params);
        let axes = entry.local_size.iter().filter(|axis| !matches!(axis, Axis::Fixed(1))).count();
        for axis in &entry.local_size {
            let Axis::Named(name, default) = axis else { continue };
            let others = SIZES[axes - 1].iter().filter(|&&size| Some(size) != *default);
            tune.insert(
                parameter(name),
                format!("{:?}", Vec::from_iter(default.iter().chain(others))),
            );
            if parameter(name) != *name {
                constants.insert(name.clone(), format!("{:?}", parameter(name)));
            }
        }
    }
    params.retain(|name, _| !tune.contains_key(name));
    add_flags(source, &mut params, &tune);
    let mut signature = Signature::of(&entries, params.keys().chain(tune.keys()));
    signature.bind.extend(constants);

    let (path, mut lines) = (source.path(), Vec::<(String, &str)>::new());
    let name = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
    lines.push((format!("[operation]\nname = {name:?}\nargs = ["), ""));
    lines.extend(signature.args.iter().map(|(table, todo)| (format!("  {{ {table} }},"), *todo)));
    lines.push((
        format!("]\n\n[[kernel]]\nname = \"plain\"\nsource = {path:?}\nreference = true"),
        "",
    ));
    let quoted = |value: &Value| match value {
        Value::Type(dtype) => format!("\"{dtype}\""),
        _ => value.to_string(),
    };
    let params = params.iter().map(|(name, value)| (name.clone(), quoted(value))).collect();
    for (key, table, todo) in [
        ("params", &params, "their values. Move those that affect only speed to `tune`"),
        ("tune", &tune, "the sizes that the shader can take"),
        ("bind", &signature.bind, ""),
    ] {
        if !table.is_empty() {
            lines.push((format!("{key} = {}", inline_table(table)), todo));
        }
    }
    for entry in &entries {
        if entries.len() > 1 {
            let header = format!("\n[[kernel.pass]]\nentry = {:?}", entry.name);
            lines.push((header, "whether this pass runs, and when"));
        }
        let groups = format!("workgroups = {:?}", workgroups(entry, &signature.grid));
        lines.push((groups, "this gives a thread to each element"));
    }
    let line = |(text, todo): &(String, &str)| match *todo {
        "" => format!("{text}\n"),
        todo => format!("{text}  # TODO: {todo}\n"),
    };
    Ok(lines.iter().map(line).collect())
}

/// The parameter for an axis. A specialization constant has only a number.
fn parameter(name: &str) -> String {
    if name.starts_with(char::is_numeric) { format!("SIZE_{name}") } else { name.into() }
}

/// Adds a value for each override that has none.
fn add_overrides(entry: &Entry, params: &mut IndexMap<String, Value>) {
    for (_, item) in entry.module.overrides.iter().filter(|(_, item)| item.init.is_none()) {
        let value = match entry.module.types[item.ty].inner.scalar_kind() {
            Some(ScalarKind::Bool) => false.into(),
            Some(ScalarKind::Float) => 1.0.into(),
            _ => Value::Int(GUESSED_SIZE),
        };
        params.extend(item.name.clone().map(|name| (name, value)));
    }
}

/// Adds each name that a condition tests and nothing defines, switched off.
fn add_flags(
    source: &ShaderSource,
    params: &mut IndexMap<String, Value>,
    tune: &IndexMap<String, String>,
) {
    let texts = || source.documents.values().chain(source.included().map(|(_, it)| it));
    let is_defined = |name: &str| {
        let mut lines = texts().flat_map(|document| document.text.lines());
        lines.any(|line| line.split_whitespace().take(2).eq(["#define", name]))
    };
    let mut flags = Vec::from_iter(&source.wgsl.tested);
    flags.retain(|it| it.starts_with(|c: char| c.is_ascii_uppercase()) && it.is_ascii());
    flags.retain(|&name| !is_defined(name) && !tune.contains_key(name));
    flags.sort();
    for name in flags {
        params.entry(name.clone()).or_insert(false.into());
    }
}

fn workgroups(entry: &Entry, grid: &[String]) -> Vec<String> {
    let groups = grid.iter().zip(&entry.local_size).map(|(dimension, axis)| match axis {
        Axis::Fixed(1) => dimension.clone(),
        Axis::Fixed(size) => format!("ceil_div({dimension}, {size})"),
        Axis::Named(name, _) => format!("ceil_div({dimension}, {})", parameter(name)),
    });
    if grid.is_empty() { vec!["1".into()] } else { groups.collect() }
}

fn inline_table(table: &IndexMap<String, String>) -> String {
    let entry = |(key, value): (&String, &String)| {
        if is_name(key) { format!("{key} = {value}") } else { format!("{key:?} = {value}") }
    };
    format!("{{ {} }}", Vec::from_iter(table.iter().map(entry)).join(", "))
}
