//! Following a change of speed, and telling "the device is slower" from "this candidate is".
//!
//! The serving candidate is the only one that runs all the time, so it is the lane's clock. When
//! its time moves, the others' are moved with it, as heat or a neighbour would move them. Once
//! that adds up, a rival is run to see whether it is so.

use super::lane::Lane;
use super::samples::SHIFT;
use crate::message::{Drift, Standing};

/// A move of the serving time is followed once it is this large, as a logarithm, and this many
/// standard errors.
const STEP: f64 = 0.03;
const ERRORS: f64 = 4.0;

/// A rival is probed, with this many samples, once the steps add up to this.
const UNVERIFIED: f64 = 0.18;
const PROBE_SAMPLES: usize = 3;

const MOST_DEPOSED: usize = 4;

#[derive(Default)]
pub(super) struct Pace {
    /// The serving time that the others' times belong with, and how many samples it was from.
    level: Option<(f64, usize)>,
    /// The logarithm of how far they have been moved since a rival last ran to confirm it.
    unverified: f64,
    /// The rival that is being probed, and its time if the whole device has changed.
    probe: Option<(usize, f64)>,
    /// What the latest probe showed, until that is counted.
    pub found: Option<Drift>,
    /// The least that the serving time has been, since this candidate took over.
    fastest: Option<f64>,
    /// Whether the serving candidate alone has slowed down.
    pub slowed: bool,
    /// The latest candidates to lose their place to one which is slower than they had been.
    pub deposed: Vec<usize>,
    /// Whether the serving one took such a place, after a slowdown.
    pub took_over: bool,
}

impl Pace {
    pub fn probe(&self) -> Option<usize> {
        self.probe.map(|(index, _)| index)
    }

    /// `time` is that of the candidate `to`.
    pub fn hand_over(&mut self, from: Option<usize>, to: Option<usize>, time: Option<f64>) {
        let was_faster = self.fastest.zip(time).is_some_and(|(before, time)| before <= time);
        let earlier = self.deposed.iter().copied().filter(|&index| Some(index) != to);
        let deposed =
            from.filter(|_| was_faster).into_iter().chain(earlier).take(MOST_DEPOSED).collect();
        let took_over = self.slowed && was_faster;
        *self = Self { deposed, took_over, fastest: time, found: self.found, ..Self::default() };
    }
}

impl Lane {
    /// Moves the other candidates' times after the serving one's. No probe is longer than `longest`.
    pub fn follow_pace(&mut self, longest: f64) {
        let Some(serving) = self.serving().filter(|record| record.samples.len() > SHIFT) else {
            return;
        };
        let (time, count, deviation) =
            (self.time(), serving.samples.len(), serving.deviation().unwrap_or(0.0));
        let (level, earlier) = *self.pace.level.get_or_insert((time, count));
        self.pace.fastest = Some(self.pace.fastest.map_or(level, |fastest| fastest.min(level)));
        let (step, error) =
            ((time / level).ln(), deviation * (1.0 / count as f64 + 1.0 / earlier as f64).sqrt());
        if step.abs() < STEP.max(ERRORS * error) {
            if count > earlier && ERRORS * error > STEP {
                self.pace.level = Some((time, count));
            }
            return;
        }
        self.scale_others(step.exp());
        (self.pace.level, self.pace.unverified) =
            (Some((time, count)), self.pace.unverified + step);
        if self.pace.unverified.abs() > UNVERIFIED {
            let timed = self
                .rivals(longest / step.exp().min(1.0))
                .filter_map(|index| Some((index, self.records[index].time()?)));
            (self.pace.probe, self.contest.sitting) =
                (timed.min_by(|a, b| a.1.total_cmp(&b.1)), None);
        } else {
            self.pace.probe = None;
        }
    }

    /// Concludes a probe, if this rival is it and has enough `fresh` samples.
    pub fn book_probe(&mut self, index: usize, fresh: usize) {
        let Some((_, expected)) = self.pace.probe.filter(|&(probed, _)| probed == index) else {
            return;
        };
        if self.records[index].is_rejected() {
            self.pace.probe = None;
        } else if fresh >= PROBE_SAMPLES {
            self.records[index].samples.keep_latest(fresh);
            let (measured, assumed) =
                (self.records[index].samples.clone(), std::mem::take(&mut self.pace.unverified));
            let miss = (self.records[index].rank() / expected).ln();
            let is_own = miss * assumed < 0.0 && miss.abs() > assumed.abs() / 2.0;
            if is_own {
                self.scale_others((-assumed).exp());
                self.records[index].samples = measured;
            }
            if !is_own && assumed > 0.0 {
                self.contest.owed =
                    self.contest.owed.or(self.spared(assumed).filter(|&other| other != index));
            }
            self.pace.found = Some(if is_own { Drift::Candidate } else { Drift::Device });
            (self.pace.probe, self.pace.slowed) = (None, is_own && assumed > 0.0);
        }
    }

    /// The reference, if it would win had it been spared a slowdown. The fastest rival is often the
    /// winner's own kernel, and so may share a fault with it that the device does not have.
    fn spared(&self, slowdown: f64) -> Option<usize> {
        self.rivals(f64::MAX).find(|&index| {
            let record = &self.records[index];
            record.standing == Standing::Reference && record.rank() / slowdown.exp() < self.time()
        })
    }

    fn scale_others(&mut self, factor: f64) {
        for (_, record) in
            self.records.iter_mut().enumerate().filter(|&(index, _)| self.serving != Some(index))
        {
            record.samples.scale(factor);
            record.predicted.iter_mut().chain(&mut record.first).for_each(|time| *time *= factor);
        }
    }
}
