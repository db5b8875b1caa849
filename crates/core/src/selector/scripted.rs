//! Drives the learner with no devices: a script says how long each run takes, and every kernel is
//! taken to be right. It takes the scheduler's place, and decides nothing itself.

use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;

use super::context::Context;
use super::learner::{Effect, Learner};
use super::measuring::CandidateRecord;
use super::proving::{TrialProgress, TrialResult};
use super::searching::{Domain, Search};
use super::source::CandidateSource;
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, DeviceInfo, DeviceKind, Implementations};
use crate::kernel::{Limits, Point, Problem};
use crate::message::{DeviceId, Sample, Standing, StepOutcome, TrialFunding, TrialPurpose};
use crate::message::{Trial, TrialOutcome};
use crate::profile::{DeviceEntry, ProfileData, ShapeEntry};
use crate::proof::{Passed, Verdict};
use crate::route::{Choice, Routes};
use crate::settings;

/// Given a kernel and whether the run is for a trial, returns its time, or `None` if it fails.
pub trait Script: FnMut(&ComputeKernel, bool) -> Option<Duration> {}

impl<F: FnMut(&ComputeKernel, bool) -> Option<Duration>> Script for F {}

pub struct ScriptedRuntime {
    pub implementations: Arc<Implementations>,
    context: Arc<Context>,
    pub(super) learner: Learner,
    pub(super) routes: Routes,
    is_trial_allowed: bool,
    /// Times the learner's decisions. By default it stands still.
    pub clock: Box<dyn Fn() -> Duration>,
    /// The longest that the learner has taken over one sample or one trial.
    pub slowest_decision: Duration,
}

impl ScriptedRuntime {
    /// Each kernel in `toml` has `function = "none"`. `listed` has every point that may be tried.
    pub fn new(
        toml: &str,
        settings: settings::Selector,
        listed: Option<IndexSet<Point>>,
        profile: ProfileData,
    ) -> Result<Self> {
        let parsed = Implementations::of_function("the table", toml, |_| Ok(()));
        let implementations = Arc::new(parsed?);

        let context = Arc::new(Context {
            listed_points: listed,
            ..Context::new(vec![device(DeviceKind::Cpu)], settings, profile)
        });
        let mut learner = Learner::new(context.clone());
        learner.set_kernels(implementations.clone());
        Ok(Self {
            implementations,
            context,
            learner,
            routes: Routes::new(),
            is_trial_allowed: false,
            clock: Box::new(|| Duration::ZERO),
            slowest_decision: Duration::ZERO,
        })
    }

    /// Counts every kernel's default variant as proven at small shapes.
    pub fn prove_all(&self, at: &Problem) -> Result<()> {
        for kernel in self.implementations.kernels.values() {
            let variant = kernel.template().at(Point::DEFAULT, at, &self.context.devices[0])?;
            let passed =
                Passed { small: true, long: true, in_full: false, job: Some(at.clone().into()) };
            self.context.family(at).record_proof(
                DeviceId(0),
                &variant,
                self.implementations.reference_identities[0],
                &passed,
            );
        }
        Ok(())
    }

    /// Serves one job, and runs any trial that is on offer to it.
    pub fn serve(&mut self, problem: &Problem, run: &mut impl Script) -> Result<Choice> {
        if !self.routes.contains_key(problem) {
            let may_predict = self.context.may_predict(problem);
            self.decide(|learner| learner.add_problem(problem.clone(), may_predict));
        }
        let route = self.routes.get(problem).map(|route| route.clone());
        let route = route.ok_or_else(|| Error::call(format!("nothing can run {problem}")))?;
        let choice = route.plan()[0].clone();
        let own = route
            .trial()
            .take_if(|trial| self.is_trial_allowed || trial.funding != TrialFunding::Budget);
        let trial = own.or_else(|| route.family_slot.take(problem, |_| self.is_trial_allowed));
        let result = trial.map(|trial| run_trial(trial, run));
        self.is_trial_allowed &=
            result.as_ref().is_none_or(|it| it.funding != TrialFunding::Budget);

        let (time, jobs) = (run(&choice.kernel, false), route.count_job(&choice, false));
        if let Some(result) = result {
            self.decide(|learner| learner.record_progress(TrialProgress::Finished(result)));
        }
        if let Some((time, jobs)) = time.zip(jobs) {
            self.decide(|learner| {
                learner.record_sample(&Sample {
                    device: choice.device,
                    kernel: choice.kernel.clone(),
                    time,
                    jobs,
                    replay_on_cpu: None,
                })
            });
        }
        Ok(choice)
    }

    /// Runs only the first kernel's search, with no budget, for this many variants. Returns what
    /// it would leave in a profile.
    pub fn search(
        &mut self,
        problem: &Problem,
        variants: usize,
        run: &mut impl Script,
    ) -> DeviceEntry {
        let (context, implementations) = (&*self.context, &*self.implementations);
        let (family, kernel) = (&*context.family(problem), &implementations.kernels[0]);
        let source =
            CandidateSource { context, problem, implementations, family, device: DeviceId(0) };
        let (mut search, mut records) = (Search::new(kernel.template().clone()), Vec::new());
        let mut random = fastrand::Rng::with_seed(context.settings.seed);
        while records.len() < variants {
            let domain = Domain {
                listed: context.listed_points.as_ref(),
                admit: &|point| source.variant(kernel, point).ok(),
                history: &|| source.past_searches(kernel, &records),
                is_budgeted: false,
            };
            let started = (self.clock)();
            let Some(variant) = search.propose(&records, &domain, &mut random) else { break };
            self.slowest_decision = self.slowest_decision.max((self.clock)() - started);
            let mut record = CandidateRecord::new(variant, Standing::Unproven);
            match run(&record.kernel, true) {
                Some(time) => record.add_sample(time.as_secs_f64()),
                None => record.fail("it failed".into()),
            }
            records.push(record);
        }

        let candidates = records.iter().map(|record| record.save(false)).collect();
        let shape = ShapeEntry { extents: problem.extents(), candidates, ..ShapeEntry::default() };
        let mut entry = DeviceEntry::default();
        let shapes = &mut entry.family_mut(&family.name, problem.operation().name()).shapes;
        shapes.insert(problem.to_string(), shape);
        entry
    }

    fn decide<T>(&mut self, call: impl FnOnce(&mut Learner) -> T) {
        let started = (self.clock)();
        call(&mut self.learner);
        self.slowest_decision = self.slowest_decision.max((self.clock)() - started);
        for effect in self.learner.take_effects() {
            self.is_trial_allowed |= matches!(effect.apply(&self.routes), Some(Effect::AllowTrial));
        }
    }
}

/// A device that accepts host functions, whatever its kind.
pub(super) fn device(kind: DeviceKind) -> DeviceInfo {
    DeviceInfo {
        model: "table".into(),
        driver: String::new(),
        timestamps: true,
        limits: Limits { max_threads: 1, ..Limits::NONE },
        ..DeviceInfo::new("table", kind)
    }
}

/// The script has no times for smaller shapes, so rounds at those are free and give no forecast.
pub(super) fn run_trial(trial: Trial, run: &mut impl Script) -> TrialResult {
    let mut steps = Vec::new();
    for step in &trial.steps {
        let times: Option<Vec<_>> = (0..step.runs).map(|_| run(&step.kernel, true)).collect();
        let error = if times.is_none() { Some(Error::kernel("it failed")) } else { None };
        steps.push(StepOutcome { times: times.unwrap_or_default(), outputs: Vec::new(), error });
    }
    let mut cost: Duration = steps.iter().flat_map(|step| &step.times).sum();
    let job = trial.steps.last().map(|step| step.kernel.problem().clone()).map(Box::new);
    let verdict = match &trial.purpose {
        TrialPurpose::Forecast(_) => Verdict::Forecast(None),
        TrialPurpose::Audit(_) => Verdict::Agreed(Passed { job, ..Passed::default() }),
        TrialPurpose::Proof(comparison, scope) => {
            // With no inputs there is no hard data, and so just one round on generated data.
            let in_full = scope.may_run_in_full && !scope.is_any_shape;
            if in_full {
                for runner in [&comparison.reference, &comparison.candidate] {
                    cost += run(&runner.kernel, true).unwrap_or_default();
                }
            }
            Verdict::Agreed(Passed { small: true, long: true, in_full, job })
        }
        TrialPurpose::Timing | TrialPurpose::Stage(_) => Verdict::Timed,
    };
    let result = TrialResult::new(&TrialOutcome { trial, cost, steps, job: None, failure: None });
    if result.verdict == Verdict::Timed { TrialResult { verdict, ..result } } else { result }
}
