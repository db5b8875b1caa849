//! Records on disk which candidates are on trial, so that a crash can be blamed on one.
//!
//! Each entry is a file in a folder beside the profile, and its writer keeps it locked. So an
//! unlocked entry was left by a process that has ended. It counts against its candidate only if
//! that process also left a [`CrashMarker`]. Both file names start with the [`process_token`].

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use super::crash::CrashMarker;
use super::file;
use super::lock::beside;
use super::sharing;
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint};
use kernelyard_core::profile::key;

/// An entry's first line: a device's key and a variant's identity, or null between trials.
type Record = Option<(String, Fingerprint)>;

pub(crate) struct CrashJournal {
    /// If this is `None`, nothing is recorded.
    folder: Option<PathBuf>,
}

pub(crate) struct JournalEntry {
    journal: Arc<CrashJournal>,
    /// Created at the first trial.
    file: Option<(PathBuf, File)>,
}

const MARKER_EXTENSION: &str = "crashed";

impl CrashJournal {
    /// The journal of the profile that this runtime saves to, if it has one.
    pub fn new(profile: Option<&Path>) -> Arc<Self> {
        Arc::new(Self { folder: profile.map(folder) })
    }

    pub fn entry(self: &Arc<Self>) -> JournalEntry {
        JournalEntry { journal: self.clone(), file: None }
    }

    /// Removes the entries of processes that have ended. Each one that a crash left behind adds a
    /// death to its variant in the profile.
    pub fn recover(profile: &Path) {
        let files =
            fs::read_dir(folder(profile)).into_iter().flatten().flatten().map(|it| it.path());
        let (markers, entries): (Vec<_>, Vec<_>) =
            files.partition(|it| it.extension() == Some(MARKER_EXTENSION.as_ref()));
        let take_crashed = |path: &PathBuf| {
            let file = sharing::open_to_lock(path).ok()?;
            file.try_lock().ok()?;
            let text = io::read_to_string(&file).ok()?;
            // Removing the file claims it. That fails if another process, or its writer, came
            // first.
            fs::remove_file(path).ok()?;
            let record = serde_json::from_str::<Record>(text.lines().next()?).ok()?;
            if markers.contains(&path.with_extension(MARKER_EXTENSION)) { record } else { None }
        };
        let deaths = Vec::from_iter(entries.iter().filter_map(take_crashed));
        for marker in &markers {
            if !entries
                .iter()
                .any(|entry| entry.with_extension(MARKER_EXTENSION) == *marker && entry.exists())
            {
                let _ = fs::remove_file(marker);
            }
        }
        if !deaths.is_empty() {
            // If this fails, so will the first save, which warns.
            let _ = file::add_deaths(profile, deaths);
        }
    }
}

impl JournalEntry {
    /// Records the kernel that is on trial, or that none is. Disk errors are ignored, so that they
    /// stop no trial.
    pub fn record(&mut self, device: &DeviceInfo, kernel: Option<&ComputeKernel>) {
        if kernel.is_some()
            && self.file.is_none()
            && let Some(folder) = &self.journal.folder
        {
            self.file = create(folder).ok();
        }
        if let Some((path, file)) = &mut self.file {
            let marker = path.with_extension(MARKER_EXTENSION);
            if CrashMarker::at(&marker).is_some_and(CrashMarker::take_false_alarm) {
                let _ = fs::remove_file(marker);
            }
            let record: Record = kernel.map(|kernel| (key(device), kernel.identity()));
            let text = format!("{}\n", serde_json::json!(record));
            let _ = file.rewind().and_then(|()| file.write_all(text.as_bytes()));
        }
    }
}

impl Drop for JournalEntry {
    fn drop(&mut self) {
        if let Some((path, _still_locked)) = &self.file {
            let _ = fs::remove_file(path);
        }
    }
}

fn create(folder: &Path) -> io::Result<(PathBuf, File)> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        if let Ok(new) = File::open(folder) {
            sharing::share(&new, folder);
        }
    }
    let path = std::path::absolute(folder)?.join(format!(
        "{}.{:016x}",
        process_token(),
        fastrand::u64(..)
    ));
    let file = sharing::create(&path)?;
    file.try_lock()?;
    Ok((path, file))
}

/// Distinguishes this process from all others, even on other machines that share the folder.
fn process_token() -> String {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(SystemTime::now()));
    format!("{}-{:016x}", std::process::id(), *RANDOM)
}

fn folder(profile: &Path) -> PathBuf {
    beside(profile, ".trials")
}
