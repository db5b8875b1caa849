//! The learner with no devices: a function says how long each run takes, and every kernel is right.
//!
//! It stands where the scheduler does, and decides nothing itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::Context;
use super::learner::{Effect, Learner};
use super::record::Record;
use super::search::{Field, Search};
use super::verdict::{Finding, Judgement};
use crate::config;
use crate::error::{Error, Result};
use crate::kernel::{Backend, ComputeKernel, DeviceInfo, DeviceKind, Implementations};
use crate::kernel::{KernelFile, Limits, Point, Problem, Target};
use crate::message::{Choice, DeviceId, Purpose, Routes, Sample, Sponsor, Standing, StepOutcome};
use crate::message::{Trial, TrialOutcome};
use crate::profile::Profile;
use crate::proof::{Passed, Verdict};

/// Runs a kernel, for a job or for a trial, and gives its time. With none, the kernel failed.
pub(crate) trait Runner: FnMut(&ComputeKernel, bool) -> Option<Duration> {}

impl<F: FnMut(&ComputeKernel, bool) -> Option<Duration>> Runner for F {}

pub(crate) struct Bench {
    pub all: Arc<Implementations>,
    context: Arc<Context>,
    pub(super) learner: Learner,
    pub(super) routes: Routes,
    trial_allowed: bool,
    /// The longest that the learner has taken over one sample or one trial.
    pub slowest_decision: Duration,
}

impl Bench {
    /// Each kernel in `toml` has `function = "none"`. `listed` has every point that may be tried.
    pub fn new(
        toml: &str,
        settings: config::Selector,
        listed: Option<IndexSet<Point>>,
    ) -> Result<Self> {
        let file = KernelFile::from_text("the table", toml).function("none", "1", |_| Ok(()));
        let all = Arc::new(Implementations::of(&file)?);

        let device = DeviceInfo {
            name: "table".into(),
            kind: DeviceKind::Cpu,
            target: Target::Cpu,
            backend: Backend::Native,
            features: Vec::new(),
            model: "table".into(),
            driver: String::new(),
            timestamps: true,
            pci_address: None,
            has_reset_timer: false,
            limits: Limits { max_threads: 1, ..Limits::NONE },
        };
        let context = Arc::new(Context {
            listed,
            ..Context::new(vec![device], settings, Profile::default())
        });
        let mut learner = Learner::new(context.clone());
        learner.set_kernels(all.clone());
        Ok(Self {
            all,
            context,
            learner,
            routes: Routes::new(),
            trial_allowed: false,
            slowest_decision: Duration::ZERO,
        })
    }

    /// Counts every kernel's default variant as proven at small shapes.
    pub fn prove_all(&self, at: &Problem) -> Result<()> {
        for kernel in self.all.kernels.values() {
            let variant = kernel.template().at(Point::DEFAULT, at, &self.context.devices[0])?;
            let passed =
                Passed { small: true, long: true, in_full: false, job: Some(at.clone().into()) };
            self.context.family(at).prove(DeviceId(0), &variant, self.all.trust, &passed);
        }
        Ok(())
    }

    /// Serves one job, with any trial that rides along.
    pub fn serve(&mut self, problem: &Problem, run: &mut impl Runner) -> Result<Choice> {
        if !self.routes.contains_key(problem) {
            self.decide(|learner| learner.hear_of(problem.clone()));
        }
        let route = self.routes.get(problem).map(|route| route.clone());
        let route = route.ok_or_else(|| Error::call(format!("nothing can run {problem}")))?;
        let choice = route.plan()[0].clone();
        let own =
            route.trial().take_if(|trial| self.trial_allowed || trial.sponsor != Sponsor::Budget);
        let trial = own.or_else(|| route.roaming.take(problem, |_| self.trial_allowed));
        let finding = trial.map(|trial| conduct(trial, run));
        self.trial_allowed &= finding.is_none();

        let (time, jobs) = (run(&choice.kernel, false), route.count_job(&choice));
        if let Some(finding) = finding {
            self.decide(|learner| learner.receive(Judgement::Closed(finding)));
        }
        if let Some((time, jobs)) = time.zip(jobs) {
            self.decide(|learner| {
                learner.sample(&Sample {
                    device: choice.device,
                    kernel: choice.kernel.clone(),
                    time,
                    jobs,
                })
            });
        }
        Ok(choice)
    }

    /// Runs the first kernel's search alone as `tune` does, but for just this many variants.
    pub fn search(&mut self, problem: &Problem, variants: usize, run: &mut impl Runner) {
        let template = self.all.kernels[0].template();
        let admit = |point| template.at(point, problem, &self.context.devices[0]).ok();
        let field = Field { listed: self.context.listed.as_ref(), admit: &admit, thrifty: false };
        let (mut search, mut records) = (Search::new(template.clone()), Vec::new());
        let mut random = fastrand::Rng::with_seed(self.context.settings.seed);
        while records.len() < variants {
            let started = Instant::now();
            let Some(variant) = search.propose(&records, &field, &mut random) else { return };
            self.slowest_decision = self.slowest_decision.max(started.elapsed());
            let mut record = Record::new(variant, Standing::Unproven);
            match run(&record.kernel, true) {
                Some(time) => record.add(time.as_secs_f64()),
                None => record.fail("it failed".into()),
            }
            records.push(record);
        }
    }

    fn decide<T>(&mut self, tell: impl FnOnce(&mut Learner) -> T) {
        let started = Instant::now();
        tell(&mut self.learner);
        self.slowest_decision = self.slowest_decision.max(started.elapsed());
        for effect in self.learner.take_effects() {
            self.trial_allowed |= matches!(effect.apply(&self.routes), Some(Effect::AllowTrial));
        }
    }
}

/// Smaller shapes have no recorded times, so here they cost nothing and foretell nothing.
fn conduct(trial: Trial, run: &mut impl Runner) -> Finding {
    let mut steps = Vec::new();
    for step in &trial.steps {
        let times: Option<Vec<_>> = (0..step.runs).map(|_| run(&step.kernel, true)).collect();
        let error = times.is_none().then(|| Error::kernel("it failed"));
        steps.push(StepOutcome { times: times.unwrap_or_default(), outputs: Vec::new(), error });
    }
    let mut cost: Duration = steps.iter().flat_map(|step| &step.times).sum();
    let job = trial.steps.last().map(|step| step.kernel.problem().clone()).map(Box::new);
    let verdict = match &trial.purpose {
        Purpose::Forecast(_) => Verdict::Forecast(None),
        Purpose::Audit(_) => Verdict::Agreed(Passed { job, ..Passed::default() }),
        Purpose::Proof(brief, scope) => {
            // With no inputs there is no hard data, and so just one round on generated data.
            let in_full = scope.may_run_in_full && !scope.is_any_shape;
            let runners = [&brief.reference, &brief.candidate].into_iter().filter(|_| in_full);
            cost += runners.filter_map(|runner| run(&runner.kernel, true)).sum();
            Verdict::Agreed(Passed { small: true, long: true, in_full, job })
        }
        Purpose::Timing | Purpose::Stage(_) => Verdict::Timed,
    };
    let finding = Finding::new(&TrialOutcome { trial, cost, steps, job: None, failure: None });
    if finding.verdict == Verdict::Timed { Finding { verdict, ..finding } } else { finding }
}
