//! Keeps an actor on each device: starts it, gives it up when it fails or hangs, and starts another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use parking_lot::Mutex;

use super::driver::Driver;
use crate::background::Background;
use crate::device::{Actor, Compilers, Device, Reopener, Report, Vitals};
use crate::error::{Error, Result, panic_message};
use crate::kernel::{DeviceInfo, Target};
use crate::message::{DeviceId, DeviceMessage, Loss, Reading};
use crate::profile::Logbook;
use crate::scheduler::{Event, News};
use crate::thread::{join_within, spawn};

/// Retiring this many orders keeps a GPU waiting for longer than it takes to wake another thread.
const WORTH_A_CLERK: usize = 192;

/// The pause before a device is opened again. It doubles with each failure and each loss, until an
/// actor lasts for twice the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long jobs that can go nowhere else wait for a device to come back.
const PATIENCE: Duration = Duration::from_secs(10);
/// Work may take this many times its predicted time before it counts as hung.
const LEEWAY: u32 = 20;
/// How long shutting down waits for actors that were given up.
const LAST_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Keeper {
    pub driver: Arc<Driver>,
    pub compilers: Compilers,
    pub clerk: Background,
    pub logbook: Arc<Logbook>,
    pub watchdog: Duration,
    /// Empty once the runtime has stopped.
    pub posts: Mutex<Vec<Post>>,
}

/// A device, and its present actor.
pub(super) struct Post {
    info: DeviceInfo,
    reopener: Reopener,
    losses: u64,
    vitals: Arc<Vitals>,
    thread: Option<JoinHandle<()>>,
    given_up: Vec<JoinHandle<()>>,
    /// When this actor was started, and after what pause it opens the device.
    since: Instant,
    pause: Duration,
    earlier_busy_time: Duration,
    /// The orders reported when the watchdog last saw that change, and the time since.
    progress: (u64, Duration),
}

impl Keeper {
    pub fn add(self: &Arc<Self>, device: Box<dyn Device>) -> Result<()> {
        let mut posts = self.posts.lock();
        let mut post = Post {
            info: device.info().clone(),
            reopener: device.reopener(),
            losses: 0,
            vitals: Arc::default(),
            thread: None,
            given_up: Vec::new(),
            since: Instant::now(),
            pause: Duration::ZERO,
            earlier_busy_time: Duration::ZERO,
            progress: Default::default(),
        };
        self.start(DeviceId(posts.len()), &mut post, Some(device))?;
        posts.push(post);
        Ok(())
    }

    /// Adds what the actors know to the scheduler's readings.
    pub fn complete(&self, readings: &mut [Reading]) {
        for (reading, post) in readings.iter_mut().zip(&*self.posts.lock()) {
            reading.busy = post.earlier_busy_time + post.vitals.busy_time();
            reading.pooled_bytes = post.vitals.pooled_bytes.load(Ordering::Relaxed);
        }
    }

    /// The watchdog's round. It counts rounds and not the clock, which runs on while a process is stopped.
    pub fn patrol(self: &Arc<Self>, period: Duration) {
        let mut posts = self.posts.lock();
        for (index, (post, reading)) in posts.iter_mut().zip(self.driver.readings().1).enumerate() {
            let is_stuck = reading.owed.is_some() && reading.reported == post.progress.0;
            let stuck_for = if is_stuck { post.progress.1 + period } else { Duration::ZERO };
            post.progress = (reading.reported, stuck_for);
            if stuck_for
                > self.watchdog.max(reading.owed.unwrap_or_default().saturating_mul(LEEWAY))
            {
                let cause = format!(
                    "a kernel has not returned in {stuck_for:.1?} (see `devices.watchdog`)"
                );
                self.replace(DeviceId(index), post, &cause, true);
            } else if reading.lost.is_some() && post.since.elapsed() > PATIENCE {
                self.tell(DeviceId(index), post.losses, News::Down);
            }
        }
    }

    /// Ends every actor. One that hangs is left behind, as in a trial that no job waited for.
    pub fn stop(&self) {
        let posts = std::mem::take(&mut *self.posts.lock());
        (0..posts.len()).for_each(|device| self.driver.connect(DeviceId(device), None));
        for post in posts {
            // After a loss, it may be in a driver that does not answer.
            let leeway = if post.losses == 0 { self.watchdog } else { Duration::ZERO };
            join_within(
                post.thread.into_iter().chain(post.given_up),
                leeway.saturating_add(LAST_WAIT),
            );
        }
    }

    fn replace(self: &Arc<Self>, id: DeviceId, post: &mut Post, cause: &str, is_hang: bool) {
        let error = Error::device(format!("{} is lost: {cause}", post.info.name));
        tracing::error!("{error}");
        let vitals = std::mem::take(&mut post.vitals);
        if vitals.deafen() {
            self.driver.hear(id, post.losses, Report::Listening(false));
        }
        let (begun, running) = (vitals.abandon(), vitals.running.lock().clone());
        self.tell(id, post.losses, News::Lost(Loss { error, is_hang, begun, running }));

        post.losses += 1;
        post.earlier_busy_time += vitals.busy_time();
        post.given_up.retain(|thread| !thread.is_finished());
        post.given_up.extend(post.thread.take());
        // A hang has taken its time already.
        let is_afresh = is_hang || post.since.elapsed() > 2 * LONGEST_PAUSE;
        post.pause = if is_afresh { FIRST_PAUSE } else { longer(post.pause) };
        (post.since, post.progress) = (Instant::now(), Default::default());
        if let Err(error) = self.start(id, post, None) {
            tracing::error!("{error}");
        }
    }

    /// Starts an actor on this device, or with none on one that it opens.
    fn start(
        self: &Arc<Self>,
        id: DeviceId,
        post: &mut Post,
        device: Option<Box<dyn Device>>,
    ) -> Result<()> {
        let (sender, mailbox) = crossbeam_channel::unbounded();
        self.driver.connect(id, Some(sender));
        let (driver, clerk, losses) = (self.driver.clone(), self.clerk.clone(), post.losses);
        let is_gpu = post.info.target == Target::Gpu;
        let report = move |report: Report<'_>| match report {
            Report::Done(done) if is_gpu && done.len() >= WORTH_A_CLERK => {
                driver.hand_over(done, &clerk)
            }
            report => driver.hear(id, losses, report),
        };
        let actor = Actor::new(
            mailbox.clone(),
            self.compilers.clone(),
            post.vitals.clone(),
            self.logbook.clone(),
            report,
        );
        let (keeper, reopener, pause) = (self.clone(), post.reopener.clone(), post.pause);
        let live = move || {
            let device = device.or_else(|| keeper.reopen(id, losses, &reopener, pause, &mailbox));
            if let Some(Err(error)) = device.map(|device| caught(|| device.host(actor)))
                && let Some(post) =
                    keeper.posts.lock().get_mut(id.0).filter(|post| post.losses == losses)
            {
                keeper.replace(id, post, &error.to_string(), false);
            }
        };
        post.thread = Some(spawn(&format!("kernelyard-{}", post.info.name), live)?);
        Ok(())
    }

    /// Tries until the device opens, or the runtime stops.
    fn reopen(
        &self,
        id: DeviceId,
        losses: u64,
        reopener: &Reopener,
        mut pause: Duration,
        mailbox: &Receiver<DeviceMessage>,
    ) -> Option<Box<dyn Device>> {
        loop {
            // A lost device is sent only what concerns its old memory.
            let due = Instant::now() + pause;
            if std::iter::repeat_with(|| mailbox.recv_deadline(due)).find_map(Result::err)?
                == RecvTimeoutError::Disconnected
            {
                return None;
            }
            match caught(|| reopener()) {
                Ok(device) => {
                    tracing::warn!("{} is open again", device.info().name);
                    self.tell(id, losses, News::Reopened);
                    return Some(device);
                }
                Err(error) => tracing::info!("a lost device does not open: {error}"),
            }
            self.tell(id, losses, News::Down);
            pause = longer(pause);
        }
    }

    fn tell(&self, device: DeviceId, losses: u64, news: News) {
        self.driver.tell([Event::Device(device, losses, news.into())]);
    }
}

fn longer(pause: Duration) -> Duration {
    (2 * pause).clamp(FIRST_PAUSE, LONGEST_PAUSE)
}

fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::device(panic_message(&*panic))))
}
