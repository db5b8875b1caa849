//! The metrics. No shape or parameter is ever a label, so the number of series stays bounded.

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use foldhash::fast::RandomState;
use metrics::{Counter, Histogram, Unit, counter, describe_counter, describe_histogram, histogram};

use crate::kernel::{ComputeKernel, Fingerprint, Problem};
use crate::message::DeviceId;

const JOBS: &str = "kernelyard_jobs_total";
const SELECTIONS: &str = "kernelyard_selections_total";
const KERNEL_TIME: &str = "kernelyard_kernel_duration_seconds";
const SWITCHES: &str = "kernelyard_switches_total";
const TRIALS: &str = "kernelyard_trials_total";
const TRIAL_TIME: &str = "kernelyard_trial_duration_seconds";

pub(crate) type SharedRecorder = Arc<dyn metrics::Recorder + Send + Sync>;

/// The handles that each job touches. A look-up by name would cost more than a small job.
struct Served {
    done: Counter,
    failed: Counter,
    selections: Counter,
    time: Histogram,
}

pub(crate) struct Metrics {
    /// The endpoint's own. With none, metrics go to the host's global recorder, if it has one.
    recorder: Option<SharedRecorder>,
    device_names: Vec<String>,
    served: DashMap<(Fingerprint, DeviceId), Served, RandomState>,
}

impl Metrics {
    pub fn new(recorder: Option<SharedRecorder>, device_names: Vec<String>) -> Self {
        let metrics = Self { recorder, device_names, served: DashMap::default() };
        metrics.record(|| {
            describe_counter!(JOBS, "Jobs that have ended, by outcome.");
            describe_counter!(SELECTIONS, "Jobs that each kernel was chosen to serve.");
            describe_histogram!(
                KERNEL_TIME,
                Unit::Seconds,
                "Kernel times of the jobs that were timed."
            );
            describe_counter!(
                SWITCHES,
                "Changes of the candidate that serves a shape on a device."
            );
            describe_counter!(TRIALS, "Trials that have ended, by outcome.");
            describe_histogram!(
                TRIAL_TIME,
                Unit::Seconds,
                "What each trial cost, with its copies and reference runs."
            );
        });
        metrics
    }

    pub fn job(&self, kernel: &ComputeKernel, device: DeviceId, succeeded: bool) {
        self.with_served(kernel, device, |served| {
            served.selections.increment(1);
            if succeeded { &served.done } else { &served.failed }.increment(1);
        });
    }

    pub fn kernel_time(&self, kernel: &ComputeKernel, device: DeviceId, time: Duration) {
        self.with_served(kernel, device, |served| served.time.record(time));
    }

    pub fn switch(&self, problem: &Problem, device: DeviceId) {
        self.record(|| counter!(SWITCHES, &self.labels(problem, device, None)).increment(1));
    }

    pub fn trial(&self, problem: &Problem, device: DeviceId, outcome: &str, cost: Duration) {
        self.record(|| {
            counter!(TRIALS, &self.labels(problem, device, Some(("outcome", outcome))))
                .increment(1);
            histogram!(TRIAL_TIME, &self.labels(problem, device, None)).record(cost);
        });
    }

    fn with_served(&self, kernel: &ComputeKernel, device: DeviceId, update: impl FnOnce(&Served)) {
        let key = (kernel.template().fingerprint, device);
        let labels = |last| self.labels(kernel.problem(), device, Some(last));
        let name = ("kernel", kernel.template().name());
        let register = || Served {
            done: counter!(JOBS, &labels(("outcome", "done"))),
            failed: counter!(JOBS, &labels(("outcome", "failed"))),
            selections: counter!(SELECTIONS, &labels(name)),
            time: histogram!(KERNEL_TIME, &labels(name)),
        };
        let known = self.served.get(&key);
        update(&known.unwrap_or_else(|| {
            self.served.entry(key).or_insert_with(|| self.record(register)).downgrade()
        }));
    }

    fn labels(
        &self,
        problem: &Problem,
        device: DeviceId,
        last: Option<(&'static str, &str)>,
    ) -> Vec<(&'static str, String)> {
        let first =
            [("operation", problem.operation().name()), ("device", &self.device_names[device.0])];
        first.into_iter().chain(last).map(|(key, value)| (key, value.to_owned())).collect()
    }

    fn record<T>(&self, calls: impl FnOnce() -> T) -> T {
        match &self.recorder {
            Some(recorder) => metrics::with_local_recorder(recorder.as_ref(), calls),
            None => calls(),
        }
    }
}
