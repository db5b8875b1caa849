//! Keeps the learner and the profile in step, on a blocking thread: it saves what is learned here,
//! and fetches what other processes have saved.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::profile::{NewsScope, ProfileData, Store};
use crate::telemetry::{Metrics, Outcome};

/// The least pause between turns. It is about what a crash can lose, and how late a quarantine
/// reaches other processes.
const PAUSE: Duration = Duration::from_secs(1);

/// The pause after a save, or after news, is also this many times as long as that took, so that each
/// takes about 3% of the time at most.
const PAUSE_PER_WORK: u32 = 30;

pub(super) struct Saver {
    store: Arc<dyn Store>,
    metrics: Arc<Metrics>,
    next_turn: Instant,
    next_save: Instant,
    /// Until then, a turn fetches only quarantines.
    next_news: Instant,
    /// Whether a quarantine waits to be saved.
    is_urgent: bool,
    running: Option<JoinHandle<Turn>>,
    /// What a failed save should have added. The next one tries again.
    unsaved: ProfileData,
    has_warned: bool,
    /// The time in saves that has not been charged to the budget.
    pub uncharged: Duration,
}

/// A save, a fetch of news, or both, with how long each took.
struct Turn {
    /// It gives back what it was to save.
    save: Option<(Result<()>, ProfileData, Duration)>,
    news: Option<(Result<ProfileData>, NewsScope, Duration)>,
}

pub(super) enum Event {
    /// It is time to call [`Saver::start`] with this scope, and with changes if `may_save`.
    Due { may_save: bool, scope: NewsScope },
    /// A turn has ended, with this news. A failed save has been logged.
    Ended(ProfileData),
}

impl Saver {
    pub fn new(store: Arc<dyn Store>, metrics: Arc<Metrics>) -> Self {
        let first = Instant::now() + PAUSE;
        Self {
            store,
            metrics,
            next_turn: first,
            next_save: first,
            next_news: first,
            is_urgent: false,
            running: None,
            unsaved: ProfileData::default(),
            has_warned: false,
            uncharged: Duration::ZERO,
        }
    }

    /// Has the next save start without a pause.
    pub fn hurry(&mut self) {
        self.is_urgent = true;
    }

    /// Lengthens the pause after news, for the time that the learner spent on it.
    pub fn count_news_time(&mut self, time: Duration) {
        self.next_news += time * PAUSE_PER_WORK;
    }

    /// Waits until the turn under way has ended, or else until the next is due. It may be cancelled.
    pub async fn next_event(&mut self) -> Event {
        if self.running.is_some() {
            return Event::Ended(self.finish().await.1);
        }
        if !self.is_urgent {
            tokio::time::sleep_until(self.next_turn).await;
        }
        let now = Instant::now();
        Event::Due {
            may_save: std::mem::take(&mut self.is_urgent) || now >= self.next_save,
            scope: if now >= self.next_news { NewsScope::All } else { NewsScope::Quarantines },
        }
    }

    /// Starts a turn. The last one must have been finished.
    pub fn start(&mut self, changes: Option<ProfileData>, scope: Option<NewsScope>) {
        let changes = changes.map_or_else(ProfileData::default, |changes| {
            let mut all = std::mem::take(&mut self.unsaved);
            all.merge(changes);
            all
        });
        let (store, metrics) = (self.store.clone(), self.metrics.clone());
        self.running = Some(tokio::task::spawn_blocking(move || {
            let mut turn = Turn { save: None, news: None };
            if !changes.is_empty() {
                let started = Instant::now();
                let outcome = store.save(&changes);
                metrics.profile_save(Outcome::of(&outcome));
                let unsaved = if outcome.is_ok() { ProfileData::default() } else { changes };
                turn.save = Some((outcome, unsaved, started.elapsed()));
            }
            let started = Instant::now();
            turn.news = scope.map(|scope| (store.news(scope), scope, started.elapsed()));
            turn
        }));
    }

    /// Waits for the turn under way, and returns whether all of it succeeded, and its news. It may be
    /// cancelled.
    pub async fn finish(&mut self) -> (Result<()>, ProfileData) {
        let (mut outcome, mut news) = (Ok(()), ProfileData::default());
        let Some(running) = &mut self.running else { return (outcome, news) };
        let (ended, now) = (running.await, Instant::now());
        (self.running, self.next_turn) = (None, now + PAUSE);
        let turn = match ended {
            Ok(turn) => turn,
            Err(error) => return (Err(Error::config(&error).with_source(error)), news),
        };
        match turn.news {
            Some((Ok(fetched), scope, time)) => {
                // Quarantines are fetched at every turn, so on a slow disk their pause would never end.
                if scope == NewsScope::All {
                    self.next_news = now + time * PAUSE_PER_WORK;
                }
                news = fetched;
            }
            Some((Err(error), ..)) => outcome = Err(error),
            None => {}
        }
        if let Some((saved, unsaved, time)) = turn.save {
            (self.unsaved, self.next_save) = (unsaved, now + time * PAUSE_PER_WORK);
            self.uncharged += time;
            self.unsaved.trim();
            if let Err(error) = &saved
                && !std::mem::replace(&mut self.has_warned, true)
            {
                tracing::warn!("what was learned is not saved: {error}");
            }
            outcome = saved.and(outcome);
        }
        (outcome, news)
    }
}

#[cfg(test)]
mod tests {
    use kernelyard_core::profile::{FamilyEntry, ProfileReader, ShapeEntry, ShapeSummary};

    use super::*;
    use crate::config::Config;

    /// Reading it earns a longer pause than that between two turns, as on a busy NFS server.
    struct SlowStore;

    impl ProfileReader for SlowStore {
        fn family(&self, _: &str, _: &str) -> FamilyEntry {
            FamilyEntry::default()
        }

        fn shape(&self, _: &str, _: &str, _: &str) -> Option<ShapeEntry> {
            None
        }

        fn similar_shapes(&self, _: &str, _: f32) -> Vec<Arc<ShapeSummary>> {
            Vec::new()
        }
    }

    impl Store for SlowStore {
        fn save(&self, _: &ProfileData) -> Result<()> {
            Ok(())
        }

        fn news(&self, _: NewsScope) -> Result<ProfileData> {
            std::thread::sleep(PAUSE * 5 / 4 / PAUSE_PER_WORK);
            Ok(ProfileData::default())
        }
    }

    #[tokio::test]
    async fn fetching_quarantines_from_a_slow_store_does_not_put_off_the_other_news() {
        let metrics = Metrics::new(None, &[], &Config::default());
        let (mut saver, mut fetches) = (Saver::new(Arc::new(SlowStore), metrics.into()), 0);
        for _ in 0..40 {
            if let Event::Due { scope, .. } = saver.next_event().await {
                fetches += usize::from(scope == NewsScope::All);
                if fetches == 2 {
                    return;
                }
                saver.start(None, Some(scope));
            }
        }
        panic!("all the news was fetched {fetches} times in 20 turns");
    }
}
