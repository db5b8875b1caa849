//! A candidate's latest times, summarised so that spikes are ignored and a real change is followed.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;

/// The samples kept. They give the time to about an eighth of one sample's noise, and are few
/// enough to sort after every sample.
pub(super) const MAX_SAMPLES: usize = 63;

/// If this many samples in a row are all too high or all too low, the speed has changed and the
/// older ones are dropped. Chance seldom gives four in a row.
pub(super) const SHIFT_SAMPLES: usize = 4;

/// A sample is too high or too low beyond this many deviations, the usual bound for an outlier.
const SHIFT_DEVIATIONS: f64 = 3.0;

/// It must also be off by this log ratio, or a very steady kernel would keep losing its samples.
const MIN_SHIFT: f64 = 0.15;

/// A sample this many times the median is a spike. Ordinary noise does not reach that far.
pub const SPIKE_FACTOR: f64 = 10.0;

/// Converts seconds, and never fails.
pub fn duration(seconds: f64) -> Duration {
    /// Keeps sums of durations from overflowing.
    const MAX_SECONDS: f64 = 1e9;

    Duration::try_from_secs_f64(seconds.min(MAX_SECONDS)).unwrap_or_default()
}

#[derive(Clone, Default)]
pub(crate) struct Samples {
    /// The oldest first.
    times: VecDeque<f64>,
    typical: Option<f64>,
    deviation: Option<f64>,
}

impl Samples {
    pub fn add(&mut self, time: f64) {
        if self.times.len() == MAX_SAMPLES {
            self.times.pop_front();
        }
        self.times.push_back(time);
        let kept = if self.has_shifted() { SHIFT_SAMPLES } else { MAX_SAMPLES };
        self.keep_latest(kept);
    }

    fn has_shifted(&self) -> bool {
        let older = self.len().saturating_sub(SHIFT_SAMPLES);
        let (Some(typical), deviation) = summarise(self.times.range(..older)) else { return false };
        let latest = self.times.range(older..).copied();
        let (min, max) = (latest.clone().fold(f64::MAX, f64::min), latest.fold(0.0, f64::max));
        // If the older samples are too few to give a deviation, the latest ones' range stands in.
        let deviation = deviation.unwrap_or_else(|| (max / min).ln() / 2.0);
        let bound = (SHIFT_DEVIATIONS * deviation).max(MIN_SHIFT).exp();
        min > typical * bound || max < typical / bound
    }

    pub fn keep_latest(&mut self, count: usize) {
        self.times.drain(..self.len().saturating_sub(count));
        (self.typical, self.deviation) = summarise(self.times.iter());
    }

    pub fn scale(&mut self, factor: f64) {
        self.times.iter_mut().chain(&mut self.typical).for_each(|time| *time *= factor);
    }

    pub fn len(&self) -> usize {
        self.times.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = f64> + ExactSizeIterator {
        self.times.iter().copied()
    }

    /// Whether the time rests on one sample: there is no second, or the second looks like a spike.
    pub fn are_doubtful(&self) -> bool {
        self.len() == 1 || (self.len() == 2 && self.times[1] > 2.0 * self.times[0])
    }

    pub fn typical(&self) -> Option<f64> {
        self.typical
    }

    pub fn typical_of_latest(&self, count: usize) -> Option<f64> {
        summarise(self.times.range(self.len().saturating_sub(count)..)).0
    }

    /// The standard deviation of their logarithms, once there are enough samples to estimate it.
    pub fn deviation(&self) -> Option<f64> {
        self.deviation
    }

    /// A lower bound on the deviation while there are too few samples to estimate it. It is half
    /// the gap between the fastest two, since a cold start or a spike cannot explain that gap.
    pub fn min_deviation(&self) -> f64 {
        if self.deviation.is_some() || self.len() < 3 {
            return 0.0;
        }
        let mut sorted = SmallVec::<[f64; 8]>::from_iter(self.iter());
        sorted.sort_unstable_by(f64::total_cmp);
        (sorted[1] / sorted[0]).ln() / 2.0
    }
}

/// Returns the typical time and the deviation, both with spikes left out.
///
/// The typical time is the mean of the middle half, which unlike a median can fall between the
/// ticks of a coarse clock. Of two samples it is the lower, since noise only ever adds time. The
/// deviation comes from the range of the middle 80%.
fn summarise<'a>(times: impl Iterator<Item = &'a f64>) -> (Option<f64>, Option<f64>) {
    /// The deviations between a normal distribution's first and last deciles.
    const DECILE_RANGE: f64 = 2.56;

    let mut sorted: SmallVec<[f64; MAX_SAMPLES + 1]> = times.copied().collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let median = sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
    sorted.retain(|time| *time <= SPIKE_FACTOR * median);
    let len = sorted.len();
    if len <= 2 {
        return (sorted.first().copied(), None);
    }
    let middle = &sorted[(len + 1) / 4..len - (len + 1) / 4];
    let typical = Some(middle.iter().sum::<f64>() / middle.len() as f64);
    if len < 5 {
        return (typical, None);
    }
    let decile = (len + 5) / 10;
    (typical, Some((sorted[len - 1 - decile] / sorted[decile]).ln() / DECILE_RANGE))
}
