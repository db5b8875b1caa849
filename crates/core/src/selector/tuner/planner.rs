//! Picks a problem's next trial, and checks that it can be paid for.

use fastrand::Rng;

use super::builder::{TrialBuilder, runner};
use super::device::DeviceTuner;
use super::problem::{MAX_TUNING_GAIN, ProblemTuner};
use super::trial_state::PendingTrial;
use crate::device::link::trial_transfer_seconds;
use crate::kernel::DeviceKind;
use crate::message::{DeviceId, Standing, Trial, TrialFunding, TrialPurpose};
use crate::selector::budgeting::{BudgetBucket, TrialCost, noise_reserve};
use crate::selector::context::Context;
use crate::selector::predicting::roofline;
use crate::selector::searching::weighted_effort;
use crate::selector::trial_kind::TrialKind;

pub(crate) struct TrialPlanner<'a> {
    pub tuner: &'a mut ProblemTuner,
    pub context: &'a Context,
    pub random: &'a mut Rng,
}

/// A trial that is wanted, but may not be affordable.
#[derive(Clone, Copy)]
struct Proposal {
    device: DeviceId,
    kind: TrialKind,
    bucket: BudgetBucket,
}

/// An audit that could be run now.
#[derive(Clone, Copy)]
struct Audit {
    device: DeviceId,
    candidate: usize,
    cost: TrialCost,
    /// How often the candidate has agreed with the reference at this shape.
    agreements: u32,
    /// Whether it can wait for the audits' own funds, however few the agreements.
    is_optional: bool,
}

impl TrialPlanner<'_> {
    /// The next trial, if one is due and can be paid for. `funds` gives what a device may spend.
    pub fn next_trial(&mut self, id: u64, funds: impl Fn(DeviceId) -> f64) -> Option<Trial> {
        /// The jobs timed before a first trial, so that a problem which does not recur costs
        /// nothing.
        const SAMPLES_BEFORE_TRIALS: usize = 3;

        let tuner = &mut *self.tuner;
        if tuner.problem().output_bytes() == 0 || self.context.max_trial() == 0.0 {
            tuner.trials.is_settled = true;
            return None;
        }
        let is_tuning = tuner.trials.is_tuning();
        let min_samples = if tuner.has_history || is_tuning { 1 } else { SAMPLES_BEFORE_TRIALS };
        if tuner.samples < min_samples || tuner.trials.pending.is_some() {
            return None;
        }

        let (proposal, funding) = if let Some((device, winner)) = tuner.due_upgrade() {
            let (kind, bucket) = (TrialKind::Prove(winner), BudgetBucket::Search);
            let funding = if is_tuning { TrialFunding::Caller } else { TrialFunding::Upgrade };
            (Proposal { device, kind, bucket }, funding)
        } else if self.context.is_frozen() || (!is_tuning && self.is_in_debt()) {
            return None;
        } else {
            (self.propose()?, if is_tuning { TrialFunding::Caller } else { TrialFunding::Budget })
        };

        let cost = self.builder(proposal.device).cost(proposal.kind)?;
        let credit = self.use_compile_credit(proposal);
        let funds = self.own_funds().min(funds(proposal.device)) + credit;
        if funding == TrialFunding::Budget
            && !cost.is_affordable(funds, self.reserve(proposal.device))
        {
            return None;
        }
        self.start(id, proposal, funding)
    }

    fn builder(&self, device: DeviceId) -> TrialBuilder<'_> {
        TrialBuilder::new(self.tuner, device, self.context)
    }

    fn is_in_debt(&self) -> bool {
        let credits = self.tuner.devices.iter().filter_map(|device| device.compile_credit);
        self.own_funds() + credits.map(|credit| credit.seconds).sum::<f64>() <= 0.0
    }

    /// While a reference serves that a rival has far outrun, the problem may borrow from the others as
    /// much as that rival would have saved so far. Otherwise one dear trial could hold it back for
    /// minutes, since its own jobs earn little until the rival serves.
    fn own_funds(&self) -> f64 {
        const MIN_SPEEDUP: f64 = 2.0;

        let ProblemTuner { account, devices, active, .. } = &*self.tuner;
        let share_saved = || {
            let candidates = &devices[active.as_ref()?.0].candidates;
            let time =
                candidates.serving().filter(|it| it.standing == Standing::Reference)?.time()?;
            let rival = candidates.fastest(candidates.rivals(self.context.max_trial()))?;
            let own = candidates[rival].time().filter(|own| MIN_SPEEDUP * own <= time)?;
            Some(1.0 - own / time)
        };
        account.balance() + share_saved().unwrap_or(0.0) * account.serving
    }

    /// The credit that a proposal may use. An audit, or another candidate's trial, ends the credit.
    fn use_compile_credit(&mut self, Proposal { device, kind, .. }: Proposal) -> f64 {
        let credit = &mut self.tuner.devices[device.0].compile_credit;
        credit
            .take_if(|it| it.candidate != kind.candidate() || matches!(kind, TrialKind::Audit(_)));
        credit.map_or(0.0, |credit| credit.seconds)
    }

    /// The first trial needs no reserve, since learning may be over its budget by one trial.
    fn reserve(&self, device: DeviceId) -> f64 {
        if self.tuner.account.learning > 0.0 {
            noise_reserve(&self.tuner.devices[device.0].candidates)
        } else {
            0.0
        }
    }

    /// Makes the proposed trial, or the forecast that must come first, and starts waiting for it.
    fn start(&mut self, id: u64, proposal: Proposal, funding: TrialFunding) -> Option<Trial> {
        let Proposal { device, kind, bucket } = proposal;
        let max_run = self.builder(device).max_run(kind);
        let (device, kind) = self.builder(device).forecast_needed(kind).unwrap_or((device, kind));
        let (steps, purpose) = self.builder(device).steps(kind, max_run)?;

        let ProblemTuner { task, devices, trials, .. } = &mut *self.tuner;
        let device = &mut devices[device.0];
        match kind {
            TrialKind::Forecast(_) => {}
            _ if bucket == BudgetBucket::Reviews => device.rechecks.reviews += 1,
            // The race asks for every other timing, even that of a new variant.
            TrialKind::Time(_) if device.next_in_race(self.context.max_trial()).is_none() => {
                device.rechecks.second_looks += 1
            }
            _ => {}
        }
        let candidate = runner(device, &device.candidates[kind.candidate()]);
        let upcoming = if trials.is_tuning() {
            let source = task.source(self.context, device.id);
            device.searches.look_ahead(&mut device.candidates, source, self.random)
        } else {
            Vec::new()
        };
        let is_small_only =
            matches!(purpose, TrialPurpose::Proof(_, scope) if !scope.may_run_in_full);
        trials.pending = Some(PendingTrial { id, kind, bucket, is_small_only });
        let problem = task.problem.clone();
        Some(Trial { id, problem, candidate, steps, purpose, funding, upcoming })
    }

    /// The most important trial. Audits come first, then races and searches, and reviews last.
    fn propose(&mut self) -> Option<Proposal> {
        /// The agreements at its own shape that a winner needs before the problem is settled. The
        /// second guards against a first job whose data happened to hide a fault.
        const AGREEMENTS_TO_SETTLE: u32 = 2;

        if self.tuner.lacks_neighbours {
            self.tuner.add_neighbours(self.context);
        }
        let (audit, is_tuning) = (self.possible_audit(), self.tuner.trials.is_tuning());
        if let Some(audit) = audit {
            if !is_tuning && audit.cost.total <= self.tuner.upkeep.audits {
                return Some(audit.paid_from(BudgetBucket::Audits));
            }
            // A winner that was proven only at another shape is checked here before anything else.
            if audit.is_needed_to_reach(1) {
                return Some(audit.paid_from(BudgetBucket::Search));
            }
        }

        for index in 0..self.tuner.devices.len() {
            let can_prove =
                !self.tuner.trials.is_roaming && self.builder(DeviceId(index)).can_prove_in_full();
            self.tuner.devices[index].candidates.can_prove_in_full = can_prove;
        }
        let (to_search, to_review) = self.devices_in_play();
        let mut deferred = None;
        for id in to_search {
            let source = self.tuner.task.source(self.context, id);
            let device = &mut self.tuner.devices[id.0];
            let mut kind = device.next_in_race(self.context.max_trial());
            // Once a device is stable, further timings are paid for as reviews.
            if let Some(TrialKind::Time(index)) = kind
                && device.is_stable()
                && !is_tuning
            {
                deferred.get_or_insert((id, index));
                continue;
            }
            if kind.is_none() && !device.is_settled {
                kind = device.next_in_search(source, !is_tuning, self.random);
            }
            if let Some(kind) = kind {
                return Some(Proposal { device: id, kind, bucket: BudgetBucket::Search });
            }
            device.is_settled = true;
            device.race.drift.has_slowed = false;
        }

        if let Some(audit) = audit
            && audit.is_needed_to_reach(AGREEMENTS_TO_SETTLE)
        {
            return Some(audit.paid_from(BudgetBucket::Search));
        }
        if !self.tuner.trials.is_settled {
            self.tuner.trials.is_settled = true;
            // Funds that built up during the search would otherwise be spent in a burst.
            self.tuner.upkeep.audits = self.tuner.upkeep.audits.min(0.0);
        }
        if is_tuning || self.tuner.upkeep.reviews <= 0.0 {
            return None;
        }
        let (device, index) = deferred.or_else(|| self.next_review(&to_review))?;
        self.review_if_funded(device, index)
    }

    /// An audit of the candidate that serves on the active device, unless that is a reference.
    fn possible_audit(&self) -> Option<Audit> {
        let device = &self.tuner.devices[self.tuner.active?.0];
        let candidate = device.candidates.serving?;
        let record = &device.candidates[candidate];
        if self.tuner.is_backing_off(device) || record.standing != Standing::Proven {
            return None;
        }
        let builder = self.builder(device.id);
        let cost = builder.cost(TrialKind::Audit(candidate))?;
        let is_optional = builder.may_skip_comparison(record, cost);
        Some(Audit {
            device: device.id,
            candidate,
            cost,
            agreements: record.agreements,
            is_optional,
        })
    }

    /// The next candidate to review. The devices take turns.
    fn next_review(&self, devices: &[DeviceId]) -> Option<(DeviceId, usize)> {
        let reviews: usize = self.tuner.devices.iter().map(|it| it.rechecks.reviews).sum();
        let first = devices[reviews.checked_rem(devices.len())?];
        let others = devices.iter().copied().filter(|&other| other != first);
        [first].into_iter().chain(others).find_map(|id| {
            let DeviceTuner { candidates, race, rechecks, .. } = &self.tuner.devices[id.0];
            let (is_idle, max_run) = (self.tuner.active != Some(id), self.context.max_trial());
            Some((
                id,
                rechecks.next_review(candidates, &race.drift.former_winners, is_idle, max_run)?,
            ))
        })
    }

    fn review_if_funded(&self, device: DeviceId, index: usize) -> Option<Proposal> {
        let (kind, candidates) = (TrialKind::Time(index), &self.tuner.devices[device.0].candidates);
        let cost = self.builder(device).cost(kind)?;
        // A device's only sample may have been a cold start, which would overstate the cost.
        let may_be_cheaper =
            candidates.serving == Some(index) && candidates[index].samples.len() == 1;
        if may_be_cheaper || cost.total <= self.tuner.upkeep.reviews {
            Some(Proposal { device, kind, bucket: BudgetBucket::Reviews })
        } else {
            None
        }
    }

    /// The devices that are worth a search, the most neglected first, and those worth a review.
    fn devices_in_play(&self) -> (Vec<DeviceId>, Vec<DeviceId>) {
        let (tuner, context) = (&*self.tuner, self.context);
        let reachable = tuner.devices.iter().filter(|it| tuner.is_within_reach(it.id, context));
        let serving = reachable.clone().filter(|device| device.candidates.serving.is_some());
        let times = serving.map(|it| (it.ranking_time(context), context.devices[it.id.0].kind));
        let (best, best_kind) =
            times.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((f64::MAX, DeviceKind::Cpu));
        // Jobs stay with their tensors until they have lost the time of a transfer. Trials before
        // then would spend the budget on a device that the jobs are about to leave.
        let may_yet_move = !tuner.trials.is_tuning()
            && tuner.account.serving < trial_transfer_seconds(tuner.problem().bytes());
        let could_catch_up = |device: &DeviceTuner, time: f64| {
            // A software GPU runs on the CPU's own cores, so it gets no benefit of the doubt.
            let is_software = context.devices[device.id.0].kind == DeviceKind::SoftwareGpu;
            let gain = if is_software { 1.0 } else { MAX_TUNING_GAIN };
            time / gain <= best || (tuner.active == Some(device.id) && !may_yet_move)
        };
        let (mut to_search, mut to_review) = (Vec::new(), Vec::new());
        for device in reachable.filter(|device| self.may_run_trials(device)) {
            let time = device.ranking_time(context);
            // A device that measured far worse than its roofline may only have had a cold start, or
            // a naive reference.
            let info = &context.devices[device.id.0];
            let roofline = roofline::handicap(info) * device.candidates.roofline;
            // The roofline is a mid-range device's, and the best one shows what else its kind can do.
            let is_like_the_best = info.kind == best_kind && info.kind != DeviceKind::SoftwareGpu;
            if !is_like_the_best && !could_catch_up(device, time.min(roofline)) {
                continue;
            }
            to_review.push(device.id);
            if could_catch_up(device, time) || device.has_variants_left(best) {
                to_search.push(device.id);
            }
        }
        let effort = |id: &DeviceId| {
            let device = &tuner.devices[id.0];
            weighted_effort(device.candidates.records.len(), device.time(), best)
        };
        to_search.sort_by(|a, b| effort(a).total_cmp(&effort(b)));
        (to_search, to_review)
    }

    fn may_run_trials(&self, device: &DeviceTuner) -> bool {
        /// A trial on another device moves the job's tensors there. A longer transfer than this
        /// must be saved up for, because a debt of that size would stop all other trials for long.
        const MAX_UNFUNDED_TRANSFER: f64 = 0.05;

        let (tuner, info) = (&*self.tuner, &self.context.devices[device.id.0]);
        let transfer = trial_transfer_seconds(tuner.problem().bytes());
        let can_reach = tuner.active == Some(device.id)
            || tuner.trials.is_tuning()
            || transfer <= tuner.account.balance().max(MAX_UNFUNDED_TRANSFER);
        can_reach
            && !tuner.is_backing_off(device)
            && self.context.constraints(tuner.problem()).all(|rule| rule.allows_device(info))
    }
}

impl Audit {
    fn is_needed_to_reach(self, agreements: u32) -> bool {
        !self.is_optional && self.agreements < agreements
    }

    fn paid_from(self, bucket: BudgetBucket) -> Proposal {
        Proposal { device: self.device, kind: TrialKind::Audit(self.candidate), bucket }
    }
}
