//! Learns which candidate is fastest for each problem, while jobs flow.
//!
//! [`learner`] is the pure core: samples and verdicts in, plans and trials out. It keeps a
//! [`study`] for each problem, which has a [`lane`] for each device, which has a [`search`] for
//! each kernel. [`actor`] connects the core to the rest of the runtime.

mod actor;
mod budget;
mod explain;
mod lane;
mod learner;
mod model;
mod prior;
mod proof;
mod record;
mod search;
mod study;

use std::time::Duration;

use crate::error::Result;
use crate::kernel::{DeviceInfo, Implementations, Problem};
use crate::message::Plan;
use crate::profile::Profile;
use study::Study;

pub(crate) use actor::{Actor, Links, Routes};

/// What the selector knows from the start.
pub(crate) struct Context {
    pub devices: Vec<DeviceInfo>,
    /// What earlier runs learned.
    pub profile: Profile,
    /// The share of serving time that learning may add.
    pub budget: f64,
    pub max_trial: Duration,
    pub frozen: bool,
    pub seed: u64,
}

impl Context {
    /// The plan for a problem's first job. The submitting thread works it out, and asks nobody.
    pub fn first_plan(&self, problem: &Problem, all: &Implementations) -> Result<Plan> {
        // Only these could serve, so the other kernels, however many, cost a job nothing.
        let saved = self.devices.iter().flat_map(|device| self.profile.get(problem, device));
        let winners = saved
            .filter(|entry| entry.serving)
            .filter_map(|entry| all.kernels.get(entry.kernel.as_str()));
        let mut few = Vec::from_iter(all.references.iter().chain(winners));
        few.sort_by_key(|kernel| kernel.id());
        few.dedup_by_key(|kernel| kernel.id());
        let plan = Study::among(few, problem.clone(), all.trust, self).plan(self);
        // A refusal says why each kernel is out.
        plan.or_else(|_| Study::new(problem.clone(), all, self).plan(self))
    }
}
