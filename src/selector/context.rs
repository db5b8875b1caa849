//! What the selector shares with the threads that submit: its settings, and what it knows across
//! shapes. With it, such a thread plans a new problem's first job without asking anybody.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dashmap::DashMap;
use indexmap::IndexSet;

use super::family::Family;
use super::study::Study;
use crate::config;
use crate::error::{Error, Result};
use crate::kernel::{ComputeKernel, Constraints, DeviceInfo, Fingerprint, Implementations};
use crate::kernel::{Point, Problem};
use crate::message::{Brief, DeviceId, Evidence, Ledger, Quarantine, Route, Scope};
use crate::profile::Profile;
use crate::proof::Verdict;

pub(crate) struct Context {
    pub devices: Vec<DeviceInfo>,
    pub settings: config::Selector,
    /// What earlier runs learned.
    pub(super) profile: Profile,
    pub(super) families: DashMap<String, Arc<Family>>,
    /// For each variant that has served or been found wrong, by its identity.
    pub(super) ledgers: DashMap<(DeviceId, Fingerprint), Arc<Ledger>>,
    /// Where a space is known as a list of points, as a recorded one is, that list.
    pub(super) listed: Option<IndexSet<Point>>,
    /// How many threads may work for a caller that tunes, or that asks for seeded data.
    pub tuning_threads: usize,
    /// The seconds that one run of a proof may take while a caller tunes.
    pub max_tuning_run: f64,
    /// Whether what is learned goes to a profile.
    pub is_saved: bool,
    pub paused: AtomicBool,
    /// Whether the budget has room for a guess that may not pay.
    pub(super) solvent: AtomicBool,
}

impl Context {
    pub fn new(devices: Vec<DeviceInfo>, settings: config::Selector, profile: Profile) -> Self {
        let ledgers = DashMap::new();
        for (index, device) in devices.iter().enumerate() {
            for (&identity, evidence) in
                profile.device(device).iter().flat_map(|entry| &entry.quarantines)
            {
                let ledger = Ledger::new(evidence.candidate.clone());
                *ledger.evidence.lock() = Some(evidence.clone());
                ledgers.insert((DeviceId(index), identity), Arc::new(ledger));
            }
        }
        let (families, listed, paused, solvent) = Default::default();
        Self {
            devices,
            settings,
            profile,
            families,
            ledgers,
            listed,
            tuning_threads: 1,
            is_saved: false,
            max_tuning_run: 0.0,
            paused,
            solvent,
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.settings.mode == config::Mode::Frozen
    }

    /// The route for a problem's first job.
    pub fn first_route(&self, problem: &Problem, all: &Arc<Implementations>) -> Result<Route> {
        Study::new(problem.clone(), all, self).route(self)
    }

    /// Where constraints leave nothing that may serve, proofs of a few candidates that they allow.
    pub fn first_proofs(
        &self,
        problem: &Problem,
        all: &Arc<Implementations>,
    ) -> Vec<(Brief, Scope)> {
        Study::new(problem.clone(), all, self).first_proofs(self)
    }

    /// Books one of [`Self::first_proofs`]. Fails unless it lets its candidate serve.
    pub fn accept(
        &self,
        brief: &Brief,
        scope: Scope,
        verdict: &Verdict,
        all: &Implementations,
    ) -> Result<()> {
        let (device, kernel) = (brief.candidate.device, &brief.candidate.kernel);
        let why = match verdict {
            Verdict::Agreed(passed) if passed.in_full || (passed.small && scope.is_any_shape) => {
                self.family(kernel.problem()).prove(
                    device,
                    kernel,
                    self.trust(device, all),
                    passed,
                );
                return Ok(());
            }
            Verdict::Wrong(why) | Verdict::Failed(why) => why.clone(),
            Verdict::Inconclusive(error) => format!("there is nothing to compare: {error}"),
            _ => "the reference gave nothing to compare on generated data".into(),
        };
        Err(Error::kernel(format!("{kernel} is not proven, so it cannot serve: {why}")))
    }

    /// Every quarantine that stands. `find` gives an operation's kernels.
    pub fn quarantines(
        &self,
        find: impl Fn(&str) -> Option<Arc<Implementations>>,
    ) -> Vec<Quarantine> {
        let ledgers =
            Vec::from_iter(self.ledgers.iter().map(|entry| (*entry.key(), entry.clone())));
        let describe = |((device, identity), ledger): (_, Arc<Ledger>)| {
            let operation = ledger.evidence.lock().as_ref()?.operation.clone();
            let evidence = self.evidence(device, identity, &*find(&operation)?)?;
            Some(ledger.quarantine(&self.devices[device.0].name, &evidence))
        };
        let mut found = Vec::from_iter(ledgers.into_iter().filter_map(describe));
        found.sort_by(|a, b| (&a.candidate, &a.device).cmp(&(&b.candidate, &b.device)));
        found
    }

    /// What bars a variant from a device. It is void once its witness is replaced or barred too.
    pub(super) fn evidence(
        &self,
        device: DeviceId,
        identity: Fingerprint,
        all: &Implementations,
    ) -> Option<Evidence> {
        let recorded = |identity| self.ledgers.get(&(device, identity))?.evidence.lock().clone();
        recorded(identity).filter(|evidence| {
            all.witnesses.contains(&evidence.against) && recorded(evidence.against).is_none()
        })
    }

    /// Identifies the references that a proof on a device rests on, less any that is barred there.
    pub(super) fn trust(&self, device: DeviceId, all: &Implementations) -> Fingerprint {
        all.witnesses
            .iter()
            .copied()
            .filter(|&identity| self.evidence(device, identity, all).is_some())
            .fold(all.trust, Fingerprint::and)
    }

    pub(super) fn ledger(
        &self,
        device: DeviceId,
        identity: Fingerprint,
        kernel: &ComputeKernel,
    ) -> Arc<Ledger> {
        self.ledgers
            .entry((device, identity))
            .or_insert_with(|| Arc::new(Ledger::new(kernel.to_string())))
            .clone()
    }

    pub(super) fn family(&self, problem: &Problem) -> Arc<Family> {
        let name = problem.family();
        let known = self.families.get(&name).map(|family| family.clone());
        known.unwrap_or_else(|| {
            let new = Arc::new(Family::new(
                &name,
                problem.operation().name(),
                &self.devices,
                &self.profile,
            ));
            self.families.entry(name).or_insert(new).clone()
        })
    }

    pub fn constraints<'a>(
        &'a self,
        problem: &'a Problem,
    ) -> impl Iterator<Item = &'a Constraints> {
        let all = self
            .settings
            .constraints
            .iter()
            .chain(&self.settings.pins)
            .chain(problem.constraints());
        all.filter(|constraints| constraints.apply_to(problem))
    }

    /// Whether one variant alone is allowed.
    pub fn is_pinned(&self, problem: &Problem) -> bool {
        self.constraints(problem).any(|rule| rule.kernel.is_some())
    }

    /// Whether a new shape may be served by a candidate that only might be the fastest.
    pub(super) fn may_explore(&self) -> bool {
        !self.is_frozen()
            && self.solvent.load(Ordering::Relaxed)
            && !self.paused.load(Ordering::Relaxed)
    }

    pub(super) fn max_trial(&self) -> f64 {
        self.settings.max_trial.as_secs_f64()
    }
}
