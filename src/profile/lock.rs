//! Lets the processes that write a profile take turns.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::fault::Outcome;
use super::{nfs, reservation, sharing};

/// A process that is stopped while it saves must not keep the others from ending.
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(20);

/// Tells one version of a file from the next.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub bytes: u64,
    /// Since 1970.
    pub modified: Duration,
    inode: u64,
}

impl Stamp {
    /// `None` if the file is missing.
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(&metadata);
        #[cfg(not(unix))]
        let inode = 0;
        let modified = metadata.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH);
        Some(Self { bytes: metadata.len(), modified: modified.unwrap_or_default(), inode })
    }
}

/// The right to write a profile. It is a lock on a separate file, since the profile may be missing,
/// or be replaced by a rename.
pub(super) struct WriteLock {
    file: File,
    /// The profile, with its links resolved.
    pub path: PathBuf,
}

impl WriteLock {
    /// Waits for as long as other processes keep saving, and then for [`LOCK_TIMEOUT`].
    pub fn acquire(profile: &Path) -> io::Result<Self> {
        let path = crate::files::replace::target(profile);
        if sharing::is_marked_read_only(&path) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let file = sharing::open_lock(&beside(&path, ".lock"))?;
        let (mut stamp, mut changed) = (None, Instant::now());
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if changed.elapsed() < LOCK_TIMEOUT => {}
                Err(TryLockError::WouldBlock) => {
                    return Err(io::Error::other(format!(
                        "another process has kept it locked for {LOCK_TIMEOUT:?}"
                    )));
                }
                outcome => break outcome?,
            }
            std::thread::sleep(Duration::from_millis(1));
            let now = Stamp::of(&path);
            if now != stamp {
                (stamp, changed) = (now, Instant::now());
            }
        }
        let lock = Self { file, path };
        nfs::refresh(&lock.path);
        reservation::make(&lock.path).map(|()| lock)
    }

    /// Creates the profile, or a file beside it, where there is none or an empty one. `fill` gets it
    /// under another name, so that nobody ever sees a part of it.
    pub fn create<T>(
        &self,
        path: &Path,
        fill: impl FnOnce(&File, &Path) -> Outcome<T>,
    ) -> Outcome<T> {
        let draft = beside(&self.path, ".new");
        let _ = fs::remove_file(&draft);
        let (file, empty) = (File::create_new(&draft)?, fs::metadata(path).ok());
        match &empty {
            Some(empty) => sharing::copy_access(&file, empty),
            None => sharing::share(&file, path),
        }
        let finish = || {
            let outcome = fill(&file, &draft)?;
            file.sync_all()?;
            drop(file);
            match empty {
                Some(_) => fs::rename(&draft, path)?,
                None => nfs::rename_new(&draft, path)?,
            }
            let _ = File::open(path.with_file_name(".")).and_then(|folder| folder.sync_all());
            Ok(outcome)
        };
        finish().inspect_err(|_| _ = fs::remove_file(&draft))
    }
}

impl Drop for WriteLock {
    /// Closing the file is not enough if a forked child also has it open.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// A file whose name is the profile's and a suffix.
pub(super) fn beside(profile: &Path, suffix: &str) -> PathBuf {
    let mut name = profile.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
