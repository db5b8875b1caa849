//! The statistical test of whether a rival is faster than the serving candidate.

use super::record::CandidateRecord;
use super::samples::MAX_SAMPLES;
use crate::selector::predicting::normal_cdf;

/// A rival must be faster by this log ratio, so that equal candidates do not keep changing places.
pub(super) const MARGIN: f64 = 0.01;

/// It must pass the margin by this many standard errors, which chance does about once in 80 tests.
pub(super) const WIN_ERRORS: f64 = 2.25;

/// That falls to this as the rival's window of samples fills, since waiting then tells no more.
const FINAL_WIN_ERRORS: f64 = 1.25;

/// The deviation that is assumed until one can be measured: that of a fairly quiet machine.
pub(super) const DEFAULT_DEVIATION: f64 = 0.03;

/// A coarse clock can give identical samples, which must not count as exact.
const MIN_DEVIATION: f64 = 0.003;

/// How much more a mean of the middle half scatters than a plain mean.
const TRIMMING_PENALTY: f64 = 1.15;

/// How much faster than the serving candidate a rival looks. All are log ratios.
pub(crate) struct Lead {
    /// Beyond the margin. It is negative if the rival falls short of that.
    gain: f64,
    /// The standard error of the gain.
    pub error: f64,
    /// What the error would be if the rival had a full window of samples.
    final_error: f64,
    rival_samples: usize,
}

impl Lead {
    /// `None` until both have been timed.
    pub fn of(rival: &CandidateRecord, serving: &CandidateRecord) -> Option<Self> {
        let gain = (serving.time()? / rival.time()?).ln() - MARGIN;
        let measured =
            [rival, serving].into_iter().filter_map(CandidateRecord::deviation).reduce(f64::max);
        let min = rival.samples.min_deviation().max(MIN_DEVIATION);
        let deviation = TRIMMING_PENALTY * measured.unwrap_or(DEFAULT_DEVIATION).max(min);
        let error = |count: usize| {
            deviation * (1.0 / count as f64 + 1.0 / serving.samples.len() as f64).sqrt()
        };
        let rival_samples = rival.samples.len();
        let (error, final_error) = (error(rival_samples), error(MAX_SAMPLES));
        Some(Self { gain, error, final_error, rival_samples })
    }

    /// The lead of a rival on a device where nothing serves, so that any measured time wins.
    pub(super) fn unopposed(rival: &CandidateRecord) -> Option<Self> {
        let rival_samples = rival.samples.len();
        rival.time().map(|_| Self { gain: 1.0, error: 0.0, final_error: 0.0, rival_samples })
    }

    /// The same lead, if the margin were larger by this much.
    pub(super) fn with_extra_margin(self, extra: f64) -> Self {
        Self { gain: self.gain - extra, ..self }
    }

    pub(super) fn is_significant(&self) -> bool {
        let relief =
            (FINAL_WIN_ERRORS - WIN_ERRORS) * self.rival_samples as f64 / MAX_SAMPLES as f64;
        self.gain > (WIN_ERRORS + relief) * self.error
    }

    /// Whether more samples might well make it significant, if the true gain is `optimism` standard
    /// errors above the measured one.
    pub(super) fn may_become_significant(&self, optimism: f64) -> bool {
        let needed = (FINAL_WIN_ERRORS * self.final_error).max(WIN_ERRORS * self.error / 4.0);
        self.rival_samples < MAX_SAMPLES && self.gain + optimism * self.error > needed
    }

    /// The chance that the rival is not faster by the margin.
    pub fn confidence_in_serving(&self) -> f64 {
        normal_cdf(-self.gain / self.error)
    }

    /// Whether neither is clearly the faster.
    pub fn is_tie(&self) -> bool {
        (self.gain + MARGIN).abs() <= (MARGIN / 2.0).max(self.error)
    }
}
