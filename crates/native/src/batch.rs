//! Holds back the runs of a batch, so that the API can enqueue them as one launch.

use std::mem::take;

use kernelyard_core::device::BATCH;
use kernelyard_core::message::{Done, Order, TaskId};
use kernelyard_shader::EncodedRun;

use super::api::{Api, Command};
use super::encode::Encoded;
use super::gpu::{Gpu, Timer};
use super::stream::Step;

/// On the application's stream, so many of a replay's runs go ahead of the others. Its caller often
/// waits for each result, so the device is idle until then.
const HEAD: usize = 12;

pub(crate) struct Batch<A: Api> {
    /// The place of the first run that is held, or of the next order if none is.
    place: usize,
    runs: Vec<(TaskId, EncodedRun<Command<A>>)>,
}

impl<A: Api> Batch<A> {
    pub fn new(place: usize) -> Self {
        Self { place, runs: Vec::with_capacity(BATCH) }
    }
}

impl<A: Api> Gpu<A> {
    /// Holds an order back, if it is in a batch and the host need not read its flags. Otherwise it
    /// enqueues all that is held, so that the order can follow.
    pub(crate) fn hold(&mut self, order: &Order, encoded: Option<&mut Encoded<'_, A>>) -> bool {
        let Some(batch) = &mut self.batch else { return false };
        if let Some(Encoded::Run(run, _)) = encoded
            && (!run.may_set_flags && self.memory.needs_clearing.is_empty() && !order.is_long())
        {
            let (before, after) = (take(&mut run.before), take(&mut run.after));
            let run = EncodedRun { before, work: run.work.clone(), after, may_set_flags: false };
            batch.runs.push((order.task, run));
            if self.joined.is_some() && batch.place + batch.runs.len() == HEAD {
                self.release(0);
            }
            return true;
        }
        self.release(1);
        false
    }

    /// Enqueues the runs that are held. `skipped` orders lie between those and the next.
    pub(crate) fn release(&mut self, skipped: usize) {
        let Some(Batch { place, mut runs }) = self.batch.take() else { return };
        let all = Vec::from_iter(runs.iter().flat_map(|(_, run)| commands(run)));
        // SAFETY: as in `send`, since these are the commands of runs.
        let mut enqueued = unsafe { self.api.enqueue_again(place, &all) };
        for (task, run) in &runs {
            let send = |command| self.send(std::slice::from_ref(command), &mut Timer::Off);
            let result = commands(run).skip(enqueued).try_for_each(send);
            enqueued = enqueued.saturating_sub(commands(run).count());
            if result.is_err() {
                self.record_failure();
            }
            let result = result.map_err(|error| error.at(&self.info.name));
            self.stream.push(Step::Report(Done::untimed(*task, result), None));
        }
        let place = place + runs.drain(..).len() + skipped;
        self.batch = Some(Batch { place, runs });
    }
}

pub(crate) fn commands<A: Api>(run: &EncodedRun<Command<A>>) -> impl Iterator<Item = &Command<A>> {
    run.before.iter().chain(&*run.work).chain(&run.after).filter(|it| !it.is_empty())
}
