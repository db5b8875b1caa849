//! The error type, and helpers for wording messages.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// A result whose error is kernelyard's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and what to do about it.
///
/// The message is complete by itself. If another error caused this one, such as an
/// [`io::Error`](std::io::Error), [`source`](StdError::source) returns it for a program to inspect.
///
/// Cloning is cheap, since one failure can reach many waiters. Two errors are equal if their kinds
/// and messages are.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// The category of an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong, or a file other than a kernel file.
    Config,
    /// A kernel file is wrong, or a kernel failed to compile or run.
    Kernel,
    /// The call is wrong: an unknown name, a missing argument, a shape or type that does not fit.
    Call,
    /// A device failed, was lost, or stopped answering.
    Device,
    /// The host or a device is out of memory.
    OutOfMemory,
    /// The job was cancelled, or one that it depended on.
    Cancelled,
    /// The runtime has shut down.
    ShutDown,
}

impl Error {
    /// Makes an error, for a CPU kernel to return.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Details { kind, message: message.to_string(), source: None }))
    }

    /// Keeps the error that caused this one, for [`source`](StdError::source) to return. The
    /// message stays the same.
    #[must_use]
    pub fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).source = Some(Arc::new(source));
        self
    }

    /// Its category.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    #[doc(hidden)]
    pub fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    #[doc(hidden)]
    pub fn kernel(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Kernel, message)
    }

    #[doc(hidden)]
    pub fn call(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Call, message)
    }

    #[doc(hidden)]
    pub fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "a job was cancelled")
    }

    #[doc(hidden)]
    pub fn device(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    #[doc(hidden)]
    pub fn out_of_memory(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::OutOfMemory, message)
    }

    #[doc(hidden)]
    pub fn shut_down() -> Self {
        Self::new(ErrorKind::ShutDown, "the runtime has shut down")
    }

    /// Puts `place` in front of the message.
    #[doc(hidden)]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).message = format!("{place}: {self}");
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// The source of an error for an index that is out of range. That is a fault of a job's data.
#[derive(Debug)]
pub struct BadIndex;

impl fmt::Display for BadIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an index is out of range")
    }
}

impl StdError for BadIndex {}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.0.kind == other.0.kind && self.0.message == other.0.message
    }
}

impl Eq for Error {}

// The source's type is erased, so these are not inferred. It is only read, never changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// A hint to append to a message about an unknown name: the most similar known name, or else a
/// list of them all. It is empty if none is similar and the list would be long.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_LISTED: usize = 20;

    let known: Vec<&str> = known.into_iter().collect();
    let hint = suggest_nearest(unknown, known.iter().copied());
    if hint.is_empty() && (1..=MAX_LISTED).contains(&known.len()) {
        return format!("; the choices are `{}`", known.join("`, `"));
    }
    hint
}

/// Like [`suggest`], but never lists all the names.
pub fn suggest_nearest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    /// Below this Jaro similarity, a guess misleads more often than it helps.
    const MIN_SIMILARITY: f64 = 0.7;
    /// Comparing takes quadratic time, and no name that a person types is longer.
    const MAX_CHARS: usize = 64;

    let normalize = |name: &str| -> String {
        name.chars()
            .filter(|c| !matches!(c, '_' | '-'))
            .take(MAX_CHARS)
            .flat_map(char::to_lowercase)
            .collect()
    };
    let wanted = normalize(unknown);
    let nearest = known
        .into_iter()
        .map(|name| (strsim::jaro(&wanted, &normalize(name)), name))
        .filter(|&(similarity, _)| similarity >= MIN_SIMILARITY)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or(String::new(), |(_, name)| format!("; did you mean `{name}`?"))
}

/// The text that a panic carried.
pub fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
