//! Detects changes to kernel files, and to the files that they name.
//!
//! It polls, which works on every file system and with every way that an editor saves.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;

use crate::kernel::{FileStamps, KernelFile};

/// A change counts once two polls in a row agree, so that a half-written file is not read.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct FileWatcher {
    folders: Vec<PathBuf>,
    files: IndexMap<PathBuf, WatchedFile>,
}

struct WatchedFile {
    file: KernelFile,
    /// The stamps of this file, and of those that it names, when it was last read.
    at_last_read: FileStamps,
    /// Their stamps at the last poll, if they differed from those.
    at_last_poll: Option<FileStamps>,
    is_rejected: bool,
}

impl FileWatcher {
    /// Folders among `paths` are also watched for new files.
    pub fn new(paths: &[PathBuf]) -> Self {
        Self {
            folders: paths.iter().filter(|path| path.is_dir()).cloned().collect(),
            files: IndexMap::new(),
        }
    }

    /// Records that a file was read, and whether it was rejected.
    pub fn record_read(&mut self, file: KernelFile, at_last_read: FileStamps, is_rejected: bool) {
        if let Some(path) = file.path() {
            self.files.insert(
                path.into(),
                WatchedFile { file, at_last_read, at_last_poll: None, is_rejected },
            );
        }
    }

    /// The files to reload. Those that define an operation come before those that extend one.
    pub fn changed_files(&mut self) -> Vec<KernelFile> {
        for file in self.folders.iter().flat_map(|folder| KernelFile::tomls_in(folder)).flatten() {
            if let Some(path) = file.path().filter(|path| !self.files.contains_key(*path)) {
                let (path, at_last_read) = (path.to_owned(), FileStamps::unread(path));
                self.files.insert(
                    path,
                    WatchedFile { file, at_last_read, at_last_poll: None, is_rejected: false },
                );
            }
        }
        let mut changed = Vec::new();
        for watched in self.files.values_mut() {
            let now = Some(watched.at_last_read.again()).filter(|now| *now != watched.at_last_read);
            if now.is_some() && now == watched.at_last_poll {
                changed.push(watched.file.clone());
            }
            watched.at_last_poll = now;
        }
        changed.sort_by_cached_key(KernelFile::extends);
        changed
    }

    /// Whether a watched file of this name has been deleted.
    pub fn is_deleted(&self, name: &str) -> bool {
        self.files.contains_key(Path::new(name)) && !Path::new(name).exists()
    }

    /// The files that were rejected when last read, and have not changed since.
    pub fn rejected_files(&self) -> Vec<KernelFile> {
        let rejected = self
            .files
            .values()
            .filter(|watched| watched.is_rejected && watched.at_last_poll.is_none());
        rejected.map(|watched| watched.file.clone()).collect()
    }
}
