//! GLSL, which glslang compiles to SPIR-V through the system's `glslc`.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use indexmap::IndexMap;
use naga::Span;
use parking_lot::Mutex;

use super::fault::{Fault, with_suggestion};
use super::include::join;
use super::spirv::Spirv;
use super::tokens::{Language, tokens, words};
use super::tool::ToolDir;
use kernelyard_core::document::Document;
use kernelyard_core::kernel::Value;

/// How many outputs are cached. Each variant is read several times, and `glslc` is slow to start.
const MAX_CACHED: usize = 64;

const GLSLC_MISSING: &str = "GLSL needs `glslc` on the PATH: it is the package `glslc` in Debian and Ubuntu, \
    `shaderc` in Homebrew and conda-forge, and a part of the Vulkan SDK";

/// Compiles the texts of one shader.
#[derive(Default)]
pub(super) struct Compiler {
    /// What `#include` brings in, by its path from the kernel file.
    pub headers: IndexMap<String, Document>,
    /// SPIR-V, keyed by the `-D` flags, the path and the text.
    cache: Mutex<HashMap<Vec<String>, Arc<[u8]>>>,
}

impl Compiler {
    /// `path` is the text's own path, to which its `#include`s are relative.
    pub fn compile<'a>(
        &self,
        path: &str,
        text: &str,
        defines: impl Iterator<Item = (&'a str, &'a Value)>,
    ) -> Result<Spirv, Fault> {
        // The preprocessor's `#if` knows only numbers.
        let number = |value: &Value| value.as_i64().map_or(value.to_string(), |it| it.to_string());
        let flags =
            Vec::from_iter(defines.map(|(name, value)| format!("-D{name}={}", number(value))));
        let key = [&flags[..], &[path.into(), text.into()]].concat();
        let cached = self.cache.lock().get(&key).cloned();
        let bytes = match cached.map_or_else(|| self.run(path, text, &flags), |it| Ok(Ok(it))) {
            Ok(outcome) => outcome.map_err(|stderr| self.fault(&stderr, text))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err((Span::UNDEFINED, GLSLC_MISSING.into()));
            }
            Err(error) => return Err((Span::UNDEFINED, format!("cannot run `glslc`: {error}"))),
        };
        let mut cache = self.cache.lock();
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, bytes.clone());
        drop(cache);
        Spirv::parse(&bytes).map_err(|why| (Span::UNDEFINED, why))
    }

    /// Runs `glslc` on copies of the files, named `0.glsl`, `1.glsl` and so on, with each
    /// `#include` rewritten to match. It can then read only files that are part of the shader's
    /// identity.
    fn run(
        &self,
        path: &str,
        text: &str,
        flags: &[String],
    ) -> io::Result<Result<Arc<[u8]>, String>> {
        const FLAGS: [&str; 6] = [
            "-fshader-stage=compute",
            "--target-env=vulkan1.1",
            "-fauto-bind-uniforms",
            "0.glsl",
            "-o",
            "out.spv",
        ];

        let dir = ToolDir::new()?;
        let headers = self.headers.iter().map(|(path, header)| (&**path, &*header.text));
        for (number, (path, text)) in [(path, text)].into_iter().chain(headers).enumerate() {
            let (mut renamed, mut done) = (String::new(), 0);
            for (line, name) in includes(text) {
                renamed += &text[done..line.start];
                renamed += &match self.headers.get_index_of(&join(name, path)) {
                    Some(index) => format!("#include \"{}.glsl\"", index + 1),
                    None => "#error the included file cannot be read".into(),
                };
                done = line.end;
            }
            dir.write(&format!("{number}.glsl"), renamed + &text[done..] + "\n")?;
        }
        let arguments = Vec::from_iter(flags.iter().map(String::as_str).chain(FLAGS));
        match dir.run("glslc", &arguments)? {
            Ok(()) => Ok(Ok(dir.read("out.spv")?.into())),
            Err(stderr) => Ok(Err(stderr)),
        }
    }

    /// Parses `glslc`'s first error, such as `0.glsl:8: error: 'scale' : undeclared identifier`.
    fn fault(&self, stderr: &str, text: &str) -> Fault {
        const MAX_QUOTED_CHARS: usize = 300;

        let Some((place, message)) = stderr.lines().find_map(|line| line.split_once(": error: "))
        else {
            return (Span::UNDEFINED, stderr.lines().last().unwrap_or_default().into());
        };
        let mut message = String::from_iter(message.trim().chars().take(MAX_QUOTED_CHARS));
        if message.contains("Macro redefined") {
            message += " (put `#ifndef` around the default of a parameter)";
        } else if message.ends_with("undeclared identifier") || message.contains("no such field") {
            let name = words(&message).next().unwrap_or_default().to_owned();
            message = with_suggestion(message, &name, text);
        }
        let numbers = place.split_once(".glsl:").and_then(|(file, line)| {
            Some((file.parse::<usize>().ok()?, line.parse::<usize>().ok()?))
        });
        match numbers {
            Some((0, line)) => {
                let before = text.split_inclusive('\n').take(line.saturating_sub(1));
                let start = before.map(str::len).sum::<usize>() as u32;
                (Span::new(start, start + 1), message)
            }
            Some((file, line)) if file <= self.headers.len() => {
                (Span::UNDEFINED, format!("{}:{line}: {message}", self.headers[file - 1].name))
            }
            _ => (Span::UNDEFINED, message),
        }
    }
}

/// Each `#include`, from its `#` to its last quote, and the name in it.
pub(super) fn includes(text: &str) -> Vec<(std::ops::Range<usize>, &str)> {
    let tokens = Vec::from_iter(tokens(Language::Glsl, text));
    let directives = tokens.split(|token| token.text == "\n").filter_map(|line| match line {
        [hash, word, open, ..] if (hash.text, word.text) == ("#", "include") => {
            let start = open.at + open.text.len();
            let rest = text[start..].lines().next().unwrap_or_default();
            let length = rest.find(['"', '>']).unwrap_or(rest.len());
            Some((hash.at..start + rest.len().min(length + 1), &rest[..length]))
        }
        _ => None,
    });
    directives.collect()
}
