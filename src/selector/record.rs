//! What is known of one candidate on one problem.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::kernel::ComputeKernel;
use crate::message::Standing;

/// Samples kept: enough for a median to shrug off spikes, few enough for it to follow a change.
const WINDOW: usize = 15;

/// A challenger must take less than this share of the serving time, so that ties do not flap.
pub(super) const HYSTERESIS: f64 = 0.97;

pub(super) struct Record {
    pub kernel: Arc<ComputeKernel>,
    pub standing: Standing,
    pub samples: VecDeque<Duration>,
}

impl Record {
    pub fn new(kernel: ComputeKernel, standing: Standing) -> Self {
        Self { kernel: Arc::new(kernel), standing, samples: VecDeque::new() }
    }

    pub fn add(&mut self, time: Duration) {
        if self.samples.len() == WINDOW {
            self.samples.pop_front();
        }
        self.samples.push_back(time);
    }

    /// The median. Of two middle samples it takes the lower, since noise only ever adds time.
    pub fn time(&self) -> Option<Duration> {
        let mut sorted: smallvec::SmallVec<[Duration; WINDOW + 1]> =
            self.samples.iter().copied().collect();
        let middle = sorted.len().checked_sub(1)? / 2;
        Some(*sorted.select_nth_unstable(middle).1)
    }

    pub fn may_serve(&self) -> bool {
        matches!(self.standing, Standing::Reference | Standing::Proven)
    }

    pub fn is_rejected(&self) -> bool {
        matches!(self.standing, Standing::Rejected(_))
    }

    /// The share of pairs of samples in which `other` does not win by the hysteresis, drawn
    /// towards one half where the pairs are few.
    pub fn confidence_against(&self, other: &Self) -> f64 {
        let holds = |ours: &Duration| {
            other.samples.iter().filter(|&&theirs| theirs >= ours.mul_f64(HYSTERESIS)).count()
        };
        let held: usize = self.samples.iter().map(holds).sum();
        (held + 1) as f64 / (self.samples.len() * other.samples.len() + 2) as f64
    }
}
