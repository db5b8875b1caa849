//! Runs into scratch memory, as the selector asks for them and as they turn out.

use std::sync::Arc;
use std::time::Duration;

use super::DeviceId;
use crate::error::Error;
use crate::host::HostBuffer;
use crate::kernel::data::Seeded;
use crate::kernel::{ComputeKernel, Problem};

/// Some runs to attach to the next job of a problem, or a later stage of what such runs began.
pub(crate) struct Trial {
    /// Only its own later stages share it.
    pub id: u64,
    pub problem: Problem,
    pub candidate: Runner,
    /// Those with a job are on that job's data, and a comparison's first is the reference.
    pub steps: Vec<Step>,
    pub purpose: Purpose,
    pub sponsor: Sponsor,
    /// What later trials on the candidate's device will run, to be compiled meanwhile.
    pub upcoming: Vec<Arc<ComputeKernel>>,
}

impl Trial {
    /// Some runs with data of their own, which should take this many seconds.
    pub fn stage(
        id: u64,
        candidate: Runner,
        steps: Vec<Step>,
        seconds: f64,
        sponsor: Sponsor,
    ) -> Self {
        let (problem, purpose) = (candidate.kernel.problem().clone(), Purpose::Stage(seconds));
        Self { id, problem, candidate, steps, purpose, sponsor, upcoming: Vec::new() }
    }
}

pub(crate) enum Purpose {
    Timing,
    /// Predicts the candidate's time from smaller sizes. A run may take this many seconds.
    Forecast(f64),
    Audit(Box<Brief>),
    Proof(Box<Brief>, Scope),
    /// It goes on with one of those, needs no job, and should take this many seconds.
    Stage(f64),
}

/// On whose account a trial runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sponsor {
    Budget,
    /// A stored winner is proven again. `frozen` mode does that too, so it needs no budget.
    Upgrade,
    /// One that tunes, checks, or waits for a proof.
    Caller,
}

/// A kernel on a device.
#[derive(Clone)]
pub(crate) struct Runner {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    /// How long a run is likely to take at most, if that is known.
    pub seconds: Option<f64>,
}

/// Whom a comparison is between.
#[derive(Clone)]
pub(crate) struct Brief {
    pub reference: Runner,
    pub candidate: Runner,
    /// Another target's reference, which is asked when those two disagree.
    pub second: Option<Runner>,
    /// The seconds that one run may take.
    pub limit: f64,
}

/// What a proof has to do, and what it may.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    /// Whether the candidate's compile has yet to pass at small shapes.
    pub needs_small: bool,
    /// Whether that is enough for it to serve.
    pub is_any_shape: bool,
    pub may_run_in_full: bool,
}

/// One kernel, run into fresh scratch tensors.
pub(crate) struct Step {
    pub device: DeviceId,
    pub kernel: Arc<ComputeKernel>,
    /// Arguments to use in place of a job's. A guarded kernel's have its counter last.
    pub data: Option<Seeded>,
    pub runs: u32,
    /// Whether its outputs start as poison, and not as zeros.
    pub is_poisoned: bool,
    /// Whether they are brought to the host, to be compared.
    pub is_kept: bool,
}

pub(crate) struct TrialOutcome {
    pub trial: Trial,
    /// Every run, copy, fill and transfer that it took.
    pub cost: Duration,
    /// One for each of the trial's steps, unless it never began.
    pub steps: Vec<StepOutcome>,
    /// The arguments of the job that it rode with, if outputs were kept.
    pub job: Option<Seeded>,
    /// What spoiled it as a whole: memory, a lost device, or the job itself.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub(crate) struct StepOutcome {
    pub times: Vec<Duration>,
    /// The written arguments in the signature's order, and any counter, if they were kept.
    pub outputs: Vec<HostBuffer>,
    /// How its own kernel failed.
    pub error: Option<Error>,
}
