//! What the selector shares with other threads: its settings, and what it knows across shapes.
//!
//! With it, a thread that submits can plan a new problem's first job without waiting for the
//! learner.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dashmap::DashMap;
use indexmap::IndexSet;

use super::family::Family;
use super::predicting::roofline;
use super::proving::{QuarantineTable, StagedTrial, TrialProgress};
use super::shipped::ShippedSearch;
use crate::data::{Executor, in_order};
use crate::kernel::{Constraints, DeviceInfo, DeviceKind, Fingerprint};
use crate::kernel::{Implementations, Point, Problem, Value};
use crate::message::{DeviceId, TrialOutcome};
use crate::profile::{self, DeviceEntry, LoadedProfile, ProfileData, ProfileReader};
use crate::route::Quarantine;
use crate::settings;

pub struct Context {
    pub devices: Vec<DeviceInfo>,
    /// For each device, whether it is on standby and no call has named it.
    pub(super) is_dormant: Vec<AtomicBool>,
    pub settings: settings::Selector,
    /// What other processes have learned.
    pub(super) profile: Arc<dyn ProfileReader>,
    /// What the profile files each device under.
    pub(super) device_keys: Vec<String>,
    /// The balance that an earlier process left each device.
    pub(super) saved_balances: Vec<f64>,
    /// How many processes have died during each variant's trials.
    pub(super) crashes: DashMap<(DeviceId, Fingerprint), u32>,
    pub(super) families: DashMap<String, Arc<Family>>,
    pub(super) quarantine_table: QuarantineTable,
    /// The only points that a search may try, when a table of recorded times is replayed.
    pub(super) listed_points: Option<IndexSet<Point>>,
    /// Gives the searches that come with the built-in kernels.
    pub shipped: fn() -> &'static [ShippedSearch],
    /// How many threads may work for a caller that tunes.
    pub tuning_threads: usize,
    /// Draws large data on that many threads.
    pub executor: Arc<Executor>,
    /// The seconds that one run of a proof may take while a caller tunes.
    pub max_tuning_run: f64,
    /// Whether what is learned goes to a profile.
    pub is_saved: bool,
    pub paused: AtomicBool,
    /// Whether the runtime's balance is positive.
    pub(super) has_spare_budget: AtomicBool,
    /// Whether the host's budget has room to predict the times of a new shape.
    pub(super) can_pay_for_predictions: AtomicBool,
}

impl Context {
    pub fn new(
        devices: Vec<DeviceInfo>,
        settings: settings::Selector,
        profile: ProfileData,
    ) -> Self {
        let start = profile.without_families(&devices);
        Self::with_reader(devices, settings, &start, Arc::new(LoadedProfile::new(profile)))
    }

    /// `start` has the devices' balances, quarantines and crashes. The rest of the profile is read
    /// when it is needed.
    pub fn with_reader(
        devices: Vec<DeviceInfo>,
        settings: settings::Selector,
        start: &ProfileData,
        profile: Arc<dyn ProfileReader>,
    ) -> Self {
        let balance = |info| start.device(info).and_then(|entry| entry.balance).unwrap_or(0.0);
        let context = Self {
            quarantine_table: QuarantineTable::restore(&devices, start),
            device_keys: devices.iter().map(profile::key).collect(),
            saved_balances: devices.iter().map(balance).collect(),
            crashes: DashMap::new(),
            is_dormant: devices.iter().map(|device| device.is_standby.into()).collect(),
            devices,
            settings,
            profile,
            families: DashMap::new(),
            listed_points: None,
            shipped: || &[],
            tuning_threads: 1,
            executor: Arc::new(in_order),
            max_tuning_run: 0.0,
            is_saved: false,
            paused: AtomicBool::new(false),
            has_spare_budget: AtomicBool::new(false),
            can_pay_for_predictions: AtomicBool::new(true),
        };
        for (index, info) in context.devices.iter().enumerate() {
            if let Some(entry) = start.device(info) {
                context.record_crashes(DeviceId(index), entry);
            }
        }
        context
    }

    pub(super) fn record_crashes(&self, device: DeviceId, entry: &DeviceEntry) {
        for (&identity, &count) in &entry.deaths {
            self.crashes.insert((device, identity), count);
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.settings.mode == settings::Mode::Frozen
    }

    /// Evaluates the stage that `staged` was waiting for, or without one, a trial's first runs.
    ///
    /// It can be slow, since it may read every output and generate large inputs.
    pub fn evaluate(&self, staged: Option<StagedTrial>, outcome: TrialOutcome) -> TrialProgress {
        if let Some(staged) = staged {
            return staged.resume(outcome);
        }
        let family = self.family(&outcome.trial.problem);
        // Only a real GPU's jobs leave the host's cores idle.
        let kind = self.devices[outcome.trial.candidate.device.0].kind;
        let has_idle_cores = matches!(kind, DeviceKind::DiscreteGpu | DeviceKind::IntegratedGpu);
        StagedTrial::start(outcome, &self.devices, self.settings.seed, |verifier| {
            verifier.is_unseedable = family.is_unseedable();
            verifier.hard_data = family.hard_data.clone();
            if has_idle_cores {
                verifier.executor = self.executor.clone();
            }
        })
    }

    /// Every quarantine that is in force. `find` gives an operation's kernels.
    pub fn quarantines(
        &self,
        find: impl Fn(&str) -> Option<Arc<Implementations>>,
    ) -> Vec<Quarantine> {
        let entries = self.quarantine_table.entries().into_iter();
        let mut found = Vec::from_iter(entries.filter_map(|((device, identity), usage)| {
            let operation = usage.evidence.lock().as_ref()?.operation.clone();
            let evidence = self.quarantine_table.evidence(device, identity, &*find(&operation)?)?;
            Some(usage.quarantine(&self.devices[device.0].name, &evidence))
        }));
        found.sort_by(|a, b| (&a.candidate, &a.device).cmp(&(&b.candidate, &b.device)));
        found
    }

    pub(super) fn family(&self, problem: &Problem) -> Arc<Family> {
        let name = problem.family();
        if let Some(family) = self.families.get(&name) {
            return family.clone();
        }
        let saved = self.device_keys.iter().map(|key| self.profile.family(key, &name));
        let family = Family::new(&name, problem.operation().name(), &self.devices, saved);
        self.families.entry(name).or_insert(Arc::new(family)).clone()
    }

    /// The constraints and pins that apply to a problem.
    pub fn constraints<'a>(
        &'a self,
        problem: &'a Problem,
    ) -> impl Iterator<Item = &'a Constraints> {
        let configured = self.settings.constraints.iter().chain(&self.settings.pins);
        configured.chain(problem.constraints()).filter(|rule| rule.applies_to(problem))
    }

    /// A job's [bucket](Problem::bucket), unless its exact shape matters: to a kernel's proof, or to
    /// which constraints apply.
    pub fn bucket(
        &self,
        problem: &Problem,
        scalars: Option<&[Value]>,
        implementations: &Implementations,
    ) -> Option<Problem> {
        let bucket = problem.bucket(scalars)?;
        let mut rules = (self.settings.constraints.iter().chain(&self.settings.pins))
            .chain(problem.constraints());
        let is_interchangeable = !self.settings.is_strict()
            && !problem.needs_real_data()
            && implementations.kernels.values().all(|kernel| kernel.template().any_shape())
            && rules.all(|rule| rule.applies_to(problem) == rule.applies_to(&bucket));
        is_interchangeable.then_some(bucket)
    }

    /// Whether a device may serve a problem. One on standby may if it has been named, by a call or
    /// by the problem's constraints, or if one of these kernels needs it.
    pub(super) fn is_available(
        &self,
        device: DeviceId,
        problem: &Problem,
        implementations: &Implementations,
    ) -> bool {
        let (info, mut kernels) = (&self.devices[device.0], implementations.kernels.values());
        !self.is_dormant[device.0].load(Ordering::Relaxed)
            || self.constraints(problem).any(|rule| rule.names_device(info))
            || kernels.any(|kernel| kernel.template().needs(info, &self.devices, Some(problem)))
    }

    pub(super) fn is_constrained(&self, problem: &Problem) -> bool {
        self.constraints(problem).next().is_some()
    }

    /// Whether only one variant is allowed.
    pub fn is_pinned(&self, problem: &Problem) -> bool {
        self.constraints(problem).any(|rule| rule.kernel.is_some())
    }

    /// Whether a new problem may take the host's time to choose among the winners of other shapes.
    pub fn may_predict(&self, problem: &Problem) -> bool {
        /// About the most seconds that a prediction takes. A long job earns that by itself.
        const COST: f64 = 500e-6;

        let earnings = |device| self.settings.budget * roofline::estimate(problem, device);
        self.can_pay_for_predictions.load(Ordering::Relaxed)
            || self.devices.iter().all(|device| earnings(device) >= COST)
    }

    /// Whether a new shape may be served by a candidate that only might be the fastest.
    pub(super) fn may_explore(&self) -> bool {
        !self.is_frozen()
            && self.has_spare_budget.load(Ordering::Relaxed)
            && !self.paused.load(Ordering::Relaxed)
    }

    pub(super) fn max_trial(&self) -> f64 {
        self.settings.max_trial.as_secs_f64()
    }
}
