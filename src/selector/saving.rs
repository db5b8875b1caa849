//! Adding what is learned to the profile's file, as it goes and off the actor's thread.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Context;
use crate::error::{Error, Result};
use crate::profile::Profile;
use crate::telemetry::{Metrics, Outcome};

/// The pause between saves. It is longer for a large file, so that saving takes a small share.
const PAUSE: Duration = Duration::from_secs(1);
const PAUSE_PER_SAVE: u32 = 30;

pub(super) struct Saver {
    path: PathBuf,
    context: Arc<Context>,
    metrics: Arc<Metrics>,
    pub due: Instant,
    /// The save under way. It gives back what it could not save, and how long it took.
    running: Option<JoinHandle<(Result<()>, Profile, Duration)>>,
    /// What a save that failed was to add.
    owed: Profile,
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
            owed: Profile::default(),
            has_warned: false,
        }
    }

    /// Whether all that it was given is known to be saved.
    pub fn is_settled(&self) -> bool {
        self.running.is_none() && self.owed.is_empty()
    }

    /// Whether a save can start with no wait for the last.
    pub fn is_free(&mut self) -> bool {
        self.due = Instant::now() + PAUSE;
        self.running.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub async fn start(&mut self, news: Profile) {
        let _ = self.finish().await;
        self.owed.merge(news);
        self.owed.trim();
        let (path, news) = (self.path.clone(), std::mem::take(&mut self.owed));
        let (context, metrics) = (self.context.clone(), self.metrics.clone());
        self.running = (!news.is_empty()).then(|| {
            tokio::task::spawn_blocking(move || {
                let started = Instant::now();
                let outcome = Profile::update(path, |profile| {
                    profile.adopt(&context.devices);
                    profile.merge(news.clone());
                    profile.trim();
                });
                metrics.profile_save(Outcome::of(&outcome));
                (outcome, news, started.elapsed())
            })
        });
    }

    /// Waits for the save under way, and tells how it went.
    pub async fn finish(&mut self) -> Result<()> {
        let Some(running) = self.running.take() else { return Ok(()) };
        let (outcome, news, time) = running.await.map_err(Error::config)?;
        self.due = self.due.max(Instant::now() + time * PAUSE_PER_SAVE);
        if let Err(error) = &outcome {
            self.owed = news;
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!("what was learned is not saved: {error}");
            }
        }
        outcome
    }
}
