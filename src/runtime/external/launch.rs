//! One job that the application runs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::kernel::ComputeKernel;
use crate::mailbox::SelectorMessage;
use crate::message::KernelSelection;
use crate::route::{Chosen, Route};
use crate::runtime::driver::SchedulerDriver;
use crate::telemetry::Outcome;

/// The kernel that should serve one job. Run it, and then call [`Self::report`].
///
/// If it is dropped, the job is not counted. That is right if another kernel had to serve it, as the
/// reference must while this one is being compiled.
#[must_use = "the selector learns only from the jobs that are reported"]
pub struct Launch {
    driver: Arc<SchedulerDriver>,
    route: Arc<Route>,
    chosen: Chosen,
    /// If it is to be timed, the number of jobs that its time stands for.
    timed_jobs: Option<u32>,
}

impl Launch {
    pub(super) fn new(driver: Arc<SchedulerDriver>, route: Arc<Route>) -> Self {
        let chosen = Chosen { plan: route.plan(), index: 0 };
        let timed_jobs = route.tuned().count_job(&chosen, false);
        Self { driver, route, chosen, timed_jobs }
    }

    /// What to run: a reference, or a variant that is proven for this problem.
    pub fn kernel(&self) -> &ComputeKernel {
        &self.chosen.kernel
    }

    /// The same choice, with its reason and its alternatives.
    pub fn selection(&self) -> &KernelSelection {
        &self.chosen.selection
    }

    /// Whether the selector wants this job's time. It wants only a sample of them.
    pub fn is_timed(&self) -> bool {
        self.timed_jobs.is_some()
    }

    /// Says that the kernel has served the job, and how long it took if it was timed. Returns the
    /// id by which a [`Quarantine`](crate::Quarantine) would name the job.
    pub fn report(self, time: Option<Duration>) -> u64 {
        let Self { driver, route, chosen, timed_jobs } = self;
        let id = driver.next_job_id();
        driver.metrics.jobs(&route.problem, Some(&chosen), Outcome::Done, 1);
        chosen.variant_usage.record_jobs(&mut [id]);
        match (timed_jobs, time) {
            (Some(jobs), Some(time)) => driver.forward_sample(chosen.sample(time, jobs)),
            (Some(jobs), None) => route.tuned().restore_untimed(chosen.device, jobs),
            (None, _) => {}
        }
        id
    }

    /// Says that the kernel failed, or gave a result that the application found wrong. Its variant
    /// is quarantined, unless it is the reference.
    pub fn reject(self, why: impl fmt::Display) {
        let Self { driver, route, chosen, .. } = self;
        driver.metrics.jobs(&route.problem, Some(&chosen), Outcome::Failed, 1);
        let message =
            SelectorMessage::Reject(chosen.device, chosen.kernel.clone(), Error::kernel(why));
        let _ = driver.selector.send(message);
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Launch({} for {})", self.kernel(), self.route.problem)
    }
}
