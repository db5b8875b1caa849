//! The learner's data.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;

use super::effect::Effect;
use super::warnings::Warnings;
use crate::error::{Error, Result};
use crate::kernel::{Implementations, Problem};
use crate::message::{DeviceId, Statistics, Trial};
use crate::profile::ProfileData;
use crate::selector::budgeting::{Account, HostBudget, HostWork};
use crate::selector::context::Context;
use crate::selector::predicting::PredictionError;
use crate::selector::proving::StagedTrial;
use crate::selector::tuner::{DeviceTuner, ProblemTuner};

pub struct Learner {
    pub(super) context: Arc<Context>,
    pub(super) operations: HashMap<String, Arc<Implementations>>,
    pub(super) problems: IndexMap<Problem, ProblemEntry>,
    /// Problems that have had one job, and that learn on behalf of similar ones. The oldest first.
    pub(super) proxies: VecDeque<Problem>,
    pub(super) devices: Vec<DeviceBudget>,
    pub(super) host: HostBudget,
    /// What the calls since the last [`Self::charge_calls`] have done that `frozen` mode would not.
    pub(super) uncharged: Option<HostWork>,
    pub(super) are_compiles_held: bool,
    /// The number of samples so far, which is the learner's measure of how long ago something was.
    pub(super) samples: u64,
    pub(super) last_trial_id: u64,
    /// Whether the scheduler may start a trial that the budget pays for, or is running one.
    pub(super) is_trial_allowed: bool,
    /// The trials that wait for a stage's outcome, by id.
    pub(super) staged: HashMap<u64, StagedTrial>,
    /// Those of their stages that wait for the budget.
    pub(super) held_stages: Vec<Trial>,
    pub(super) is_stopping: bool,
    pub(super) warnings: Warnings,
    pub(super) random: fastrand::Rng,
    pub(super) effects: Vec<Effect>,
    pub(super) statistics: Statistics,
    pub(super) prediction_error: PredictionError,
    pub(super) new_shape_prediction_error: PredictionError,
    /// New quarantines, and problems that were forgotten before they were saved.
    pub(super) unsaved: ProfileData,
    /// Whether there has been a trial or a quarantine since the last save.
    pub needs_save: bool,
    /// Seconds since 1970. Its owner keeps this current, for the dates in the profile.
    pub unix_time: u64,
    /// The time since the runtime started. Its owner keeps this current, for the host's budget.
    pub uptime: Duration,
}

pub(super) struct ProblemEntry {
    pub tuner: ProblemTuner,
    /// [`Learner::samples`] at its latest sample.
    pub last_served: u64,
    /// Each device's time in the published plan.
    pub published_times: Vec<f64>,
    pub is_unsaved: bool,
}

impl ProblemEntry {
    pub fn update_published_times(&mut self) {
        self.published_times = self.tuner.devices.iter().map(DeviceTuner::time).collect();
    }
}

#[derive(Clone, Copy)]
pub(super) struct DeviceBudget {
    pub account: Account,
    /// [`Learner::samples`] at its latest sample.
    pub last_served: Option<u64>,
}

impl Learner {
    pub fn new(context: Arc<Context>) -> Self {
        let budget = |&balance: &f64| {
            let account = Account::carried_over(balance, context.max_trial());
            DeviceBudget { account, last_served: None }
        };
        Self {
            random: fastrand::Rng::with_seed(context.settings.seed),
            devices: context.saved_balances.iter().map(budget).collect(),
            host: HostBudget::new(context.settings.budget, context.max_trial()),
            uncharged: None,
            are_compiles_held: false,
            context,
            operations: HashMap::new(),
            problems: IndexMap::new(),
            proxies: VecDeque::new(),
            samples: 0,
            last_trial_id: 0,
            is_trial_allowed: false,
            staged: HashMap::new(),
            held_stages: Vec::new(),
            is_stopping: false,
            warnings: Warnings::default(),
            effects: Vec::new(),
            statistics: Statistics::default(),
            prediction_error: PredictionError::default(),
            new_shape_prediction_error: PredictionError::default(),
            unsaved: ProfileData::default(),
            needs_save: false,
            unix_time: 0,
            uptime: Duration::ZERO,
        }
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// The current kernels of a problem's operation.
    pub(super) fn implementations(&self, problem: &Problem) -> Result<&Arc<Implementations>> {
        match self.operations.get(problem.operation().name()) {
            Some(current) if Arc::ptr_eq(&current.operation, problem.operation()) => Ok(current),
            _ => Err(Error::call(format!(
                "{problem} is of another runtime, or of a signature that was replaced"
            ))),
        }
    }

    /// Publishes the plan of the problem with this index.
    pub(super) fn publish(&mut self, index: usize) {
        let entry = &mut self.problems[index];
        entry.update_published_times();
        if let Ok(route) = entry.tuner.route(&self.context) {
            self.effects.push(Effect::Publish(Arc::new(route)));
        }
        self.warnings.check_plan(&entry.tuner, &self.context, &mut self.effects);
    }

    pub(super) fn count_switch(&mut self, problem: &Problem, device: DeviceId) {
        self.statistics.switches += 1;
        self.effects.push(Effect::Switched(problem.clone(), device));
    }

    /// The whole runtime's account.
    pub(super) fn total(&self) -> Account {
        let mut total = Account::default();
        self.devices.iter().for_each(|device| total += device.account);
        total
    }
}
