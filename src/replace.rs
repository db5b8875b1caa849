//! Replacing a file whole, or not at all. The library and the command line each include this.

use std::path::{Path, PathBuf};
use std::{fs, io};

use atomic_write_file::AtomicWriteFile;

/// Where a path leads, even if nothing is there yet, so that a link is followed and not replaced.
pub fn target(path: &Path) -> PathBuf {
    let to_nothing = |_| fs::read_link(path).map(|target| path.with_file_name("").join(target));
    fs::canonicalize(path).or_else(to_nothing).unwrap_or(path.into())
}

/// A new file, which takes the old one's place when it is committed.
pub fn open(path: &Path) -> io::Result<AtomicWriteFile> {
    match fs::metadata(path) {
        Ok(old) if !old.is_file() => Err(io::Error::other("it is not a plain file")),
        _ => AtomicWriteFile::open(target(path)),
    }
}
