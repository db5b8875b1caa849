//! A timeline of what each device did, in the JSON that Perfetto opens.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use serde_json::{Value, json};

use crate::kernel::DeviceInfo;
use crate::message::{Activity, Span};

/// Beyond this, the oldest spans are dropped.
const MAX_SPANS: usize = 100_000;

#[derive(Clone)]
pub(crate) struct Trace {
    began: Instant,
    /// Each span, with the time at which it was received.
    spans: VecDeque<(Span, Instant)>,
    dropped: u64,
}

/// A span's position on the timeline.
struct Slice<'a> {
    span: &'a Span,
    /// Since the trace began.
    time: Range<Duration>,
    /// No two devices share one.
    track: usize,
}

impl Trace {
    pub fn new() -> Self {
        Self { began: Instant::now(), spans: VecDeque::new(), dropped: 0 }
    }

    pub fn add(&mut self, span: Span) {
        if self.spans.len() == MAX_SPANS {
            self.spans.pop_front();
            self.dropped += 1;
        }
        self.spans.push_back((span, Instant::now()));
    }

    /// Replaces the file atomically.
    pub fn save(&self, path: &Path, devices: &[DeviceInfo]) -> io::Result<()> {
        if self.dropped > 0 {
            tracing::warn!(
                "the trace has the last {MAX_SPANS} slices, and not the {} before",
                self.dropped
            );
        }
        let slices = self.lay_out(devices.len());
        let events =
            names(&slices, devices).chain(slices.iter().map(Slice::event)).chain(flows(&slices));
        let mut file = BufWriter::new(crate::files::replace::open(path)?);
        write!(
            file,
            "{{\"otherData\":{},\"traceEvents\":[",
            json!({ "dropped_spans": self.dropped })
        )?;
        for (index, event) in events.enumerate() {
            // Perfetto misreads a quote after an escaped backslash as an escaped quote.
            let event = event.to_string().replace(r"\\", r"\u005c");
            write!(file, "{}\n{event}", if index == 0 { "" } else { "," })?;
        }
        writeln!(file, "]}}")?;
        file.into_inner()?.commit()
    }

    /// The slices, in the order that their tasks retired.
    fn lay_out(&self, devices: usize) -> Vec<Slice<'_>> {
        let mut received = Vec::from_iter(&self.spans);
        received.sort_by_key(|(span, _)| span.turn);

        // A GPU's clock gives durations but no start times. Each of its spans is placed as late as
        // possible: it ended before the next one began, before it was received, and before its
        // outputs were read.
        let mut read_from = HashMap::default();
        let (mut slices, mut next_start) = (Vec::new(), vec![Duration::MAX; devices]);
        for (span, received) in received.into_iter().rev() {
            let since = |instant: Instant| instant.saturating_duration_since(self.began);
            let needed = span.writes.iter().filter_map(|copy| read_from.remove(copy));
            let latest = needed.fold(since(*received), Duration::min);
            let time = match span.started {
                Some(started) => since(started)..since(started + span.time),
                None => {
                    let end = latest.min(next_start[span.device.0]);
                    next_start[span.device.0] = end.saturating_sub(span.time);
                    next_start[span.device.0]..end
                }
            };
            for copy in &span.reads {
                let first = read_from.entry(copy).or_insert(time.start);
                *first = time.start.min(*first);
            }
            slices.push(Slice { span, time, track: 0 });
        }
        slices.reverse();

        // Slices of one track may not overlap, so each takes the first that is free.
        let mut by_start = Vec::from_iter(&mut slices);
        by_start.sort_by_key(|slice| slice.time.start);
        let mut tracks = Vec::new();
        for slice in by_start {
            let kind = (slice.span.device, slice.is_compile());
            let free = tracks.iter().position(|&(own, end)| own == kind && end <= slice.time.start);
            let index = free.unwrap_or(tracks.len());
            tracks.resize(tracks.len().max(index + 1), (kind, Duration::ZERO));
            tracks[index].1 = slice.time.end;
            // Tracks are numbered after the devices, since Perfetto treats a thread with a
            // process's number as its main thread.
            slice.track = devices + 1 + index;
        }
        slices
    }
}

impl Slice<'_> {
    fn is_compile(&self) -> bool {
        matches!(self.span.activity, Activity::Compile(_))
    }

    fn event(&self) -> Value {
        let (category, name, mut args) = match &self.span.activity {
            Activity::Job(kernel, id, _) => (
                "job",
                kernel.to_string(),
                json!({ "job": id, "problem": kernel.problem().to_string() }),
            ),
            Activity::Trial(kernel) => (
                "trial",
                format!("trial {kernel}"),
                json!({ "problem": kernel.problem().to_string() }),
            ),
            Activity::Scratch => ("trial", "trial scratch".into(), json!({})),
            Activity::Upload(bytes) => ("transfer", "upload".into(), json!({ "bytes": bytes })),
            Activity::Download(bytes) => ("transfer", "download".into(), json!({ "bytes": bytes })),
            Activity::Compile(kernel) => ("compile", format!("compile {kernel}"), json!({})),
        };
        if let Activity::Job(.., Some(saved)) = &self.span.activity {
            args["saved_seconds"] = saved.as_secs_f64().into();
        }
        if let Some(error) = &self.span.error {
            args["error"] = error.to_string().into();
        }
        let length = micros(self.time.end - self.time.start);
        self.at_start(
            json!({ "ph": "X", "cat": category, "name": name, "dur": length, "args": args }),
        )
    }

    fn at_start(&self, mut event: Value) -> Value {
        event["ts"] = micros(self.time.start).into();
        self.on_track(event)
    }

    /// To Perfetto a device is a process, and a track is a thread that no other process may share.
    fn on_track(&self, mut event: Value) -> Value {
        event["pid"] = (self.span.device.0 + 1).into();
        event["tid"] = self.track.into();
        event
    }
}

fn names<'a>(slices: &'a [Slice<'_>], devices: &'a [DeviceInfo]) -> impl Iterator<Item = Value> {
    let device = |(index, device): (usize, &DeviceInfo)| {
        let name = format!("{} ({})", device.name, device.model);
        json!({ "ph": "M", "name": "process_name", "pid": index + 1, "args": { "name": name } })
    };
    let mut seen = foldhash::HashSet::default();
    let tracks = slices.iter().filter(move |slice| seen.insert(slice.track));
    devices.iter().enumerate().map(device).chain(tracks.map(|slice| {
        let name = if slice.is_compile() { "compiles" } else { "work" };
        slice.on_track(json!({ "ph": "M", "name": "thread_name", "args": { "name": name } }))
    }))
}

/// Arrows from each slice that wrote a copy of a tensor to the slices that read that copy.
fn flows(slices: &[Slice<'_>]) -> impl Iterator<Item = Value> {
    let (mut writers, mut arrows) = (HashMap::default(), Vec::new());
    for (index, Slice { span, .. }) in slices.iter().enumerate() {
        arrows.extend(span.reads.iter().filter_map(|copy| Some([*writers.get(copy)?, index])));
        writers.extend(span.writes.iter().map(|copy| (copy, index)));
    }
    arrows.sort_unstable();
    arrows.dedup();
    arrows.into_iter().enumerate().flat_map(|(id, [from, to])| {
        [(from, "s"), (to, "f")].map(|(slice, phase)| {
            slices[slice].at_start(
                json!({ "ph": phase, "bp": "e", "cat": "data", "name": "data", "id": id }),
            )
        })
    })
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
