//! Noticing that a kernel file, or a file that it names, has been saved.
//!
//! It polls, which works on every file system and with every way that an editor saves.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;

use crate::kernel::{KernelFile, Stamps};

/// A save counts once two looks this far apart agree, so that half of one is not read.
pub(super) const POLL: Duration = Duration::from_millis(100);

pub(super) struct Watch {
    folders: Vec<PathBuf>,
    files: IndexMap<PathBuf, Watched>,
}

struct Watched {
    file: KernelFile,
    /// Its files as they were last read.
    read: Stamps,
    /// The same at the last look, if they had changed.
    seen: Option<Stamps>,
    refused: bool,
}

impl Watch {
    /// New files in those of `paths` that are folders count as saved.
    pub fn new(paths: &[PathBuf]) -> Self {
        Self {
            folders: paths.iter().filter(|path| path.is_dir()).cloned().collect(),
            files: IndexMap::new(),
        }
    }

    /// Notes that a file has been read, and whether it was refused.
    pub fn note(&mut self, file: KernelFile, read: Stamps, refused: bool) {
        if let Some(path) = file.path() {
            self.files.insert(path.into(), Watched { file, read, seen: None, refused });
        }
    }

    /// The files to read again, each that defines an operation before any that adds to one.
    pub fn saved(&mut self) -> Vec<KernelFile> {
        for file in self.folders.iter().flat_map(|folder| KernelFile::tomls_in(folder)).flatten() {
            if let Some(path) = file.path().filter(|path| !self.files.contains_key(*path)) {
                let (path, read) = (path.to_owned(), Stamps::unread(path));
                self.files.insert(path, Watched { file, read, seen: None, refused: false });
            }
        }
        let mut saved = Vec::new();
        for watched in self.files.values_mut() {
            let now = Some(watched.read.again()).filter(|now| *now != watched.read);
            if now.is_some() && now == watched.seen {
                saved.push(watched.file.clone());
            }
            watched.seen = now;
        }
        saved.sort_by_cached_key(KernelFile::extends);
        saved
    }

    /// Whether a file that was read under this name is there no longer.
    pub fn is_deleted(&self, name: &str) -> bool {
        self.files.contains_key(Path::new(name)) && !Path::new(name).exists()
    }

    /// The files whose last save was refused, perhaps for want of another's.
    pub fn refused(&self) -> Vec<KernelFile> {
        let refused =
            self.files.values().filter(|watched| watched.refused && watched.seen.is_none());
        refused.map(|watched| watched.file.clone()).collect()
    }
}
