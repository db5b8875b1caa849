//! Observe: what the telemetry learns of each device, and of each task that retires.

use super::components::{Memory, Task, Work};
use super::{Command, Waiter, World};
use crate::message::{Activity, DeviceId, Done, Reading, Span, TensorId};

impl<W: Waiter> World<W> {
    /// All that the scheduler knows of it.
    pub fn reading(&self, device: DeviceId) -> Reading {
        let (queue, memory) = (&self.queues[device.0], self.memory_use(device));
        let cache = &self.caches[device.0].totals;
        Reading {
            lost: queue.health.error().cloned(),
            losses: queue.losses,
            reported: queue.reported,
            owed: Some(queue.in_flight_time).filter(|_| !queue.sent.is_empty()),
            queued: queue.queued,
            backlog: queue.backlog(),
            bytes: memory.bytes,
            memory_limit: queue.room.limit,
            evictions: memory.evictions,
            traffic: queue.traffic,
            cache_hits: cache.hits,
            cache_evictions: cache.evictions,
            ..Reading::default()
        }
    }

    pub(super) fn observe(&mut self, task: &Task<W>, device: DeviceId, done: &Done) {
        if task.doomed.is_some() || (matches!(task.work, Work::Job { .. }) && !self.is_traced) {
            return;
        }
        let activity = match &task.work {
            Work::Job { choice: Some(choice), waiter, .. } => {
                Activity::Job(choice.kernel.clone(), waiter.job_id())
            }
            Work::Fence(_) => return,
            Work::Read { part, .. } => Activity::Download(part.len),
            Work::Write { part, .. } => Activity::Upload(part.len),
            &Work::Transfer { tensor, to: Memory::Host, .. } => {
                Activity::Download(self.whole(tensor).len)
            }
            &Work::Transfer { tensor, .. } => Activity::Upload(self.whole(tensor).len),
            _ => task.kernel().cloned().map_or(Activity::Scratch, Activity::Trial),
        };
        let queue = &mut self.queues[device.0];
        if let (Activity::Upload(bytes) | Activity::Download(bytes), Ok(())) =
            (&activity, &done.result)
        {
            let traffic =
                &mut queue.traffic[usize::from(matches!(activity, Activity::Download(_)))];
            traffic.copies += 1;
            traffic.bytes += *bytes as u64;
        }
        if self.is_traced {
            let copies = |tensors: &[TensorId], memory: Memory| {
                tensors.iter().map(|&tensor| (tensor, memory.device())).collect()
            };
            let (reads, writes) = match task.work {
                Work::Transfer { to, .. } => {
                    let from = if to == Memory::Host { queue.memory } else { Memory::Host };
                    (copies(&task.reads, from), copies(&task.reads, to))
                }
                _ => (copies(&task.reads, queue.memory), copies(&task.writes, queue.memory)),
            };
            let (started, error) = (done.started, done.result.clone().err());
            let time = done.device_time.unwrap_or_default()
                + started.map(|_| done.host_time).unwrap_or_default();
            self.spans += 1;
            let span =
                Span { turn: self.spans, device, activity, started, time, reads, writes, error };
            self.commands.push(Command::Traced(span.into()));
        }
    }
}
