//! What is known of one candidate on one problem.

use std::sync::Arc;

use super::samples::Samples;
use crate::kernel::{ComputeKernel, DeviceInfo, Fingerprint};
use crate::message::Standing;
use crate::profile::{SAVED_SAMPLES, Saved};
use crate::proof::size_bound;

pub(crate) struct CandidateRecord {
    pub kernel: Arc<ComputeKernel>,
    pub identity: Fingerprint,
    pub standing: Standing,
    /// Why constraints rule it out. An excluded reference is still used in comparisons.
    pub exclusion: Option<String>,
    /// Whether it is an external reference that constraints rule out. The runtime cannot run a proof
    /// for a first job to wait for, so this serves until an allowed candidate is proven.
    pub is_stand_in: bool,
    /// Why it did not compile or run.
    pub failure: Option<String>,
    pub samples: Samples,
    /// Stands in for its samples' deviation while they are too few to give one.
    pub assumed_deviation: Option<f64>,
    /// The time of its first run in this process, which may have been a cold start.
    pub first_run: Option<f64>,
    /// How many times longer its jobs have taken than its trials. Its trials' times are scaled by it.
    pub slowdown_in_place: f64,
    /// Its time as predicted from other shapes.
    pub predicted: Option<f64>,
    /// An upper estimate of its time, from its own runs at smaller sizes.
    pub forecast: Option<f64>,
    /// Whether the compiled kernel has agreed with the reference at small shapes. With `any_shape`,
    /// it must have agreed at shapes with one long axis too.
    pub has_passed_small: bool,
    /// Whether its only proof is from an earlier release, which ran fewer rounds.
    pub has_outdated_proof: bool,
    /// How often it has agreed with the reference at this exact shape.
    pub agreements: u32,
}

impl CandidateRecord {
    pub fn new(kernel: ComputeKernel, standing: Standing) -> Self {
        Self {
            identity: kernel.identity(),
            kernel: Arc::new(kernel),
            standing,
            exclusion: None,
            is_stand_in: false,
            failure: None,
            samples: Samples::default(),
            assumed_deviation: None,
            first_run: None,
            slowdown_in_place: 1.0,
            predicted: None,
            forecast: None,
            has_passed_small: false,
            has_outdated_proof: false,
            agreements: 0,
        }
    }

    /// Ignores a time of zero, which only means that the clock is too coarse.
    pub fn add_sample(&mut self, seconds: f64) {
        if seconds > 0.0 {
            if self.samples.len() == 0 {
                self.first_run.get_or_insert(seconds);
            }
            self.samples.add(seconds);
        }
    }

    pub fn fail(&mut self, why: String) {
        self.standing = Standing::Rejected(why.clone());
        self.failure = Some(why);
    }

    pub fn kernel_name(&self) -> &str {
        self.kernel.template().name()
    }

    /// Its typical measured time.
    pub fn time(&self) -> Option<f64> {
        self.samples.typical()
    }

    pub fn deviation(&self) -> Option<f64> {
        self.samples.deviation().or(self.assumed_deviation)
    }

    pub fn expected_time(&self) -> Option<f64> {
        self.time().or(self.predicted)
    }

    /// The time by which a trial is priced. It is the fastest sample, so that one which spans a
    /// pause cannot make trials look unaffordable.
    pub fn best_time(&self) -> Option<f64> {
        self.samples.iter().reduce(f64::min).or(self.predicted)
    }

    /// The time that is checked against `max_trial`. Only its own runs count, since a prediction
    /// may rest on other kernels.
    pub fn time_bound(&self) -> Option<f64> {
        self.samples.iter().reduce(f64::min).or(self.forecast)
    }

    /// False if a run is known or predicted to take longer than `limit`.
    pub fn may_fit(&self, limit: f64) -> bool {
        self.time_bound().or(self.predicted).is_none_or(|time| time <= limit)
    }

    /// A library's kernel is never slow enough to be worth a compile at each smaller size. An
    /// external one has run at full size before its first trial, to be compiled.
    pub fn needs_forecast(&self, device: &DeviceInfo, limit: f64) -> bool {
        self.time_bound().is_none()
            && !self.is_compiled_by_library()
            && self.kernel.problem().external_device().is_none()
            && size_bound(&self.kernel, device) > limit
    }

    /// Its time as a sort key. Unmeasured candidates and stand-ins follow the slowest, and rejected
    /// ones are last.
    pub fn ranking_time(&self) -> f64 {
        match self.time() {
            _ if self.is_rejected() => f64::INFINITY,
            Some(time) if !self.is_stand_in => time,
            _ => f64::MAX,
        }
    }

    pub fn calls_library(&self) -> bool {
        self.kernel.library_call.is_some()
    }

    /// Whether its library compiles each shape anew, which takes far longer than a job. So it serves
    /// only where a trial has timed it, even if it is a reference.
    pub fn is_compiled_by_library(&self) -> bool {
        self.kernel.library_call.as_ref().is_some_and(|call| call.compile.is_some())
    }

    pub fn is_trusted(&self) -> bool {
        matches!(self.standing, Standing::Reference | Standing::Proven)
    }

    pub fn may_serve(&self) -> bool {
        self.is_trusted() && self.exclusion.is_none()
    }

    /// Whether it could serve if its proof were not outdated.
    pub fn needs_proof_upgrade(&self) -> bool {
        self.has_outdated_proof && self.standing == Standing::Unproven && self.exclusion.is_none()
    }

    pub fn is_rejected(&self) -> bool {
        matches!(self.standing, Standing::Rejected(_)) || self.exclusion.is_some()
    }

    pub fn save(&self, serving: bool) -> Saved {
        let left_out = if serving { 0 } else { self.samples.len().saturating_sub(SAVED_SAMPLES) };
        let parameters = self.kernel.tuned().map(|(name, value)| (name.into(), value.clone()));
        let times = self.samples.iter().skip(left_out);
        Saved {
            kernel: self.kernel_name().into(),
            parameters: parameters.collect(),
            identity: self.identity,
            serving,
            trusted: self.is_trusted() || self.needs_proof_upgrade(),
            nanoseconds: times.map(|time| (time * 1e9).round() as u64).collect(),
            failure: self.failure.clone(),
        }
    }
}
