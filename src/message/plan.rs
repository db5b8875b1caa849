//! What the selector publishes for the scheduler, and the timings that come back.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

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
    /// For each device, the jobs dispatched since the last one that was timed.
    untimed: Mutex<Vec<u32>>,
}

impl Route {
    pub fn new(problem: Problem, plan: Plan) -> Self {
        Self { problem, plan: Mutex::new(plan), trial: Mutex::new(None), untimed: Mutex::default() }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().clone()
    }

    pub fn publish(&self, plan: Plan) {
        // Freed after the lock is released.
        let _replaced = std::mem::replace(&mut *self.plan.lock(), plan);
    }

    /// The trial on offer to its next job.
    pub fn trial(&self) -> MutexGuard<'_, Option<Trial>> {
        self.trial.lock()
    }

    /// Counts one job. If it is to be timed, gives the number of jobs that its time stands for.
    pub fn count_job(&self, choice: &Choice) -> Option<u32> {
        let (mut untimed, device) = (self.untimed.lock(), choice.device.0);
        if untimed.len() <= device {
            untimed.resize(device + 1, 0);
        }
        untimed[device] += 1;
        (untimed[device] >= choice.sample_every).then(|| std::mem::take(&mut untimed[device]))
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
