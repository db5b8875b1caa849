//! A replay becomes tasks.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;

use super::place;
use crate::message::TensorId;
use crate::route::Route;
use crate::scheduler::components::{
    Caches, Devices, Heaps, Segment, Task, TensorIds, Tensors, Work,
};
use crate::scheduler::event::{JobSpec, Replay, Waiter};

/// A segment is cut off after this much predicted time, so that an urgent job or a transfer can get
/// in, and so that the watchdog sees progress.
const MAX_SEGMENT_TIME: Duration = Duration::from_millis(50);

/// The least time, or predicted work, between two cuts for trials.
const CUT_PERIOD: Duration = Duration::from_millis(8);

/// The tasks of a new replay, in order. A trial can start only at a segment's first job, so one
/// begins at `trial`.
pub fn tasks<W: Waiter>(
    replay: Arc<Replay>,
    waiter: W,
    trial: Option<usize>,
    tensors: &Tensors,
    devices: &Devices,
    heaps: &Heaps,
    caches: &Caches<W>,
) -> Vec<Task<W>> {
    let plans = Vec::from_iter(replay.jobs.iter().map(|job| job.route.plan()));
    let whole = task(Segment::new(replay.clone(), 0..plans.len(), waiter), tensors);
    let Some(choices) = place::on_best_device(&whole, &plans, tensors, devices, heaps) else {
        return one_by_one(whole, tensors);
    };
    // All of a segment's kernels must be in the cache at once, beside those of trials.
    let room = caches[choices[0].device].totals.capacity.div_ceil(2);
    if choices.len() > room
        && !devices[choices[0].device].is_host()
        && HashSet::from_iter(choices.iter().map(|it| it.kernel.fingerprint)).len() > room
    {
        return one_by_one(whole, tensors);
    }
    let (mut starts, mut time) = (vec![0], Duration::ZERO);
    for (index, choice) in choices.iter().enumerate() {
        if index > 0 && (trial == Some(index) || time >= MAX_SEGMENT_TIME) {
            starts.push(index);
            time = Duration::ZERO;
        }
        time += choice.predicted;
    }
    let all_reads = Some(whole.reads.as_slice().into());
    let mut tasks = split(whole, &starts, all_reads, tensors);
    let replay_on_cpu = place::slowdown_on_cpu(&plans, &choices, devices);
    for task in &mut tasks {
        if let Work::Replay(segment) = &mut task.work {
            segment.replay_on_cpu = replay_on_cpu;
        }
    }
    tasks
}

/// A task for each of a segment's jobs, which is placed like any other job. Any other task is
/// returned as it is.
pub fn one_by_one<W: Waiter>(task: Task<W>, tensors: &Tensors) -> Vec<Task<W>> {
    let starts = Vec::from_iter(task.segment().into_iter().flat_map(|it| it.range.clone()));
    split(task, &starts, None, tensors)
}

/// Spaces out the cuts for trials. A cut costs the host more than a short trial, and every replay
/// that is submitted before the trial has run would be cut for it.
#[derive(Default)]
pub struct Cuts {
    latest: Option<Duration>,
    /// The predicted time of the replays since then.
    work: Duration,
}

impl Cuts {
    /// The job before which a trial should start. Of those whose route `has_trial`, each is picked in
    /// proportion to its time, so that the costliest learn first and none starves.
    pub fn trial_start(
        &mut self,
        replay: &Replay,
        turn: u64,
        now: Duration,
        mut has_trial: impl FnMut(&Route, Duration) -> bool,
    ) -> Option<usize> {
        if replay.weight == 0 {
            return None;
        }
        if self.latest.is_some_and(|latest| self.work.max(now.saturating_sub(latest)) < CUT_PERIOD)
        {
            self.work += replay.jobs.iter().map(|job| job.route.plan()[0].predicted).sum();
            return None;
        }
        let groups = replay.groups.iter().map(|group| (group.jobs.start, &group.spec));
        let (mut ends, mut total) = (Vec::new(), Duration::ZERO);
        for (index, job) in replay.jobs.iter().enumerate().chain(groups) {
            if !job.route.has_trial() {
                continue;
            }
            let time = job.route.plan()[0].predicted.max(Duration::from_nanos(1));
            if has_trial(&job.route, time) {
                total += time;
                ends.push((total, index));
            }
        }
        // Multiples of the golden ratio cover the interval evenly.
        let share = (turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as f64 / 2f64.powi(32);
        let &(_, index) = ends.iter().find(|(end, _)| *end >= total.mul_f64(share))?;
        *self = Self { latest: Some(now), work: Duration::ZERO };
        Some(index)
    }
}

/// The tensors that these jobs read before they overwrite them, and those that they write.
pub fn accesses(jobs: &[Arc<JobSpec>], tensors: &Tensors) -> (TensorIds, TensorIds) {
    let (mut reads, mut writes) = (TensorIds::new(), TensorIds::new());
    let mut seen = HashSet::with_capacity_and_hasher(2 * jobs.len(), Default::default());
    for job in jobs {
        let (own_reads, own_writes) = tensors.accesses(&job.route.problem, &job.tensors);
        reads.extend(own_reads.into_iter().filter(|&tensor| seen.insert(tensor)));
        seen.extend(own_writes.iter().copied());
        writes.extend(own_writes);
    }
    writes.sort_unstable();
    writes.dedup();
    (reads, writes)
}

fn task<W: Waiter>(segment: Segment<W>, tensors: &Tensors) -> Task<W> {
    let ((reads, writes), priority) = (accesses(segment.jobs(), tensors), segment.replay.priority);
    let handover = segment.waiter.handover().cloned();
    Task { priority, handover, ..Task::new(Work::Replay(segment.into()), reads, writes) }
}

/// Cuts a task into segments that begin at these jobs. The task itself becomes the empty one.
fn split<W: Waiter>(
    mut whole: Task<W>,
    starts: &[usize],
    all_reads: Option<Arc<[TensorId]>>,
    tensors: &Tensors,
) -> Vec<Task<W>> {
    let Work::Replay(last) = &mut whole.work else { return vec![whole] };
    last.all_reads.clone_from(&all_reads);
    if starts.is_empty() || (starts.len() == 1 && last.range.len() == last.replay.jobs.len()) {
        return vec![whole];
    }
    let end = last.range.end;
    let ranges = starts.iter().zip(starts[1..].iter().chain([&end]));
    let segment = |range: Range<usize>| {
        let segment = Segment::new(last.replay.clone(), range, last.waiter.share());
        let task = task(Segment { all_reads: all_reads.clone(), ..segment }, tensors);
        Task {
            priority: whole.priority,
            faults: whole.faults.clone(),
            failure: whole.failure.clone(),
            ..task
        }
    };
    let mut tasks = Vec::from_iter(ranges.map(|(&start, &end)| segment(start..end)));
    last.range.start = end;
    whole.reads = whole.writes.clone();
    tasks.push(whole);
    tasks
}
