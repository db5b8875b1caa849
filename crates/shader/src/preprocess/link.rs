//! Joining a shader and the modules that it imports into one text.
//!
//! Each name that a module declares gets a suffix, so that no two files' names collide. WGSL's
//! declarations may come in any order, so the texts are then simply put one after another.

use std::collections::HashSet;

use indexmap::IndexMap;
use kernelyard_core::error::suggest;

use super::directives::{Interpreter, Macros, Unit};
use super::import::Import;
use super::{Failure, Files, Origin, syntax};

/// The number of the module's file follows it.
const SUFFIX: &str = "_kymodule";

pub(super) fn link(files: Files<'_>, macros: Macros) -> Result<(String, Vec<Origin>), Failure> {
    let interpreter = Interpreter { files, macros, work: 0 };
    let mut linker = Linker { interpreter, modules: IndexMap::new() };
    linker.add(0)?;
    let mut lines = Vec::new();
    let mut next = 0;
    while let Some((&file, (unit, _))) = linker.modules.get_index_mut(next) {
        let unit = std::mem::take(unit);
        let text = linker.rename(file, &unit)?;
        lines.extend(text.lines().map(String::from).zip(unit.origins));
        next += 1;
    }
    // These must come before any declaration.
    lines.sort_by_key(|(line, _)| {
        !["enable ", "requires ", "diagnostic("].iter().any(|word| line.starts_with(word))
    });
    Ok(lines.into_iter().map(|(line, origin)| (line + "\n", origin)).unzip())
}

/// A text with the suffixes taken off its names again.
pub(crate) fn original_names(text: &str) -> String {
    let mut parts = text.split(SUFFIX);
    let first = parts.next();
    first.into_iter().chain(parts.map(|it| it.trim_start_matches(char::is_numeric))).collect()
}

struct Linker<'a> {
    interpreter: Interpreter<'a>,
    /// Each file that is in use, with the names that it declares.
    modules: IndexMap<usize, (Unit, HashSet<String>)>,
}

impl Linker<'_> {
    fn add(&mut self, file: usize) -> Result<(), Failure> {
        if self.modules.contains_key(&file) {
            return Ok(());
        }
        // The main file's macros hold in every module, and a module's only in itself.
        let (outer, mut unit) = (self.interpreter.macros.clone(), Unit::default());
        self.interpreter.run(file, &mut unit, 0)?;
        if file > 0 {
            self.interpreter.macros = outer;
        }
        let names = syntax::declarations(&unit.text).into_iter().map(|(name, _)| name.into());
        let names = names.collect();
        self.modules.insert(file, (unit, names));
        Ok(())
    }

    /// A unit's text, with each name as the joined text has it.
    fn rename(&mut self, file: usize, unit: &Unit) -> Result<String, Failure> {
        let tokens = syntax::tokens(&unit.text);
        let (mut renamed, mut done) = (String::new(), 0);
        for first in syntax::references(&tokens) {
            let start = tokens[first].at;
            if start < done {
                continue;
            }
            let (mut path, mut last) = (vec![tokens[first].text.to_owned()], first);
            while syntax::is_separator(&tokens, last + 1) && last + 3 < tokens.len() {
                last += 3;
                path.push(tokens[last].text.into());
            }
            let origin = || unit.origins[unit.text[..start].matches('\n').count()];
            if let Some(name) = self.resolve(file, &unit.imports, path, &origin)? {
                renamed.extend([&unit.text[done..start], &name]);
                done = tokens[last].at + tokens[last].text.len();
            }
        }
        Ok(renamed + &unit.text[done..])
    }

    /// The new name for a path in a file, unless it keeps its own.
    fn resolve(
        &mut self,
        file: usize,
        imports: &[Import],
        mut path: Vec<String>,
        origin: &dyn Fn() -> Origin,
    ) -> Result<Option<String>, Failure> {
        let (files, is_alone) = (self.interpreter.files, path.len() == 1);
        if is_alone && self.modules[&file].1.contains(&path[0]) {
            return Ok(if file > 0 { Some(format!("{}{SUFFIX}{file}", path[0])) } else { None });
        }
        if let Some(import) = imports.iter().find(|import| import.name == path[0]) {
            path.splice(..1, import.path.iter().cloned());
        }
        let Some((item, name @ [_, ..])) = path.split_last() else { return Ok(None) };
        let module = files.module(name, file);
        module.map_or(Ok(()), |module| self.add(module))?;
        let why = match module.map(|module| (module, &self.modules[&module].1)) {
            Some((module, names)) if names.contains(item) => {
                return Ok(Some(format!("{item}{SUFFIX}{module}")));
            }
            // It is a local variable that has a module's name.
            _ if is_alone && files.module(&path, file).is_some() => return Ok(None),
            Some((_, names)) => {
                let hint = suggest(item, names.iter().map(String::as_str));
                format!("`{}` has no `{item}`{hint}", name.join("::"))
            }
            None => format!(
                "no file is found for the module `{}`; list it in the kernel file's `modules`",
                name.join("::")
            ),
        };
        Err((origin(), why))
    }
}
