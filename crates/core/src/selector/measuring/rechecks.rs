//! Times rivals again after they have lost: once when a search ends, and then in periodic reviews.

use std::sync::Arc;

use super::candidates::Candidates;

/// When a search ends, this many rivals with one sample get a second. A search can leave over a
/// hundred such rivals, and repeating them all would double its cost.
const MAX_SECOND_LOOKS: usize = 8;

/// A rival this many times slower than the winner is not timed again: no cold start explains that.
const HOPELESS_FACTOR: f64 = 30.0;

/// The same for a second look where jobs have had spikes, which are ten times a time or more.
const HOPELESS_FACTOR_WITH_SPIKES: f64 = 300.0;

/// The fastest rivals that reviews take in turn. With more, each would wait longer.
const REVIEWED_RIVALS: usize = 4;

#[derive(Default)]
pub(crate) struct Rechecks {
    /// Whether a job's sample has been a spike.
    pub has_spikes: bool,
    /// How many of each have been started.
    pub second_looks: usize,
    pub reviews: usize,
}

impl Rechecks {
    /// A rival that may have lost only because its one sample was a spike.
    pub fn next_second_look(&self, candidates: &Candidates, max_run: f64) -> Option<usize> {
        if self.second_looks >= MAX_SECOND_LOOKS {
            return None;
        }
        let winner = &candidates.serving()?.kernel;
        let factor = if self.has_spikes { HOPELESS_FACTOR_WITH_SPIKES } else { HOPELESS_FACTOR };
        let doubtful = candidates.rivals(max_run).filter(|&index| {
            let record = &candidates[index];
            record.samples.are_doubtful()
                && record.ranking_time() < candidates.serving_time() * factor
        });
        if !self.has_spikes {
            return candidates.fastest(doubtful);
        }
        // The likeliest spike is a very slow time from a variant that is much like the winner.
        let differences = |index: usize| {
            let kernel = &candidates[index].kernel;
            if Arc::ptr_eq(kernel.template(), winner.template()) {
                kernel.tuned().zip(winner.tuned()).filter(|(a, b)| a != b).count()
            } else {
                0
            }
        };
        doubtful.min_by(|&a, &b| {
            let slower = candidates[b].ranking_time().total_cmp(&candidates[a].ranking_time());
            differences(a).cmp(&differences(b)).then(slower)
        })
    }

    /// The next candidate to time in case it has become the fastest. On a device that gets no jobs,
    /// `include_serving` keeps the serving candidate's time current too.
    pub fn next_review(
        &self,
        candidates: &Candidates,
        former_winners: &[usize],
        include_serving: bool,
        max_run: f64,
    ) -> Option<usize> {
        let rivals = || candidates.rivals(max_run);
        // A winner that slowed down is the likeliest to come back, so those get every second
        // review.
        let mut due = Vec::from_iter(rivals().filter(|index| former_winners.contains(index)));
        if due.is_empty() || !self.reviews.is_multiple_of(2) {
            let time = |index: usize| candidates[index].ranking_time();
            let hopeless = HOPELESS_FACTOR * candidates.serving_time();
            due = rivals().filter(|&index| time(index) < hopeless).collect();
            due.sort_by(|&a, &b| time(a).total_cmp(&time(b)));
            due.truncate(REVIEWED_RIVALS);
            if include_serving {
                due.extend(candidates.serving);
            }
        }
        (self.reviews / 2).checked_rem(due.len()).map(|turn| due[turn])
    }
}
