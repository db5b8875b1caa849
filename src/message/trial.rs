//! Runs into scratch memory, as the selector asks for them and as they turn out.

use std::sync::Arc;
use std::time::Duration;

use super::DeviceId;
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::data::Seeded;
use crate::kernel::{ComputeKernel, Problem};

/// Some runs to attach to the next job of a problem.
pub(crate) struct Trial {
    /// No other trial has it.
    pub id: u64,
    pub problem: Problem,
    /// Never empty. The last is the candidate on the job's own data.
    pub steps: Vec<Step>,
    /// Whether each step's outputs are brought to the host, to be compared.
    pub keep_outputs: bool,
    /// Whether a caller asked for it, so that it needs no leave from the budget.
    pub unbudgeted: bool,
    /// What later trials on the candidate's device will run, to be compiled meanwhile.
    pub upcoming: Vec<Arc<ComputeKernel>>,
}

impl Trial {
    pub fn candidate(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }
}

/// One kernel, run into fresh scratch tensors.
pub(crate) struct Step {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    /// Arguments to use in place of the job's.
    pub data: Option<Seeded>,
    pub runs: u32,
    /// Whether the steps after it, up to the next such, must agree with it.
    pub witness: bool,
}

pub(crate) struct TrialOutcome {
    pub trial: Trial,
    /// Every run, copy, fill and transfer that it took.
    pub cost: Duration,
    /// One for each of the trial's steps.
    pub steps: Vec<StepOutcome>,
    pub failure: Option<TrialFailure>,
}

#[derive(Default)]
pub(crate) struct StepOutcome {
    pub times: Vec<Duration>,
    /// The written arguments, in the signature's order, if they were kept.
    pub outputs: Vec<HostBuffer>,
}

/// The first thing that went wrong in a trial.
pub(crate) struct TrialFailure {
    /// The step whose own kernel failed. With none, the cause lies elsewhere: memory, an input, or
    /// the job itself.
    pub step: Option<usize>,
    pub error: Error,
}
