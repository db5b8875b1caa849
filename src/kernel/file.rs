//! A kernel file, and where its shaders, functions and parameters come from.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::{CpuCall, Fingerprint, Function, Implementations, ParsedFile, Value, load, shader};
use crate::document::{Contents, Document};
use crate::error::{Error, ErrorKind, Result, suggest};

/// A TOML file that defines an operation and its kernels, or adds kernels to an operation.
///
/// It is read and checked when [`Runtime::register`](crate::Runtime::register) takes it.
#[derive(Clone)]
pub struct KernelFile {
    origin: Origin,
    sources: HashMap<String, Vec<u8>>,
    functions: HashMap<String, Function>,
    operations: HashMap<String, Arc<Implementations>>,
    parameters: HashMap<String, Value>,
    is_built_in: bool,
}

#[derive(Clone)]
enum Origin {
    Path(PathBuf),
    Text(Contents),
}

impl KernelFile {
    /// The file at a path. Its shaders are looked for beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        std::fs::metadata(path).map_err(|error| {
            Error::kernel(&error).with_source(error).at(format!("cannot read {}", path.display()))
        })?;
        Ok(Self::new(Origin::Path(path.into())))
    }

    /// The file at a path, or each kernel file in a folder (`*.toml` with an `operation`).
    pub fn open_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref();
        if !path.is_dir() {
            return Ok(vec![Self::open(path)?]);
        }
        let mut files = Self::tomls_in(path)?;
        files.retain(|file| !file.is_other_toml());
        if files.is_empty() {
            return Err(
                Error::config("the folder holds no kernel file (*.toml)").at(path.display())
            );
        }
        Ok(files)
    }

    /// The text of a kernel file for a shader of WGSL or GLSL, to be saved beside that. It is made from
    /// the shader's own declarations, and each guess in it is marked `TODO`.
    pub fn draft(shader: impl AsRef<Path>) -> Result<String> {
        let (path, mut stamps) = (shader.as_ref(), FileStamps::default());
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let read = |name: &str| stamps.read(&path.parent().unwrap_or(path).join(name));
        shader::draft(&shader::ShaderSource::load(&name, true, &[], read)?)
    }

    /// Takes a file's text. Errors call it `name`.
    pub fn from_text(name: &str, toml: &str) -> Self {
        Self::new(Origin::Text(Contents { name: name.into(), bytes: toml.into() }))
    }

    /// Supplies the text or the SPIR-V of a shader that the kernel file names or includes. It is
    /// used in place of any file of that name on disk.
    pub fn source(mut self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.sources.insert(name.into(), contents.as_ref().into());
        self
    }

    /// Supplies the CPU kernel that the file names with `function = "NAME"`.
    ///
    /// Change `version` whenever the function changes. Stored proofs are valid only for
    /// the same version.
    pub fn function(
        mut self,
        name: &str,
        version: &str,
        function: impl Fn(&mut CpuCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.functions.insert(name.into(), Function::new(version, function));
        self
    }

    /// [`Self::function`], for one that calls an interpreter.
    #[doc(hidden)]
    pub fn interpreted_function(
        mut self,
        name: &str,
        version: &str,
        function: impl Fn(&mut CpuCall<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let function = Function { is_interpreted: true, ..Function::new(version, function) };
        self.functions.insert(name.into(), function);
        self
    }

    /// Sets a fixed parameter, in each of the file's kernels that has a parameter of this name.
    pub fn parameter(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.parameters.insert(name.into(), value.into());
        self
    }

    /// Whether it only adds kernels to an existing operation. If so, register that operation first.
    pub fn extends(&self) -> bool {
        self.keys().is_ok_and(|table| table.get("operation").is_some_and(toml::Value::is_str))
    }

    /// A file that ships with this crate. See
    /// [`KernelTemplate::is_built_in`](super::KernelTemplate).
    pub(crate) fn built_in(name: &str, toml: &str) -> Self {
        Self { is_built_in: true, ..Self::from_text(name, toml) }
    }

    /// Another kernel file with the same sources.
    pub(crate) fn with_text(self, name: &str, toml: &str) -> Self {
        Self { origin: Self::from_text(name, toml).origin, ..self }
    }

    /// Identifies the sources that it was given.
    pub(crate) fn sources_fingerprint(&self) -> Fingerprint {
        let mut sources = Vec::from_iter(&self.sources);
        sources.sort();
        sources.into_iter().fold(Fingerprint::default(), |all, (_, bytes)| all.and_bytes(bytes))
    }

    /// Supplies an operation that its kernels' `jobs` name.
    pub(crate) fn operation(mut self, kernels: &Arc<Implementations>) -> Self {
        self.operations.insert(kernels.operation.name().into(), kernels.clone());
        self
    }

    /// Each `*.toml` in a folder, whatever it holds.
    pub(crate) fn tomls_in(folder: &Path) -> Result<Vec<Self>> {
        let listed =
            folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<PathBuf> = listed.map_err(|error: std::io::Error| {
            Error::config(&error).with_source(error).at(folder.display())
        })?;
        paths.retain(|path| {
            let is_toml =
                path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
            // An editor's lock file may end in `.toml` too.
            is_toml
                && !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
        });
        paths.sort();
        Ok(paths.into_iter().map(|path| Self::new(Origin::Path(path))).collect())
    }

    /// Whether it is valid TOML but not a kernel file, such as a workload or a config.
    pub(crate) fn is_other_toml(&self) -> bool {
        self.keys()
            .is_ok_and(|table| !table.contains_key("operation") && !table.contains_key("kernel"))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Path(path) => Some(path),
            Origin::Text(_) => None,
        }
    }

    /// Reads it and every source that it names. `shared` has parameter values that apply to all
    /// files. Each path that is tried is added to `stamps`, even if reading fails.
    pub(crate) fn read(
        &self,
        shared: &HashMap<String, Value>,
        stamps: &mut FileStamps,
    ) -> Result<ParsedFile> {
        let file = self.document(stamps)?;
        let folder = self.path().and_then(Path::parent);
        let read = |name: &str| match (self.sources.get(name), folder) {
            (Some(bytes), _) => Ok(Contents { name: name.into(), bytes: bytes.clone() }),
            (None, Some(folder)) => stamps.read(&folder.join(name)),
            (None, None) => Err(Error::kernel(format!("give `{name}` with `KernelFile::source`"))),
        };
        let parameters = shared.clone().into_iter().chain(self.parameters.clone()).collect();
        let parsed = load::parse(file, self.functions.clone(), parameters, self.is_built_in, read)?;
        let parsed = parsed.with_operations(self.operations.clone());
        match self
            .parameters
            .keys()
            .find(|name| parsed.fixed_parameters().all(|known| known != *name))
        {
            Some(name) => Err(parsed.error(format!(
                "no kernel has `{name}` in its `params`{}",
                suggest(name, parsed.fixed_parameters())
            ))),
            None => Ok(parsed),
        }
    }

    fn new(origin: Origin) -> Self {
        Self {
            origin,
            sources: HashMap::new(),
            functions: HashMap::new(),
            operations: HashMap::new(),
            parameters: HashMap::new(),
            is_built_in: false,
        }
    }

    pub(crate) fn keys(&self) -> Result<toml::Table> {
        self.document(&mut FileStamps::default())?.parse_toml()
    }

    fn document(&self, stamps: &mut FileStamps) -> Result<Document> {
        match &self.origin {
            Origin::Path(path) => Document::new(&stamps.read(path)?, ErrorKind::Kernel),
            Origin::Text(contents) => Document::new(contents, ErrorKind::Kernel),
        }
    }
}

/// Its path, or the name that it was given.
impl fmt::Display for KernelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::Path(path) => path.display().fmt(f),
            Origin::Text(contents) => contents.name.fmt(f),
        }
    }
}

impl fmt::Debug for KernelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelFile({self})")
    }
}

/// The sizes and timestamps of some files, to detect that one has been saved again. It keeps paths
/// and not handles, since many editors save by renaming a new file over the old one.
#[derive(Default, PartialEq)]
pub(crate) struct FileStamps(Vec<(PathBuf, Option<Stamp>)>);

type Stamp = (u64, Option<SystemTime>, Option<SystemTime>);

impl FileStamps {
    /// A file that is yet to be read, and so counts as changed.
    pub fn unread(path: &Path) -> Self {
        Self(vec![(path.into(), None)])
    }

    /// The current stamps of the same files.
    pub fn again(&self) -> Self {
        Self(self.0.iter().map(|(path, _)| (path.clone(), stamp(path))).collect())
    }

    /// Stamps a file and then reads it. In that order, a save between the two is not missed.
    fn read(&mut self, path: &Path) -> Result<Contents> {
        self.0.push((path.into(), stamp(path)));
        // Opening a pipe could wait for ever.
        if path.metadata().is_ok_and(|about| !about.is_file()) {
            return Err(Error::kernel("this is not a plain file").at(path.display()));
        }
        crate::files::read(path, ErrorKind::Kernel)
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().map(|about| (about.len(), about.modified().ok(), about.created().ok()))
}
