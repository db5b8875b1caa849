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
    pub fn first_plan(&self, problem: &Problem, kernels: &Implementations) -> Result<Plan> {
        study::Study::new(problem.clone(), kernels, self).plan(self)
    }
}
