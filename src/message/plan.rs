//! What the selector publishes for the scheduler, and the timings that come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::{DeviceId, KernelSelection, Trial};
use crate::kernel::{ComputeKernel, Problem};

/// The best proven candidate on one device.
#[derive(Clone)]
pub(crate) struct Choice {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    /// How long a job should occupy the device.
    pub predicted: Duration,
    /// One job in this many is timed.
    pub sample_every: u32,
    pub selection: Arc<KernelSelection>,
}

/// How one problem can be served: a choice for each device, the fastest first. Never empty.
pub(crate) type Plan = Arc<[Choice]>;

/// Where the selector posts its latest plan for a problem, and the trial that it wants next.
///
/// A job carries its route, so that one which has queued for long still gets today's choice.
pub(crate) struct Route {
    pub problem: Problem,
    plan: Mutex<Plan>,
    trial: Mutex<Option<Trial>>,
    /// Jobs dispatched since the last one that was timed.
    untimed: AtomicU32,
}

impl Route {
    pub fn new(problem: Problem, plan: Plan) -> Self {
        Self {
            problem,
            plan: Mutex::new(plan),
            trial: Mutex::new(None),
            untimed: AtomicU32::new(0),
        }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().clone()
    }

    pub fn publish(&self, plan: Plan) {
        // Freed after the lock is released.
        let _replaced = std::mem::replace(&mut *self.plan.lock(), plan);
    }

    pub fn offer(&self, trial: Trial) {
        *self.trial.lock() = Some(trial);
    }

    pub fn take_trial(&self) -> Option<Trial> {
        self.trial.lock().take()
    }

    /// Counts one job. If it is to be timed, gives the number of jobs that its time stands for.
    pub fn count_job(&self, sample_every: u32) -> Option<u32> {
        let jobs = self.untimed.fetch_add(1, Ordering::Relaxed) + 1;
        (jobs >= sample_every).then(|| self.untimed.swap(0, Ordering::Relaxed))
    }
}

/// The time of a job that was served.
pub(crate) struct Sample {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    pub time: Duration,
    /// This job and the untimed ones before it.
    pub jobs: u32,
}
