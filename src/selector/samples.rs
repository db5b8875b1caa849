//! A candidate's latest times, summed up so that spikes do not count and a real change does.

use std::collections::VecDeque;

use smallvec::SmallVec;

pub(super) const WINDOW: usize = 63;

/// This many samples in a row, all off to one side, are a change of speed: the older ones go.
pub(super) const SHIFT: usize = 4;

/// How far off that is: this many deviations, and at least this much, as logarithms.
const SHIFT_DEVIATIONS: f64 = 3.0;
const LEAST_SHIFT: f64 = 0.15;

/// A sample this many times the typical one is a spike.
pub(super) const SPIKE: f64 = 10.0;

/// In seconds, the oldest first.
#[derive(Clone, Default)]
pub(super) struct Samples {
    times: VecDeque<f64>,
    centre: Option<f64>,
    deviation: Option<f64>,
}

impl Samples {
    pub fn add(&mut self, time: f64) {
        if self.times.len() == WINDOW {
            self.times.pop_front();
        }
        self.times.push_back(time);
        let older = self.len().saturating_sub(SHIFT);
        if let (Some(centre), deviation) = summarise(self.times.range(..older)) {
            let latest = || self.times.range(older..);
            // Too few older ones cannot tell their scatter, so the latest must.
            let deviation = deviation.unwrap_or_else(|| {
                (latest().fold(0.0, |a, &b| b.max(a)) / latest().fold(f64::MAX, |a, &b| b.min(a)))
                    .ln()
                    / 2.0
            });
            let bound = (SHIFT_DEVIATIONS * deviation).max(LEAST_SHIFT).exp();
            if latest().all(|&time| time > centre * bound)
                || latest().all(|&time| time < centre / bound)
            {
                self.times.drain(..older);
            }
        }
        (self.centre, self.deviation) = summarise(self.times.iter());
    }

    pub fn keep_latest(&mut self, count: usize) {
        self.times.drain(..self.len().saturating_sub(count));
        (self.centre, self.deviation) = summarise(self.times.iter());
    }

    pub fn scale(&mut self, factor: f64) {
        self.times.iter_mut().chain(&mut self.centre).for_each(|time| *time *= factor);
    }

    pub fn len(&self) -> usize {
        self.times.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = f64> + ExactSizeIterator {
        self.times.iter().copied()
    }

    /// Whether there is only one, or two of which the second must be a spike.
    pub fn are_doubtful(&self) -> bool {
        self.len() == 1 || (self.len() == 2 && self.times[1] > 2.0 * self.times[0])
    }

    pub fn centre(&self) -> Option<f64> {
        self.centre
    }

    pub fn centre_of_latest(&self, count: usize) -> Option<f64> {
        summarise(self.times.range(self.len().saturating_sub(count)..)).0
    }

    /// The standard deviation of their logarithms, once there are enough to tell.
    pub fn deviation(&self) -> Option<f64> {
        self.deviation
    }

    /// Until then, half the gap between the fastest two, which no cold start or spike explains.
    pub fn least_deviation(&self) -> f64 {
        if self.deviation.is_some() || self.len() < 3 {
            return 0.0;
        }
        let mut sorted = SmallVec::<[f64; 8]>::from_iter(self.iter());
        sorted.sort_unstable_by(f64::total_cmp);
        (sorted[1] / sorted[0]).ln() / 2.0
    }
}

/// With spikes left out, the mean of the middle half, which unlike a median sees through a coarse
/// clock. Of two samples it is the lower, since noise only ever adds time. Then the deviation, from
/// the middle 80%.
fn summarise<'a>(times: impl Iterator<Item = &'a f64>) -> (Option<f64>, Option<f64>) {
    /// The deviations between a normal distribution's first and last deciles.
    const DECILES: f64 = 2.56;

    let mut sorted: SmallVec<[f64; WINDOW + 1]> = times.copied().collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let median = sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
    sorted.retain(|time| *time <= SPIKE * median);
    let len = sorted.len();
    if len <= 2 {
        return (sorted.first().copied(), None);
    }
    let (middle, decile) = (&sorted[(len + 1) / 4..len - (len + 1) / 4], (len + 5) / 10);
    let deviation = (len >= 5).then(|| (sorted[len - 1 - decile] / sorted[decile]).ln() / DECILES);
    (Some(middle.iter().sum::<f64>() / middle.len() as f64), deviation)
}
