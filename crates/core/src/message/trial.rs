//! Trials, which run kernels into scratch memory: the selector's requests, and their outcomes.

use std::sync::Arc;
use std::time::Duration;

use super::DeviceId;
use crate::data::JobData;
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::{ComputeKernel, Problem};

/// Runs to attach to the next job of a problem, or a later stage of a trial that began that way.
pub struct Trial {
    /// Unique to this trial and its later stages.
    pub id: u64,
    pub problem: Problem,
    pub candidate: KernelOnDevice,
    /// If the trial is attached to a job, they run on that job's data. In a comparison, the first
    /// step is the reference.
    pub steps: Vec<Step>,
    pub purpose: TrialPurpose,
    pub funding: TrialFunding,
    /// Kernels that later trials will run on the candidate's device. They are compiled in the
    /// meantime.
    pub upcoming: Vec<Arc<ComputeKernel>>,
}

impl Trial {
    /// A stage whose steps bring their own data. `seconds` is its expected time.
    pub fn stage(
        id: u64,
        candidate: KernelOnDevice,
        steps: Vec<Step>,
        seconds: f64,
        funding: TrialFunding,
    ) -> Self {
        let (problem, purpose) = (candidate.kernel.problem().clone(), TrialPurpose::Stage(seconds));
        Self { id, problem, candidate, steps, purpose, funding, upcoming: Vec::new() }
    }
}

pub enum TrialPurpose {
    Timing,
    /// Predicts the candidate's time from smaller sizes. A run may take this many seconds.
    Forecast(f64),
    Audit(Box<ComparisonSpec>),
    Proof(Box<ComparisonSpec>, ProofScope),
    /// A later stage of a forecast, an audit or a proof. It needs no job, and should take this many
    /// seconds.
    Stage(f64),
}

/// What pays for a trial's device time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TrialFunding {
    Budget,
    /// A stored winner is proven again. `frozen` mode does that too, so it needs no budget.
    Upgrade,
    /// A caller that is tuning, checking, or waiting for a proof.
    Caller,
}

/// A kernel on a device.
#[derive(Clone)]
pub struct KernelOnDevice {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    /// A likely upper bound on the time of one run, if one is known.
    pub seconds: Option<f64>,
}

/// The kernels that a proof or an audit compares.
#[derive(Clone)]
pub struct ComparisonSpec {
    pub reference: KernelOnDevice,
    pub candidate: KernelOnDevice,
    /// Another target's reference, which breaks the tie if those two disagree.
    pub second: Option<KernelOnDevice>,
    /// The seconds that one run may take.
    pub limit: f64,
}

/// The shapes at which a proof must run, and may run.
#[derive(Clone, Copy)]
pub struct ProofScope {
    /// Whether the compiled candidate still has to pass at small shapes.
    pub needs_small: bool,
    /// Whether passing at small shapes is enough for it to serve.
    pub is_any_shape: bool,
    pub may_run_in_full: bool,
}

/// One kernel, run into fresh scratch tensors.
pub struct Step {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    /// Arguments to use in place of a job's. For a guarded kernel, the last tensor is the loop
    /// counter.
    pub data: Option<JobData>,
    pub runs: u32,
    /// Whether its outputs start as poison, and not as zeros.
    pub is_poisoned: bool,
    /// Whether its outputs are downloaded to the host, to be compared.
    pub is_kept: bool,
}

pub struct TrialOutcome {
    pub trial: Trial,
    /// The total time of its runs, copies, fills and transfers.
    pub cost: Duration,
    /// One for each of the trial's steps. It is empty if the trial never began.
    pub steps: Vec<StepOutcome>,
    /// The arguments of the job that it was attached to, if outputs were kept.
    pub job: Option<JobData>,
    /// Why the whole trial failed: a lack of memory, a lost device, or a failure of the job itself.
    pub failure: Option<Error>,
}

impl TrialOutcome {
    /// That of a trial which has not begun.
    pub fn empty(trial: Trial) -> Self {
        Self { trial, cost: Duration::ZERO, steps: Vec::new(), job: None, failure: None }
    }
}

#[derive(Default)]
pub struct StepOutcome {
    pub times: Vec<Duration>,
    /// If outputs were kept, the written arguments in the signature's order, then any loop counter.
    pub outputs: Vec<HostBuffer>,
    /// Whether the application has found its outputs so near the reference's that they surely agree.
    /// If that holds for all the steps on a job, none of them has outputs.
    pub is_near: bool,
    /// The error, if this step's kernel failed.
    pub error: Option<Error>,
}
