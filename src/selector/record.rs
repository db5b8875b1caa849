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
    /// The latest times, the oldest first.
    history: VecDeque<Duration>,
    /// How many of them are recent enough to count.
    fresh: usize,
}

impl Record {
    pub fn new(kernel: ComputeKernel, standing: Standing) -> Self {
        Self { kernel: Arc::new(kernel), standing, history: VecDeque::new(), fresh: 0 }
    }

    pub fn add(&mut self, time: Duration) {
        if self.history.len() == WINDOW {
            self.history.pop_front();
        }
        self.history.push_back(time);
        self.fresh = WINDOW.min(self.fresh + 1);
    }

    /// Has only the samples from now on count.
    pub fn start_afresh(&mut self) {
        self.fresh = 0;
    }

    pub fn samples(&self) -> impl ExactSizeIterator<Item = Duration> + Clone {
        self.history().skip(self.history.len() - self.fresh)
    }

    pub fn history(&self) -> impl ExactSizeIterator<Item = Duration> + Clone {
        self.history.iter().copied()
    }

    /// The median. Of two middle samples it takes the lower, since noise only ever adds time.
    pub fn time(&self) -> Option<Duration> {
        let mut sorted: smallvec::SmallVec<[Duration; WINDOW + 1]> = self.samples().collect();
        let middle = sorted.len().checked_sub(1)? / 2;
        Some(*sorted.select_nth_unstable(middle).1)
    }

    /// What `max_trial` is held against: one sample that spans a pause must not rule trials out.
    pub fn best_time(&self) -> Option<Duration> {
        self.history().min()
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
        let holds = |ours: Duration| {
            other.samples().filter(|&theirs| theirs >= ours.mul_f64(HYSTERESIS)).count()
        };
        let held: usize = self.samples().map(holds).sum();
        (held + 1) as f64 / (self.fresh * other.fresh + 2) as f64
    }
}
