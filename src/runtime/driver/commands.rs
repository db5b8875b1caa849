//! Executes the scheduler's commands: it wakes callers, and reports to the selector and the metrics.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::{SchedulerDriver, Waiter};
use crate::error::{Error, Result};
use crate::mailbox::SelectorMessage;
use crate::message::Span;
use crate::route::Chosen;
use crate::runtime::job::{JobReport, JobState, Steps};
use crate::scheduler::{Command, JobSpec};
use crate::telemetry::Outcome;

impl SchedulerDriver {
    /// Records finished jobs in the metrics and in their variants' usage, before their waiters
    /// wake. Consecutive jobs with the same choice and outcome are recorded as one batch.
    pub(super) fn record_finished_jobs(&self, commands: &[Command<Waiter>]) {
        let mut ended = commands
            .iter()
            .filter_map(|command| match command {
                Command::Finish(waiter, job, chosen, result) => {
                    let id = waiter.job_state()?.id;
                    Some((&job.route.problem, chosen.as_deref(), Outcome::of(result), id))
                }
                _ => None,
            })
            .peekable();
        while let Some((problem, choice, outcome, id)) = ended.next() {
            let mut ids: SmallVec<[u64; 64]> = smallvec![id];
            while let Some((.., id)) = ended.next_if(|next| {
                next.2 == outcome && next.1.zip(choice).is_some_and(|(a, b)| std::ptr::eq(a, b))
            }) {
                ids.push(id);
            }
            self.metrics.jobs(problem, choice, outcome, ids.len() as u64);
            if let (Some(choice), Outcome::Done) = (choice, outcome) {
                choice.variant_usage.record_jobs(&mut ids);
            }
        }
    }

    /// Records the jobs of a replay, each choice as one batch.
    fn record_replayed_jobs(
        &self,
        jobs: &[Arc<JobSpec>],
        choices: &[Chosen],
        outcome: Outcome,
        id: u64,
    ) {
        if choices.is_empty() {
            return jobs
                .iter()
                .for_each(|job| self.metrics.jobs(&job.route.problem, None, outcome, 1));
        }
        let mut all = Vec::from_iter(choices.iter().map(|chosen| &**chosen));
        all.sort_unstable_by_key(|&choice| std::ptr::from_ref(choice));
        for batch in all.chunk_by(|&a, &b| std::ptr::eq(a, b)) {
            let choice = batch[0];
            self.metrics.jobs(choice.kernel.problem(), Some(choice), outcome, batch.len() as u64);
            if outcome == Outcome::Done {
                choice.variant_usage.record_jobs(&mut [id]);
            }
        }
    }

    pub(super) fn add_to_trace(&self, span: Span) {
        if let Some(trace) = &mut *self.trace.lock() {
            trace.add(span);
        }
    }

    /// Returns whether the command ends a call, whose permit must then be released.
    pub(super) fn execute(&self, command: Command<Waiter>) -> bool {
        match command {
            Command::Finish(Waiter::Job(job_state, share), _job, chosen, result) => {
                return self.end_job(&job_state, share, chosen.map(JobReport::new), result);
            }
            Command::Finish(Waiter::Step(steps, is_own), _job, chosen, result) => {
                steps.record(is_own, chosen, result);
                return self.end_step(steps);
            }
            Command::Replayed(Waiter::Step(steps, _), ended, result) => {
                let (replay, range, choices) = *ended;
                let (outcome, id) = (Outcome::of(&result), steps.job_state.id);
                self.record_replayed_jobs(&replay.jobs[range], &choices, outcome, id);
                steps.record(true, choices, result);
                return self.end_step(steps);
            }
            Command::Deliver(Waiter::Read(reply), contents) => _ = reply.send(contents),
            Command::Deliver(Waiter::Step(steps, _), written_back) => {
                steps.record(false, None, written_back.map(drop));
                return self.end_step(steps);
            }
            Command::Lent(Waiter::Lend(handover), result) => {
                self.late_failures.settle(&handover, &result)
            }
            Command::Compiled(Waiter::Kernel(reply), kernel) => _ = reply.send(*kernel),
            Command::Written(_waiter, _values) => {}
            Command::Trial(outcome, Some(Waiter::Trial(reply))) => _ = reply.send(*outcome),
            Command::Fenced(Waiter::Fence(reply)) => {
                let _ = reply.send(());
                return false;
            }
            Command::Finish(..)
            | Command::Replayed(..)
            | Command::Deliver(..)
            | Command::Lent(..)
            | Command::Compiled(..)
            | Command::Trial(_, Some(_))
            | Command::Fenced(_) => {
                unreachable!("each waiter comes back as it went")
            }
            Command::Sample(sample) => {
                self.forward_sample(sample);
                return false;
            }
            Command::Trial(outcome, None) => {
                let _ = self.selector.send(SelectorMessage::Trial(outcome));
                return false;
            }
            Command::Hung(device, kernel, why) => {
                let _ = self.selector.send(SelectorMessage::Reject(device, kernel, why));
                return false;
            }
            Command::Traced(span) => {
                self.add_to_trace(*span);
                return false;
            }
            Command::Discard(_memory) => return false,
        }
        true
    }

    /// Ends a call of several steps, if this was the last. Returns as [`Self::end_job`] does.
    fn end_step(&self, steps: Arc<Steps>) -> bool {
        let Some(Steps { job_state, share, outcome }) = Arc::into_inner(steps) else {
            return false;
        };
        let (chosen, result) = outcome.into_inner();
        self.end_job(&job_state, Some(share), JobReport::of_all(chosen), result)
    }

    /// Wakes a job's waiters. Returns whether it was the last to hold its permit.
    fn end_job(
        &self,
        job_state: &JobState,
        share: Option<Arc<()>>,
        report: Option<JobReport>,
        result: Result<()>,
    ) -> bool {
        if let (Some(report), Ok(())) = (&report, &result)
            && let Some((wait, duration)) = job_state.latency()
        {
            self.metrics.latency(report.chosen(), wait, duration);
        }
        if let Some(handover) = &job_state.handover {
            handover.end();
            self.late_failures.settle(handover, &result);
        }
        job_state.end(result.and_then(|()| report.ok_or_else(Error::cancelled)));
        share.is_none_or(|share| Arc::into_inner(share).is_some())
    }
}
