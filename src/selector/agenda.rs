//! Which trial a study runs next, and whether it can pay for it.

use fastrand::Rng;

use super::contest::Move;
use super::lane::attention;
use super::study::Study;
use super::trials::Cost;
use super::verdict::Finding;
use super::{Context, prior};
use crate::kernel::DeviceKind;
use crate::message::{DeviceId, Purpose, Sponsor, Standing, Trial};
use crate::proof::TRANSFER_BYTES_PER_SECOND;

/// Jobs timed before the first trial, so that a problem which is met once costs nothing.
const SAMPLES_BEFORE_TRIALS: usize = 3;

/// Tuning seldom gains more than this, so a device that is further behind gets no trials.
const MOST_GAIN: f64 = 4.0;

/// The share of serving time that goes to audits, and the same again to reviews.
const UPKEEP: f64 = 0.002;

/// A winner must have agreed at its shape this often before its search counts as stopped.
const EARLY_AGREEMENTS: u32 = 2;

/// A trial's cost is foreseen from its kernels' best runs, so it may be this many times that.
const OVERRUN: f64 = 1.25;

/// The seconds of transfers that a trial may take before they are saved up for.
const MOST_UNPAID_MOVE: f64 = 0.05;

/// What pays for a trial, beside the budget as a whole.
#[derive(Clone, Copy, PartialEq)]
enum Purse {
    Search,
    Audits,
    Reviews,
}

/// The trial that a study is waiting for.
#[derive(Clone, Copy)]
pub(super) struct Pending {
    trial: u64,
    pub next: Move,
    /// Whether it is a proof that can run at no more than small shapes.
    pub is_partial: bool,
    purse: Purse,
}

#[derive(Default)]
pub(super) struct Agenda {
    pending: Option<Pending>,
    /// The trial that was on offer when a tuner came or went. If it had begun, it still counts.
    withdrawn: Option<Pending>,
    /// The seconds in the purses for audits and reviews.
    audits: f64,
    reviews: f64,
    /// Whether nothing is left to search or to settle.
    pub is_settled: bool,
    /// Whether the latest sample was a near problem's, so that its own jobs may never come.
    pub roams: bool,
    /// Callers that are tuning the problem.
    tuners: u32,
}

impl Agenda {
    pub fn is_tuning(&self) -> bool {
        self.tuners > 0
    }

    pub fn count_tuner(&mut self, begins: bool) {
        self.tuners = if begins { self.tuners + 1 } else { self.tuners.saturating_sub(1) };
        (self.withdrawn, self.is_settled) = (self.pending.take().or(self.withdrawn), false);
    }

    /// Gives up on the trial that is on offer, and looks at everything again.
    pub fn reopen(&mut self) {
        (self.pending, self.withdrawn, self.is_settled) = (None, None, false);
    }

    pub fn cancel(&mut self, trial: u64) {
        self.pending.take_if(|pending| pending.trial == trial);
    }

    /// A reference needs no audits, so what it serves does not pay for any.
    pub fn earn(&mut self, serving: f64, standing: &Standing, context: &Context) {
        let earned = serving * UPKEEP.min(context.settings.budget / 4.0);
        self.audits += if *standing == Standing::Reference { 0.0 } else { earned };
        self.reviews += if self.is_settled { earned } else { 0.0 };
    }

    pub fn conclude(&mut self, finding: &Finding) -> Option<Pending> {
        let is_it = |pending: &mut Pending| pending.trial == finding.trial;
        let pending = self.pending.take_if(is_it).or_else(|| self.withdrawn.take_if(is_it))?;
        match pending.purse {
            Purse::Search => {}
            Purse::Audits => self.audits -= finding.cost,
            Purse::Reviews => self.reviews -= finding.cost,
        }
        Some(pending)
    }
}

impl Study {
    /// The next trial, if one is due and can be paid for. `funds` is what a device may spend.
    pub fn next_trial(
        &mut self,
        id: u64,
        context: &Context,
        funds: impl Fn(DeviceId) -> f64,
        random: &mut Rng,
    ) -> Option<Trial> {
        let (is_tuning, balance) = (self.agenda.is_tuning(), self.account.balance());
        let is_ready =
            self.samples >= if self.is_learned || is_tuning { 1 } else { SAMPLES_BEFORE_TRIALS };
        let has_no_trials = self.problem().output_bytes() == 0 || context.max_trial() == 0.0;
        self.agenda.is_settled |= has_no_trials;
        if !is_ready || self.agenda.pending.is_some() || has_no_trials {
            return None;
        }
        let compiles = self.lanes.iter().filter_map(|lane| lane.contest.compiled);
        let is_in_debt = balance + compiles.map(|(_, seconds)| seconds).sum::<f64>() <= 0.0;
        let (lane, next, purse, sponsor) = match self.upgrade() {
            Some((lane, next)) if !is_tuning => (lane, next, Purse::Search, Sponsor::Upgrade),
            Some((lane, next)) => (lane, next, Purse::Search, Sponsor::Caller),
            None if context.is_frozen() || (is_in_debt && !is_tuning) => return None,
            None => {
                let (lane, next, purse) = self.next_move(context, random)?;
                (lane, next, purse, if is_tuning { Sponsor::Caller } else { Sponsor::Budget })
            }
        };
        let cost = self.cost(&self.lanes[lane], next, context)?;
        // So that learning is never over its budget by more than one trial. Once it has had that
        // one, it also leaves room for the noise in what runs have cost and will cost.
        let reserve = if self.account.learning > 0.0 { self.lanes[lane].noise() } else { 0.0 };
        let compiled = &mut self.lanes[lane].contest.compiled;
        compiled.take_if(|(index, _)| *index != next.index() || matches!(next, Move::Audit(_)));
        let credit = compiled.map_or(0.0, |(_, seconds)| seconds);
        if sponsor == Sponsor::Budget
            && balance.min(funds(DeviceId(lane))) + credit
                <= OVERRUN * (cost.all - cost.longest) + reserve
        {
            return None;
        }
        let limit = self.limit(&self.lanes[lane], next, context);
        let (lane, next) =
            self.unforeseen(&self.lanes[lane], next, context).unwrap_or((lane, next));
        let (steps, purpose) = self.plan(&self.lanes[lane], next, limit, context)?;
        let lane = &mut self.lanes[lane];
        match (purse, next) {
            (_, Move::Forecast(_)) => {}
            (Purse::Reviews, _) => lane.count_review(),
            (_, Move::Time(_)) if lane.open_question(context.max_trial()).is_none() => {
                lane.count_second_look()
            }
            _ => {}
        }
        let candidate = lane.runner(&lane.records[next.index()]);
        let upcoming = match is_tuning {
            true => lane.look_ahead(self.subject.scene(context, lane.device), random),
            false => Vec::new(),
        };
        let is_partial = matches!(purpose, Purpose::Proof(_, scope) if !scope.may_run_in_full);
        self.agenda.pending = Some(Pending { trial: id, next, is_partial, purse });
        let problem = self.problem().clone();
        Some(Trial { id, problem, candidate, steps, purpose, sponsor, upcoming })
    }

    /// The proof of a stored winner that an earlier release proved with fewer rounds.
    pub fn upgrade(&self) -> Option<(usize, Move)> {
        let rested =
            self.lanes.iter().filter(|lane| self.account.serving >= lane.contest.rest_until);
        rested.into_iter().find_map(|lane| {
            let is_due = |&index: &usize| lane.records[index].standing == Standing::Unproven;
            Some((lane.device.0, Move::Prove(lane.contest.outdated.filter(is_due)?)))
        })
    }

    /// An audit that has been saved up for comes first. Then on each device come open questions,
    /// and then new variants. A look back at old ones is last.
    fn next_move(&mut self, context: &Context, random: &mut Rng) -> Option<(usize, Move, Purse)> {
        let longest = context.max_trial();
        let audit = self.active.and_then(|lane| Some((lane, self.audit(lane, context)?)));
        if let Some((lane, (next, cost, _))) = audit.filter(|_| !self.agenda.is_tuning())
            && cost.all <= self.agenda.audits
        {
            return Some((lane, next, Purse::Audits));
        }
        // A proof from another shape is put to the test here before anything else is.
        let early_audit = |least: u32| {
            audit
                .filter(|(_, (.., agreements))| *agreements < least)
                .map(|(lane, (next, ..))| (lane, next, Purse::Search))
        };
        if let Some(first) = early_audit(1) {
            return Some(first);
        }

        for index in 0..self.lanes.len() {
            self.lanes[index].contest.unprovable =
                self.agenda.roams || !self.can_prove(&self.lanes[index], context);
        }
        let (searched, reviewed) = self.lanes_in_play(context);
        let mut follow_up = None;
        for index in searched {
            let (scene, lane) =
                (self.subject.scene(context, DeviceId(index)), &mut self.lanes[index]);
            let is_calm = lane.contest.settled
                && !lane.pace.slowed
                && lane.pace.probe().is_none()
                && lane.contest.owed.is_none()
                && !self.agenda.is_tuning();
            let next = match lane.open_question(longest) {
                Some(next @ Move::Time(_)) if is_calm => {
                    follow_up = follow_up.or(Some((index, next)));
                    continue;
                }
                None if lane.contest.settled => None,
                question => question
                    .or_else(|| {
                        lane.explore(scene, !self.agenda.is_tuning(), random).map(Move::Time)
                    })
                    .or_else(|| lane.open_question(longest))
                    .or_else(|| lane.second_look(longest)),
            };
            match next {
                Some(next) => return Some((index, next, Purse::Search)),
                None => (lane.contest.settled, lane.pace.slowed) = (true, false),
            }
        }
        if let Some(last) = early_audit(EARLY_AGREEMENTS) {
            return Some(last);
        }
        if !std::mem::replace(&mut self.agenda.is_settled, true) {
            self.agenda.audits = self.agenda.audits.min(0.0);
        }

        let review = || {
            let lane = *reviewed.get(
                self.lanes
                    .iter()
                    .map(|lane| lane.contest.reviews)
                    .sum::<usize>()
                    .checked_rem(reviewed.len())?,
            )?;
            let others = reviewed.iter().copied().filter(|&other| other != lane);
            [lane].into_iter().chain(others).find_map(|lane| {
                Some((lane, self.lanes[lane].review(self.active != Some(lane), longest)?))
            })
        };
        let (lane, next) = Some(())
            .filter(|()| self.agenda.reviews > 0.0 && !self.agenda.is_tuning())
            .and_then(|()| follow_up.or_else(review))?;
        // One sample of a device may have been a cold start, which its next run will not repeat.
        let cost = self.cost(&self.lanes[lane], next, context)?.all;
        let is_doubtful = self.lanes[lane].serving == Some(next.index())
            && self.lanes[lane].records[next.index()].samples.len() == 1;
        (is_doubtful || cost <= self.agenda.reviews).then_some((lane, next, Purse::Reviews))
    }

    /// The lanes worth a search, the most neglected first, and those worth a review.
    fn lanes_in_play(&self, context: &Context) -> (Vec<usize>, Vec<usize>) {
        let best = self
            .lanes
            .iter()
            .filter(|lane| lane.serving.is_some())
            .map(|lane| lane.outlook(context))
            .fold(f64::MAX, f64::min);
        let is_near = |index: usize, time: f64| {
            // A software GPU runs on the CPU's own cores, so it gets no benefit of the doubt.
            let gain = if context.devices[index].kind == DeviceKind::SoftwareGpu {
                1.0
            } else {
                MOST_GAIN
            };
            self.active == Some(index) || time / gain <= best
        };
        let is_allowed = |index: usize| {
            context
                .constraints(self.problem())
                .all(|rule| rule.allow_device(&context.devices[index]))
        };
        // A trial on another device moves the job's tensors. A debt for that would stop all others.
        let moving = self.problem().bytes() as f64 / TRANSFER_BYTES_PER_SECOND;
        let may_move =
            self.agenda.is_tuning() || moving <= self.account.balance().max(MOST_UNPAID_MOVE);
        let rested = (0..self.lanes.len()).filter(|&index| {
            self.account.serving >= self.lanes[index].contest.rest_until
                && is_allowed(index)
                && (may_move || self.active == Some(index))
        });
        // A device that measured far worse than it looks may only have had a cold start.
        let reviewed = Vec::from_iter(rested.filter(|&index| {
            let (lane, handicap) = (&self.lanes[index], prior::handicap(&context.devices[index]));
            is_near(index, lane.outlook(context).min(handicap * lane.guess))
        }));
        let mut searched = reviewed.clone();
        searched.retain(|&index| is_near(index, self.lanes[index].outlook(context)));
        let attention = |index: usize| {
            attention(self.lanes[index].records.len(), self.lanes[index].time(), best)
        };
        searched.sort_by(|&a, &b| attention(a).total_cmp(&attention(b)));
        (searched, reviewed)
    }

    /// An audit of what serves on a lane, its cost, and how often that counts as having agreed here.
    fn audit(&self, lane: usize, context: &Context) -> Option<(Move, Cost, u32)> {
        let lane = Some(&self.lanes[lane])
            .filter(|lane| self.account.serving >= lane.contest.rest_until)?;
        let index =
            lane.serving.filter(|&index| lane.records[index].standing == Standing::Proven)?;
        let cost = self.cost(lane, Move::Audit(index), context)?;
        let record = &lane.records[index];
        let agreements = if record.is_spared(cost, context) { u32::MAX } else { record.agreements };
        Some((Move::Audit(index), cost, agreements))
    }
}
