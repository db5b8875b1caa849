//! Follows changes of speed, and tells "the device is slower" from "this candidate is slower".
//!
//! Only the serving candidate runs all the time. When its time moves, the other candidates' times
//! are scaled with it, as heat or a busy neighbour would scale them. Once the moves add up, one
//! rival is timed again to check that assumption. That is a probe.

use super::candidates::Candidates;
use super::samples::SHIFT_SAMPLES;
use crate::message::{Drift, Standing};

/// A move of the serving time is followed once it reaches this log ratio. Less is ordinary noise.
const MIN_STEP: f64 = 0.03;

/// It must also reach this many standard errors. That is high because every sample is a new test.
const STEP_ERRORS: f64 = 4.0;

/// A probe starts once the steps add up to this log ratio, about 20%, which a few samples can see.
const PROBE_AFTER: f64 = 0.18;

/// The fewest samples that give a time which one spike cannot move.
const PROBE_SAMPLES: usize = 3;

/// The former winners that are remembered. They share their reviews, so more would each wait
/// longer.
const MAX_FORMER_WINNERS: usize = 4;

/// The serving time that the other candidates' times are consistent with.
#[derive(Clone, Copy)]
struct Level {
    time: f64,
    samples: usize,
}

#[derive(Clone, Copy)]
struct Probe {
    rival: usize,
    /// The rival's time if the whole device has changed.
    expected: f64,
}

#[derive(Default)]
pub(crate) struct DriftDetector {
    level: Option<Level>,
    /// The log ratio by which the other times have been scaled since the last probe.
    unverified: f64,
    probe: Option<Probe>,
    /// What the latest probe found, until the learner takes it for its statistics.
    pub found: Option<Drift>,
    /// The lowest level since the serving candidate took over.
    best_level: Option<f64>,
    /// Whether the serving candidate alone has slowed down.
    pub has_slowed: bool,
    /// Candidates that lost their place to one slower than they had once been, the latest first.
    pub former_winners: Vec<usize>,
    /// Whether the serving candidate won only because the one before it slowed down.
    pub won_by_drift: bool,
}

impl DriftDetector {
    /// The rival that is being probed.
    pub fn probed(&self) -> Option<usize> {
        self.probe.map(|probe| probe.rival)
    }

    /// Starts afresh for a candidate that is about to replace the serving one.
    pub(super) fn hand_over(&mut self, candidates: &Candidates, next: Option<usize>) {
        let time = next.and_then(|index| candidates[index].time());
        let was_faster = self.best_level.zip(time).is_some_and(|(before, time)| before <= time);
        let mut former_winners = std::mem::take(&mut self.former_winners);
        former_winners.retain(|&index| Some(index) != next);
        if was_faster && let Some(serving) = candidates.serving {
            former_winners.insert(0, serving);
        }
        former_winners.truncate(MAX_FORMER_WINNERS);
        *self = Self {
            former_winners,
            won_by_drift: self.has_slowed && was_faster,
            best_level: time,
            found: self.found,
            ..Self::default()
        };
    }

    /// Scales the other candidates' times if the serving one's has moved. Returns whether the moves
    /// have added up to a probe, which is of a rival whose runs fit in `max_run`.
    pub(super) fn follow(&mut self, candidates: &mut Candidates, max_run: f64) -> bool {
        let samples = candidates.serving().map_or(0, |record| record.samples.len());
        if samples <= SHIFT_SAMPLES {
            return false;
        }
        let now = Level { time: candidates.serving_time(), samples };
        let level = *self.level.get_or_insert(now);
        self.best_level = Some(self.best_level.map_or(level.time, |best| best.min(level.time)));

        let step = (now.time / level.time).ln();
        let error = candidates.serving_deviation().unwrap_or(0.0)
            * (1.0 / now.samples as f64 + 1.0 / level.samples as f64).sqrt();
        if step.abs() < MIN_STEP.max(STEP_ERRORS * error) {
            // While noise hides small steps, a level from more samples is a better one.
            if now.samples > level.samples && STEP_ERRORS * error > MIN_STEP {
                self.level = Some(now);
            }
            return false;
        }
        scale_rivals(candidates, step.exp());
        self.level = Some(now);
        self.unverified += step;
        self.probe = None;

        let needs_probe = self.unverified.abs() > PROBE_AFTER;
        if needs_probe {
            let rivals = candidates.rivals(max_run / step.exp().min(1.0));
            self.probe = rivals
                .filter_map(|rival| Some(Probe { rival, expected: candidates[rival].time()? }))
                .min_by(|a, b| a.expected.total_cmp(&b.expected));
        }
        needs_probe
    }

    /// Ends the probe, if it is of this rival and the rival has enough `fresh` samples. Returns a
    /// candidate that should be timed next.
    pub(super) fn finish_probe(
        &mut self,
        candidates: &mut Candidates,
        rival: usize,
        fresh: usize,
    ) -> Option<usize> {
        let probe = self.probe.filter(|probe| probe.rival == rival)?;
        if candidates[rival].is_rejected() {
            self.probe = None;
            return None;
        }
        if fresh < PROBE_SAMPLES {
            return None;
        }
        candidates[rival].samples.keep_latest(fresh);
        let assumed = std::mem::take(&mut self.unverified);
        let miss = (candidates[rival].ranking_time() / probe.expected).ln();
        let kept_its_old_time = miss * assumed < 0.0 && miss.abs() > assumed.abs() / 2.0;
        self.probe = None;
        self.has_slowed = kept_its_old_time && assumed > 0.0;

        if kept_its_old_time {
            self.found = Some(Drift::Candidate);
            let measured = candidates[rival].samples.clone();
            scale_rivals(candidates, (-assumed).exp());
            candidates[rival].samples = measured;
            return None;
        }
        self.found = Some(Drift::Device);
        if assumed > 0.0 {
            reference_that_may_win(candidates, assumed).filter(|&reference| reference != rival)
        } else {
            None
        }
    }
}

/// The reference, if it would win had it not slowed down with the rest. It is worth timing because
/// the probed rival is often a variant of the winner's own kernel, and may slow down for the same
/// reason while the device is fine.
fn reference_that_may_win(candidates: &Candidates, slowdown: f64) -> Option<usize> {
    candidates.rivals(f64::MAX).find(|&index| {
        let record = &candidates[index];
        record.standing == Standing::Reference
            && record.ranking_time() / slowdown.exp() < candidates.serving_time()
    })
}

/// Scales the times of every candidate but the serving one.
fn scale_rivals(candidates: &mut Candidates, factor: f64) {
    for (index, record) in candidates.records.iter_mut().enumerate() {
        if candidates.serving != Some(index) {
            record.samples.scale(factor);
            for time in record.predicted.iter_mut().chain(&mut record.first_run) {
                *time *= factor;
            }
        }
    }
}
