//! Replacing a file whole, or not at all. The library and the command line each include this.

use std::path::{Path, PathBuf};
use std::{fs, io};

use atomic_write_file::AtomicWriteFile;

/// Resolves symbolic links, even one whose target does not exist yet. Writing to the result
/// replaces the target and keeps the link.
pub fn target(path: &Path) -> PathBuf {
    let dangling_link = |_| fs::read_link(path).map(|target| path.with_file_name("").join(target));
    fs::canonicalize(path).or_else(dangling_link).unwrap_or(path.into())
}

/// A new file, which takes the old one's place when it is committed.
pub fn open(path: &Path) -> io::Result<AtomicWriteFile> {
    match fs::metadata(path) {
        Ok(old) if !old.is_file() => Err(io::Error::other("it is not a plain file")),
        _ => AtomicWriteFile::open(target(path)),
    }
}
