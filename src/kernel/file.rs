//! A kernel file, with the shaders and functions that it names.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::schema::{FileTable, KernelTable, OperationKey};
use super::template::Code;
use super::{CpuCall, Implementations, KernelDescriptor, KernelId, KernelTemplate, Operation};
use crate::document::Document;
use crate::error::{Error, ErrorKind, Result, suggest};

/// A TOML file that defines an operation and its kernels, or adds kernels to an operation.
///
/// It is checked when [`Runtime::register`](crate::Runtime::register) takes it.
pub struct KernelFile {
    document: Document,
    /// Where shaders are read from, unless they were given as text.
    folder: Option<PathBuf>,
    sources: HashMap<String, Document>,
    functions: HashMap<String, Code>,
}

impl KernelFile {
    /// Reads a file. Its shaders are looked for beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let document = Document::read(path.as_ref(), ErrorKind::Kernel)
            .map_err(|error| error.at("cannot read a kernel file"))?;
        let folder = path.as_ref().parent().map(Path::to_owned);
        Ok(Self { document, folder, sources: HashMap::new(), functions: HashMap::new() })
    }

    /// Takes a file's text. Errors call it `name`.
    pub fn from_text(name: &str, toml: &str) -> Self {
        let document = Document::new(name, toml, ErrorKind::Kernel);
        Self { document, folder: None, sources: HashMap::new(), functions: HashMap::new() }
    }

    /// Gives the text of the shader that the file names with `source = "NAME"`.
    pub fn source(mut self, name: &str, text: &str) -> Self {
        self.sources.insert(name.into(), Document::new(name, text, ErrorKind::Kernel));
        self
    }

    /// Gives the CPU kernel that the file names with `function = "NAME"`.
    ///
    /// Change `version` whenever the function changes: that is what voids its stored proofs.
    pub fn function(
        mut self,
        name: &str,
        version: &str,
        function: impl Fn(&mut CpuCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let code = Code::Function { version: version.into(), function: Arc::new(function) };
        self.functions.insert(name.into(), code);
        self
    }

    /// Whether it only adds kernels to an operation that is defined elsewhere.
    pub(crate) fn extends(&self) -> bool {
        let table = self.document.parse_toml::<FileTable>();
        table.is_ok_and(|table| matches!(table.operation.get_ref(), OperationKey::Existing(_)))
    }

    /// The file's operation with all of its kernels: those that `registered` has, then the file's.
    pub(crate) fn load(
        &self,
        registered: impl Fn(&str) -> Result<Arc<Implementations>>,
        mut next_id: impl FnMut() -> KernelId,
    ) -> Result<Implementations> {
        let file = &self.document;
        let table: FileTable = file.parse_toml()?;
        let mut all = match table.operation.get_ref() {
            OperationKey::Existing(name) => Arc::unwrap_or_clone(
                registered(name).map_err(|e| file.error(table.operation.span(), e))?,
            ),
            OperationKey::New(new) if registered(new.name.get_ref()).is_ok() => {
                let name = &new.name;
                let advice = format!("to add kernels to it, write `operation = \"{name}\"`");
                return Err(
                    file.error(name.span(), format!("`{name}` is already registered; {advice}"))
                );
            }
            OperationKey::New(new) => Implementations {
                operation: Arc::new(Operation::parse(new, file)?),
                kernels: Vec::new(),
            },
        };

        for kernel in &table.kernel {
            let fail = |message: String| {
                file.error(kernel.name.span(), format!("`{}`: {message}", kernel.name))
            };
            let code = self.code(kernel).map_err(|error| fail(error.to_string()))?;
            let template = KernelTemplate::parse(kernel, code, &all.operation, file)?;
            for other in &all.kernels {
                if other.name() == template.name() {
                    return Err(fail("the operation already has a kernel of that name".into()));
                }
                if kernel.reference && other.reference && other.target() == template.target() {
                    return Err(fail(format!(
                        "`{}` is already the {} reference",
                        other.name(),
                        other.target()
                    )));
                }
            }
            let (reference, tags) = (kernel.reference, kernel.tags.clone());
            all.kernels.push(KernelDescriptor {
                id: next_id(),
                version: 1,
                reference,
                tags,
                template,
            });
        }
        if !all.kernels.iter().any(KernelDescriptor::is_reference) {
            let message =
                "no kernel has `reference = true`, so there is none to prove the others against";
            return Err(file.error(table.operation.span(), message));
        }
        Ok(all)
    }

    fn code(&self, kernel: &KernelTable) -> Result<Code> {
        match (&kernel.source, &kernel.function) {
            (Some(name), None) => match (self.sources.get(name), &self.folder) {
                (Some(source), _) => Ok(Code::Shader(source.clone())),
                (None, Some(folder)) => {
                    Document::read(&folder.join(name), ErrorKind::Kernel).map(Code::Shader)
                }
                (None, None) => {
                    Err(Error::kernel(format!("give `{name}` with `KernelFile::source`")))
                }
            },
            (None, Some(name)) => self.functions.get(name).cloned().ok_or_else(|| {
                let hint = suggest(name, self.functions.keys().map(String::as_str));
                Error::kernel(format!("`KernelFile::function` has not given `{name}`{hint}"))
            }),
            _ => Err(Error::kernel("a kernel needs either `source` or `function`")),
        }
    }
}

impl fmt::Debug for KernelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelFile({})", self.document.name)
    }
}
