//! A shader's file, with the files that it includes.

use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexMap;

use super::fault::Fault;
use super::glsl;
use super::include::{join, read_transitively};
use super::preprocess::Preprocessor;
use super::spirv::Spirv;
use super::template::{Engine, has_template_syntax, included, split_tags, tags};
use super::tokens::{Language, tokens, words};
use kernelyard_core::document::{Contents, Document};
use kernelyard_core::error::{Error, ErrorKind, Result};
use kernelyard_core::kernel::Fingerprint;
use kernelyard_core::kernel::expression::is_name;

type Rewrite = fn(&str) -> Result<String, Fault>;

/// A file of WGSL, GLSL or SPIR-V, with the files that it includes.
pub struct ShaderSource {
    pub(super) name: String,
    pub(super) fingerprint: Fingerprint,
    pub(super) language: Language,
    /// The main file and then the templates that it includes, keyed by their paths from the kernel
    /// file. Empty for SPIR-V.
    pub(super) documents: IndexMap<String, Document>,
    pub(super) spirv: Vec<u8>,
    pub(super) glsl: glsl::Compiler,
    pub(super) wgsl: Preprocessor,
    /// If set, each expansion is passed through this before it is compiled.
    pub rewrite: Option<Rewrite>,
    /// Set only if the source is a template.
    pub(super) engine: Option<Engine>,
    /// The names whose values are needed to compile it.
    pub(super) fixed_names: HashSet<String>,
    /// Every word in its code and in its template tags.
    pub(super) mentioned: HashSet<String>,
    /// The names that its GLSL declares as scalars.
    pub(super) declared: HashSet<String>,
}

impl ShaderSource {
    /// `read` gives a file by its path from the kernel file. WGSL may import the files at `modules`.
    pub fn load(
        path: &str,
        may_be_template: bool,
        modules: &[String],
        mut read: impl FnMut(&str) -> Result<Contents>,
    ) -> Result<Self> {
        let extension = Path::new(path).extension().unwrap_or_default().to_ascii_lowercase();
        let language = match extension.to_str() {
            Some("glsl" | "comp") => Language::Glsl,
            Some("spv") => Language::Spirv,
            _ => Language::Wgsl,
        };
        let main = read(path)?;
        main.check_size(ErrorKind::Kernel)?;
        let mut source = Self {
            name: main.name.clone(),
            fingerprint: Fingerprint::default(),
            language,
            documents: IndexMap::new(),
            spirv: Vec::new(),
            glsl: glsl::Compiler::default(),
            wgsl: Preprocessor::default(),
            rewrite: None,
            engine: None,
            fixed_names: HashSet::new(),
            mentioned: HashSet::new(),
            declared: HashSet::new(),
        };
        if language == Language::Spirv {
            source.spirv = main.bytes;
        } else {
            let document = Document::new(&main, ErrorKind::Kernel)?;
            let is_template = may_be_template && has_template_syntax(&document.text);
            source.documents.insert(path.into(), document);
            if is_template {
                source.read_includes(&mut read)?;
                source.engine = Some(Engine::new(&source.documents)?);
            }
            if language == Language::Glsl {
                source.read_headers(read)?;
            } else {
                source.read_modules(modules, read)?;
            }
        }
        let documents = source.documents.values().chain(source.included().map(|(_, it)| it));
        source.fingerprint = source.hash(documents.map(|document| document.text.as_bytes()));
        source.find_names()?;
        Ok(source)
    }

    /// Gives a generated shader the fingerprint that it would have with this text.
    pub fn identify_by(&mut self, text: &str) {
        self.fingerprint = self.hash([text.as_bytes()].into_iter());
    }

    fn hash<'a>(&'a self, texts: impl Iterator<Item = &'a [u8]>) -> Fingerprint {
        let language: &[u8] = match self.language {
            Language::Wgsl => b"Wgsl",
            Language::Glsl => b"Glsl",
            Language::Spirv => b"Spirv",
        };
        let start = Fingerprint::default().and_bytes(language).and(self.engine.is_some());
        texts.chain([&self.spirv[..]]).fold(start, Fingerprint::and_bytes)
    }

    /// Its path from the kernel file.
    pub(super) fn path(&self) -> &str {
        self.documents.keys().next().map_or("", String::as_str)
    }

    /// The files that its directives bring in, each with its path.
    pub(super) fn included(&self) -> impl Iterator<Item = (&String, &Document)> {
        self.glsl.headers.iter().chain(&self.wgsl.files)
    }

    fn read_modules(
        &mut self,
        modules: &[String],
        read: impl FnMut(&str) -> Result<Contents>,
    ) -> Result<()> {
        let is_template = self.engine.is_some();
        let texts = Vec::from_iter(self.documents.values().map(|document| {
            if is_template { split_tags(&document.text).0 } else { document.text.clone() }
        }));
        // A template's tags may declare names unseen, so one with no directive gets no macros.
        if !is_template || texts.iter().any(|text| text.contains('#')) {
            self.wgsl = Preprocessor::load(self.path(), &texts, modules, read)
                .map_err(|error| error.at(&self.name))?;
        }
        if is_template && !self.wgsl.has_directives {
            self.wgsl = Preprocessor::default();
        }
        Ok(())
    }

    fn read_includes(&mut self, read: impl FnMut(&str) -> Result<Contents>) -> Result<()> {
        let includes_of = |text: &str, parent: &str| {
            Vec::from_iter(included(text).map(|name| join(name, parent)))
        };
        let first =
            self.documents.iter().flat_map(|(path, main)| includes_of(&main.text, path)).collect();
        read_transitively(&mut self.documents, first, includes_of, read)
            .map_err(|error| error.at(&self.name))
    }

    /// Reads the files that GLSL's `#include` names. Templates are expanded into one text first, so
    /// an `#include` in any of them is relative to the main file.
    fn read_headers(&mut self, read: impl FnMut(&str) -> Result<Contents>) -> Result<()> {
        let includes_of = |text: &str, parent: &str| {
            Vec::from_iter(glsl::includes(text).into_iter().map(|(_, name)| join(name, parent)))
        };
        let first =
            self.documents.values().flat_map(|it| includes_of(&it.text, self.path())).collect();
        read_transitively(&mut self.glsl.headers, first, includes_of, read)
            .map_err(|error| error.at(&self.name))
    }

    fn find_names(&mut self) -> Result<()> {
        let texts = Vec::from_iter(self.documents.values().map(|document| match self.engine {
            Some(_) => split_tags(&document.text),
            None => (document.text.clone(), Vec::new()),
        }));
        let headers = self.glsl.headers.values().chain(self.wgsl.files.values()).map(|it| &it.text);
        let code = texts.iter().map(|(code, _)| code).chain(headers);
        let code = code.flat_map(|code| tokens(self.language, code));
        let code = Vec::from_iter(code.map(|token| token.text).filter(|text| *text != "\n"));
        let after = |is_wanted: fn(&str) -> bool| {
            code.windows(2).filter(move |pair| is_wanted(pair[0])).map(|pair| pair[1].to_owned())
        };
        let in_tags = texts.iter().flat_map(|(_, tags)| tags).flat_map(|tag| words(tag));
        let mentioned: HashSet<&str> = code.iter().copied().chain(in_tags).collect();
        self.mentioned = mentioned.into_iter().map(String::from).collect();

        let mut names = self.engine.as_ref().map(Engine::variables).unwrap_or_default();
        if self.engine.is_some() {
            // The engine does not report `x` as a variable of `{% set x = x + 1 %}`.
            for tag in self.documents.values().flat_map(|document| tags(&document.text)) {
                let mut tag_words = words(tag);
                if tag_words.next() == Some("set")
                    && let Some(name) = tag_words.next()
                    && tag_words.any(|word| word == name)
                {
                    names.insert(name.to_owned());
                }
            }
        }
        match self.language {
            Language::Wgsl => {
                names.extend(after(|word| word == "override"));
                names.extend(self.wgsl.tested.iter().cloned());
            }
            Language::Glsl => {
                for statement in code.split(|text| matches!(*text, ";" | "{" | "}")) {
                    self.declared.extend(declared_scalars(statement).map(String::from));
                    // As in `layout(constant_id = 0) const uint BLOCK = 64;`.
                    let rest = statement.iter().skip_while(|text| **text != "constant_id");
                    let name = rest.skip_while(|text| **text != ")").take_while(|it| **it != "=");
                    if let Some(name) = name.last() {
                        names.insert(name.to_string());
                        self.declared.insert(name.to_string());
                    }
                }
            }
            Language::Spirv => {
                let read = Spirv::parse(&self.spirv)
                    .and_then(|code| super::spirv::validate(&self.spirv).map(|()| code));
                names.extend(
                    read.map_err(|why| Error::kernel(why).at(&self.name))?.constant_names(),
                );
            }
        }
        self.fixed_names = names;
        Ok(())
    }
}

/// The names that a statement of GLSL declares as scalars, such as `n` and `K` in `uint n, K`.
fn declared_scalars<'a>(statement: &[&'a str]) -> impl Iterator<Item = &'a str> {
    let is_type = |word: &str| {
        let stem = word.strip_suffix("_t").map_or(word, |it| it.trim_end_matches(char::is_numeric));
        matches!(stem, "float" | "double" | "int" | "uint" | "bool")
    };
    let (mut depth, mut is_in_list) = (0, false);
    statement.windows(2).filter_map(move |pair| {
        depth += i32::from(matches!(pair[0], "(" | "[")) - i32::from(matches!(pair[0], ")" | "]"));
        let is_declared =
            is_name(pair[1]) && (is_type(pair[0]) || (is_in_list && depth == 0 && pair[0] == ","));
        is_in_list |= is_declared && depth == 0;
        is_declared.then_some(pair[1])
    })
}
