//! Finding and reading the files that a shader includes.

use std::collections::{HashSet, VecDeque};
use std::path::Path;

use indexmap::IndexMap;
use kernelyard_core::document::{Contents, Document};
use kernelyard_core::error::{Error, ErrorKind, Result};

const MAX_INCLUDES: usize = 256;

/// Reads the files at `paths` into `documents`, then the files that those include, and so on.
/// `includes_of` lists a file's includes, given its text and its path.
///
/// A file that cannot be read is skipped. It is an error only if an expansion reaches it.
pub(super) fn read_transitively(
    documents: &mut IndexMap<String, Document>,
    mut paths: VecDeque<String>,
    includes_of: impl Fn(&str, &str) -> Vec<String>,
    mut read: impl FnMut(&str) -> Result<Contents>,
) -> Result<()> {
    let mut tried = HashSet::new();
    while let Some(path) = paths.pop_front() {
        if documents.contains_key(&path) || !tried.insert(path.clone()) {
            continue;
        }
        if tried.len() > MAX_INCLUDES {
            return Err(Error::kernel(format!("it includes over {MAX_INCLUDES} files")));
        }
        if let Ok(contents) = read(&path) {
            let document = Document::new(&contents, ErrorKind::Kernel)?;
            paths.extend(includes_of(&document.text, &path));
            documents.insert(path, document);
        }
    }
    Ok(())
}

/// The path of `name`, which is relative to the file at `parent`.
pub(super) fn join(name: &str, parent: &str) -> String {
    let mut parts = Vec::from_iter(parent.split(['/', '\\']));
    parts.truncate(if Path::new(name).is_absolute() { 0 } else { parts.len() - 1 });
    for part in name.split(['/', '\\']) {
        match part {
            "." => {}
            ".." if parts.last().is_some_and(|last| !matches!(*last, ".." | "." | "")) => {
                _ = parts.pop()
            }
            _ => parts.push(part),
        }
    }
    parts.join("/")
}
