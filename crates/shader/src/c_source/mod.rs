//! A user's file of CUDA C++ or OpenCL C. It is scanned for names, and only its compiler parses it.

mod function;
mod inline;

use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexMap;
use kernelyard_core::document::{Contents, Document};
use kernelyard_core::error::{ErrorKind, Result};
use kernelyard_core::kernel::dtype::Layout;
use kernelyard_core::kernel::source::{BindingContext, EntryPoint, Source};
use kernelyard_core::kernel::{CodeKind, Fingerprint};

use super::include::read_transitively;
use super::tokens::{Language, tokens};
pub use function::{CArgument, CFunction};

/// A name that follows one of these is being declared, so a macro of that name would break the code.
const DECLARING_WORDS: [&str; 14] = [
    "typename", "class", "bool", "char", "short", "int", "long", "unsigned", "uint", "ulong",
    "size_t", "float", "double", "auto",
];

/// A .cu or .cl file, with the files that it includes.
pub struct CSource {
    kind: CodeKind,
    main: Document,
    fingerprint: Fingerprint,
    /// Its text, with each included file in its place.
    inlined: String,
    /// Every word in its code.
    mentioned: HashSet<String>,
    /// The names that it declares as variables or templates' parameters, and tests in no `#if`.
    declared: HashSet<String>,
}

impl CSource {
    /// The language of a file, if its extension is that of CUDA or OpenCL.
    pub fn kind_of(path: &str) -> Option<CodeKind> {
        match Path::new(path).extension()?.to_ascii_lowercase().to_str()? {
            "cu" => Some(CodeKind::Cuda),
            "cl" => Some(CodeKind::OpenCl),
            _ => None,
        }
    }

    /// `read` gives a file by its path from the kernel file.
    pub fn load(
        path: &str,
        kind: CodeKind,
        mut read: impl FnMut(&str) -> Result<Contents>,
    ) -> Result<Self> {
        let main = Document::new(&read(path)?, ErrorKind::Kernel)?;
        let (first, name) = (inline::includes(&main.text, path), main.name.clone());
        let mut documents = IndexMap::from([(path.to_owned(), main)]);
        read_transitively(&mut documents, first.into(), inline::includes, read)
            .map_err(|error| error.at(&name))?;

        let texts = || documents.values().map(|document| document.text.as_str());
        let language = if kind == CodeKind::Cuda { "CUDA" } else { "OpenCL" };
        let fingerprint = [language].into_iter().chain(texts()).map(str::as_bytes);
        let fingerprint = fingerprint.fold(Fingerprint::default(), Fingerprint::and_bytes);

        let code = texts().flat_map(|text| words_of(text).chain(["\n"]));
        let code = Vec::from_iter(code);
        let conditions = code
            .split(|word| *word == "\n")
            .filter(|line| matches!(line, ["#", "if" | "ifdef" | "ifndef" | "elif", ..]));
        let tested: HashSet<&str> = conditions.flatten().copied().collect();
        let declarations = code.windows(2).filter(|pair| DECLARING_WORDS.contains(&pair[0]));
        let declared = declarations.map(|pair| pair[1]).filter(|name| !tested.contains(name));
        let declared = declared.map(String::from).collect();
        let mentioned = code.into_iter().map(String::from).collect();

        let inlined = inline::inline(&documents).map_err(|error| error.at(&name))?;
        let main = documents.into_values().next().expect("the main file is the first");
        Ok(Self { kind, main, fingerprint, inlined, mentioned, declared })
    }
}

/// C has the comments and the continued lines of GLSL.
fn words_of(text: &str) -> impl Iterator<Item = &str> {
    tokens(Language::Glsl, text).map(|token| token.text)
}

impl Source for CSource {
    fn kind(&self) -> CodeKind {
        self.kind
    }

    fn name(&self) -> &str {
        &self.main.name
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn text(&self) -> Option<&str> {
        Some(&self.main.text)
    }

    fn fixes(&self, _: &str) -> bool {
        false
    }

    fn defines(&self, name: &str) -> bool {
        self.mentioned.contains(name) && !self.declared.contains(name)
    }

    fn may_declare(&self, _: &str) -> bool {
        false
    }

    fn may_use(&self, name: &str) -> bool {
        self.defines(name)
    }

    fn struct_names(&self) -> Vec<&str> {
        Vec::new()
    }

    fn struct_layout(&self, _: &str) -> Result<Option<Layout>> {
        Ok(None)
    }

    fn entry_point(
        &self,
        name: Option<&str>,
        links: &BindingContext<'_>,
    ) -> Result<Box<dyn EntryPoint>> {
        match CFunction::new(self, name.unwrap_or_default(), links) {
            Ok(function) => Ok(Box::new(function)),
            Err(error) => Err(error.at(self.name())),
        }
    }
}
