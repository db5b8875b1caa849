//! Which candidates are on trial right now, kept where it outlasts a crash.
//!
//! Each page is a file beside the profile, which its writer holds locked. One that is filled in and
//! is not locked was left by a process that has ended. It counts if that process also left the mark
//! of a crash. Both names start with the process's [token](token).

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use super::crash::Mark;
use super::format::key;
use super::{Profile, sharing};
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint};

/// A page's first line is a device's key and a variant's identity, or null.
type Line = Option<(String, Fingerprint)>;

pub(crate) struct Logbook {
    /// With none, nothing is kept.
    folder: Option<PathBuf>,
}

pub(crate) struct Page {
    book: Arc<Logbook>,
    /// Made when there is first something to note.
    file: Option<(PathBuf, File)>,
}

const CRASHED: &str = "crashed";

impl Logbook {
    /// The one beside a profile that is being added to.
    pub fn new(profile: Option<&Path>) -> Arc<Self> {
        Arc::new(Self { folder: profile.map(folder) })
    }

    pub fn page(self: &Arc<Self>) -> Page {
        Page { book: self.clone(), file: None }
    }

    /// Takes the pages of processes that have ended, and counts each that a crash left against its
    /// variant in the profile.
    pub fn settle(profile: &Path) {
        let files =
            fs::read_dir(folder(profile)).into_iter().flatten().flatten().map(|it| it.path());
        let (marks, pages): (Vec<_>, Vec<_>) =
            files.partition(|it| it.extension() == Some(CRASHED.as_ref()));
        let take = |path: &PathBuf| {
            let file = sharing::open_to_lock(path).ok()?;
            file.try_lock().ok()?;
            let text = io::read_to_string(&file).ok()?;
            // Only one process can remove it, and none if its writer has just done so.
            fs::remove_file(path).ok()?;
            let line = serde_json::from_str::<Line>(text.lines().next()?).ok()?;
            line.filter(|_| marks.contains(&path.with_extension(CRASHED)))
        };
        let deaths = Vec::from_iter(pages.iter().filter_map(take));
        for mark in &marks {
            if !pages.iter().any(|page| page.with_extension(CRASHED) == *mark && page.exists()) {
                let _ = fs::remove_file(mark);
            }
        }
        if !deaths.is_empty() {
            // If this fails, so will the first save, which warns.
            let _ = Profile::update(profile, |profile| {
                for (device, identity) in deaths {
                    let count = profile
                        .devices
                        .entry(device)
                        .or_default()
                        .deaths
                        .entry(identity)
                        .or_default();
                    *count = count.saturating_add(1);
                }
            });
        }
    }
}

impl Page {
    /// Notes the kernel that is on trial, or that none is. Where the disk refuses, trials go on.
    pub fn note(&mut self, device: &DeviceInfo, kernel: Option<&ComputeKernel>) {
        if let (Some(folder), None, Some(_)) = (&self.book.folder, &self.file, kernel) {
            self.file = create(folder).ok();
        }
        if let Some((path, file)) = &mut self.file {
            let mark = path.with_extension(CRASHED);
            if Mark::at(&mark).is_some_and(Mark::was_premature) {
                let _ = fs::remove_file(mark);
            }
            let line: Line = kernel.map(|kernel| (key(device), kernel.identity()));
            let text = format!("{}\n", serde_json::json!(line));
            let _ = file.rewind().and_then(|()| file.write_all(text.as_bytes()));
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if let Some((path, _still_locked)) = &self.file {
            let _ = fs::remove_file(path);
        }
    }
}

fn create(folder: &Path) -> io::Result<(PathBuf, File)> {
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        File::open(folder).into_iter().for_each(|new| sharing::share(&new, folder));
    }
    let path = std::path::absolute(folder)?.join(format!("{}.{:016x}", token(), fastrand::u64(..)));
    let file = sharing::open_lock(&path)?;
    file.try_lock()?;
    Ok((path, file))
}

/// What tells this process from any other, on any machine that has the folder.
fn token() -> String {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(SystemTime::now()));
    format!("{}-{:016x}", std::process::id(), *RANDOM)
}

fn folder(profile: &Path) -> PathBuf {
    let mut name = profile.as_os_str().to_owned();
    name.push(".trials");
    name.into()
}
