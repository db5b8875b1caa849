//! What is known of one candidate on one problem.

use std::sync::Arc;

use super::samples::Samples;
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint};
use crate::message::Standing;
use crate::profile::Saved;
use crate::proof::size_bound;

/// Samples saved of a candidate that does not serve.
const SAVED_SAMPLES: usize = 8;

pub(super) struct Record {
    pub kernel: Arc<ComputeKernel>,
    pub identity: Fingerprint,
    pub standing: Standing,
    /// Why constraints rule it out. A reference that they do is still a witness.
    pub objection: Option<String>,
    /// Why it did not compile or run.
    pub failure: Option<String>,
    pub samples: Samples,
    /// The deviation of the logarithms of its samples is taken to be this, until they can tell.
    pub scatter: Option<f64>,
    /// Its first run in this process, which may have been cold.
    pub first: Option<f64>,
    /// Its seconds as foreseen from other shapes.
    pub predicted: Option<f64>,
    /// The most that its seconds should be, by its own runs at smaller sizes.
    pub forecast: Option<f64>,
    /// Whether its compile has agreed with the reference at small shapes, and at long ones if it
    /// has `any_shape`.
    pub has_passed_small: bool,
    /// Whether an earlier release has proven it, with fewer rounds than it needs today.
    pub is_outdated: bool,
    /// How often it has agreed with the reference at this very shape.
    pub agreements: u32,
}

impl Record {
    pub fn new(kernel: ComputeKernel, standing: Standing) -> Self {
        let (identity, kernel) = (kernel.identity(), Arc::new(kernel));
        Self {
            kernel,
            identity,
            standing,
            objection: None,
            failure: None,
            samples: Samples::default(),
            scatter: None,
            first: None,
            predicted: None,
            forecast: None,
            has_passed_small: false,
            is_outdated: false,
            agreements: 0,
        }
    }

    /// A clock that gives no time has given no sample.
    pub fn add(&mut self, seconds: f64) {
        if seconds > 0.0 {
            self.first = self.first.or(Some(seconds).filter(|_| self.samples.len() == 0));
            self.samples.add(seconds);
        }
    }

    pub fn fail(&mut self, why: String) {
        (self.standing, self.failure) = (Standing::Rejected(why.clone()), Some(why));
    }

    pub fn time(&self) -> Option<f64> {
        self.samples.centre()
    }

    pub fn deviation(&self) -> Option<f64> {
        self.samples.deviation().or(self.scatter)
    }

    pub fn expected(&self) -> Option<f64> {
        self.time().or(self.predicted)
    }

    /// One sample that spans a pause must not rule trials out.
    pub fn best_time(&self) -> Option<f64> {
        self.samples.iter().reduce(f64::min).or(self.predicted)
    }

    /// What `max_trial` is held against. Other shapes' times of other kernels are no such evidence.
    pub fn longest_time(&self) -> Option<f64> {
        self.samples.iter().reduce(f64::min).or(self.forecast)
    }

    /// Whether nothing says that a run would take longer than this.
    pub fn may_fit(&self, limit: f64) -> bool {
        self.longest_time().or(self.predicted).is_none_or(|time| time <= limit)
    }

    pub fn needs_forecast(&self, device: &DeviceInfo, limit: f64) -> bool {
        self.longest_time().is_none() && size_bound(&self.kernel, device) > limit
    }

    /// Orders candidates from the fastest to those with no time, and then to those rejected.
    pub fn rank(&self) -> f64 {
        if self.is_rejected() { f64::INFINITY } else { self.time().unwrap_or(f64::MAX) }
    }

    pub fn is_trusted(&self) -> bool {
        matches!(self.standing, Standing::Reference | Standing::Proven)
    }

    pub fn may_serve(&self) -> bool {
        self.is_trusted() && self.objection.is_none()
    }

    /// Whether all that keeps it from serving is that its proof is an earlier release's.
    pub fn is_due_upgrade(&self) -> bool {
        self.is_outdated && self.standing == Standing::Unproven && self.objection.is_none()
    }

    pub fn is_rejected(&self) -> bool {
        matches!(self.standing, Standing::Rejected(_)) || self.objection.is_some()
    }

    pub fn save(&self, serving: bool) -> Saved {
        let left_out = if serving { 0 } else { self.samples.len().saturating_sub(SAVED_SAMPLES) };
        Saved {
            kernel: self.kernel.template().name().into(),
            parameters: self
                .kernel
                .tuned()
                .map(|(name, value)| (name.into(), value.clone()))
                .collect(),
            identity: self.identity,
            serving,
            trusted: self.is_trusted() || self.is_due_upgrade(),
            nanoseconds: self
                .samples
                .iter()
                .skip(left_out)
                .map(|time| (time * 1e9).round() as u64)
                .collect(),
            failure: self.failure.clone(),
        }
    }
}
