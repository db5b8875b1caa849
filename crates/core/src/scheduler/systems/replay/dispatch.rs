//! A segment becomes orders.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::message::{Order, ReplayOrders, TaskId};
use crate::route::Chosen;
use crate::scheduler::components::{Device, PendingSample, Segment, Tensors};
use crate::scheduler::event::{Group, JobSpec, Waiter};

/// A timed job keeps a GPU from launching its batch as one. So routine samples come together, in one
/// replay of each such period.
const SAMPLING_PERIOD: Duration = Duration::from_millis(40);

/// A new problem wants all of its jobs timed, and a model has one in each layer. Timing a job on a GPU
/// costs the host more than launching it, so the last of this many stands for the rest of a segment's.
const MAX_SAMPLES_PER_ROUTE: usize = 2;

/// Counts each job on its route, and notes which are to be timed.
///
/// In half of the replays, a group is counted in place of its jobs. So both learn, and the same time
/// does not earn twice for trials.
pub fn count_jobs<W: Waiter>(segment: &mut Segment<W>, device: &mut Device, now: Duration) {
    if segment.replay.weight == 0 {
        return;
    }
    let puts_off = !device.is_host() && now < device.queue.next_sampled_replay;
    if !puts_off && segment.range.end == segment.replay.jobs.len() {
        device.queue.next_sampled_replay = now + SAMPLING_PERIOD;
    }
    let (first, mut samples) = (segment.range.start, Vec::<PendingSample>::new());
    let mut is_counted = vec![false; segment.range.len()];
    let mut count = |spec: &Arc<JobSpec>, choice: &Chosen, jobs: Range<usize>| {
        if std::mem::replace(&mut is_counted[jobs.start], true) {
            return;
        }
        is_counted[jobs.clone()].fill(true);
        if choice.sample_every == 1 && !device.is_host() {
            let mut own = samples.iter_mut().filter(|it| Arc::ptr_eq(&it.spec.route, &spec.route));
            if let Some(last) = own.nth(MAX_SAMPLES_PER_ROUTE - 1) {
                last.weight += 1;
                return;
            }
        }
        if let Some(weight) = spec.route.tuned().count_job(choice, puts_off) {
            samples.push(PendingSample {
                spec: spec.clone(),
                choice: choice.clone(),
                jobs,
                weight,
            });
        }
    };
    // Ids are hashed, since a caller's might all be even.
    if segment.waiter.job_id().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 63 == 0 {
        for Group { spec, jobs } in segment.groups() {
            if let Some(choice) = Chosen::on(device.id, &spec.route.plan())
                && choice.kernel.template().is_unfused()
            {
                count(spec, &choice, jobs.start - first..jobs.end - first);
            }
        }
    }
    for (index, (spec, choice)) in segment.jobs().iter().zip(&segment.choices).enumerate() {
        count(spec, choice, index..index + 1);
    }
    segment.samples = samples;
}

/// The jobs whose inputs are ready when a segment begins, so that a trial can run on them.
pub fn first_jobs<W>(segment: &Segment<W>) -> impl Iterator<Item = &Arc<JobSpec>> {
    let groups = segment.groups().filter(|group| group.jobs.start == segment.range.start);
    let jobs = groups.map(|group| &group.spec).chain(segment.jobs().first());
    jobs.filter(|_| segment.replay.weight > 0)
}

/// An order for each job. While a trace is recorded, all are timed.
pub fn orders<W>(
    task: TaskId,
    segment: &Segment<W>,
    is_traced: bool,
    tensors: &Tensors,
) -> ReplayOrders {
    let order = |(job, choice): (&Arc<JobSpec>, &Chosen)| Order {
        task,
        action: tensors.run_action(&choice.kernel, &job.tensors, &job.scalars),
        timed: is_traced,
        expected: choice.selection.chosen.time,
        trial: false,
        is_only_timed: false,
    };
    let mut orders = Vec::from_iter(segment.jobs().iter().zip(&segment.choices).map(order));
    for index in segment.samples.iter().flat_map(|sample| sample.jobs.clone()) {
        orders[index].timed = true;
    }
    let total = segment.replay.jobs.len();
    let request = segment.replay.capture.as_ref().filter(|request| {
        let is_whole = orders.len() == total && !orders.iter().any(|order| order.timed);
        is_whole && request.choices.set(segment.choices.clone()).is_ok()
    });
    let launcher = request.map(|request| request.launcher.clone());
    ReplayOrders { orders, first: segment.range.start, total, launcher }
}
