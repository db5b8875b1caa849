//! Adds what is learned to the profile's file from time to time, on a blocking thread.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::profile::{Profile, ProfileData};
use crate::telemetry::{Metrics, Outcome};
use kernelyard_core::selector::Context;

/// The least pause between saves, which is about what a crash can lose.
const PAUSE: Duration = Duration::from_secs(1);

/// The pause is also this many times as long as the last save, so that saving takes about 3% at
/// most.
const PAUSE_PER_SAVE: u32 = 30;

pub(super) struct Saver {
    path: PathBuf,
    context: Arc<Context>,
    metrics: Arc<Metrics>,
    pub due: Instant,
    /// The save under way. It gives back what it could not save, and how long it took.
    running: Option<JoinHandle<(Result<()>, ProfileData, Duration)>>,
    /// What a failed save should have added. The next one tries again.
    unsaved: ProfileData,
    has_warned: bool,
}

impl Saver {
    pub fn new(path: PathBuf, context: Arc<Context>, metrics: Arc<Metrics>) -> Self {
        Self {
            path,
            context,
            metrics,
            due: Instant::now() + PAUSE,
            running: None,
            unsaved: ProfileData::default(),
            has_warned: false,
        }
    }

    /// Whether all that it was given is known to be saved.
    pub fn is_settled(&self) -> bool {
        self.running.is_none() && self.unsaved.is_empty()
    }

    /// Schedules the next check, and returns whether the last save has ended.
    pub fn is_free(&mut self) -> bool {
        self.due = Instant::now() + PAUSE;
        self.running.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub async fn start(&mut self, changes: ProfileData) {
        let _ = self.finish().await;
        self.unsaved.merge(changes);
        self.unsaved.trim();
        let (path, changes) = (self.path.clone(), std::mem::take(&mut self.unsaved));
        let (context, metrics) = (self.context.clone(), self.metrics.clone());
        if changes.is_empty() {
            return;
        }
        self.running = Some(tokio::task::spawn_blocking(move || {
            let started = Instant::now();
            let outcome = Profile::update(path, |Profile(profile)| {
                profile.migrate_legacy_keys(&context.devices);
                profile.merge(changes.clone());
                profile.trim();
            });
            metrics.profile_save(Outcome::of(&outcome));
            (outcome, changes, started.elapsed())
        }));
    }

    /// Waits for the save under way, and returns its result.
    pub async fn finish(&mut self) -> Result<()> {
        let Some(running) = self.running.take() else { return Ok(()) };
        let (outcome, changes, time) =
            running.await.map_err(|error| Error::config(&error).with_source(error))?;
        self.due = self.due.max(Instant::now() + time * PAUSE_PER_SAVE);
        if let Err(error) = &outcome {
            self.unsaved = changes;
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!("what was learned is not saved: {error}");
            }
        }
        outcome
    }
}
