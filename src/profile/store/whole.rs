//! A store that keeps all of a profile in memory, and reads the file again when it changes.

use std::path::PathBuf;
use std::sync::Arc;

use kernelyard_core::profile::{FamilyEntry, LoadedProfile, ProfileData, ProfileReader};
use kernelyard_core::profile::{ShapeEntry, ShapeSummary};
use parking_lot::Mutex;

use super::{NewsScope, Store};
use crate::error::Result;
use crate::kernel::DeviceInfo;
use crate::profile::file::{self, Profile};
use crate::profile::lock::Stamp;
use crate::profile::nfs;

/// Some files, and all that they held.
pub(super) struct Snapshot {
    /// The profile, and then any that should have been merged into it, but could not be.
    paths: Vec<PathBuf>,
    stamps: Vec<Option<Stamp>>,
    pub data: ProfileData,
}

impl Snapshot {
    pub fn read(paths: Vec<PathBuf>) -> Result<Self> {
        // Taken first, so that a save during the read counts as a later change.
        let stamps = stamps(&paths);
        let mut profile = Profile::open(&paths[0])?;
        for path in &paths[1..] {
            profile.merge(Profile::open(path)?);
        }
        Ok(Self { paths, stamps, data: profile.0 })
    }
}

pub(super) struct WholeStore {
    paths: Vec<PathBuf>,
    devices: Vec<DeviceInfo>,
    loaded: LoadedProfile,
    state: Mutex<State>,
}

struct State {
    /// Of the files as they were last read or written.
    stamps: Vec<Option<Stamp>>,
    /// What has been read, but not yet asked for.
    news: ProfileData,
}

impl WholeStore {
    pub fn new(Snapshot { paths, stamps, mut data }: Snapshot, devices: &[DeviceInfo]) -> Self {
        data.migrate_legacy_keys(devices);
        let state = Mutex::new(State { stamps, news: ProfileData::default() });
        Self { paths, devices: devices.into(), loaded: LoadedProfile::new(data), state }
    }

    pub fn start(&self) -> ProfileData {
        self.loaded.data().without_families(&self.devices)
    }

    fn note_news(&self, state: &mut State, file: &mut ProfileData) {
        file.migrate_legacy_keys(&self.devices);
        state.news.merge(file.news_since(&self.loaded.data(), &self.devices));
    }
}

impl Store for WholeStore {
    fn save(&self, changes: &ProfileData) -> Result<()> {
        let state = &mut *self.state.lock();
        let data = file::locked(&self.paths[0], |lock| {
            let (is_database, mut data) = (file::is_database(lock)?, file::read(&lock.path)?);
            self.note_news(state, &mut data);
            data.merge(changes.clone());
            if !is_database {
                data.trim();
            }
            file::write(lock, is_database, &data)?;
            state.stamps = stamps(&self.paths);
            Ok(data)
        })?;
        self.loaded.replace(data);
        Ok(())
    }

    fn news(&self, scope: NewsScope) -> Result<ProfileData> {
        let state = &mut *self.state.lock();
        if scope == NewsScope::Quarantines {
            return Ok(state.news.without_families(&self.devices));
        }
        let now = stamps(&self.paths);
        // What a file held stays in use after it has been deleted, emptied or damaged.
        if now != state.stamps && now[0].is_some_and(|stamp| stamp.bytes > 0) {
            state.stamps = now;
            let mut data = Snapshot::read(self.paths.clone())?.data;
            self.note_news(state, &mut data);
            self.loaded.replace(data);
        }
        Ok(std::mem::take(&mut state.news))
    }
}

impl ProfileReader for WholeStore {
    fn family(&self, device: &str, family: &str) -> FamilyEntry {
        self.loaded.family(device, family)
    }

    fn shape(&self, device: &str, family: &str, problem: &str) -> Option<ShapeEntry> {
        self.loaded.shape(device, family, problem)
    }

    fn similar_shapes(&self, family: &str, size: f32) -> Vec<Arc<ShapeSummary>> {
        self.loaded.similar_shapes(family, size)
    }
}

fn stamps(paths: &[PathBuf]) -> Vec<Option<Stamp>> {
    paths.iter().inspect(|path| nfs::refresh(path)).map(|path| Stamp::of(path)).collect()
}
