//! Reads and changes a profile's file, whichever form it has.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use kernelyard_core::profile::ProfileData;
use serde::{Deserialize, Serialize};

use super::database::Database;
use super::fault::{Fault, Outcome};
use super::lock::{LOCK_TIMEOUT, WriteLock};
use super::{json, nfs, sharing};
use crate::error::Result;
use crate::kernel::Fingerprint;

/// What has been learned, for any number of devices.
///
/// Its file is JSON, or an SQLite database. A new file is a database if its name ends in `.db`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Profile(pub(crate) ProfileData);

impl Profile {
    /// Adds all that another has. Where both have timed a candidate, the later times are kept.
    pub fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
    }

    /// Reads all of a file. One that is missing or empty is an empty profile.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read(path).map(Self).map_err(|fault| fault.in_reading(path))
    }

    /// Reads a file in parts, so that a large database need not fit in memory. Each entry is in one
    /// part, and each part has the quarantines of its devices.
    pub fn scan(path: impl AsRef<Path>, mut visit: impl FnMut(Self)) -> Result<()> {
        let path = path.as_ref();
        let mut scan = || {
            let Form::Database(database) = Form::of(path, LOCK_TIMEOUT)? else {
                return read(path).map(|data| visit(Self(data)));
            };
            for key in database.device_keys()? {
                database.scan(&key, 0, &mut |part| {
                    let devices = [(key.clone(), part)].into();
                    visit(Self(ProfileData { devices, ..ProfileData::default() }));
                    Ok(())
                })?;
            }
            Ok(())
        };
        scan().map_err(|fault| fault.in_reading(path))
    }

    /// Merges this profile into a file, and returns how many entries the file then has. Of a
    /// database, it reads only the entries that it adds to.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<usize> {
        locked(path.as_ref(), |lock| {
            if is_database(lock)? {
                return Database::write(lock, |it| {
                    it.merge(&self.0).and_then(|()| it.count_shapes())
                });
            }
            update(lock, |data| {
                data.merge(self.0.clone());
                let families = data.devices.values().flat_map(|device| device.families.values());
                families.map(|family| family.shapes.len()).sum()
            })
        })
    }

    /// Reads all of a file and changes it atomically, under a lock that keeps other processes from
    /// saving. The file is left alone if it cannot be read or is read-only.
    pub fn update<T>(path: impl AsRef<Path>, change: impl FnOnce(&mut Self) -> T) -> Result<T> {
        locked(path.as_ref(), |lock| {
            update(lock, |data| {
                let mut profile = Self(std::mem::take(data));
                let outcome = change(&mut profile);
                *data = profile.0;
                outcome
            })
        })
    }

    /// Trades news with a database, for a Ray worker. It returns what has changed there since a
    /// revision, which is 0 at first, and the revision for the next call. This profile is merged in
    /// between the two, so it does not come back.
    #[doc(hidden)]
    pub fn exchange(&self, path: &Path, since: i64) -> Result<(Option<Self>, i64)> {
        let changes = |database: &Database| {
            let data = database.read_changes(since)?;
            Ok((if data.is_empty() { None } else { Some(Self(data)) }, database.revision))
        };
        if !self.0.is_empty() {
            return locked(path, |lock| {
                Database::write(lock, |it| {
                    changes(it).and_then(|old| it.merge(&self.0).map(|()| old))
                })
            });
        }
        let outcome = Form::of(path, LOCK_TIMEOUT).and_then(|form| match form {
            Form::Database(database) if database.revision != since => changes(&database),
            _ => Ok((None, since)),
        });
        outcome.map_err(|fault| fault.in_reading(path))
    }
}

/// What a file holds, whatever its name.
pub(super) enum Form {
    /// It is missing or empty.
    Nothing,
    Json,
    Database(Box<Database>),
}

impl Form {
    /// `patience` is how long to wait for a write to a database to end.
    pub fn of(path: &Path, patience: Duration) -> Outcome<Self> {
        /// Of an SQLite database.
        const HEADER: &[u8; 16] = b"SQLite format 3\0";
        const MIN_BYTES: u64 = 512;

        nfs::refresh(path);
        let metadata = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::Nothing),
            other => other?,
        };
        if !metadata.is_file() {
            return Err(Fault::Unusable("it is not a plain file".into()));
        }
        if metadata.len() < MIN_BYTES {
            return Ok(if metadata.len() == 0 { Self::Nothing } else { Self::Json });
        }
        // SQLite is asked first, since nothing else may open a database that is in use.
        let fault = match Database::open(path, patience) {
            Ok(database) => return Ok(Self::Database(database.into())),
            Err(fault) if fault.is_busy() => return Err(fault),
            Err(fault) => fault,
        };
        let mut start = [0; HEADER.len()];
        File::open(path)?.read_exact(&mut start)?;
        if start == *HEADER { Err(fault) } else { Ok(Self::Json) }
    }

    /// Whether the file is a database, or will be created as one.
    pub fn is_database(&self, path: &Path) -> bool {
        match self {
            Self::Nothing => path.extension().is_some_and(|it| it == "db"),
            Self::Json => false,
            Self::Database(_) => true,
        }
    }

    /// Whether the system would refuse a write. A read-only mode counts too, even for root.
    pub fn is_read_only(&self, path: &Path) -> bool {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};

        let is_refused =
            |error: io::Error| matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem);
        sharing::is_marked_read_only(path)
            || match self {
                Self::Database(database) => database.is_read_only(),
                _ => path.exists() && File::options().write(true).open(path).is_err_and(is_refused),
            }
    }
}

pub(super) fn read(path: &Path) -> Outcome<ProfileData> {
    match Form::of(path, LOCK_TIMEOUT)? {
        Form::Nothing => Ok(ProfileData::default()),
        Form::Json => json::read(path),
        Form::Database(database) => database.read_changes(0),
    }
}

/// Does some work that writes a profile, when it is this process's turn.
pub(super) fn locked<T>(path: &Path, work: impl FnOnce(&WriteLock) -> Outcome<T>) -> Result<T> {
    let outcome = WriteLock::acquire(path).map_err(Fault::Io).and_then(|lock| work(&lock));
    outcome.map_err(|fault| fault.in_writing(path))
}

/// Fails if the file may not be written.
pub(super) fn is_database(lock: &WriteLock) -> Outcome<bool> {
    let form = Form::of(&lock.path, LOCK_TIMEOUT)?;
    if form.is_read_only(&lock.path) {
        return Err(Fault::Io(io::ErrorKind::PermissionDenied.into()));
    }
    Ok(form.is_database(&lock.path))
}

fn update<T>(lock: &WriteLock, change: impl FnOnce(&mut ProfileData) -> T) -> Outcome<T> {
    let (is_database, mut data) = (is_database(lock)?, read(&lock.path)?);
    let outcome = change(&mut data);
    write(lock, is_database, &data).map(|()| outcome)
}

/// Makes the file hold exactly this.
pub(super) fn write(lock: &WriteLock, is_database: bool, data: &ProfileData) -> Outcome<()> {
    if is_database {
        Database::write(lock, |database| database.replace(data))
    } else {
        json::write(lock, data)
    }
}

/// Counts a crash against each of these variants, which are given with their devices' keys.
pub(super) fn add_deaths(path: &Path, deaths: Vec<(String, Fingerprint)>) -> Result<()> {
    let count = |data: &mut ProfileData| {
        for (device, identity) in &deaths {
            let device = data.devices.entry(device.clone()).or_default();
            let count = device.deaths.entry(*identity).or_default();
            *count = count.saturating_add(1);
        }
    };
    locked(path, |lock| {
        if !is_database(lock)? {
            return update(lock, count);
        }
        Database::write(lock, |database| {
            let mut data = ProfileData::default();
            for (key, _) in &deaths {
                data.devices.extend(database.device(key, 0)?.map(|it| (key.clone(), it)));
            }
            count(&mut data);
            database.merge(&data)
        })
    })
}
