//! Opens and creates a database, and runs its transactions.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OpenFlags, Params, Row};

use crate::kernel::Fingerprint;
use crate::profile::fault::{Fault, Outcome};
use crate::profile::lock::{LOCK_TIMEOUT, WriteLock, beside};
use crate::profile::{reservation, sharing};

/// "KYRD", which tells a profile from another program's database.
const APPLICATION_ID: i64 = 0x4b59_5244;

/// Format 1 is JSON.
const FORMAT: u32 = 2;

/// A journal that starts with zeros has nothing to undo.
const BLANK_JOURNAL_BYTES: u64 = 512;

/// Numbers the writes. Every row has changed since revision 0.
pub(in crate::profile) type Revision = i64;

/// A connection that is inside a transaction, so all that it reads is consistent. A writer in
/// another process may be waiting for it to be dropped.
pub(in crate::profile) struct Database {
    connection: Connection,
    /// The latest write, or the one under way.
    pub revision: Revision,
    is_writing: bool,
}

impl Database {
    /// Opens it for reading. `patience` is how long to wait for a write to end.
    pub fn open(path: &Path, patience: Duration) -> Outcome<Self> {
        // Even a reader undoes what it takes for a dead process's write.
        reservation::check(path).map_err(|why| Fault::Unusable(why.to_string()))?;
        let mut database = Self::connect(path, patience)?;
        database.connection.execute_batch("BEGIN")?;
        database.check_format()?;
        Ok(database)
    }

    /// Makes a change, all of it or none. A file that is missing or empty is created.
    pub fn write<T>(lock: &WriteLock, change: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        let Some(metadata) = fs::metadata(&lock.path).ok().filter(|it| it.len() > 0) else {
            return Self::create(lock, change);
        };
        let mut database = Self::open(&lock.path, LOCK_TIMEOUT)?;
        // The journal stays, since a client of NFS may go on believing that a file is missing, and
        // would then not undo a dead process's write. With no spilling, readers wait only for the
        // commit.
        database.connection.execute_batch(
            "COMMIT; PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = 1048576;
             PRAGMA cache_spill = OFF; PRAGMA foreign_keys = ON; BEGIN IMMEDIATE",
        )?;
        // SQLite would give a new journal this user's group, and so shut out the other users.
        let journal = beside(&lock.path, "-journal");
        if File::options().write(true).open(&journal).is_err() {
            let _ = fs::remove_file(&journal);
            lock.create(&journal, |file, _| {
                sharing::copy_access(file, &metadata);
                // SQLite takes an empty journal for a missing one, and NFS caches sizes too.
                Ok(file.set_len(BLANK_JOURNAL_BYTES)?)
            })?;
        }
        database.check_format()?;
        database.commit(change)
    }

    fn create<T>(lock: &WriteLock, change: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        lock.create(&lock.path, |_, draft| {
            let mut database = Self::connect(draft, LOCK_TIMEOUT)?;
            database.connection.execute_batch(&format!(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL;
                 PRAGMA foreign_keys = ON; BEGIN; PRAGMA application_id = {APPLICATION_ID};
                 PRAGMA user_version = {FORMAT}; {} INSERT INTO profile VALUES (0, '')",
                include_str!("schema.sql")
            ))?;
            // To a process that knew a deleted file of this name, all of this one is then news.
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            database.revision = now.as_micros() as Revision;
            let outcome = database.commit(change)?;
            // A deleted file's journal would be played back into this one. A file that only seemed to
            // be missing needs its own.
            crate::profile::nfs::refresh(&lock.path);
            if !fs::metadata(&lock.path).is_ok_and(|it| it.len() > 0) {
                let _ = fs::remove_file(beside(&lock.path, "-journal"));
            }
            Ok(outcome)
        })
    }

    fn connect(path: &Path, patience: Duration) -> Outcome<Self> {
        // A file that may not be written is opened for reading. A relative path might be taken for
        // a URI.
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(std::path::absolute(path)?, flags)?;
        connection.busy_timeout(patience)?;
        connection.set_prepared_statement_cache_capacity(32);
        Ok(Self { connection, revision: 0, is_writing: false })
    }

    fn check_format(&mut self) -> Outcome<()> {
        let number = |sql| self.one(sql, [], |row| Ok(row.get::<_, i64>(0)?));
        if number("PRAGMA application_id")? != Some(APPLICATION_ID) {
            return Err(Fault::Unusable("it is another program's database".into()));
        }
        let format = number("PRAGMA user_version")?.unwrap_or(0);
        if format != i64::from(FORMAT) {
            return Err(Fault::newer(format, FORMAT));
        }
        let revision = number("SELECT revision FROM profile")?;
        self.revision = revision.ok_or_else(|| Fault::Unusable("it has no revision".into()))?;
        Ok(())
    }

    fn commit<T>(mut self, change: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        (self.revision, self.is_writing) = (self.revision.saturating_add(1), true);
        let outcome = change(&mut self)?;
        self.execute("UPDATE profile SET revision = ?", [self.revision])?;
        self.connection.execute_batch("COMMIT")?;
        Ok(outcome)
    }

    /// Lets other processes write, in the middle of a long read. What is read next may be newer.
    pub(super) fn let_writers_in(&self) -> Outcome<()> {
        if !self.is_writing {
            self.connection.execute_batch("COMMIT; BEGIN")?;
        }
        Ok(())
    }

    /// Whether the system would refuse a write.
    pub fn is_read_only(&self) -> bool {
        self.connection.is_readonly("main").unwrap_or(true)
    }

    /// Reads every page, and fails if one is damaged.
    pub fn check_pages(&self) -> Outcome<()> {
        match self.one("PRAGMA quick_check(1)", [], |row| Ok(row.get::<_, String>(0)?))? {
            Some(answer) if answer == "ok" => Ok(()),
            _ => Err(Fault::Unusable("it is damaged".into())),
        }
    }

    pub(super) fn execute(&self, sql: &str, parameters: impl Params) -> Outcome<()> {
        self.connection.prepare_cached(sql)?.execute(parameters)?;
        Ok(())
    }

    pub(super) fn all<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row<'_>) -> Outcome<T>,
    ) -> Outcome<Vec<T>> {
        self.connection.prepare_cached(sql)?.query_and_then(parameters, read)?.collect()
    }

    /// For a query that has one row at most.
    pub(super) fn one<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row<'_>) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        Ok(self.all(sql, parameters, read)?.pop())
    }
}

/// The column `hash` of a problem.
pub(in crate::profile) fn hash(problem: &str) -> i64 {
    Fingerprint::default().and_bytes(problem.as_bytes()).0.cast_signed()
}

/// A column of JSON.
pub(super) fn parse<T: serde::de::DeserializeOwned>(row: &Row<'_>, column: usize) -> Outcome<T> {
    Ok(serde_json::from_str(&row.get::<_, String>(column)?)?)
}
