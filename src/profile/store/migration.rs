//! Brings what the first release stored by default, in profile.json, into the default database.
//!
//! That file is only ever read, so no failure can spoil it, and that release can still use it. The
//! database records which version it has merged, in the same transaction, and merges any other.

use std::path::{Path, PathBuf};

use super::lazy::PATIENCE;
use super::whole::Snapshot;
use crate::error::Result;
use crate::profile::database::Database;
use crate::profile::fault::Outcome;
use crate::profile::file::{self, Form, Profile};
use crate::profile::journal::CrashJournal;
use crate::profile::lock::{LOCK_TIMEOUT, Stamp};
use crate::profile::nfs;

/// What a runtime with the default profile should use.
pub(super) enum Migrated {
    /// This file, like any that a user names.
    File(PathBuf),
    /// The database and the JSON file, merged in memory, since the database may not be written.
    Both(Snapshot),
}

pub(super) fn migrate(database: PathBuf, is_read_only: bool) -> Migrated {
    let json = database.with_extension("json");
    nfs::refresh(&json);
    if Stamp::of(&json).is_none_or(|stamp| stamp.bytes == 0) && !json.is_symlink() {
        return Migrated::File(database);
    }
    let is_read_only = match Form::of(&database, PATIENCE) {
        Ok(Form::Nothing) => {
            // Whoever made it a link, or read-only, meant that very file to be the profile.
            let is_json_read_only =
                Form::of(&json, PATIENCE).is_ok_and(|it| it.is_read_only(&json));
            if is_read_only || is_json_read_only || json.is_symlink() {
                return Migrated::File(json);
            }
            false
        }
        Ok(form @ Form::Database(_)) if is_imported(&form, &json).is_ok_and(|it| !it) => {
            is_read_only || form.is_read_only(&database)
        }
        // There is nothing to do, or else opening the database will tell what is wrong with it.
        _ => return Migrated::File(database),
    };
    let outcome = if is_read_only {
        match Snapshot::read(vec![database.clone(), json.clone()]) {
            Ok(both) => return Migrated::Both(both),
            Err(error) => Ok(Err(error)),
        }
    } else {
        CrashJournal::recover(&json);
        import(&json, &database)
    };
    match outcome {
        Ok(Ok(())) => {}
        Err(error) if !database.exists() => {
            tracing::info!("{} stays in use: {error}", json.display());
            return Migrated::File(json);
        }
        Ok(Err(error)) | Err(error) => {
            tracing::warn!("{error}; {} is left as it is, and is not used", json.display())
        }
    }
    Migrated::File(database)
}

/// The outer error is the database's, and the inner one the JSON file's.
fn import(json: &Path, database: &Path) -> Result<Result<()>> {
    // The file is read under the lock, so that of many processes that start at once, only one does.
    file::locked(database, |lock| {
        if is_imported(&Form::of(database, LOCK_TIMEOUT)?, json)? {
            return Ok(Ok(()));
        }
        let version = version(json);
        let Profile(data) = match Profile::open(json) {
            Ok(profile) => profile,
            Err(error) => return Ok(Err(error)),
        };
        Database::write(lock, |it| it.merge(&data).and_then(|()| it.set_imported(&version))).map(Ok)
    })
}

fn is_imported(database: &Form, json: &Path) -> Outcome<bool> {
    let Form::Database(database) = database else { return Ok(false) };
    Ok(database.imported()? == version(json))
}

/// It leaves out the inode, which a copy of the folder would change.
fn version(json: &Path) -> String {
    let describe = |stamp: Stamp| format!("{} {}", stamp.bytes, stamp.modified.as_nanos());
    Stamp::of(json).map(describe).unwrap_or_default()
}
