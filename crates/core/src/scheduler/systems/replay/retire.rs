//! A segment's report is taken apart into its jobs' failures and times.

use std::time::Duration;

use super::cut::accesses;
use super::place::locate;
use crate::error::{Error, Result};
use crate::message::{Done, Sample};
use crate::scheduler::components::{Device, PendingSample, Segment, Task, Tensors, Work};
use crate::scheduler::event::{Command, Commands};

/// The error of the first of a segment's jobs that failed.
pub fn failure<W>(segment: &Segment<W>, done: &Done) -> Option<Error> {
    let mut notable = done.replay.iter().flat_map(|report| &report.notable);
    notable.find_map(|(index, job)| Some(locate(job.result.clone().err()?, segment, *index)))
}

/// If memory ran out partway through a segment, commits the jobs that did run, so that recovery
/// starts after them. Returns whether that was so.
pub fn commit_if_partial<W>(
    task: &mut Task<W>,
    done: &Done,
    tensors: &mut Tensors,
    device: &Device,
) -> bool {
    let (Work::Replay(segment), Some(report)) = (&mut task.work, &done.replay) else {
        return false;
    };
    if report.ran == segment.range.len() {
        return false;
    }
    let (reads, writes) = accesses(&segment.jobs()[..report.ran], tensors);
    let inherited = reads.iter().find_map(|&tensor| tensors[tensor].poison.clone());
    let poison = inherited.or_else(|| failure(segment, done));
    for tensor in writes {
        tensors[tensor].poison.clone_from(&poison);
        tensors[tensor].commit(device.memory);
    }
    if let Some(error) = poison {
        let _ = segment.replay.failure.set(error);
    }
    segment.range.start += report.ran;
    segment.choices.drain(..report.ran);
    true
}

/// Sends the selector its samples, and answers the waiter.
pub fn reply<W>(segment: Segment<W>, done: Done, commands: &mut Commands<W>) {
    let Segment { replay, range, waiter, choices, samples, replay_on_cpu, .. } = segment;
    let result: Result<()> = done.result;
    let notable = done.replay.map(|report| report.notable).unwrap_or_default();
    let time_of = |index: usize| {
        notable[notable.binary_search_by_key(&index, |(index, _)| *index).ok()?].1.device_time
    };
    match &result {
        Err(error) => _ = replay.failure.set(error.clone()),
        Ok(()) => {
            for PendingSample { spec, choice, jobs, weight } in samples {
                match jobs.map(time_of).sum::<Option<Duration>>() {
                    Some(time) => {
                        let jobs = weight.saturating_mul(replay.weight);
                        let sample = Sample { replay_on_cpu, ..choice.sample(time, jobs) };
                        commands.push(Command::Sample(sample));
                    }
                    None => spec.route.tuned().restore_untimed(choice.device, weight),
                }
            }
        }
    }
    commands.push(Command::Replayed(waiter, Box::new((replay, range, choices)), result));
}
