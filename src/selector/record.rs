//! What is known of one candidate on one problem.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::kernel::ComputeKernel;
use crate::message::Standing;

/// Samples kept: enough for a median to shrug off spikes, few enough for it to follow a change.
const WINDOW: usize = 15;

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

    /// The share of pairs of samples in which this candidate's is the shorter, drawn towards one
    /// half where the pairs are few.
    pub fn confidence_over(&self, other: &Self) -> f64 {
        let pairs = self.samples.iter().flat_map(|a| other.samples.iter().map(move |b| a.cmp(b)));
        let wins: f64 = pairs.map(|order| (1.0 - f64::from(order as i8)) / 2.0).sum();
        (wins + 1.0) / ((self.samples.len() * other.samples.len()) as f64 + 2.0)
    }
}
