//! The directives that people put in WGSL: C's, as ggml uses them, and naga_oil's, as Bevy does.
//!
//! [`directives`] runs those of one file, and [`link`] joins the files that `#import` names into one text.
//! naga_oil itself is built on an older naga, and has neither `#include` nor C's macros.

mod condition;
mod directives;
mod import;
mod link;
mod syntax;

use std::collections::HashSet;

use indexmap::IndexMap;
use kernelyard_core::document::{Contents, Document};
use kernelyard_core::error::{ErrorKind, Result};
use kernelyard_core::kernel::Value;

use super::include::{join, read_transitively};
use super::tokens::Token;
use directives::{Macro, Macros};
use syntax::Directive;

pub(super) use link::original_names;
pub(super) use syntax::{declarations, without_paths};

/// Where a line came from: a file, and an offset in it. The main file is 0, and the others follow.
pub(super) type Origin = (usize, usize);

/// A mistake, and its place.
type Failure = (Origin, String);

/// What the directives of a shader need, whatever its variant.
#[derive(Default)]
pub(super) struct Preprocessor {
    /// What `#include` and `#import` may bring in, by its path from the kernel file.
    pub files: IndexMap<String, Document>,
    /// For each of those, the name that it gives itself as a module.
    module_names: Vec<Option<String>>,
    pub has_directives: bool,
    /// The names that a condition tests, or that are written as `#{NAME}` or `#NAME`.
    pub tested: HashSet<String>,
    /// The latter alone. Such a macro leaves its bare name as it is, as naga_oil's do.
    marked: HashSet<String>,
    /// The names that its code uses and does not declare. Only those that start with a capital count,
    /// since none of WGSL's own does.
    pub undeclared: HashSet<String>,
}

impl Preprocessor {
    /// `texts` are the code of the shader at `path`, and of any templates that it includes. `modules` are
    /// the paths of more files that it may import.
    pub fn load(
        path: &str,
        texts: &[String],
        modules: &[String],
        mut read: impl FnMut(&str) -> Result<Contents>,
    ) -> Result<Self> {
        let is_hash = |token: &Token<'_>| token.text == "#";
        let has_directives =
            texts.iter().any(|text| text.contains('#') && syntax::tokens(text).iter().any(is_hash));
        let mut own = Self { has_directives, ..Self::default() };
        if has_directives {
            let named_by = |text: &str, parent: &str| files_named_by(text, parent, path);
            let mut first = Vec::from_iter(texts.iter().flat_map(|text| named_by(text, path)));
            for module in modules {
                let document = Document::new(&read(module)?, ErrorKind::Kernel)?;
                first.extend(named_by(&document.text, module));
                own.files.insert(module.clone(), document);
            }
            read_transitively(&mut own.files, first.into(), named_by, read)?;
            own.module_names =
                own.files.values().map(|it| import::declared_path(&it.text)).collect();
        }
        let mut declared = HashSet::new();
        for text in texts.iter().chain(own.files.values().map(|file| &file.text)) {
            let tokens = syntax::tokens(text);
            declared.extend(syntax::declared_names(&tokens).map(String::from));
            let used = syntax::references(&tokens).map(|index| tokens[index].text);
            let capitalised = used.filter(|name| name.starts_with(char::is_uppercase));
            own.undeclared.extend(capitalised.map(String::from));
            for line in syntax::lines(&tokens) {
                match Directive::of(line) {
                    Some(Directive { name: "if" | "ifdef" | "ifndef" | "elif" | "else", rest }) => {
                        own.tested.extend(rest.iter().map(|token| token.text.to_owned()))
                    }
                    directive => {
                        let is_directive =
                            directive.is_some_and(|it| it.name.starts_with(char::is_lowercase));
                        let marks = (usize::from(is_directive)..line.len())
                            .filter_map(|at| syntax::mark(&line[at..]));
                        own.marked.extend(marks.map(|(name, _)| name.to_owned()));
                    }
                }
            }
        }
        own.tested.extend(own.marked.iter().cloned());
        own.undeclared.retain(|name| !declared.contains(name));
        Ok(own)
    }

    /// Plain WGSL for the main file's `text`, and the origin of each of its lines.
    pub fn run(
        &self,
        (path, text): (&str, &str),
        constants: &[(&str, &Value)],
    ) -> Result<(String, Vec<Origin>), Failure> {
        let define = |&(name, value): &(&str, &Value)| {
            (name.to_owned(), Macro::parameter(value, self.undeclared.contains(name)))
        };
        let macros = Macros::from_iter(constants.iter().map(define));
        link::link(Files { preprocessor: self, main: (path, text) }, macros)
    }
}

/// The files of one variant.
#[derive(Clone, Copy)]
struct Files<'a> {
    preprocessor: &'a Preprocessor,
    main: (&'a str, &'a str),
}

impl<'a> Files<'a> {
    /// A file's path and its text.
    fn get(self, file: usize) -> (&'a str, &'a str) {
        let other = file.checked_sub(1).and_then(|it| self.preprocessor.files.get_index(it));
        other.map_or(self.main, |(path, document)| (path, &document.text))
    }

    fn find(self, path: &str) -> Option<usize> {
        Some(self.preprocessor.files.get_index_of(path)? + 1)
    }

    /// The file of a module, as `parent` names it.
    fn module(self, name: &[String], parent: usize) -> Option<usize> {
        let (names, joined) = (&self.preprocessor.module_names, Some(name.join("::")));
        let declared = names.iter().position(|it| *it == joined).map(|it| it + 1);
        let places = import::places(name, self.get(parent).0, self.main.0);
        // A file that declares another name is not the one.
        let is_unnamed = |&file: &usize| name[0].starts_with('"') || names[file - 1].is_none();
        declared.or_else(|| places.iter().filter_map(|path| self.find(path)).find(is_unnamed))
    }
}

/// Every file that a text's directives could mean, in any branch.
fn files_named_by(text: &str, parent: &str, main: &str) -> Vec<String> {
    let (tokens, mut paths) = (syntax::tokens(text), Vec::new());
    for Directive { name, rest } in syntax::lines(&tokens).filter_map(Directive::of) {
        match name {
            "include" => paths.extend(syntax::quoted(text, rest).map(|(it, _)| join(it, parent))),
            "import" => {
                for import in import::parse(text, rest).unwrap_or_default() {
                    // It names either a module or an item of one.
                    let modules = [&import.path[..], &import.path[..import.path.len() - 1]];
                    paths.extend(modules.iter().flat_map(|it| import::places(it, parent, main)));
                }
            }
            _ => {}
        }
    }
    paths
}
