//! What each event adds to the metrics. No shape or parameter is ever a label, so the number of
//! series stays bounded.

use std::time::Duration;

use dashmap::DashMap;
use foldhash::fast::RandomState;
use metrics::{Counter, Gauge, Histogram};
use parking_lot::Mutex;

use super::catalogue::*;
use super::sink::{SharedRecorder, Sink};
use crate::config::Config;
use crate::error::{ErrorKind, Result};
use crate::kernel::{ComputeKernel, DeviceInfo, DeviceKind, Fingerprint, Problem};
use crate::message::{DeviceId, DeviceStats, Drift, Reason, Sample};
use crate::route::Choice;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outcome {
    Done,
    Failed,
    Cancelled,
}

const OUTCOMES: [&str; 3] = ["done", "failed", "cancelled"];
const DIRECTIONS: [&str; 2] = ["upload", "download"];

impl Outcome {
    pub fn of<T>(result: &Result<T>) -> Self {
        match result {
            Ok(_) => Self::Done,
            Err(error) if error.kind() == ErrorKind::Cancelled => Self::Cancelled,
            Err(_) => Self::Failed,
        }
    }

    fn label(self) -> (&'static str, &'static str) {
        ("outcome", OUTCOMES[self as usize])
    }
}

/// The answer to `/healthz`.
#[cfg_attr(not(feature = "prometheus"), expect(dead_code))]
pub(crate) struct Health {
    pub can_serve: bool,
    pub report: String,
}

/// The series that one kernel's jobs update on one device. They are cached, since a lookup by name
/// would cost more than a small job.
struct KernelSeries {
    jobs: [Counter; OUTCOMES.len()],
    /// A counter for each reason seen so far.
    selections: Vec<(Reason, Counter)>,
    wait: Histogram,
    kernel_time: Histogram,
    duration: Histogram,
    serving: Gauge,
    saved: Gauge,
}

pub(crate) struct Metrics {
    sink: Sink,
    devices: Vec<DeviceInfo>,
    series: DashMap<(Fingerprint, DeviceId), KernelSeries, RandomState>,
    /// Each device's totals at the last update. Counters are advanced by the difference rather than
    /// set, since series in the host's recorder outlive the runtime.
    last_readings: Mutex<Vec<DeviceStats>>,
}

impl Metrics {
    /// Counters that alerts watch are initialized to 0, since Prometheus would miss their first
    /// increase otherwise.
    pub fn new(recorder: Option<SharedRecorder>, devices: &[DeviceInfo], config: &Config) -> Self {
        let sink = Sink::new(recorder);
        let zeroed = |name, labels: &[_], key, values: [&str; 2]| {
            for value in values {
                sink.counter(name, &[labels, &[(key, value)]].concat()).increment(0);
            }
        };
        sink.gauge(ADMISSION_LIMIT, &[]).set(config.scheduler.admission_limit as f64);
        sink.gauge(LEARNING_BUDGET, &[]).set(config.selector.budget);
        sink.gauge(MAX_TRIAL, &[]).set(config.selector.max_trial);
        zeroed(PROFILE_SAVES, &[], "outcome", ["done", "failed"]);
        zeroed(ACTOR_RESTARTS, &[], "actor", ["selector", "registry"]);
        for info in devices {
            let device = ("device", info.name.as_str());
            sink.gauge(DEVICE_INFO, &[device, ("model", &info.model), ("driver", &info.driver)])
                .set(1);
            zeroed(DRIFTS, &[device], "cause", ["device", "candidate"]);
            zeroed(QUARANTINES, &[device], "served", ["true", "false"]);
            if info.kind != DeviceKind::Cpu {
                zeroed(COMPILES, &[device], "outcome", ["done", "failed"]);
            }
        }
        let last_readings = Mutex::new(vec![DeviceStats::default(); devices.len()]);
        Self { sink, devices: devices.into(), series: DashMap::default(), last_readings }
    }

    /// Frees the `runtime` label for reuse at shutdown, even if handles are still alive.
    pub fn close(&self) {
        self.sink.release();
    }

    /// Counts jobs with the same choice and outcome.
    pub fn jobs(&self, problem: &Problem, choice: Option<&Choice>, outcome: Outcome, count: u64) {
        let operation = ("operation", problem.operation().name());
        let Some(Choice { kernel, device, selection, .. }) = choice else {
            return self
                .sink
                .counter(JOBS, &[operation, ("device", "none"), outcome.label()])
                .increment(count);
        };
        let mut series = self.series(kernel, *device);
        series.jobs[outcome as usize].increment(count);
        if outcome == Outcome::Done {
            let known =
                series.selections.iter().position(|(reason, _)| *reason == selection.reason);
            let index = known.unwrap_or_else(|| {
                let reason = serde_json::json!(selection.reason);
                let labels = [
                    operation,
                    self.device_label(*device),
                    ("kernel", kernel.template().name()),
                    ("reason", reason.as_str().unwrap_or_default()),
                ];
                series.selections.push((selection.reason, self.sink.counter(SELECTIONS, &labels)));
                series.selections.len() - 1
            });
            series.selections[index].1.increment(count);
        }
    }

    /// A job's time from its submit until it was dispatched, and until it ended.
    pub fn latency(&self, choice: &Choice, wait: Duration, duration: Duration) {
        let series = self.series(&choice.kernel, choice.device);
        series.wait.record(wait);
        series.duration.record(duration);
    }

    pub fn kernel_time(&self, sample: &Sample) {
        self.series(&sample.kernel, sample.device).kernel_time.record(sample.time);
    }

    /// Adds the seconds of the jobs that a sample represents, and the seconds that learning saved
    /// them.
    pub fn serving(&self, sample: &Sample, serving: f64, saved: f64) {
        let series = self.series(&sample.kernel, sample.device);
        series.serving.increment(serving);
        series.saved.increment(saved);
    }

    pub fn compile(&self, device: DeviceId, outcome: Outcome, time: Duration) {
        self.sink.counter(COMPILES, &[self.device_label(device), outcome.label()]).increment(1);
        self.sink.histogram(COMPILE_DURATION, &[self.device_label(device)]).record(time);
    }

    pub fn trial(
        &self,
        problem: &Problem,
        device: DeviceId,
        is_audit: bool,
        outcome: &str,
        cost: Duration,
    ) {
        let [operation, device] = self.labels(problem, device);
        let name = if is_audit { AUDITS } else { TRIALS };
        self.sink.counter(name, &[operation, device, ("outcome", outcome)]).increment(1);
        self.sink.histogram(TRIAL_DURATION, &[operation, device]).record(cost);
    }

    /// What a trial took from the budget.
    pub fn learning(&self, problem: &Problem, device: DeviceId, seconds: f64) {
        self.sink.gauge(LEARNING, &self.labels(problem, device)).increment(seconds);
    }

    pub fn switch(&self, problem: &Problem, device: DeviceId) {
        self.sink.counter(SWITCHES, &self.labels(problem, device)).increment(1);
    }

    pub fn drift(&self, device: DeviceId, drift: Drift) {
        let cause = if drift == Drift::Device { "device" } else { "candidate" };
        self.sink.counter(DRIFTS, &[self.device_label(device), ("cause", cause)]).increment(1);
    }

    pub fn quarantine(&self, device: &str, has_served: bool) {
        self.sink
            .counter(QUARANTINES, &[("device", device), ("served", &has_served.to_string())])
            .increment(1);
    }

    pub fn profile_save(&self, outcome: Outcome) {
        self.sink.counter(PROFILE_SAVES, &[outcome.label()]).increment(1);
    }

    pub fn actor_restart(&self, actor: &str) {
        self.sink.counter(ACTOR_RESTARTS, &[("actor", actor)]).increment(1);
    }

    /// Publishes a new reading of each device, and returns their health.
    pub fn update_devices(&self, calls_in_flight: usize, readings: Vec<DeviceStats>) -> Health {
        self.sink.gauge(CALLS_IN_FLIGHT, &[]).set(calls_in_flight as f64);
        let (mut last_readings, mut report) = (self.last_readings.lock(), String::new());
        for ((info, now), before) in self.devices.iter().zip(&readings).zip(&*last_readings) {
            let device = ("device", info.name.as_str());
            let gauge = |name| self.sink.gauge(name, &[device]);
            let count = |name, total: &dyn Fn(&DeviceStats) -> u64, more: &[_]| {
                self.sink
                    .counter(name, &[&[device], more].concat())
                    .increment(total(now) - total(before));
            };
            report += &now
                .lost
                .as_ref()
                .map_or(format!("{} is up\n", info.name), |why| format!("{why}\n"));
            gauge(DEVICE_UP).set(u8::from(now.lost.is_none()));
            gauge(DEVICE_BUSY).increment(now.busy.saturating_sub(before.busy));
            gauge(QUEUE_DEPTH).set(now.queued as f64);
            gauge(QUEUE_BACKLOG).set(now.backlog);
            count(DEVICE_LOSSES, &|reading| reading.losses, &[]);
            if info.kind == DeviceKind::Cpu {
                continue;
            }
            gauge(MEMORY_BYTES).set(now.bytes as f64);
            gauge(POOL_BYTES).set(now.pooled_bytes as f64);
            if let Some(limit) = now.memory_limit {
                gauge(MEMORY_LIMIT_BYTES).set(limit as f64);
            }
            count(EVICTIONS, &|reading| reading.evictions, &[]);
            count(KERNEL_CACHE_HITS, &|reading| reading.cache_hits, &[]);
            count(KERNEL_CACHE_EVICTIONS, &|reading| reading.cache_evictions, &[]);
            for (way, direction) in DIRECTIONS.into_iter().enumerate() {
                let direction = [("direction", direction)];
                count(TRANSFERS, &|reading| reading.traffic[way].copies, &direction);
                count(TRANSFERRED_BYTES, &|reading| reading.traffic[way].bytes, &direction);
            }
        }
        *last_readings = readings;
        Health { can_serve: last_readings.iter().any(|reading| reading.lost.is_none()), report }
    }

    fn series(
        &self,
        kernel: &ComputeKernel,
        device: DeviceId,
    ) -> impl std::ops::DerefMut<Target = KernelSeries> {
        self.series.entry((kernel.template().fingerprint, device)).or_insert_with(|| {
            let common @ [operation, device] = self.labels(kernel.problem(), device);
            self.sink.gauge(LEARNING, &common).increment(0);
            self.sink.counter(SWITCHES, &common).increment(0);
            // `rate` misses the first step of a series that does not start at 0.
            for outcome in ["timed", "proven", "rejected", "inconclusive"] {
                let labels = [operation, device, ("outcome", outcome)];
                self.sink.counter(TRIALS, &labels).increment(0);
                if outcome != "timed" {
                    self.sink.counter(AUDITS, &labels).increment(0);
                }
            }
            KernelSeries {
                jobs: OUTCOMES.map(|outcome| {
                    self.sink.counter(JOBS, &[operation, device, ("outcome", outcome)])
                }),
                selections: Vec::new(),
                wait: self.sink.histogram(JOB_WAIT, &common),
                kernel_time: self.sink.histogram(
                    KERNEL_DURATION,
                    &[operation, device, ("kernel", kernel.template().name())],
                ),
                duration: self.sink.histogram(JOB_DURATION, &common),
                serving: self.sink.gauge(SERVING, &common),
                saved: self.sink.gauge(SAVED, &common),
            }
        })
    }

    fn labels<'a>(
        &'a self,
        problem: &'a Problem,
        device: DeviceId,
    ) -> [(&'static str, &'a str); 2] {
        [("operation", problem.operation().name()), self.device_label(device)]
    }

    fn device_label(&self, device: DeviceId) -> (&'static str, &str) {
        ("device", &self.devices[device.0].name)
    }
}
