//! The selector's pure core: samples and verdicts in, plans and trials out.

mod inquiries;
mod report;
mod revise;
mod warnings;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use indexmap::IndexMap;

use super::Context;
use super::budget::Account;
use super::explain::FIRST_SAMPLES;
use super::lane::Lane;
use super::study::Study;
use super::verdict::{Finding, Inquiry};
use crate::error::{Error, Result};
use crate::kernel::{Implementations, Problem, Target};
use crate::message::{DeviceId, KernelSelection, Ledger, Route, Sample};
use crate::message::{Drift, Sponsor, Statistics, Trial};
use crate::profile::Profile;
use crate::proof::Verdict;
use report::Misses;

/// Problems remembered. Past this, the half that was served longest ago is forgotten.
const MOST_STUDIES: usize = 8192;

/// A problem that is met once is saved only among this few, since short runs must add up to a
/// search, but a stream of new shapes must not fill the profile.
const FEW_STUDIES: usize = 16;

/// Problems that were met once, and that run trials for those near them.
const MOST_HOSTS: usize = 256;

/// A plan is published again once a measured time has moved by this share.
const STALE: f64 = 0.1;

/// A sample that is off by this factor has the next few jobs all timed, unless it is a GPU's and is
/// off by fewer seconds than timing one costs there.
const SURPRISE: f64 = 1.5;
const TRIFLE: f64 = 10e-6;

/// A device that has given no sample among this many is idle, and a trial there delays nothing.
const IDLE: u64 = 1000;

pub(super) enum Effect {
    /// Make this route's plan the problem's.
    Publish(Arc<Route>),
    /// Offer this trial to its problem's next job.
    Try(Trial),
    /// Run this stage of a trial that is under way.
    Run(Trial),
    Concluded(Box<Finding>),
    /// Take back the trial on offer.
    Withdraw(Problem),
    TimeNext(Problem, u32),
    AllowTrial,
    Switched(Problem, DeviceId),
    Drifted(DeviceId, Drift),
    Quarantined(DeviceId, Arc<Ledger>),
    Warn(String),
    Forget(Problem),
}

struct Entry {
    study: Study,
    /// The learner's count of samples at its latest.
    last_served: u64,
    /// Each device's seconds in the plan that is out.
    published: Vec<f64>,
    is_unsaved: bool,
}

#[derive(Default, Clone, Copy)]
struct Device {
    account: Account,
    last_served: Option<u64>,
}

pub(super) struct Learner {
    context: Arc<Context>,
    operations: HashMap<String, Arc<Implementations>>,
    studies: IndexMap<Problem, Entry>,
    hosts: VecDeque<Problem>,
    devices: Vec<Device>,
    samples: u64,
    trials: u64,
    /// Whether the scheduler may start a trial, or has one running.
    trial_allowed: bool,
    /// Trials that are under way, by id, and those of their stages that wait for the budget.
    inquiries: HashMap<u64, Inquiry>,
    held_stages: Vec<Trial>,
    is_stopping: bool,
    /// What there has been a warning about.
    warned: HashSet<String>,
    random: fastrand::Rng,
    effects: Vec<Effect>,
    statistics: Statistics,
    /// For all jobs, and for the first of each new shape.
    misses: [Misses; 2],
    /// Studies that were forgotten before they were saved, and new quarantines.
    unsaved: Profile,
    pub has_news: bool,
    /// Seconds since 1970, as its owner last said.
    pub now: u64,
}

impl Learner {
    pub fn new(context: Arc<Context>) -> Self {
        let device = |info| {
            // At most one trial's worth, which is what a run may be over its budget by.
            let carried = context
                .profile
                .device(info)
                .and_then(|entry| entry.balance)
                .unwrap_or(0.0)
                .min(context.max_trial());
            Device { account: Account { earned: carried, ..Account::default() }, last_served: None }
        };
        Self {
            random: fastrand::Rng::with_seed(context.settings.seed),
            devices: context.devices.iter().map(device).collect(),
            context,
            operations: HashMap::new(),
            studies: IndexMap::new(),
            hosts: VecDeque::new(),
            samples: 0,
            trials: 0,
            trial_allowed: false,
            inquiries: HashMap::new(),
            held_stages: Vec::new(),
            is_stopping: false,
            warned: HashSet::new(),
            effects: Vec::new(),
            statistics: Statistics::default(),
            misses: Default::default(),
            unsaved: Profile::default(),
            has_news: false,
            now: 0,
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Hears that a problem has a route, which may have been made from what no longer holds.
    pub fn hear_of(&mut self, problem: Problem) {
        match self.meet(&problem) {
            Some(index) => self.publish(index),
            None => self.effects.push(Effect::Forget(problem)),
        }
    }

    /// Hears that a caller has begun to tune a problem, or has ended.
    pub fn count_tuner(&mut self, problem: Problem, begins: bool) {
        let Some(index) = self.meet(&problem) else { return };
        let study = &mut self.studies[index].study;
        study.agenda.count_tuner(begins);
        for lane in study.lanes.iter_mut().filter(|_| begins) {
            lane.adopt(study.subject.scene(&self.context, lane.device));
        }
        self.effects.push(Effect::Withdraw(problem));
        self.publish(index);
    }

    /// Returns what the jobs that it stands for took and saved.
    pub fn sample(&mut self, sample: &Sample) -> Account {
        let Some(index) = self.meet(sample.kernel.problem()).filter(|_| !sample.time.is_zero())
        else {
            return Account::default();
        };
        self.samples += 1;
        let (entry, device) = (&mut self.studies[index], sample.device.0);
        let is_first = entry.study.samples == 0;
        let miss = (sample.time.as_secs_f64() / entry.published[device]).ln().abs();
        match entry.study.lanes[device].serving() {
            Some(record) if record.time().is_some() => self.misses[0].add(miss),
            Some(record) if record.predicted.is_some() => self.misses[1].add(miss),
            _ => {}
        }
        let is_trifle = self.context.devices[device].target == Target::Gpu
            && (sample.time.as_secs_f64() - entry.published[device]).abs() < TRIFLE;
        if miss > SURPRISE.ln() && !is_trifle && sample.jobs > 1 {
            self.effects
                .push(Effect::TimeNext(sample.kernel.problem().clone(), FIRST_SAMPLES as u32));
        }

        let booked = self.book(index, sample, false);
        self.devices[device].account += booked;
        self.devices[device].last_served = Some(self.samples);
        let study = &mut self.studies[index].study;
        if booked.earned < 0.0
            && study.account.balance() < 0.0
            && !self.context.is_frozen()
            && study.lanes[device].fall_back()
        {
            self.count_switch(sample.kernel.problem(), sample.device);
            self.publish(index);
        }
        self.advance(index);
        if let Some(host) = is_first.then(|| self.host_for(index)).flatten() {
            self.book(host, sample, true);
            self.advance(host);
        }
        self.release_stages();
        booked
    }

    fn conclude(&mut self, finding: Finding) {
        self.statistics.trials += 1;
        self.statistics.audits += u64::from(finding.is_audit);
        if finding.sponsor == Sponsor::Budget {
            self.devices[finding.device.0].account.learning += finding.cost;
            self.trial_allowed = false;
        }
        self.warn_of(&finding);
        let mut overruled = None;
        if let Some((index, _, entry)) = self.studies.get_full_mut(&finding.problem) {
            let before = entry.study.lanes[finding.device.0].serving;
            entry.study.conclude(&finding, &self.context);
            let lane = &mut entry.study.lanes[finding.device.0];
            overruled = lane.reference().map(|record| record.kernel.clone());
            if let Some(drift) = lane.pace.found.take() {
                match drift {
                    Drift::Device => self.statistics.device_drifts += 1,
                    Drift::Candidate => self.statistics.candidate_drifts += 1,
                }
                self.effects.push(Effect::Drifted(finding.device, drift));
            }
            entry.is_unsaved = true;
            if lane.serving != before {
                self.count_switch(&finding.problem, finding.device);
            }
            self.has_news = true;
            self.publish(index);
        }
        match (&finding.verdict, finding.witness, overruled) {
            (Verdict::Wrong(why), Some(witness), _) => {
                self.quarantine(finding.device, &finding.candidate, witness, why)
            }
            (Verdict::ReferenceWrong(why, second), _, Some(reference)) => {
                self.quarantine(finding.device, &reference, *second, why)
            }
            _ => {}
        }
        if let Some(index) = self.studies.get_index_of(&finding.problem) {
            self.advance(index);
        }
        self.effects.push(Effect::Concluded(finding.into()));
    }

    pub fn explain(&self, problem: &Problem) -> Result<KernelSelection> {
        match self.studies.get(problem) {
            Some(entry) => entry.study.explain(&self.context),
            None => Study::new(problem.clone(), self.kernels(problem)?, &self.context)
                .explain(&self.context),
        }
    }

    fn kernels(&self, problem: &Problem) -> Result<&Arc<Implementations>> {
        let kernels = self.operations.get(problem.operation().name());
        let ours = kernels.filter(|kernels| Arc::ptr_eq(&kernels.operation, problem.operation()));
        ours.ok_or_else(|| {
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
            self.forget_half();
        }
        let study = Study::new(problem.clone(), self.kernels(problem).ok()?, &self.context);
        study.lanes.iter().find(|lane| lane.serving.is_some())?;
        let published = study.lanes.iter().map(Lane::time).collect();
        let entry = Entry { study, last_served: self.samples, published, is_unsaved: false };
        Some(self.studies.insert_full(problem.clone(), entry).0)
    }

    fn forget_half(&mut self) {
        self.studies.sort_by_cached_key(|_, entry| {
            std::cmp::Reverse((entry.study.agenda.is_tuning(), entry.last_served))
        });
        self.set_aside(MOST_STUDIES / 2);
        self.effects.extend(
            self.studies.drain(MOST_STUDIES / 2..).map(|(problem, _)| Effect::Forget(problem)),
        );
        if self.context.families.len() > MOST_STUDIES / 2 {
            self.context.families.retain(|_, family| Arc::strong_count(family) > 1);
        }
    }

    /// Gives a study a sample, which may be `lent` by a near problem.
    fn book(&mut self, index: usize, sample: &Sample, lent: bool) -> Account {
        let (are_few, entry) = (self.studies.len() <= FEW_STUDIES, &mut self.studies[index]);
        let booked = entry.study.sample(sample, &self.context);
        (entry.last_served, entry.study.agenda.roams) = (self.samples, lent);
        let is_kept = entry.study.is_learned || entry.study.samples > 1 || are_few;
        entry.is_unsaved |= is_kept && !self.context.is_frozen();

        let lane = &entry.study.lanes[sample.device.0];
        let is_young = lane.serving().is_some_and(|record| record.samples.len() <= FIRST_SAMPLES);
        if is_young || (lane.time() / entry.published[sample.device.0] - 1.0).abs() > STALE {
            self.publish(index);
        }
        booked
    }

    /// The study that learns for a problem which has just had its first job. With none near, that
    /// problem's own becomes one.
    fn host_for(&mut self, index: usize) -> Option<usize> {
        let own = &self.studies[index].study;
        if self.context.is_frozen() || self.context.settings.is_strict() || own.is_learned {
            return None;
        }
        let near = self
            .hosts
            .iter()
            .rev()
            .filter(|host| host.is_near(own.problem()))
            .filter_map(|host| self.studies.get_full(host));
        // One whose own jobs repeat has its trials on offer to those alone.
        let mut able = near.filter(|(other, _, entry)| {
            *other != index
                && (entry.study.agenda.roams || entry.study.samples == 1)
                && Arc::ptr_eq(&entry.study.subject.family, &own.subject.family)
        });
        let host = able.next().map(|(index, ..)| index);
        if host.is_none() {
            self.hosts.push_back(own.problem().clone());
            self.hosts.drain(..self.hosts.len().saturating_sub(MOST_HOSTS));
        }
        host
    }

    fn count_switch(&mut self, problem: &Problem, device: DeviceId) {
        self.statistics.switches += 1;
        self.effects.push(Effect::Switched(problem.clone(), device));
    }

    fn publish(&mut self, index: usize) {
        let entry = &mut self.studies[index];
        entry.published = entry.study.lanes.iter().map(Lane::time).collect();
        self.effects.extend(entry.study.route(&self.context).map(Arc::new).map(Effect::Publish));
        self.warn_of_unproven(index);
    }

    fn advance(&mut self, index: usize) {
        if self.context.is_frozen() && self.studies[index].study.upgrade().is_none() {
            return;
        }
        let total = self.total().balance();
        self.context.solvent.store(total > 0.0, Ordering::Relaxed);
        let funds = |device: DeviceId| match self.devices[device.0] {
            Device { account, last_served: Some(last) } if self.samples - last < IDLE => {
                total.min(account.balance())
            }
            _ => total,
        };
        self.trials += 1;
        let entry = &mut self.studies[index];
        let trial = entry.study.next_trial(self.trials, &self.context, funds, &mut self.random);
        let is_paid = total > 0.0 || trial.as_ref().is_some_and(|it| it.sponsor == Sponsor::Budget);
        match trial {
            Some(trial) if entry.study.agenda.roams => {
                let displaced = entry.study.subject.family.roaming.trial.lock().replace(trial);
                if let Some((trial, entry)) = displaced
                    .and_then(|trial| Some((trial.id, self.studies.get_mut(&trial.problem)?)))
                {
                    entry.study.agenda.cancel(trial);
                }
            }
            trial => self.effects.extend(trial.map(Effect::Try)),
        }
        if !self.trial_allowed && is_paid {
            self.trial_allowed = true;
            self.effects.push(Effect::AllowTrial);
        }
    }

    fn total(&self) -> Account {
        let mut total = Account::default();
        self.devices.iter().for_each(|device| total += device.account);
        total
    }
}
