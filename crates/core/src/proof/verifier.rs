//! What every procedure works with: it generates data, and has runs made in short stages.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;

use super::cache::HardDataCache;
use super::verdict::{OrVerdict, StrayWrite, Verdict};
use crate::data::{DataSpec, Executor, JobData, Outputs, in_order};
use crate::device::link::{isolation_seconds, trial_transfer_seconds};
use crate::error::{Error, ErrorKind, Result};
use crate::host::Bytes;
use crate::kernel::{DeviceInfo, DeviceKind, Fingerprint};
use crate::message::{KernelOnDevice, Step, StepOutcome, TrialOutcome};

/// The most data in a stage of several runs. It bounds the scratch memory that a proof holds.
pub(super) const STAGE_BYTES: u64 = 32 << 20;

/// The most seconds in a stage of several runs. Jobs run between stages, so it bounds their delay.
const STAGE_SECONDS: f64 = 0.05;

/// About what a run costs a GPU's actor, with its new tensors and its transfers. It matters only where
/// the limit is a frame's slack.
const HOST_SECONDS: f64 = 400e-6;

/// Where a procedure leaves the stage that it needs, and finds that stage's outcome.
#[derive(Default)]
pub(super) struct Exchange {
    pub request: Option<(Vec<Step>, f64)>,
    pub outcome: Option<TrialOutcome>,
}

pub struct Verifier {
    devices: Vec<DeviceInfo>,
    /// The seconds that one run may take.
    pub(super) limit: f64,
    pub(super) seed: u64,
    /// Whether the reference must not be given generated data.
    pub is_unseedable: bool,
    /// Whether this is a check. The reference's outputs then start as zeros and the candidate's as
    /// poison, so an unwritten element shows even when a kernel is compared with itself.
    pub is_check: bool,
    /// Draws its data.
    pub executor: Arc<Executor>,
    /// What its family's earlier proofs have found.
    pub hard_data: Arc<HardDataCache>,
    pub(super) agreed_rounds: usize,
    /// Caches whether each compiled kernel has loops.
    pub(super) loop_cache: Vec<(Fingerprint, bool)>,
    candidate: KernelOnDevice,
    exchange: Arc<Mutex<Exchange>>,
}

/// A request to run a kernel on some data.
#[derive(Clone)]
pub(super) struct Run {
    pub runner: KernelOnDevice,
    pub data: JobData,
    /// If the kernel is guarded, the iterations after which its loops are cut short.
    pub max_loops: u32,
    pub is_poisoned: bool,
    /// If set, it runs this many times for its time alone, and its outputs are not kept.
    pub timings: Option<u32>,
}

/// What a successful run gave.
#[derive(Clone)]
pub(super) struct RunOutput {
    /// Empty if it was only timed.
    pub outputs: Outputs,
    /// The shortest of its times.
    pub seconds: Option<f64>,
    /// For a guarded kernel, the iterations in its busiest thread. It may be low by up to half.
    pub loops: u32,
}

impl Verifier {
    pub(super) fn new(
        devices: &[DeviceInfo],
        candidate: &KernelOnDevice,
        limit: f64,
        seed: u64,
        exchange: Arc<Mutex<Exchange>>,
    ) -> Self {
        Self {
            devices: devices.into(),
            limit,
            seed,
            is_unseedable: false,
            is_check: false,
            executor: Arc::new(in_order),
            hard_data: Arc::default(),
            agreed_rounds: 0,
            loop_cache: Vec::new(),
            candidate: candidate.clone(),
            exchange,
        }
    }

    /// Generates a round's data. The random draws depend only on the shape, so a recipe gives the
    /// same pattern at each of its widths. `job_data` has any tensors that cannot be generated.
    pub(super) fn generate(
        &self,
        runner: &KernelOnDevice,
        recipe: DataSpec,
        job_data: Option<&JobData>,
    ) -> Result<JobData> {
        let problem = runner.kernel.problem();
        let mix = |seed: u64, size: i64| seed.wrapping_mul(31).wrapping_add(size as u64);
        let seed = problem.extents().into_iter().fold(self.seed, mix);
        JobData::new(problem, recipe, job_data, seed, &*self.executor)
    }

    /// Makes runs, in short stages. A kernel's own failure is returned as that run's result.
    pub(super) async fn run(&self, runs: &[Run]) -> OrVerdict<Vec<Result<RunOutput>>> {
        let (mut results, mut max_runs) = (Vec::new(), (self.limit / HOST_SECONDS) as usize);
        while results.len() < runs.len() {
            let left = &runs[results.len()..];
            let (mut bytes, mut seconds) = (0, 0.0);
            let fits = |run: &&Run| {
                bytes += run.runner.kernel.problem().bytes();
                seconds += self.seconds(run);
                bytes <= STAGE_BYTES && seconds <= STAGE_SECONDS.min(self.limit)
            };
            let stage = &left[..left.iter().take(max_runs).take_while(fits).count().max(1)];
            let outcome = self.stage(stage).await?;
            match &outcome.failure {
                Some(error) if error.kind() == ErrorKind::OutOfMemory && stage.len() > 1 => {
                    max_runs = stage.len() / 2
                }
                Some(error) => return Err(self.verdict_for_failure(&outcome, error)),
                None => {
                    results.extend(stage.iter().zip(outcome.steps).map(|(run, it)| run.read(it)))
                }
            }
        }
        Ok(results)
    }

    /// The verdict for a trial that failed as a whole, by which of its runs caused that.
    pub(super) fn verdict_for_failure(&self, outcome: &TrialOutcome, error: &Error) -> Verdict {
        let mut steps = outcome.trial.steps.iter().zip(&outcome.steps);
        let is_candidate = |step: &Step| {
            step.device == self.candidate.device
                && step.kernel.identity() == self.candidate.kernel.identity()
        };
        match steps.find(|(_, result)| result.error.as_ref() == Some(error)) {
            Some((step, _)) if is_candidate(step) => Verdict::Failed(error.to_string()),
            Some((step, _)) if step.data.is_some() => Verdict::Unseedable,
            _ => error.clone().into(),
        }
    }

    pub(super) fn device(&self, runner: &KernelOnDevice) -> &DeviceInfo {
        &self.devices[runner.device.0]
    }

    fn seconds(&self, run: &Run) -> f64 {
        let is_on_gpu = self.device(&run.runner).kind != DeviceKind::Cpu;
        let bytes = if is_on_gpu { run.runner.kernel.problem().bytes() } else { 0 };
        let each = run.runner.seconds.unwrap_or_default() + isolation_seconds(&run.runner.kernel);
        each * f64::from(run.timings.unwrap_or(1)) + trial_transfer_seconds(bytes)
    }

    async fn stage(&self, runs: &[Run]) -> Result<TrialOutcome> {
        let steps = runs.iter().map(Run::step).collect::<Result<_>>()?;
        self.exchange.lock().request =
            Some((steps, runs.iter().map(|run| self.seconds(run)).sum()));
        Ok(poll_fn(|_| self.exchange.lock().outcome.take().map_or(Poll::Pending, Poll::Ready))
            .await)
    }
}

impl Run {
    pub fn new(runner: &KernelOnDevice, data: &JobData) -> Self {
        let (runner, data) = (runner.clone(), data.clone());
        Self { runner, data, max_loops: u32::MAX, is_poisoned: true, timings: None }
    }

    fn step(&self) -> Result<Step> {
        let KernelOnDevice { device, kernel, .. } = self.runner.clone();
        let mut data = self.data.spread(kernel.problem())?;
        if kernel.is_guarded {
            data.tensors.push(Bytes::copied(bytemuck::bytes_of(&[self.max_loops, 0]))?.into());
        }
        Ok(Step {
            device,
            kernel,
            data: Some(data),
            runs: self.timings.unwrap_or(1),
            is_poisoned: self.is_poisoned && self.timings.is_none(),
            is_kept: self.timings.is_none(),
        })
    }

    fn read(&self, mut outcome: StepOutcome) -> Result<RunOutput> {
        let counter = if self.runner.kernel.is_guarded { outcome.outputs.pop() } else { None };
        if outcome.error.is_none() {
            let problem = self.runner.kernel.problem();
            if let Some(name) =
                self.data.overrun_view(problem, &outcome.outputs, self.is_poisoned)?
            {
                let error = Error::kernel(format!("it writes outside the view `{name}`"));
                return Err(error.with_source(StrayWrite));
            }
            self.data.gather_outputs(problem, &mut outcome.outputs)?;
        }
        let output = RunOutput::of(&self.runner, &outcome)?;
        let Some(counter) = counter else { return Ok(output) };
        let loops = bytemuck::cast_slice::<u8, u32>(&counter.load()?)[1];
        if loops >= self.max_loops {
            // The guard cut its loops short, so this is not of the kind `Kernel`.
            return Err(Error::new(
                ErrorKind::Cancelled,
                format!("a thread loops over {loops} times"),
            ));
        }
        Ok(RunOutput { loops, ..output })
    }
}

impl RunOutput {
    pub fn of(runner: &KernelOnDevice, outcome: &StepOutcome) -> Result<Self> {
        if let Some(error) = &outcome.error {
            return Err(error.clone());
        }
        Ok(Self {
            outputs: Outputs::load(runner.kernel.problem(), &outcome.outputs)?,
            seconds: outcome.times.iter().min().map(Duration::as_secs_f64),
            loops: 0,
        })
    }
}
