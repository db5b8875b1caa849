//! What the selector publishes for the scheduler, and the timings that come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use dashmap::DashMap;
use parking_lot::{Mutex, MutexGuard};

use super::{DeviceId, KernelSelection, LONG, Ledger, Trial};
use crate::kernel::{ComputeKernel, DeviceInfo, Problem};

/// The selector's published view: a route for each problem in use.
pub(crate) type Routes = DashMap<Problem, Arc<Route>>;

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
    pub ledger: Arc<Ledger>,
}

/// How one problem can be served: a choice for each device, the fastest first. Never empty.
pub(crate) type Plan = Arc<[Choice]>;

/// One choice of a plan, which is cheaper to hand on than the choice itself.
#[derive(Clone)]
pub(crate) struct Chosen {
    pub plan: Plan,
    pub index: usize,
}

impl std::ops::Deref for Chosen {
    type Target = Choice;

    fn deref(&self) -> &Choice {
        &self.plan[self.index]
    }
}

fn is_long(plan: &Plan) -> bool {
    plan.iter().all(|choice| choice.predicted >= LONG)
}

/// Where the selector posts its latest plan for a problem, and the trial that it wants next.
///
/// A job carries its route, so that one which has queued for long still gets today's choice. What
/// every submit reads is padded, apart from the locks that the scheduler takes for every job.
pub(crate) struct Route {
    pub problem: Problem,
    plan: Mutex<Plan>,
    trial: Mutex<Option<Trial>>,
    pub roaming: Arc<Roaming>,
    /// Whether the selector has stopped updating it, so that a prepared job must find another.
    pub is_retired: CachePadded<AtomicBool>,
    /// One job in this many has its latency measured.
    clocked_every: CachePadded<AtomicU32>,
    /// Whether its jobs are [`LONG`] on every device. Asking the plan would slow the short ones.
    is_long: AtomicBool,
    /// How many of its next jobs are all timed.
    watched: AtomicU32,
    /// For each device, the jobs dispatched since the last one that was timed.
    untimed: Mutex<Vec<u32>>,
}

impl Route {
    pub fn new(problem: Problem, plan: Plan, roaming: Arc<Roaming>) -> Self {
        Self {
            problem,
            clocked_every: AtomicU32::new(plan[0].sample_every).into(),
            is_long: AtomicBool::new(is_long(&plan)),
            plan: Mutex::new(plan),
            trial: Mutex::new(None),
            roaming,
            is_retired: CachePadded::default(),
            watched: AtomicU32::new(0),
            untimed: Mutex::default(),
        }
    }

    pub fn plan(&self) -> Plan {
        self.plan.lock().clone()
    }

    /// Whether to measure the latency of the job with this id. Ids are scrambled, or a loop over a few
    /// problems could always miss one of them.
    pub fn is_clocked(&self, job: u64) -> bool {
        let draw = job.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        (draw * u64::from(self.clocked_every.load(Ordering::Relaxed))) >> 32 == 0
    }

    pub fn is_long(&self) -> bool {
        self.is_long.load(Ordering::Relaxed)
    }

    pub fn publish(&self, plan: Plan) {
        self.is_long.store(is_long(&plan), Ordering::Relaxed);
        self.clocked_every.store(plan[0].sample_every, Ordering::Relaxed);
        // Freed after the lock is released.
        let _replaced = std::mem::replace(&mut *self.plan.lock(), plan);
    }

    /// The trial on offer to its next job.
    pub fn trial(&self) -> MutexGuard<'_, Option<Trial>> {
        self.trial.lock()
    }

    /// Whether one is on offer to its next job, or to any of its family.
    pub fn has_trial(&self) -> bool {
        self.trial.lock().is_some() || self.roaming.trial.lock().is_some()
    }

    pub fn time_next(&self, jobs: u32) {
        self.watched.store(jobs, Ordering::Relaxed);
    }

    /// Counts one job. If it is to be timed, gives the number of jobs that its time stands for.
    pub fn count_job(&self, choice: &Choice) -> Option<u32> {
        let (mut untimed, device) = (self.untimed.lock(), choice.device.0);
        if untimed.len() <= device {
            untimed.resize(device + 1, 0);
        }
        untimed[device] += 1;
        let is_watched = self
            .watched
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
            .is_ok();
        (is_watched || untimed[device] >= choice.sample_every)
            .then(|| std::mem::take(&mut untimed[device]))
    }

    /// Takes back jobs that [`Self::count_job`] gave to one which then brought no time.
    pub fn uncount(&self, device: DeviceId, jobs: u32) {
        const MOST_OWED: u32 = 1 << 16;

        if let Some(untimed) = self.untimed.lock().get_mut(device.0) {
            *untimed = (*untimed + jobs).min(MOST_OWED);
        }
    }
}

/// A trial on offer to any job of a family that is near its problem. It is how a workload that
/// never repeats a shape still learns.
pub(crate) struct Roaming {
    devices: Vec<DeviceInfo>,
    pub trial: Mutex<Option<Trial>>,
}

impl Roaming {
    pub fn new(devices: Vec<DeviceInfo>) -> Self {
        Self { devices, trial: Mutex::new(None) }
    }

    /// The trial, sized for a job's problem, if it suits that and `can_start`.
    pub fn take(&self, problem: &Problem, can_start: impl FnOnce(&Trial) -> bool) -> Option<Trial> {
        let mut offered = self.trial.lock();
        let trial =
            offered.as_ref().filter(|trial| trial.problem.is_near(problem) && can_start(trial))?;
        let resized: Vec<_> = (trial.steps.iter())
            .map(|step| step.kernel.resized(problem, &self.devices[step.device.0]))
            .collect::<Option<_>>()?;
        let mut trial = offered.take()?;
        for (step, kernel) in trial.steps.iter_mut().zip(resized) {
            step.kernel = kernel.into();
        }
        Some(trial)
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
