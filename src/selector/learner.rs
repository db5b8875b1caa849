//! The selector's pure core: samples and verdicts in, plans and trials out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;

use super::Context;
use super::budget::Account;
use super::explain::FIRST_SAMPLES;
use super::proof::Verdict;
use super::study::Study;
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Implementations, Problem, Value};
use crate::message::{DeviceId, KernelSelection, Plan, Sample, Trial};
use crate::profile::Profile;

/// Problems remembered. Past this, the half that was served longest ago is forgotten.
const MOST_STUDIES: usize = 8192;

/// The winners of this many similar problems are the first variants tried on a new one.
const NEIGHBOURS: usize = 3;

/// A plan is published again once a measured time has moved by this share.
const STALE: f64 = 0.1;

pub(super) enum Effect {
    Publish(Problem, Plan),
    /// Offer this trial to its problem's next job.
    Try(Trial),
    /// Take back the trial on offer.
    Withdraw(Problem),
    AllowTrial,
    Switched(Problem, DeviceId),
    Forget(Problem),
}

/// How a trial ended.
pub(super) struct Finding {
    pub candidate: Arc<ComputeKernel>,
    pub device: DeviceId,
    pub trial: u64,
    pub verdict: Verdict,
    /// The candidate's times on the real job.
    pub times: Vec<Duration>,
    pub cost: Duration,
}

struct Entry {
    study: Study,
    /// The learner's count of samples at its latest.
    last_served: u64,
    /// Each device's time in the plan that is out.
    published: Vec<Duration>,
}

pub(super) struct Learner {
    context: Arc<Context>,
    operations: HashMap<String, Arc<Implementations>>,
    studies: IndexMap<Problem, Entry>,
    account: Account,
    samples: u64,
    trials: u64,
    /// Whether the scheduler may start a trial, or has one running.
    trial_allowed: bool,
    random: fastrand::Rng,
    effects: Vec<Effect>,
}

impl Learner {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            random: fastrand::Rng::with_seed(context.seed),
            context,
            operations: HashMap::new(),
            studies: IndexMap::new(),
            account: Account::default(),
            samples: 0,
            trials: 0,
            trial_allowed: false,
            effects: Vec::new(),
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Makes these an operation's kernels. With none, the operation is gone.
    pub fn set_kernels(&mut self, all: Arc<Implementations>) {
        let name = all.operation.name();
        let earlier = match all.kernels.is_empty() {
            true => self.operations.remove(name),
            false => self.operations.insert(name.into(), all.clone()),
        };
        let Some(earlier) = earlier else { return };
        self.studies.retain(|problem, entry| {
            if !Arc::ptr_eq(problem.operation(), &earlier.operation) {
                return true;
            }
            let published = Arc::ptr_eq(&earlier.operation, &all.operation).then(|| {
                entry.study.revise(&all, &self.context);
                entry.publish(&self.context)
            });
            let published = published.flatten();
            let is_served = published.is_some();
            self.effects.push(Effect::Withdraw(problem.clone()));
            // Another reference may compute something else, so queued jobs keep the route they have.
            if !is_served || earlier.trust != all.trust {
                self.effects.push(Effect::Forget(problem.clone()));
            }
            self.effects.extend(published);
            is_served
        });
    }

    /// Hears that a problem has a route, which may have been made from kernels that are gone.
    pub fn hear_of(&mut self, problem: Problem) {
        if self.meet(&problem).is_none() {
            self.effects.push(Effect::Forget(problem));
        }
    }

    pub fn sample(&mut self, sample: &Sample) {
        let problem = sample.kernel.problem();
        let Some(index) = self.meet(problem) else {
            return;
        };
        self.samples += 1;
        let entry = &mut self.studies[index];
        let was_ready = entry.study.is_ready_for_trials();
        entry.last_served = self.samples;
        self.account += entry.study.sample(sample);

        let lane = &entry.study.lanes[sample.device.0];
        let young = lane.serving().is_some_and(|record| record.samples().len() <= FIRST_SAMPLES);
        if young
            || (lane.time().div_duration_f64(entry.published[sample.device.0]) - 1.0).abs() > STALE
        {
            self.effects.extend(entry.publish(&self.context));
        }
        if !was_ready && entry.study.is_ready_for_trials() {
            self.learn_from_neighbours(index);
        }
        self.advance(index);
    }

    pub fn conclude(&mut self, finding: Finding) {
        self.account.learning += finding.cost;
        self.trial_allowed = false;
        let Some((index, _, entry)) = self.studies.get_full_mut(finding.candidate.problem()) else {
            return;
        };
        if !entry.study.awaits(finding.trial) {
            return;
        }
        if let Some(lane) = entry.study.conclude(finding.verdict, &finding.times, finding.cost) {
            self.effects.push(Effect::Switched(finding.candidate.problem().clone(), lane.device));
        }
        self.effects.extend(entry.publish(&self.context));
        self.advance(index);
    }

    /// The choice on the device that served the problem last, or else on the fastest.
    pub fn explain(&self, problem: &Problem) -> Result<KernelSelection> {
        let (plan, active) = match self.studies.get(problem) {
            Some(entry) => (entry.study.plan(&self.context)?, entry.study.active),
            None => (
                Study::new(problem.clone(), self.kernels(problem)?, &self.context)
                    .plan(&self.context)?,
                None,
            ),
        };
        let choice = plan.iter().find(|choice| Some(choice.device.0) == active).unwrap_or(&plan[0]);
        Ok((*choice.selection).clone())
    }

    /// What this process has learned through trials.
    pub fn learned(&self) -> Profile {
        let mut profile = Profile::default();
        let studies = self.studies.values().map(|entry| &entry.study);
        for study in studies.filter(|study| !study.account.learning.is_zero()) {
            study.save(&mut profile, &self.context);
        }
        profile
    }

    fn kernels(&self, problem: &Problem) -> Result<&Implementations> {
        let kernels = self.operations.get(problem.operation().name());
        let ours = kernels.filter(|kernels| Arc::ptr_eq(&kernels.operation, problem.operation()));
        ours.map(Arc::as_ref).ok_or_else(|| {
            Error::call(format!(
                "{problem} is of another runtime, or of a signature that was replaced"
            ))
        })
    }

    /// The index of a problem's study, which begins now if the problem is new.
    fn meet(&mut self, problem: &Problem) -> Option<usize> {
        if let Some(index) = self.studies.get_index_of(problem) {
            return Some(index);
        }
        if self.studies.len() == MOST_STUDIES {
            self.studies.sort_by_cached_key(|_, entry| std::cmp::Reverse(entry.last_served));
            let forgotten = self.studies.drain(MOST_STUDIES / 2..);
            self.effects.extend(forgotten.map(|(problem, _)| Effect::Forget(problem)));
        }
        let study = Study::new(problem.clone(), self.kernels(problem).ok()?, &self.context);
        if study.lanes.iter().all(|lane| lane.serving.is_none()) {
            return None;
        }
        let published = study.lanes.iter().map(|lane| lane.time()).collect();
        Some(
            self.studies
                .insert_full(problem.clone(), Entry { study, last_served: self.samples, published })
                .0,
        )
    }

    fn advance(&mut self, index: usize) {
        if self.context.frozen {
            return;
        }
        self.trials += 1;
        let trial =
            self.studies[index].study.next_trial(self.trials, &self.context, &mut self.random);
        self.effects.extend(trial.map(Effect::Try));
        if !self.trial_allowed && self.account.is_solvent(self.context.budget) {
            self.trial_allowed = true;
            self.effects.push(Effect::AllowTrial);
        }
    }

    /// Has a study open with the variants that won on the most similar problems.
    fn learn_from_neighbours(&mut self, index: usize) {
        let problem = self.studies[index].study.problem.clone();
        for device in 0..self.context.devices.len() {
            let studies = self.studies.values().map(|entry| &entry.study);
            let mut winners: Vec<_> = studies
                .filter(|study| Arc::ptr_eq(study.problem.operation(), problem.operation()))
                .filter(|study| !study.account.learning.is_zero())
                .filter_map(|study| study.lanes[device].serving())
                .map(|winner| (distance(winner.kernel.problem(), &problem), winner.kernel.clone()))
                .collect();
            winners.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (_, winner) in winners.iter().take(NEIGHBOURS).rev() {
                let mut searches = self.studies[index].study.lanes[device].searches.iter_mut();
                if let Some(search) =
                    searches.find(|search| Arc::ptr_eq(&search.template, winner.template()))
                {
                    search.open_with(winner.point);
                }
            }
        }
    }
}

impl Entry {
    fn publish(&mut self, context: &Context) -> Option<Effect> {
        self.published = self.study.lanes.iter().map(|lane| lane.time()).collect();
        Some(Effect::Publish(self.study.problem.clone(), self.study.plan(context).ok()?))
    }
}

/// How unlike two problems of one operation are, in the logarithms of their values.
fn distance(a: &Problem, b: &Problem) -> f64 {
    let log = |value: &Value| Some((value.as_i64()?.unsigned_abs() as f64).ln_1p());
    let apart =
        |((_, a), (_, b))| log(a).zip(log(b)).map_or(f64::from(a != b), |(a, b)| (a - b).abs());
    a.values().zip(b.values()).map(apart).sum()
}
