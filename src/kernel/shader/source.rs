//! A shader's file, with the files that it includes.

use std::collections::{HashSet, VecDeque};
use std::path::Path;

use indexmap::IndexMap;

use super::expand::Engine;
use super::tokens::tokens;
use super::{Fault, Spirv, glsl};
use crate::document::{Contents, Document};
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::Fingerprint;
use crate::kernel::expression::is_name;

const MOST_INCLUDES: usize = 256;

type Rewrite = fn(&str) -> Result<String, Fault>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Language {
    Wgsl,
    Glsl,
    Spirv,
}

pub(in crate::kernel) struct Source {
    /// What errors call it.
    pub name: String,
    /// Identifies its contents, and those of each file that it includes.
    pub fingerprint: Fingerprint,
    pub(super) language: Language,
    /// Its text, then what that includes, by their paths from the kernel file. SPIR-V has none.
    pub(super) documents: IndexMap<String, Document>,
    pub(super) spirv: Vec<u8>,
    pub(super) glsl: glsl::Compiler,
    /// Gives the text to compile for each expansion, where that is another.
    pub rewrite: Option<Rewrite>,
    /// For a template.
    pub(super) engine: Option<Engine>,
    /// The names whose values are needed to compile it.
    fixed_names: HashSet<String>,
    /// The words of its code and of its tags.
    mentioned: HashSet<String>,
    /// The names that GLSL declares as numbers.
    declared: HashSet<String>,
}

impl Source {
    /// `read` gives a file by its path from the kernel file.
    pub fn load(
        path: &str,
        may_be_template: bool,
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
            fingerprint: Fingerprint::default().and_bytes(match language {
                Language::Wgsl => b"Wgsl",
                Language::Glsl => b"Glsl",
                Language::Spirv => b"Spirv",
            }),
            language,
            documents: IndexMap::new(),
            spirv: Vec::new(),
            glsl: glsl::Compiler::default(),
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
            }
        }
        let documents = source.documents.values().chain(source.glsl.headers.values());
        let texts = documents.map(|document| document.text.as_bytes());
        let start = source.fingerprint.and(source.engine.is_some());
        source.fingerprint = texts.chain([&source.spirv[..]]).fold(start, Fingerprint::and_bytes);
        source.find_names()?;
        Ok(source)
    }

    /// Its text as it was written.
    pub fn text(&self) -> Option<&str> {
        self.documents.values().next().map(|document| document.text.as_str())
    }

    /// Its path from the kernel file.
    pub(super) fn path(&self) -> &str {
        self.documents.keys().next().map_or("", String::as_str)
    }

    /// Whether a value under this name would be built into the compiled shader: as a template's
    /// variable, or as an override.
    pub fn fixes(&self, name: &str) -> bool {
        self.fixed_names.contains(name)
    }

    /// Whether this name would be a `#define` that the shader uses, and not a variable of its own.
    pub fn defines(&self, name: &str) -> bool {
        self.language == Language::Glsl
            && self.mentioned.contains(name)
            && !self.declared.contains(name)
    }

    /// Whether an expansion other than the default might have a variable of this name.
    pub fn may_declare(&self, name: &str) -> bool {
        self.engine.is_some() && self.mentioned.contains(name)
    }

    /// Whether it could take a value of this name.
    pub fn may_use(&self, name: &str) -> bool {
        self.mentioned.contains(name)
            || memchr::memmem::find(&self.spirv, name.as_bytes()).is_some()
    }

    fn read_includes(&mut self, read: impl FnMut(&str) -> Result<Contents>) -> Result<()> {
        let named = |text: &str, parent: &str| {
            Vec::from_iter(included(text).map(|name| join(name, parent)))
        };
        let first = named(self.text().unwrap_or_default(), self.path());
        gather(&mut self.documents, first.into(), named, read).map_err(|error| error.at(&self.name))
    }

    /// A template's files are one text by the time of an `#include`.
    fn read_headers(&mut self, read: impl FnMut(&str) -> Result<Contents>) -> Result<()> {
        let named = |text: &str, parent: &str| {
            Vec::from_iter(glsl::includes(text).into_iter().map(|(_, name)| join(name, parent)))
        };
        let first = self.documents.values().flat_map(|it| named(&it.text, self.path())).collect();
        gather(&mut self.glsl.headers, first, named, read).map_err(|error| error.at(&self.name))
    }

    fn find_names(&mut self) -> Result<()> {
        let texts = Vec::from_iter(self.documents.values().map(|document| match self.engine {
            Some(_) => part_tags(&document.text),
            None => (document.text.clone(), Vec::new()),
        }));
        let headers = self.glsl.headers.values().map(|header| &header.text);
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
        // The engine overlooks a name that a `set` both reads and sets.
        let sets = self.documents.values().flat_map(|document| tags(&document.text));
        let sets = sets.filter(|tag| self.engine.is_some() && words(tag).next() == Some("set"));
        names.extend(
            sets.filter_map(|tag| {
                words(tag).nth(1).filter(|name| words(tag).skip(2).any(|word| word == *name))
            })
            .map(String::from),
        );
        match self.language {
            Language::Wgsl => names.extend(after(|word| word == "override")),
            Language::Glsl => {
                for statement in code.split(|text| matches!(*text, ";" | "{" | "}")) {
                    self.declared.extend(declared_numbers(statement).map(String::from));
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

/// The names that a statement of GLSL declares as numbers, as `n` and `K` in `uint n, K`.
fn declared_numbers<'a>(statement: &[&'a str]) -> impl Iterator<Item = &'a str> {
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

/// Adds the files at some paths, and those that they have `named`. One that cannot be read is left
/// out: it is a mistake only if an expansion reaches it.
fn gather(
    documents: &mut IndexMap<String, Document>,
    mut paths: VecDeque<String>,
    named: impl Fn(&str, &str) -> Vec<String>,
    mut read: impl FnMut(&str) -> Result<Contents>,
) -> Result<()> {
    let mut tried = HashSet::new();
    while let Some(path) = paths.pop_front() {
        if documents.contains_key(&path) || !tried.insert(path.clone()) {
            continue;
        }
        if tried.len() > MOST_INCLUDES {
            return Err(Error::kernel(format!("it includes over {MOST_INCLUDES} files")));
        }
        if let Ok(contents) = read(&path) {
            let document = Document::new(&contents, ErrorKind::Kernel)?;
            paths.extend(named(&document.text, &path));
            documents.insert(path, document);
        }
    }
    Ok(())
}

/// A template's text with a blank word for each value that it prints, and apart from that, its
/// tags. A tag is live even in a comment, and its own `//` starts none.
fn part_tags(mut text: &str) -> (String, Vec<&str>) {
    let (mut code, mut tags) = (String::new(), Vec::new());
    while let Some((before, rest)) = text.split_once('{') {
        code += before;
        let (end, blank) = match rest.as_bytes().first() {
            Some(b'{') => ("}}", " _ "),
            Some(b'%') => ("%}", " "),
            Some(b'#') => ("#}", " "),
            _ => ("", "{"),
        };
        let (tag, after) = rest.split_once(end).unwrap_or((rest, ""));
        tags.extend(Some(tag).filter(|tag| !tag.is_empty() && !tag.starts_with('#')));
        code += blank;
        text = after;
    }
    (code + text, tags)
}

pub(super) fn has_template_syntax(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|mark| text.contains(mark))
}

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// What stands between each `{%` and its `%}`.
pub(super) fn tags(text: &str) -> impl Iterator<Item = &str> {
    text.split("{%").skip(1).filter_map(|rest| rest.split("%}").next())
}

/// Each quoted name in a tag that brings in another file.
fn included(text: &str) -> impl Iterator<Item = &str> {
    tags(text)
        .filter(|tag| matches!(words(tag).next(), Some("include" | "import" | "from" | "extends")))
        .flat_map(|tag| tag.split(['"', '\'']).skip(1).step_by(2))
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
