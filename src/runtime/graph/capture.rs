//! A replay that is kept as one CUDA graph, for a caller that makes the same call again and again.
//!
//! A launch goes past the scheduler and the selector, so it costs the host nothing for each job. The
//! runtime learns only from the replays that the caller makes in between.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;

use super::replay::is_fused;
use crate::error::Result;
use crate::kernel::Fingerprint;
use crate::message::DeviceId;
use crate::route::{Chosen, Route};
use crate::runtime::{Graph, Tensor};
use crate::scheduler::{JobSpec, Replay};
use crate::shared::Launcher;

/// A longer replay hides the host's time, so a capture would only double its memory.
const MAX_TIME: Duration = Duration::from_millis(20);

/// What [`ReplayBuilder::capture_async`](super::ReplayBuilder::capture_async) gives.
pub struct Capture {
    graph: Graph,
    launcher: Arc<dyn Launcher>,
    device: DeviceId,
    /// Each route of its jobs, with the kernel that it has for those.
    choices: Vec<(Arc<Route>, Fingerprint)>,
    /// One of each route.
    unfused: Vec<Arc<JobSpec>>,
    /// Held, so that the scheduler counts their memory.
    _temporaries: Vec<Tensor>,
}

impl Capture {
    /// Whether a replay is short enough to ask for one.
    pub(super) fn is_worthwhile(replay: &Replay) -> bool {
        replay.jobs.iter().map(|job| job.route.plan()[0].predicted).sum::<Duration>() < MAX_TIME
    }

    /// `None` if the device has made none of this replay, which must be on its stream by now.
    pub(super) fn of(graph: Graph, replay: &Replay, temporaries: Vec<Tensor>) -> Option<Self> {
        let request = replay.capture.as_ref()?;
        let (launcher, chosen) = (request.launcher.get()?.clone(), request.choices.get()?);
        let mut seen = HashSet::default();
        let choices = (replay.jobs.iter().zip(chosen))
            .map(|(job, choice)| (job.route.clone(), choice.kernel.fingerprint))
            .filter(|(route, kernel)| seen.insert((Arc::as_ptr(route), *kernel)))
            .collect();
        let mut unfused = Vec::from_iter(replay.groups.iter().map(|group| group.spec.clone()));
        unfused.sort_by_key(|spec| Arc::as_ptr(&spec.route));
        unfused.dedup_by_key(|spec| Arc::as_ptr(&spec.route));
        let device = chosen[0].device;
        Some(Self { graph, launcher, device, choices, unfused, _temporaries: temporaries })
    }

    /// Whether a replay would run the same kernels now. If not, it must not be launched again, since
    /// one of them may have been found wrong.
    pub fn is_current(&self) -> bool {
        let driver = &self.graph.0.runtime.core.driver;
        let is_chosen = |(route, kernel): &(Arc<Route>, Fingerprint)| {
            route.is_current()
                && Chosen::on(self.device, &route.plan())
                    .is_some_and(|it| it.kernel.fingerprint == *kernel)
        };
        !driver.is_shut_down()
            && driver.trace.lock().is_none()
            && self.choices.iter().all(is_chosen)
            && !self.unfused.iter().any(|group| is_fused(group, Some(self.device)))
    }

    /// Whether a trial is waiting for a replay.
    pub fn has_trial(&self) -> bool {
        let groups = self.unfused.iter().map(|group| &group.route);
        self.choices.iter().map(|(route, _)| route).chain(groups).any(|route| route.has_trial())
    }

    /// Makes the replay again, on the same memory. So it overwrites that replay's outputs. If an
    /// earlier call on shared memory has failed, it returns that error instead.
    ///
    /// # Safety
    ///
    /// `stream` must be the one that the replay went on. All of the replay's shared memory must still
    /// be there, until the launch has ended.
    pub unsafe fn launch(&self, stream: usize) -> Result<()> {
        self.graph.0.runtime.core.driver.late_failures.take()?;
        self.launcher.launch(stream)
    }

    /// Whether a launch writes the tensor that has this byte. An output that was evicted before it was
    /// exported is elsewhere.
    pub fn writes(&self, address: usize) -> bool {
        self.launcher.writes(address)
    }

    /// Whether every launch has ended.
    pub fn is_idle(&self) -> bool {
        self.launcher.is_idle()
    }

    /// The error of a job that has failed in some launch. It is returned once.
    pub fn take_failure(&self) -> Result<()> {
        self.launcher.take_failure().map_err(|error| self.graph.locate(error))
    }
}
