//! Reads a profile's file, and updates it atomically.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use kernelyard_core::profile::{FORMAT, ProfileData};
use serde::{Deserialize, Serialize};

use super::sharing;
use crate::error::{Error, Result};

const MAX_BYTES: u64 = 1 << 30;
/// A process that is stopped while it saves must not keep the others from ending.
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);

/// The one field that every format has.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// What has been learned, for any number of devices.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Profile(pub(crate) ProfileData);

impl Profile {
    /// Adds all that another has. Where both have timed a candidate, the later times are kept.
    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    /// Reads a file. One that is missing or empty is an empty profile.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            match fs::metadata(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
                Ok(metadata) if !metadata.is_file() => {
                    return Err(io::Error::other("it is not a plain file"));
                }
                Ok(metadata) if metadata.len() > MAX_BYTES => {
                    return Err(io::Error::other("it is over 1 GiB"));
                }
                Ok(metadata) if metadata.len() == 0 => return Ok(Self::default()),
                _ => {}
            }
            let bytes = fs::read(path)?;
            let text = encoding_rs::UTF_8.decode(&bytes).0;
            match serde_json::from_str(&text)? {
                Version { format: FORMAT } => Ok(serde_json::from_str(&text)?),
                Version { format } => Err(io::Error::other(format!(
                    "its format is {format}, and this version knows {FORMAT}"
                ))),
            }
        };
        read().map_err(|error| {
            let failure =
                Error::config(format!("cannot read the profile {}: {error}", path.display()));
            match error.downcast::<serde_json::Error>() {
                Ok(json) => failure.with_source(json),
                Err(io) => failure.with_source(io),
            }
        })
    }

    /// Updates a file, under a lock that excludes other processes. The file is replaced atomically.
    /// It is left alone if it cannot be read or is read-only.
    pub fn update<T>(path: impl AsRef<Path>, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let path = &crate::files::replace::target(path.as_ref());
        let fail = |error: io::Error| {
            Error::config(format!("cannot write the profile {}: {error}", path.display()))
                .with_source(error)
        };
        if Self::is_read_only(path) {
            return Err(fail(io::ErrorKind::PermissionDenied.into()));
        }
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(fail)?;
        // The profile is replaced by a rename, so the lock must be on a separate file.
        let mut lock = path.as_os_str().to_owned();
        lock.push(".lock");
        let lock = sharing::open_lock(lock.as_ref()).map_err(fail)?;
        let _guard = acquire(&lock).map_err(fail)?;

        let mut profile = Self::open(path)?;
        let outcome = change(&mut profile);
        let write = || {
            let (is_new, mut file) = (!path.exists(), crate::files::replace::open(path)?);
            if is_new {
                sharing::share(&file, path);
            }
            let mut writer = BufWriter::new(&mut file);
            serde_json::to_writer(&mut writer, &profile)?;
            writer.flush()?;
            drop(writer);
            file.commit()
        };
        write().map_err(fail).map(|()| outcome)
    }

    /// Whether the system would refuse a write. A read-only mode counts too, even for root.
    pub(crate) fn is_read_only(path: &Path) -> bool {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};

        let is_refused =
            |error: io::Error| matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem);
        fs::metadata(path).is_ok_and(|metadata| {
            metadata.permissions().readonly()
                || metadata.is_file()
                    && File::options().write(true).open(path).is_err_and(is_refused)
        })
    }
}

/// Unlocks explicitly. Closing the file is not enough if a forked child also has it open.
struct LockGuard<'a>(&'a File);

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn acquire(lock: &File) -> io::Result<LockGuard<'_>> {
    let started = Instant::now();
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other(format!(
                    "another process has kept it locked for {LOCK_TIMEOUT:?}"
                )));
            }
            outcome => return Ok(outcome.map(|()| LockGuard(lock))?),
        }
    }
}
