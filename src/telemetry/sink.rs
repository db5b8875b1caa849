//! Sends a runtime's series to a recorder, with a `runtime` label that separates them from other
//! runtimes'.

use std::collections::BTreeSet;
use std::sync::{Arc, Once};

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder, Unit};
use parking_lot::Mutex;

use super::catalogue::{ALL, Kind};

pub(crate) type SharedRecorder = Arc<dyn Recorder + Send + Sync>;
pub(super) type Labels<'a> = &'a [(&'static str, &'a str)];

const METADATA: Metadata<'static> = Metadata::new("kernelyard", Level::INFO, None);

/// The numbers of the live runtimes. They are reused, so that restarts add no series.
static RUNTIME_NUMBERS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(super) struct Sink {
    /// The endpoint's recorder. Without an endpoint, series go to the host's global recorder.
    recorder: Option<SharedRecorder>,
    runtime: usize,
    released: Once,
}

impl Sink {
    pub fn new(recorder: Option<SharedRecorder>) -> Self {
        let runtime = {
            let mut taken = RUNTIME_NUMBERS.lock();
            (0..).find(|&number| taken.insert(number)).unwrap_or_default()
        };
        let sink = Self { recorder, runtime, released: Once::new() };
        for metric in ALL {
            let units = [("_seconds", Unit::Seconds), ("_bytes", Unit::Bytes)];
            let unit = units.into_iter().find(|(suffix, _)| metric.name.contains(suffix));
            let (name, unit, help) =
                (metric.name.into(), unit.map(|(_, unit)| unit), metric.help.into());
            sink.with(|recorder| match metric.kind {
                Kind::Counter => recorder.describe_counter(name, unit, help),
                Kind::Gauge => recorder.describe_gauge(name, unit, help),
                Kind::Histogram => recorder.describe_histogram(name, unit, help),
            });
        }
        sink
    }

    /// Lets another runtime have its number.
    pub fn release(&self) {
        self.released.call_once(|| _ = RUNTIME_NUMBERS.lock().remove(&self.runtime));
    }

    pub fn counter(&self, name: &'static str, labels: Labels<'_>) -> Counter {
        self.with(|recorder| recorder.register_counter(&self.key(name, labels), &METADATA))
    }

    pub fn gauge(&self, name: &'static str, labels: Labels<'_>) -> Gauge {
        self.with(|recorder| recorder.register_gauge(&self.key(name, labels), &METADATA))
    }

    pub fn histogram(&self, name: &'static str, labels: Labels<'_>) -> Histogram {
        self.with(|recorder| recorder.register_histogram(&self.key(name, labels), &METADATA))
    }

    fn key(&self, name: &'static str, labels: Labels<'_>) -> Key {
        // The Prometheus exporter assumes that backslashes are already escaped.
        let backslash = if self.recorder.is_some() { r"\\" } else { r"\" };
        let own =
            labels.iter().map(|&(key, value)| Label::new(key, value.replace('\\', backslash)));
        let runtime = Label::new("runtime", self.runtime.to_string());
        Key::from_parts(name, Vec::from_iter(own.chain([runtime])))
    }

    fn with<T>(&self, call: impl FnOnce(&dyn Recorder) -> T) -> T {
        match &self.recorder {
            Some(recorder) => call(recorder.as_ref()),
            None => metrics::with_recorder(call),
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.release();
    }
}
