//! The errors that the command raises itself.

use std::fmt::Display;
use std::path::Path;

use kernelyard::{Error, ErrorKind};

/// A mistake on the command line, which exits with 2.
pub fn usage_error(message: impl Display) -> Error {
    Error::new(ErrorKind::Call, message)
}

/// A fault in a file, which exits with 1.
pub fn file_error(path: &Path, message: impl Display) -> Error {
    Error::new(ErrorKind::Config, format!("{}: {message}", path.display()))
}
