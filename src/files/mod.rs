//! Reading and writing users' files.

pub(crate) mod replace;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::document::{Contents, MAX_BYTES};
use crate::error::{Error, ErrorKind, Result};

/// Reads a file. It stops one byte past [`MAX_BYTES`], which is enough to tell that it is too
/// large.
pub(crate) fn read(path: &Path, kind: ErrorKind) -> Result<Contents> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(kind, &error).with_source(error).at(&name))?;
    Ok(Contents { name, bytes })
}
