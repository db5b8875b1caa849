//! The state of one problem on one device.

use fastrand::Rng;

use super::warm_start;
use crate::message::{DeviceId, Standing};
use crate::profile::{self, Saved};
use crate::selector::budgeting::CompileCredit;
use crate::selector::context::Context;
use crate::selector::measuring::{CandidateRecord, Candidates, Race, Rechecks};
use crate::selector::predicting::{ShapeTiming, roofline};
use crate::selector::searching::SearchPortfolio;
use crate::selector::source::CandidateSource;
use crate::selector::trial_kind::TrialKind;

pub(crate) struct DeviceTuner {
    pub id: DeviceId,
    pub candidates: Candidates,
    pub race: Race,
    pub(super) rechecks: Rechecks,
    pub(super) searches: SearchPortfolio,
    /// The candidate that `frozen` mode would serve with. Savings are measured against it.
    pub(super) baseline: Option<usize>,
    /// A saved winner whose proof is outdated. It serves again once it has passed a new one.
    pub(super) outdated_winner: Option<usize>,
    /// There are no trials here until the problem's serving time reaches this.
    pub(super) backoff_until: f64,
    pub(super) backoffs: usize,
    pub(super) compile_credit: Option<CompileCredit>,
    /// The serving candidate's time in jobs, over its time in the latest trial that ran it beside a
    /// rival. Trials' times are scaled by it.
    pub(super) jobs_to_trials: f64,
    /// [`Family::proof_count`](crate::selector::family::Family::proof_count), when it last looked.
    seen_proofs: u32,
    /// Whether its search and its second looks have ended.
    pub(super) is_settled: bool,
    /// The variants that it had tried, and its winner, when it last shared its search.
    shared: (usize, Option<usize>),
}

impl DeviceTuner {
    /// Without `may_predict`, a new shape starts on its reference if that may serve.
    pub(super) fn new(source: CandidateSource<'_>, saved: &[Saved], may_predict: bool) -> Self {
        let mut candidates = Candidates::new(roofline::estimate(source.problem, source.info()));
        warm_start::add_references(&mut candidates, source);
        warm_start::add_pinned(&mut candidates, source);
        let winners = warm_start::add_saved(&mut candidates, source, saved);
        let mut searches = SearchPortfolio::default();
        let unpredicted =
            if may_predict || !saved.is_empty() { None } else { first_reference(&candidates) };
        searches.has_warm_start =
            unpredicted.is_none() && warm_start::add_neighbours(&mut candidates, source);

        let outdated_winner = if saved.is_empty() {
            outdated_neighbour(&candidates)
        } else {
            winners.first().copied().filter(|&index| !candidates[index].may_serve())
        };
        let is_allowed = |it: &CandidateRecord| it.may_serve() && !it.is_stand_in;
        let winner = winners.into_iter().find(|&it| is_allowed(&candidates[it])).or(unpredicted);
        let (serving, baseline) =
            if winner.is_some() { (winner, winner) } else { first_choice(&mut candidates, source) };
        // What a pin loses against a stand-in is no cost of learning.
        let baseline = baseline.filter(|&index| is_allowed(&candidates[index]));
        candidates.serving = serving;
        let mut race = Race::default();
        race.resume(&candidates, searches.is_searching());
        Self {
            id: source.device,
            candidates,
            race,
            rechecks: Rechecks::default(),
            searches,
            baseline,
            outdated_winner,
            backoff_until: 0.0,
            backoffs: 0,
            compile_credit: None,
            jobs_to_trials: 1.0,
            seen_proofs: source.family.proof_count(),
            is_settled: false,
            shared: (0, None),
        }
    }

    /// Adds what other processes have tried, and serves with their winner if it is clearly faster.
    /// Its own times stand, and its search and its race go on.
    pub(super) fn take_in(&mut self, source: CandidateSource<'_>, saved: &[Saved]) {
        let candidates = &mut self.candidates;
        for record in candidates.records.iter_mut().filter(|it| it.standing == Standing::Unproven) {
            let was_outdated = record.has_outdated_proof;
            if source.apply_proofs(record) {
                record.standing = Standing::Proven;
            }
            record.has_outdated_proof |= was_outdated;
        }
        let winners = warm_start::add_saved(candidates, source, saved);
        self.race.replace_if_rejected(candidates);
        if let Some(winner) = winners.into_iter().find(|&index| candidates[index].may_serve())
            && self.race.adopt(candidates, winner)
        {
            // `frozen` mode would follow too, so this gain earns no budget.
            self.baseline = Some(winner);
        }
    }

    /// Takes up the variants that other shapes have proven since it last looked. If a reference still
    /// serves, it chooses again as a new shape would, and returns whether another serves now.
    pub(super) fn take_up_proofs(&mut self, source: CandidateSource<'_>) -> bool {
        /// A smaller lead may be noise, or a poor prediction, so it is left to the race.
        const CLEAR_SPEEDUP: f64 = 1.25;

        let (count, candidates) = (source.family.proof_count(), &mut self.candidates);
        if std::mem::replace(&mut self.seen_proofs, count) == count {
            return false;
        }
        for record in candidates.records.iter_mut().filter(|it| it.standing == Standing::Unproven) {
            if !record.has_outdated_proof && source.apply_proofs(record) {
                record.standing = Standing::Proven;
            }
        }
        warm_start::add_neighbours(candidates, source);
        if candidates.serving().is_none_or(|it| it.standing != Standing::Reference) {
            return false;
        }
        let choice = warm_start::predict(candidates, source).greedy.filter(|&index| {
            let time = candidates[index].expected_time().unwrap_or(f64::MAX);
            candidates.serving != Some(index)
                && (candidates.incumbent().is_none()
                    || CLEAR_SPEEDUP * time < candidates.serving_time())
        });
        if choice.is_some() {
            self.race.promote(candidates, choice);
        }
        choice.is_some()
    }

    /// A job's time on this device.
    pub fn time(&self) -> f64 {
        self.candidates.serving_time()
    }

    /// The time by which it is ranked among the devices. It has a handicap until it is measured.
    pub fn ranking_time(&self, context: &Context) -> f64 {
        let measured = self.candidates.serving().and_then(CandidateRecord::time);
        measured.unwrap_or_else(|| self.time() * roofline::handicap(&context.devices[self.id.0]))
    }

    /// The number of candidates that have been timed or have failed.
    fn tried(&self) -> usize {
        self.candidates.indices(|it| it.time().is_some() || it.failure.is_some()).count()
    }

    /// Whether a device that is far behind may still try variants. `best_time` is a job's time on
    /// the fastest device.
    pub(super) fn has_variants_left(&self, best_time: f64) -> bool {
        /// The runs of its variants may add up to this many jobs on the fastest device, if each is
        /// as fast as its best. That is about what a whole search costs there.
        const CATCH_UP_JOBS: f64 = 512.0;

        let times = self.candidates.records.iter().map(CandidateRecord::ranking_time);
        self.tried() as f64 * times.fold(self.time(), f64::min) <= CATCH_UP_JOBS * best_time
    }

    /// A faster kernel that would serve here if it had `any_shape`.
    pub fn held_back(&self, context: &Context) -> Option<&CandidateRecord> {
        /// A smaller gain is not worth a warning to the kernel's author.
        const MIN_SPEEDUP: f64 = 1.1;

        if context.settings.is_strict() {
            return None;
        }
        let serving_time = self.candidates.serving()?.expected_time()?;
        self.candidates.records.iter().find(|record| {
            record.standing == Standing::Unproven
                && record.exclusion.is_none()
                && record.has_passed_small
                && !record.kernel.template().any_shape()
                && record.expected_time().is_some_and(|time| MIN_SPEEDUP * time < serving_time)
        })
    }

    /// The next trial among the candidates that it already has, if any of them needs one.
    pub(super) fn next_in_race(&mut self, max_run: f64) -> Option<TrialKind> {
        self.race.next_trial(&self.candidates, self.searches.is_searching(), max_run)
    }

    /// A trial of a new variant. Once there are none, one of the trials that close a search.
    pub(super) fn next_in_search(
        &mut self,
        source: CandidateSource<'_>,
        is_budgeted: bool,
        random: &mut Rng,
    ) -> Option<TrialKind> {
        if let Some(new) = self.searches.explore(&mut self.candidates, source, is_budgeted, random)
        {
            return Some(TrialKind::Time(new));
        }
        // The search may have just ended, and then smaller leads are worth following up.
        let max_run = source.context.max_trial();
        self.next_in_race(max_run).or_else(|| {
            self.rechecks.next_second_look(&self.candidates, max_run).map(TrialKind::Time)
        })
    }

    /// Whether its search has ended, and no drift needs looking into.
    pub(super) fn is_stable(&self) -> bool {
        let Race { drift, urgent, .. } = &self.race;
        self.is_settled && !drift.has_slowed && drift.probed().is_none() && urgent.is_none()
    }

    /// Gives a candidate's time to the family, for predictions at other shapes.
    pub(super) fn share_timing(&self, source: CandidateSource<'_>, index: usize) {
        let Candidates { roofline, serving, .. } = self.candidates;
        let record = &self.candidates[index];
        if let Some(time) = record.time()
            && !record.is_rejected()
        {
            let extents = source.problem.extents();
            let timing = ShapeTiming::new(&extents, time / roofline, serving == Some(index));
            source.family.record_timing(self.id, record, timing);
        }
    }

    /// Gives all that has been tried to the family, for the searches at other shapes and on other
    /// devices. That copies every candidate, so it waits for a new winner or a quarter more of them.
    pub(super) fn share_search(&mut self, source: CandidateSource<'_>) {
        let ((count, winner), now) = (self.shared, (self.tried(), self.candidates.serving));
        if now.0 <= count + count / 4 && now.1 == winner {
            return;
        }
        self.shared = now;
        // The time of a wrong variant would recommend it.
        let tried = self.save(|record| record.failure.is_some() || !record.is_rejected());
        source.family.searches.record(profile::key(source.info()), source.problem.extents(), tried);
    }

    /// Each wanted candidate that has been timed or has failed.
    pub(super) fn save(&self, is_wanted: impl Fn(&CandidateRecord) -> bool) -> Vec<Saved> {
        let candidates = &self.candidates;
        // A winner is still saved as the winner while it waits for its new proof.
        let waiting = self.outdated_winner.filter(|&index| candidates[index].needs_proof_upgrade());
        let winner = waiting.or(candidates.serving);
        let known = candidates.indices(|record| {
            is_wanted(record) && (record.failure.is_some() || record.time().is_some())
        });
        known.map(|index| candidates[index].save(winner == Some(index))).collect()
    }
}

/// For a shape with no saved winner: the candidate to serve with, and the baseline.
fn first_choice(
    candidates: &mut Candidates,
    source: CandidateSource<'_>,
) -> (Option<usize>, Option<usize>) {
    let choice = warm_start::predict(candidates, source);
    let serving = if source.context.may_explore() { choice.optimistic } else { choice.greedy };
    if source.family.has_saved_proofs {
        return (serving, choice.greedy);
    }
    (serving, first_reference(candidates).or(choice.greedy))
}

/// What serves a shape if nothing has been learned.
fn first_reference(candidates: &Candidates) -> Option<usize> {
    candidates.records.iter().position(|it| {
        it.standing == Standing::Reference
            && it.may_serve()
            && !it.is_compiled_by_library()
            && !it.is_stand_in
    })
}

/// If nothing is proven for a new shape, a variant whose outdated proof would have covered it.
fn outdated_neighbour(candidates: &Candidates) -> Option<usize> {
    if candidates.records.iter().any(|record| record.standing == Standing::Proven) {
        return None;
    }
    candidates.indices(|it| it.needs_proof_upgrade() && it.kernel.template().any_shape()).next()
}
