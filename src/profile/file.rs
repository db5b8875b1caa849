//! Reading a profile's file, and changing it without ever losing it.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::format::{FORMAT, Profile};
use super::sharing;
use crate::error::{Error, Result};

const MAX_BYTES: u64 = 1 << 30;
/// A process that is stopped while it saves must not keep the others from ending.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// All that every later format is sure to have.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

impl Profile {
    /// Reads a file. One that is missing or empty is an empty profile.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || {
            match fs::metadata(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
                Ok(about) if !about.is_file() => {
                    return Err(io::Error::other("it is not a plain file"));
                }
                Ok(about) if about.len() > MAX_BYTES => {
                    return Err(io::Error::other("it is over 1 GiB"));
                }
                Ok(about) if about.len() == 0 => return Ok(Self::default()),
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
            Error::config(format!("cannot read the profile {}: {error}", path.display()))
        })
    }

    /// Changes a file, in turn with every other process that uses it. The file is replaced whole
    /// or not at all, and never if it cannot be read or is read-only.
    pub fn update<T>(path: impl AsRef<Path>, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let path = &crate::replace::target(path.as_ref());
        let fail = |error: io::Error| {
            Error::config(format!("cannot write the profile {}: {error}", path.display()))
        };
        if Self::is_read_only(path) {
            return Err(fail(io::ErrorKind::PermissionDenied.into()));
        }
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(fail)?;
        // The profile itself is replaced by renaming, so processes queue on a file beside it.
        let mut lock = path.as_os_str().to_owned();
        lock.push(".lock");
        let lock = sharing::open_lock(lock.as_ref()).map_err(fail)?;
        let _turn = take_turn(&lock).map_err(fail)?;

        let mut profile = Self::open(path)?;
        let outcome = change(&mut profile);
        let write = || {
            let (is_new, mut file) = (!path.exists(), crate::replace::open(path)?);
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

    /// Whether the system would refuse a write, or the file's mode asks that even root make none.
    pub(crate) fn is_read_only(path: &Path) -> bool {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};

        let is_refused =
            |error: io::Error| matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem);
        fs::metadata(path).is_ok_and(|about| {
            about.permissions().readonly()
                || about.is_file() && File::options().write(true).open(path).is_err_and(is_refused)
        })
    }
}

/// Closing the file would not end the turn, if a child that was forked meanwhile has it open too.
struct Turn<'a>(&'a File);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn take_turn(lock: &File) -> io::Result<Turn<'_>> {
    let started = Instant::now();
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if started.elapsed() < LONGEST_WAIT => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other(format!(
                    "another process has kept it locked for {LONGEST_WAIT:?}"
                )));
            }
            outcome => return Ok(outcome.map(|()| Turn(lock))?),
        }
    }
}
