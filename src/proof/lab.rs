//! How a procedure gets its runs made. It is written as an `async` function, which is polled by
//! hand: each wait is for one stage of runs, and whoever resumes it has had those made.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Flow, Verdict};
use crate::error::{Error, ErrorKind, Result};
use crate::host::Bytes;
use crate::kernel::data::{Outputs, Seeded};
use crate::kernel::{DeviceInfo, DeviceKind, Fingerprint};
use crate::message::{Runner, Step, StepOutcome, TrialOutcome};

/// How fast a trial's data is taken to go to a GPU, and its outputs to come back.
pub(crate) const TRANSFER_BYTES_PER_SECOND: f64 = 2e9;

/// A stage ends at this many bytes or seconds, or after its first run if that is more.
pub(super) const STAGE_BYTES: u64 = 32 << 20;
const STAGE_SECONDS: f64 = 0.05;

/// A procedure that ends in a `T`, or early in a verdict.
pub(crate) struct Procedure<T> {
    future: Pin<Box<dyn Future<Output = Flow<T>> + Send>>,
    exchange: Arc<Mutex<Exchange>>,
}

pub(crate) enum Progress<T> {
    /// It needs these runs, which should take this many seconds.
    Stage(Vec<Step>, f64),
    Ended(Flow<T>),
}

#[derive(Default)]
struct Exchange {
    asked: Option<(Vec<Step>, f64)>,
    outcome: Option<TrialOutcome>,
}

/// What a procedure works with.
pub(crate) struct Lab {
    pub(super) devices: Vec<DeviceInfo>,
    /// The seconds that one run may take.
    pub(super) limit: f64,
    pub(super) seed: u64,
    /// Whether the reference must not be given generated data.
    pub is_unseedable: bool,
    /// In a check no step is spared, and the reference's outputs start as zeros. Then even against
    /// itself, a kernel shows an element that it skips.
    pub is_check: bool,
    pub(super) agreed_rounds: usize,
    /// Whether each compile that was looked at has loops.
    pub(super) looping: Vec<(Fingerprint, bool)>,
    candidate: Runner,
    exchange: Arc<Mutex<Exchange>>,
}

/// One run that is asked for.
#[derive(Clone)]
pub(super) struct Run {
    pub runner: Runner,
    pub data: Seeded,
    /// If the kernel is guarded, the iterations at which its loops end.
    pub max_loops: u32,
    pub is_poisoned: bool,
    /// If it is only timed, how often it runs.
    pub timings: Option<u32>,
}

/// A run that ended well.
#[derive(Clone)]
pub(super) struct Ran {
    /// Empty if it was only timed.
    pub outputs: Outputs,
    /// The least of its times.
    pub seconds: Option<f64>,
    /// For a guarded kernel, at least half of the most iterations in a thread.
    pub loops: u32,
}

impl<T> Procedure<T> {
    pub fn new<F: Future<Output = Flow<T>> + Send + 'static>(
        devices: &[DeviceInfo],
        candidate: &Runner,
        limit: f64,
        seed: u64,
        body: impl FnOnce(Lab) -> F,
    ) -> Self {
        let exchange = Arc::<Mutex<Exchange>>::default();
        let lab = Lab {
            devices: devices.into(),
            limit,
            seed,
            is_unseedable: false,
            is_check: false,
            agreed_rounds: 0,
            looping: Vec::new(),
            candidate: candidate.clone(),
            exchange: exchange.clone(),
        };
        Self { future: Box::pin(body(lab)), exchange }
    }

    /// Goes on until it needs runs or ends. Except at first, it takes the last stage's outcome.
    pub fn resume(&mut self, outcome: Option<TrialOutcome>) -> Progress<T> {
        self.exchange.lock().outcome = outcome;
        match self.future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(end) => Progress::Ended(end),
            Poll::Pending => {
                let (steps, seconds) = self.exchange.lock().asked.take().unwrap_or_default();
                Progress::Stage(steps, seconds)
            }
        }
    }
}

impl Lab {
    /// Makes runs, in stages that are each short. A kernel's own failure is its run's result.
    pub(super) async fn run(&self, runs: &[Run]) -> Flow<Vec<Result<Ran>>> {
        let (mut results, mut most) = (Vec::new(), usize::MAX);
        while results.len() < runs.len() {
            let left = &runs[results.len()..];
            let (mut bytes, mut seconds) = (0, 0.0);
            let fits = |run: &&Run| {
                bytes += run.runner.kernel.problem().bytes();
                seconds += self.seconds(run);
                bytes <= STAGE_BYTES && seconds <= STAGE_SECONDS.min(self.limit)
            };
            let stage = &left[..left.iter().take(most).take_while(fits).count().max(1)];
            let outcome = self.stage(stage).await?;
            match &outcome.failure {
                Some(error) if error.kind() == ErrorKind::OutOfMemory && stage.len() > 1 => {
                    most = stage.len() / 2
                }
                Some(error) => return Err(self.blame(&outcome, error)),
                None => {
                    results.extend(stage.iter().zip(outcome.steps).map(|(run, it)| run.read(it)))
                }
            }
        }
        Ok(results)
    }

    /// What a trial that was spoiled as a whole says of the candidate.
    pub(super) fn blame(&self, outcome: &TrialOutcome, error: &Error) -> Verdict {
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

    pub(super) fn device(&self, runner: &Runner) -> &DeviceInfo {
        &self.devices[runner.device.0]
    }

    fn seconds(&self, run: &Run) -> f64 {
        let is_sent = self.device(&run.runner).kind != DeviceKind::Cpu;
        let bytes = if is_sent { run.runner.kernel.problem().bytes() } else { 0 };
        run.runner.seconds.unwrap_or_default() * f64::from(run.timings.unwrap_or(1))
            + bytes as f64 / TRANSFER_BYTES_PER_SECOND
    }

    async fn stage(&self, runs: &[Run]) -> Result<TrialOutcome> {
        let steps = runs.iter().map(Run::step).collect::<Result<_>>()?;
        self.exchange.lock().asked = Some((steps, runs.iter().map(|run| self.seconds(run)).sum()));
        Ok(poll_fn(|_| self.exchange.lock().outcome.take().map_or(Poll::Pending, Poll::Ready))
            .await)
    }
}

impl Run {
    pub fn new(runner: &Runner, data: &Seeded) -> Self {
        let (runner, data) = (runner.clone(), data.clone());
        Self { runner, data, max_loops: u32::MAX, is_poisoned: true, timings: None }
    }

    fn step(&self) -> Result<Step> {
        let (Runner { device, kernel, .. }, mut data) = (self.runner.clone(), self.data.clone());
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

    fn read(&self, mut outcome: StepOutcome) -> Result<Ran> {
        let counter = outcome.outputs.pop_if(|_| self.runner.kernel.is_guarded);
        let ran = Ran::of(&self.runner, &outcome)?;
        let Some(counter) = counter else { return Ok(ran) };
        let loops = bytemuck::cast_slice::<u8, u32>(&counter.load()?)[1];
        if loops >= self.max_loops {
            // Not the kernel's error: its loops were cut short by us.
            return Err(Error::new(
                ErrorKind::Cancelled,
                format!("a thread loops over {loops} times"),
            ));
        }
        Ok(Ran { loops, ..ran })
    }
}

impl Ran {
    pub fn of(runner: &Runner, outcome: &StepOutcome) -> Result<Self> {
        outcome.error.clone().map_or(Ok(()), Err)?;
        Ok(Self {
            outputs: Outputs::load(runner.kernel.problem(), &outcome.outputs)?,
            seconds: outcome.times.iter().min().map(Duration::as_secs_f64),
            loops: 0,
        })
    }
}
