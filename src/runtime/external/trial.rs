//! A trial whose runs the application makes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use kernelyard_core::device::link::trial_transfer_seconds;
use kernelyard_core::selector::duration;
use tokio::sync::{mpsc, oneshot};

use crate::data::{JobData, accepts_distance};
use crate::error::{Error, Result, suggest};
use crate::host::{Bytes, HostBuffer};
use crate::kernel::{ComputeKernel, Operation, Scalars, Value};
use crate::mailbox::SelectorMessage;
use crate::message::{self, Step, StepOutcome, TrialOutcome, TrialPurpose};
use crate::runtime::wait::block_on;

/// A timing, a proof or an audit of one candidate, as a series of runs.
///
/// Make each run that [`Self::next_run`] gives, into memory of the trial's own, and report it. Any
/// thread may do that. No other trial starts until this one has ended. If it is dropped before then,
/// it counts as having shown nothing.
#[must_use = "no other trial starts until this one has ended"]
pub struct Trial {
    selector: mpsc::UnboundedSender<SelectorMessage>,
    is_timing: bool,
    state: State,
}

enum State {
    /// The outcome of a stage, with a step for each run that has been reported.
    Running(Box<TrialOutcome>),
    /// The selector is judging a stage, and may answer with another.
    Waiting(oneshot::Receiver<message::Trial>),
    Ended,
}

/// One run of a kernel, in a [`Trial`].
pub struct TrialRun {
    kernel: Arc<ComputeKernel>,
    repeats: u32,
    is_compared: bool,
    generated: Option<(Vec<Arc<Bytes>>, Scalars)>,
}

impl Trial {
    pub(super) fn new(
        trial: message::Trial,
        selector: mpsc::UnboundedSender<SelectorMessage>,
    ) -> Self {
        let is_timing = matches!(trial.purpose, TrialPurpose::Timing);
        Self { selector, is_timing, state: State::Running(TrialOutcome::empty(trial).into()) }
    }

    /// Whether it only times runs on the job's data: the candidate's, and perhaps before it the serving
    /// one's. Other work would spoil those times, so make the runs in line with the job. Any other trial
    /// is best left to another thread.
    pub fn is_timing(&self) -> bool {
        self.is_timing
    }

    /// Gives the job's arguments to a trial that is no timing, before its first run. `inputs` has
    /// each tensor that is read, in the signature's order, and with its elements in row-major order.
    /// `scalars` has those whose role is `value`.
    pub fn set_arguments(&mut self, inputs: &[&[u8]], scalars: &[(&str, Value)]) -> Result<()> {
        let State::Running(outcome) = &mut self.state else { return Ok(()) };
        let Some(step) = outcome.trial.steps.first() else { return Ok(()) };
        let (problem, mut inputs) = (step.kernel.problem(), inputs.iter());
        let mut job = JobData { tensors: Vec::new(), scalars: problem.scalars().into() };
        for (arg, len) in problem.arguments() {
            if !arg.access.reads() || !problem.has(arg) {
                job.tensors.push(HostBuffer::zeros(len));
                continue;
            }
            let Some(bytes) = inputs.next().filter(|bytes| bytes.len() == len) else {
                return Err(Error::call(format!("{problem}: `{}` needs {len} bytes", arg.name)));
            };
            job.tensors.push(Bytes::copied(bytes)?.into());
        }
        for (name, value) in scalars {
            let position = scalar_position(problem.operation(), name)?;
            job.scalars[position] = problem.cast_scalar(position, value)?;
        }
        outcome.job = Some(job);
        Ok(())
    }

    /// The runs on the job's data that have yet to be reported, for those who would make them together.
    /// [`Self::next_run`] gives the same ones first. In a proof or an audit, the reference's is first.
    pub fn job_runs(&self) -> Vec<TrialRun> {
        let State::Running(outcome) = &self.state else { return Vec::new() };
        let left = outcome.trial.steps.iter().skip(outcome.steps.len());
        left.filter(|step| step.data.is_none()).flat_map(TrialRun::new).collect()
    }

    /// Whether it needs [`Self::set_arguments`] even if [`Self::report_distances`] succeeds. It does if
    /// the signature has a `range` or `data`.
    pub fn needs_arguments(&self) -> bool {
        let State::Running(outcome) = &self.state else { return false };
        !self.is_timing && JobData::is_restricted(outcome.trial.problem.operation())
    }

    /// Reports all the [runs on the job](Self::job_runs) of a proof or an audit without their outputs,
    /// if you have compared those where they are. `times` has one for each run.
    ///
    /// `distances` has one for each output: the greatest of any run of the candidate. It is 0 if the
    /// bytes equal the reference's. Otherwise it is at least the greatest
    /// `|got - expected| / max(|expected|, median)`, where `median` is that of the magnitudes of the
    /// reference's finite, non-zero elements. There must be such elements.
    ///
    /// Returns `false`, and does nothing, unless that is enough to show agreement. Then report each run.
    pub fn report_distances(&mut self, times: &[Duration], distances: &[f64]) -> Result<bool> {
        let (runs, needs_arguments) = (self.job_runs(), self.needs_arguments());
        let outcome = self.awaited()?;
        let is_whole = outcome.steps.is_empty() && runs.iter().all(TrialRun::is_compared);
        let (true, Some(first)) = (is_whole, runs.first()) else {
            return Err(Error::call("distances stand for all the compared runs on a job"));
        };
        let problem = first.kernel.problem();
        let outputs = Vec::from_iter(problem.operation().outputs().filter(|it| problem.has(it)));
        if (times.len(), distances.len()) != (runs.len(), outputs.len()) {
            let (runs, outputs) = (runs.len(), outputs.len());
            return Err(Error::call(format!(
                "{problem}: expected {runs} times, {outputs} distances"
            )));
        }
        if needs_arguments && outcome.job.is_none() {
            return Err(Error::call(format!("{problem}: call `set_arguments` first")));
        }
        for (arg, &distance) in outputs.into_iter().zip(distances) {
            if !accepts_distance(arg, problem, distance)? {
                return Ok(false);
            }
        }
        for time in times {
            self.add_step(&[*time], StepOutcome { is_near: true, ..StepOutcome::default() })?;
        }
        Ok(true)
    }

    /// The run to make now, or `None` once the trial has ended. Between stages, it waits while the
    /// selector compares outputs, and for the budget.
    pub fn next_run(&mut self) -> Result<Option<TrialRun>> {
        block_on(self.next_run_async())
    }

    /// [`Self::next_run`], without blocking. Nothing is lost if the future is dropped.
    pub async fn next_run_async(&mut self) -> Result<Option<TrialRun>> {
        loop {
            match &mut self.state {
                State::Running(outcome) => match outcome.trial.steps.get(outcome.steps.len()) {
                    Some(step) => return TrialRun::new(step).map(Some),
                    None => self.end_stage(),
                },
                State::Waiting(next) => {
                    let running = |stage| State::Running(TrialOutcome::empty(stage).into());
                    self.state = next.await.map_or(State::Ended, running);
                }
                State::Ended => return Ok(None),
            }
        }
    }

    /// Reports the latest run: the time of each repeat and, if it [is compared](TrialRun::is_compared),
    /// each tensor that it wrote, as [`Self::set_arguments`] takes inputs. The budget pays for the times.
    pub fn report(&mut self, times: &[Duration], outputs: &[&[u8]]) -> Result<()> {
        let (outcome, mut outputs) = (self.awaited()?, outputs.iter());
        let step = &outcome.trial.steps[outcome.steps.len()];
        let (problem, mut kept) = (step.kernel.problem(), Vec::new());
        let compared =
            if step.is_kept { Vec::from_iter(problem.operation().outputs()) } else { Vec::new() };
        for arg in compared {
            let given = if problem.has(arg) { outputs.next().copied() } else { Some(&[][..]) };
            match given {
                Some(bytes) if bytes.len().is_multiple_of(problem.dtype(arg).size()) => {
                    kept.push(Bytes::copied(bytes)?.into())
                }
                _ => {
                    return Err(Error::call(format!(
                        "{problem}: the elements of `{}` are missing",
                        arg.name
                    )));
                }
            }
        }
        // Audits never end, so they also pay for the work that delays no job: moving and comparing.
        if matches!(outcome.trial.purpose, TrialPurpose::Audit(_)) {
            let transfer = duration(trial_transfer_seconds(problem.output_bytes() as u64));
            self.charge(transfer);
        }
        self.add_step(times, StepOutcome { outputs: kept, ..StepOutcome::default() })
    }

    fn add_step(&mut self, times: &[Duration], mut step: StepOutcome) -> Result<()> {
        let outcome = self.awaited()?;
        // A proof runs beside the application's own work, so its candidate is not ranked by that.
        if !matches!(outcome.trial.purpose, TrialPurpose::Proof(..)) || outcome.steps.is_empty() {
            step.times = times.into();
        }
        outcome.steps.push(step);
        times.iter().for_each(|&time| self.charge(time));
        Ok(())
    }

    /// Reports that the latest run's kernel failed, and why. If the fault is not the kernel's, as when
    /// memory runs out, drop the trial instead.
    pub fn report_failure(&mut self, why: impl fmt::Display) -> Result<()> {
        let error = Some(Error::kernel(why));
        self.awaited()?.steps.push(StepOutcome { error, ..StepOutcome::default() });
        Ok(())
    }

    /// Charges the budget for other time by which it has delayed jobs, such as for copies.
    pub fn charge(&mut self, time: Duration) {
        /// Far beyond any real cost. It keeps sums of costs from overflowing.
        const MAX_COST: Duration = Duration::from_secs(1 << 30);

        if let State::Running(outcome) = &mut self.state {
            outcome.cost = outcome.cost.saturating_add(time).min(MAX_COST);
        }
    }

    /// The stage's outcome, if it still lacks a run.
    fn awaited(&mut self) -> Result<&mut TrialOutcome> {
        match &mut self.state {
            State::Running(outcome) if outcome.steps.len() < outcome.trial.steps.len() => {
                Ok(outcome)
            }
            _ => Err(Error::call("the trial has no run to report; call `next_run` first")),
        }
    }

    /// Sends the stage's outcome to the selector. It has failed if any run is missing.
    fn end_stage(&mut self) {
        let (reply, next) = oneshot::channel();
        if let State::Running(mut outcome) =
            std::mem::replace(&mut self.state, State::Waiting(next))
        {
            if outcome.steps.len() < outcome.trial.steps.len() {
                outcome.failure = Some(Error::cancelled());
            }
            let _ = self.selector.send(SelectorMessage::ExternalTrial(outcome, reply));
        }
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        if let State::Waiting(next) = &mut self.state {
            // From here on, the selector itself gives up any stage that it cannot send.
            next.close();
            let Ok(stage) = next.try_recv() else { return };
            self.state = State::Running(TrialOutcome::empty(stage).into());
        }
        self.end_stage();
    }
}

impl TrialRun {
    fn new(step: &Step) -> Result<Self> {
        let load = |data: &JobData| {
            let tensors = data.tensors.iter().map(HostBuffer::load).collect::<Result<_>>()?;
            Ok((tensors, data.scalars.clone()))
        };
        Ok(Self {
            kernel: step.kernel.clone(),
            repeats: step.runs,
            is_compared: step.is_kept,
            generated: step.data.as_ref().map(load).transpose()?,
        })
    }

    /// What to run: the candidate or the reference. Its problem has the shape, which on generated data
    /// is often not the job's.
    pub fn kernel(&self) -> &ComputeKernel {
        &self.kernel
    }

    /// How many times to run it, each with its own time.
    pub fn repeats(&self) -> u32 {
        self.repeats
    }

    /// Whether its outputs are compared. Fill them with NaN first, so that an unwritten element shows.
    pub fn is_compared(&self) -> bool {
        self.is_compared
    }

    /// Whether it runs on a copy of the job's arguments, and not on generated ones.
    pub fn is_on_job(&self) -> bool {
        self.generated.is_none()
    }

    /// A generated tensor's elements, in row-major order and aligned to 64 bytes.
    pub fn input(&self, name: &str) -> Result<&[u8]> {
        let (position, _) = self.kernel.problem().operation().tensor(name)?;
        Ok(&self.generated()?.0[position])
    }

    /// A generated scalar.
    pub fn scalar(&self, name: &str) -> Result<&Value> {
        Ok(&self.generated()?.1[scalar_position(self.kernel.problem().operation(), name)?])
    }

    fn generated(&self) -> Result<&(Vec<Arc<Bytes>>, Scalars)> {
        self.generated.as_ref().ok_or_else(|| Error::call("this run is on the job's own arguments"))
    }
}

fn scalar_position(operation: &Operation, name: &str) -> Result<usize> {
    let names = || operation.scalars().iter().map(|arg| arg.name.as_str());
    let position = names().position(|known| known == name);
    position.ok_or_else(|| {
        Error::call(format!("there is no scalar `{name}`{}", suggest(name, names())))
    })
}

impl fmt::Debug for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trial").field("is_timing", &self.is_timing).finish_non_exhaustive()
    }
}

impl fmt::Debug for TrialRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TrialRun({} for {})", self.kernel, self.kernel.problem())
    }
}
