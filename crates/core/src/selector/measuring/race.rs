//! Races rivals against the serving candidate: which one gets more runs, and when it has won.

use std::cmp::Ordering;

use super::candidates::Candidates;
use super::drift::DriftDetector;
use super::lead::{DEFAULT_DEVIATION, Lead, MARGIN, WIN_ERRORS};
use super::probation::{Finding, Probation, SLOWDOWN_KEPT};
use super::record::CandidateRecord;
use super::samples::{SHIFT_SAMPLES, Samples};
use crate::device::link::trial_transfer_seconds;
use crate::selector::trial_kind::TrialKind;

#[derive(Default)]
pub(crate) struct Race {
    challenger: Option<Challenger>,
    probation: Option<Probation>,
    /// A candidate to time before any other.
    pub urgent: Option<usize>,
    pub drift: DriftDetector,
}

/// The candidate that the latest trials were for.
#[derive(Clone, Copy)]
struct Challenger {
    index: usize,
    /// The samples that those consecutive trials gave. Older ones may be from a cooler or quieter
    /// machine.
    fresh: usize,
}

impl Race {
    /// The next trial among the candidates that are already known, if any of them needs one.
    pub fn next_trial(
        &mut self,
        candidates: &Candidates,
        is_searching: bool,
        max_run: f64,
    ) -> Option<TrialKind> {
        let unmeasured = candidates.serving.filter(|&index| candidates[index].time().is_none());
        for index in [self.urgent, unmeasured, self.drift.probed()].into_iter().flatten() {
            if candidates[index].may_fit(max_run) {
                return Some(TrialKind::Time(index));
            }
        }
        if let Some(challenger) = self.challenger
            && candidates.may_try(challenger.index, max_run)
        {
            match challenger.next_trial(candidates, is_searching) {
                Some(trial) => return Some(trial),
                None => self.challenger = None,
            }
        }
        next_rival(candidates, is_searching, max_run).map(TrialKind::Time)
    }

    /// Continues with a rival that an earlier process left ahead. A short process may never afford
    /// all the consecutive trials that a win takes.
    pub fn resume(&mut self, candidates: &Candidates, is_searching: bool) {
        if candidates.serving.is_none() {
            return;
        }
        let rivals = candidates.rivals(f64::MAX);
        let ahead = rivals.filter(|&index| could_win(candidates, index, is_searching));
        self.challenger = candidates
            .fastest(ahead)
            .map(|index| Challenger { index, fresh: candidates[index].samples.len() });
    }

    /// Records a trial's times, and promotes the candidate if it has won.
    pub fn record_trial(&mut self, candidates: &mut Candidates, index: usize, times: &[f64]) {
        if let Some(alone) = times.iter().copied().reduce(f64::min).filter(|&time| time > 0.0)
            && candidates.serving == Some(index)
            && let Some(probation) = self.probation.take_if(|it| it.finding() == Finding::Differs)
        {
            return self.rank_in_place(candidates, index, probation, alone);
        }
        let record = &mut candidates[index];
        times.iter().for_each(|&time| record.add_sample(time * record.slowdown_in_place));
        record.slowdown_in_place = record.slowdown_in_place.powf(SLOWDOWN_KEPT);
        let earlier = match self.challenger {
            Some(challenger) if challenger.index == index => challenger.fresh,
            _ => 0,
        };
        let challenger = Challenger { index, fresh: earlier + times.len() };
        self.challenger = Some(challenger);
        let follow_up = self.drift.finish_probe(candidates, index, challenger.fresh);
        self.urgent = self.urgent.or(follow_up);
        if candidates[index].may_serve()
            && challenger.fresh >= challenger.fresh_needed(candidates)
            && challenger.is_ahead(candidates)
        {
            let (former, trial_samples) = (candidates.serving, challenger.fresh);
            self.promote(candidates, Some(index));
            self.probation =
                candidates[index].samples.typical_of_latest(trial_samples).map(|promised| {
                    Probation { former, promised, trial_samples, jobs: Samples::default() }
                });
        }
    }

    /// Follows up a job's sample, which this candidate served. It may end a new winner's probation,
    /// or else show drift, whose probe interrupts the challenger.
    pub fn follow_job(
        &mut self,
        candidates: &mut Candidates,
        index: usize,
        time: f64,
        max_run: f64,
    ) {
        match &mut self.probation {
            Some(probation) if candidates.serving == Some(index) => probation.jobs.add(time),
            None if self.drift.follow(candidates, max_run) => self.challenger = None,
            _ => {}
        }
        match self.probation.as_ref().map(Probation::finding) {
            Some(Finding::Differs) => self.urgent = self.urgent.or(candidates.serving),
            Some(Finding::Over) => self.probation = None,
            _ => {}
        }
    }

    /// Ranks a new winner by its jobs, now and in its later trials, which take `alone`. The former
    /// winner returns if it is then the faster.
    fn rank_in_place(
        &mut self,
        candidates: &mut Candidates,
        winner: usize,
        Probation { former, jobs, .. }: Probation,
        alone: f64,
    ) {
        candidates[winner].samples = jobs;
        let time = candidates[winner].ranking_time();
        candidates[winner].slowdown_in_place = (time / alone).max(1.0);
        if let Some(former) = former
            && candidates[former].may_serve()
            && (time / candidates[former].ranking_time()).ln() > MARGIN
        {
            self.promote(candidates, Some(former));
        }
    }

    /// Makes a candidate the serving one. With `None`, nothing serves on this device.
    pub fn promote(&mut self, candidates: &mut Candidates, winner: Option<usize>) {
        self.drift.hand_over(candidates, winner);
        if let Some(index) = winner {
            candidates[index].assumed_deviation = candidates.serving_deviation();
        }
        candidates.serving = winner;
        (self.challenger, self.probation) = (None, None);
    }

    /// Promotes another process's winner if it is clearly faster, and returns whether it did.
    pub fn adopt(&mut self, candidates: &mut Candidates, winner: usize) -> bool {
        let serving_time = candidates.serving().map_or(f64::MAX, CandidateRecord::ranking_time);
        let is_faster = (serving_time / candidates[winner].ranking_time()).ln() > MARGIN;
        if is_faster {
            self.promote(candidates, Some(winner));
        }
        is_faster
    }

    /// If the serving candidate has been rejected, promotes the best one that may serve.
    pub fn replace_if_rejected(&mut self, candidates: &mut Candidates) {
        if candidates.serving().is_some_and(CandidateRecord::is_rejected) {
            let time = |index: usize| candidates[index].expected_time().unwrap_or(f64::MAX);
            let allowed = candidates.indices(CandidateRecord::may_serve);
            let best = allowed.min_by(|&a, &b| time(a).total_cmp(&time(b)));
            self.promote(candidates, best);
        }
    }

    /// Promotes the fastest candidate that may serve, without a trial, and returns whether it did.
    ///
    /// If noise made a slow variant win, its jobs earn no trial budget, so no trial could undo
    /// that.
    pub fn fall_back(&mut self, candidates: &mut Candidates) -> bool {
        /// The samples that the serving candidate gets first: enough to show its real time.
        const MIN_SAMPLES: usize = 8;

        let fastest = candidates.fastest(candidates.indices(CandidateRecord::may_serve));
        let (Some(fastest), Some(serving)) = (fastest, candidates.serving()) else { return false };
        let lead = (candidates.serving_time() / candidates[fastest].ranking_time()).ln();
        let is_beaten = lead > MARGIN && serving.samples.len() >= MIN_SAMPLES;
        if is_beaten {
            self.promote(candidates, Some(fastest));
        }
        is_beaten
    }
}

/// The fresh samples that a win takes: the fewest whose typical time one spike cannot move.
const MIN_FRESH_SAMPLES: usize = 3;

impl Challenger {
    /// `None` once it has lost.
    fn next_trial(self, candidates: &Candidates, is_searching: bool) -> Option<TrialKind> {
        let could_win = could_win(candidates, self.index, is_searching);
        if could_win && !candidates[self.index].is_trusted() && self.is_worth_a_proof(candidates) {
            Some(TrialKind::Prove(self.index))
        } else if could_win || self.may_have_recovered(candidates) {
            Some(TrialKind::Time(self.index))
        } else {
            None
        }
    }

    fn is_worth_a_proof(self, candidates: &Candidates) -> bool {
        /// A proof that takes longer than this many jobs may use up the budget that the fresh
        /// samples need, so it waits until they are all in.
        const COSTLY_PROOF_JOBS: f64 = 3.0;

        let problem = candidates[self.index].kernel.problem();
        let proof_time = candidates.reference().and_then(CandidateRecord::time).unwrap_or(0.0)
            + trial_transfer_seconds(problem.output_bytes() as u64);
        // An application's proof also does work that the selector cannot foresee.
        let is_costly = proof_time > COSTLY_PROOF_JOBS * candidates.serving_time()
            || problem.external_device().is_some();
        let head_start = if is_costly { 0 } else { MIN_FRESH_SAMPLES };
        self.is_ahead(candidates) && self.fresh + head_start >= self.fresh_needed(candidates)
    }

    /// Whether its fresh samples are clearly fast, but still too few to displace its older ones.
    fn may_have_recovered(self, candidates: &Candidates) -> bool {
        // Its own deviation would include the change of speed that is being tested for.
        let deviation = candidates.serving_deviation().unwrap_or(DEFAULT_DEVIATION);
        self.fresh < SHIFT_SAMPLES
            && lead(candidates, self.index).is_some()
            && self
                .fresh_lead(candidates)
                .is_some_and(|lead| lead - MARGIN > WIN_ERRORS * deviation)
    }

    fn fresh_needed(self, candidates: &Candidates) -> usize {
        /// A few very noisy samples are far from normally distributed, so the standard error
        /// understates the risk. This adds one sample for each 6% of noise.
        const SAMPLES_PER_DEVIATION: f64 = 16.0;
        /// Noise does not explain a rival that is this many times as fast.
        const OBVIOUS_SPEEDUP: f64 = 8.0;

        if OBVIOUS_SPEEDUP * candidates[self.index].ranking_time() <= candidates.serving_time() {
            return MIN_FRESH_SAMPLES;
        }
        let deviation = candidates.serving_deviation().unwrap_or(0.0);
        MIN_FRESH_SAMPLES + (SAMPLES_PER_DEVIATION * deviation.min(1.0)) as usize
    }

    /// Whether it wins on all of its samples, and also leads on the fresh ones alone.
    fn is_ahead(self, candidates: &Candidates) -> bool {
        let still_leads = candidates.incumbent().is_none()
            || self.fresh_lead(candidates).is_some_and(|lead| lead > MARGIN);
        still_leads && lead(candidates, self.index).is_some_and(|lead| lead.is_significant())
    }

    /// The log ratio by which its fresh samples beat the serving time.
    fn fresh_lead(self, candidates: &Candidates) -> Option<f64> {
        let time = candidates[self.index].samples.typical_of_latest(self.fresh)?;
        Some((candidates.serving_time() / time).ln())
    }
}

/// The most promising rival that has not been ruled out.
fn next_rival(candidates: &Candidates, is_searching: bool, max_run: f64) -> Option<usize> {
    /// A rival's only run may have had a cold start this many times the typical one, as they vary.
    const COLD_START_SPREAD: f64 = 1.5;
    /// Without that, it must come within this factor of the serving time, as one run is noisy.
    const NEAR_MISS: f64 = 1.08;

    let cold_start = typical_cold_start(candidates);
    let is_undecided = |&index: &usize| {
        let record = &candidates[index];
        let warm_time = record.ranking_time() - COLD_START_SPREAD * cold_start;
        let may_have_been_cold = record.samples.len() == 1
            && cold_start > 0.0
            && warm_time < NEAR_MISS * candidates.serving_time();
        record.time().is_none() || may_have_been_cold || could_win(candidates, index, is_searching)
    };
    let order = |index: usize| {
        (candidates[index].ranking_time(), candidates[index].predicted.unwrap_or(f64::MAX))
    };
    let undecided = candidates.rivals(max_run).filter(is_undecided);
    undecided.min_by(|&a, &b| order(a).partial_cmp(&order(b)).unwrap_or(Ordering::Equal))
}

/// Whether a rival has won on its samples so far, or might well win with more.
fn could_win(candidates: &Candidates, index: usize, is_searching: bool) -> bool {
    /// During a search the margin grows by this, divided by the number of candidates so far. A
    /// small lead takes many runs to confirm, and early in a search it is soon overtaken.
    const SEARCH_MARGIN: f64 = 0.5;
    /// The margin at two candidates, so that a large lead always counts.
    const MAX_SEARCH_MARGIN: f64 = 0.25;

    let Some(lead) = lead(candidates, index) else { return false };
    let (extra_margin, optimism) = if is_searching {
        (MAX_SEARCH_MARGIN.min(SEARCH_MARGIN / candidates.records.len() as f64), 0.0)
    } else {
        (0.0, 1.0)
    };
    let lead = lead.with_extra_margin(extra_margin);
    lead.is_significant() || lead.may_become_significant(optimism)
}

fn lead(candidates: &Candidates, index: usize) -> Option<Lead> {
    let rival = &candidates[index];
    if rival.is_rejected() || rival.is_stand_in || candidates.serving == Some(index) {
        return None;
    }
    match candidates.incumbent() {
        Some(serving) => Lead::of(rival, serving),
        None => Lead::unopposed(rival),
    }
}

/// The median of the extra time that first runs have taken on this device.
fn typical_cold_start(candidates: &Candidates) -> f64 {
    let repeated = candidates.records.iter().filter(|record| record.samples.len() > 1);
    let mut extras =
        Vec::from_iter(repeated.filter_map(|record| Some(record.first_run? - record.time()?)));
    extras.sort_by(f64::total_cmp);
    match extras.get(extras.len() / 2) {
        // Less than a job's time may be only noise.
        Some(&extra) if extra > candidates.serving_time() => extra,
        _ => 0.0,
    }
}
