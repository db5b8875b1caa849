//! What has been enqueued on a device's stream, until its orders are reported.
//!
//! Orders have no events of their own. A *fence* is recorded behind a number of them, and they are
//! reported once it has passed. So an order's error is reported only if the device has outlived it,
//! and the device is lost exactly when a fence fails.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kernelyard_core::error::{Error, Result};
use kernelyard_core::host::HostBuffer;
use kernelyard_core::kernel::ComputeKernel;
use kernelyard_core::message::Done;
use kernelyard_shader::check_flags;

use super::adapter::CopyBytes;
use super::api::{Api, Interval};
use super::memory::WORD;
use super::staging::{Staged, Staging};

/// How long a fence is put off, for a read or for more jobs to share it. It is less than the
/// shortest job takes from launch to end, so it delays none.
const LINGER: Duration = Duration::from_micros(4);

/// The time between two looks at a fence on the application's stream. Nobody is likely to wait for that,
/// and each look holds up the application's next launch.
const PAUSE: Duration = Duration::from_micros(100);

/// While this many fences have yet to pass, new orders share the next one.
const MAX_FENCES: usize = 2;

/// With this much under way, the actor's time is best spent on launches and copies, and callers run
/// the scheduler themselves.
const HEAVY_STEPS: usize = 32;
const HEAVY_STAGED_BYTES: usize = 64 << 10;

/// What the host must do once the device has got this far.
pub(crate) enum Step<A: Api> {
    /// Take back an upload's memory.
    Release(Staged<A>),
    /// Copy a chunk of a download to its place.
    Store(Staged<A>, HostBuffer, Range<usize>),
    /// Read the error flags of a run of this kernel.
    Check(Staged<A>, Arc<ComputeKernel>),
    /// Report the order that the steps since the last report belong to.
    Report(Done, Option<Interval<A>>),
}

pub(crate) struct Stream<A: Api> {
    api: Arc<A>,
    pub copy: CopyBytes,
    staging: Staging<A>,
    steps: VecDeque<Step<A>>,
    /// Each fence that has yet to pass, and how many steps lie between it and the one before.
    fences: VecDeque<(A::Event, usize)>,
    /// The steps after the last fence, and when the first of them was added.
    unfenced: Option<(usize, Instant)>,
    /// Whether a caller is waiting for one of those steps.
    is_urgent: bool,
    /// Whether the latest step went on the application's stream, and when to look at the fences then.
    is_handed_over: bool,
    next_look: Instant,
    /// What the steps of the order that will be reported next have found, and have cost the host.
    failure: Option<Error>,
    host_time: Duration,
    finished: Vec<Done>,
}

impl<A: Api> Stream<A> {
    pub fn new(api: Arc<A>, copy: CopyBytes) -> Self {
        Self {
            copy,
            staging: Staging::new(api.clone()),
            api,
            steps: VecDeque::new(),
            fences: VecDeque::new(),
            unfenced: None,
            is_urgent: false,
            is_handed_over: false,
            next_look: Instant::now(),
            failure: None,
            host_time: Duration::ZERO,
            finished: Vec::new(),
        }
    }

    /// Adds a step. It is taken after every command that is enqueued before the next fence.
    pub fn push(&mut self, step: Step<A>) {
        self.is_handed_over = false;
        self.is_urgent |= matches!(step, Step::Store(..));
        self.unfenced.get_or_insert_with(|| (0, Instant::now())).0 += 1;
        self.steps.push_back(step);
    }

    /// Pinned memory that no command uses. A [`Step`] or [`Self::unstage`] must give it back.
    pub fn stage(&mut self, len: usize) -> Result<Staged<A>> {
        let host_time = self.host_time;
        while !self.staging.has_room(len) && !self.steps.is_empty() {
            self.wait_for_oldest()?;
        }
        // The order that waited here has counted that time already.
        self.host_time = self.host_time.min(host_time);
        self.staging.acquire(len)
    }

    /// Takes back pinned memory that no command uses any more.
    pub fn unstage(&mut self, staged: Staged<A>) {
        self.staging.release(staged);
    }

    /// Whether it holds so little that taking all of its steps needs only microseconds.
    pub fn is_light(&self) -> bool {
        self.steps.len() < HEAVY_STEPS && self.staging.used_bytes < HEAVY_STAGED_BYTES
    }

    /// Records a fence behind all that is enqueued, unless there is one.
    pub fn fence(&mut self) -> Result<()> {
        if let Some((steps, _)) = self.unfenced {
            self.fences.push_back((self.api.record()?, steps));
            (self.unfenced, self.is_urgent) = (None, false);
        }
        Ok(())
    }

    /// Takes the event at the end of an application's stream as a fence.
    pub fn fence_after_handover(&mut self, end: A::Event) {
        self.fences.push_back((end, self.unfenced.take().map_or(0, |(steps, _)| steps)));
        (self.is_urgent, self.is_handed_over) = (false, true);
    }

    /// Waits for all that is enqueued.
    pub fn wait(&self) -> Result<()> {
        self.api.wait(&self.api.record()?)
    }

    /// Returns the orders that have finished. Does not wait.
    pub fn poll(&mut self) -> Result<Vec<Done>> {
        match self.advance() {
            // The orders before a failure are reported first, and the next poll meets it again.
            Err(error) if self.finished.is_empty() => Err(error),
            _ => Ok(std::mem::take(&mut self.finished)),
        }
    }

    fn advance(&mut self) -> Result<()> {
        if self.is_handed_over {
            let now = Instant::now();
            if now < self.next_look {
                return Ok(());
            }
            self.next_look = now + PAUSE;
            // Each handover has a fence. All but the latest have usually passed, which one question shows.
            if let Some(index @ 1..) = self.fences.len().checked_sub(2)
                && self.api.has_passed(&self.fences[index].0).unwrap_or(false)
            {
                (0..=index).for_each(|_| self.pass_oldest());
            }
        }
        let has_lingered = self.unfenced.is_some_and(|(_, since)| since.elapsed() >= LINGER);
        if self.is_urgent || (has_lingered && self.fences.len() < MAX_FENCES) {
            self.fence()?;
        }
        while let Some((event, _)) = self.fences.front()
            && self.api.has_passed(event)?
        {
            self.pass_oldest();
        }
        Ok(())
    }

    fn wait_for_oldest(&mut self) -> Result<()> {
        self.fence()?;
        if let Some((event, _)) = self.fences.front() {
            self.api.wait(event)?;
            self.pass_oldest();
        }
        Ok(())
    }

    /// Takes the steps before the oldest fence, which must have passed.
    fn pass_oldest(&mut self) {
        let Some((_, steps)) = self.fences.pop_front() else { return };
        for _ in 0..steps {
            if let Some(step) = self.steps.pop_front()
                && let Err(error) = self.take(step)
            {
                self.failure.get_or_insert(error);
            }
        }
    }

    fn take(&mut self, step: Step<A>) -> Result<()> {
        let (staged, result) = match step {
            Step::Release(staged) => (staged, Ok(())),
            Step::Store(mut staged, host, range) => {
                // SAFETY: the fence behind its download has passed.
                let (bytes, started) = (unsafe { staged.bytes() }, Instant::now());
                let result = host.change(|all| (self.copy)(bytes, &mut all[range]));
                self.host_time += started.elapsed();
                (staged, result)
            }
            Step::Check(mut staged, kernel) => {
                // SAFETY: the fence behind its download has passed.
                let (words, _) = unsafe { staged.bytes() }.as_chunks::<WORD>();
                let flags = std::array::from_fn(|index| u32::from_ne_bytes(words[index]));
                (staged, check_flags(flags, &kernel))
            }
            Step::Report(mut done, interval) => {
                done.result = done.result.and(self.failure.take().map_or(Ok(()), Err));
                done.host_time += std::mem::take(&mut self.host_time);
                if let Some(interval) = interval {
                    done.device_time = self.api.elapsed(&interval);
                }
                self.finished.push(done);
                return Ok(());
            }
        };
        self.staging.release(staged);
        result
    }
}
