//! The one error type, and the wording that errors share.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// A result whose error is kernelyard's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, where, and what to do about it.
///
/// Cloning is cheap, since one failure can reach many waiters.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// Whose fault an [`Error`] is.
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
    /// The host or a device has no room for it.
    OutOfMemory,
    /// The job was cancelled, or one that it depended on.
    Cancelled,
    /// The runtime has shut down.
    ShutDown,
}

impl Error {
    /// Makes an error, for a CPU kernel to return.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn kernel(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Kernel, message)
    }

    pub(crate) fn call(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Call, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "a job was cancelled")
    }

    pub(crate) fn device(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    pub(crate) fn out_of_memory(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::OutOfMemory, message)
    }

    pub(crate) fn shut_down() -> Self {
        Self::new(ErrorKind::ShutDown, "the runtime has shut down")
    }

    /// Puts `place` in front of the message.
    pub(crate) fn at(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{place}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// The end of a message about an unknown name: the nearest known name, or else a list of them.
pub(crate) fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 20;

    let known: Vec<&str> = known.into_iter().collect();
    match suggest_nearest(unknown, known.iter().copied()) {
        none if none.is_empty() && (1..=MOST_LISTED).contains(&known.len()) => {
            format!("; the choices are `{}`", known.join("`, `"))
        }
        hint => hint,
    }
}

/// [`suggest`], where a list of every known name would not help.
pub(crate) fn suggest_nearest<'a>(
    unknown: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    /// Below this likeness a guess misleads more often than it helps.
    const NEAR: f64 = 0.7;
    /// Likeness takes quadratic time, and no name that a person types is longer.
    const LONGEST: usize = 64;

    let plain = |name: &str| -> String {
        name.chars()
            .filter(|c| !matches!(c, '_' | '-'))
            .take(LONGEST)
            .flat_map(char::to_lowercase)
            .collect()
    };
    let wanted = plain(unknown);
    let scored = known.into_iter().map(|name| (strsim::jaro(&wanted, &plain(name)), name));
    let nearest =
        scored.filter(|&(likeness, _)| likeness >= NEAR).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or(String::new(), |(_, name)| format!("; did you mean `{name}`?"))
}

/// The text that a panic carried.
pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
