//! Running independent orders at once, and reporting them as if they had run one by one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::execute::finish;
use crate::device::Vitals;
use crate::error::Result;
use crate::message::{Done, Order, TensorId};

/// A shorter order is over before another thread has woken.
const WORTH_A_THREAD: Duration = Duration::from_micros(30);

/// For each thread, the orders that are looked at, and the most that run between two looks.
const LOOKED_AT: usize = 16;
const AT_ONCE: usize = 4;

/// A time is true only of an order that runs alone. Where others could have run beside it, it
/// does so for one part in this many of the time.
const SHARED_PER_ALONE: u32 = 10;

pub(super) struct Pending {
    threads: usize,
    /// It is told of each order before that begins, since a kernel changes the only copy of a tensor.
    pub vitals: Arc<Vitals>,
    reported: u64,
    /// In order, each with its result once it has run.
    orders: VecDeque<(Order, Option<Done>)>,
    shared: Duration,
    alone: Duration,
}

impl Pending {
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            vitals: Arc::default(),
            reported: 0,
            orders: VecDeque::new(),
            shared: Duration::ZERO,
            alone: Duration::ZERO,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.orders.is_empty()
    }

    /// Runs an order now, or keeps it in case others come that can run beside it.
    pub fn start(&mut self, order: Order) -> Result<Option<Done>> {
        if self.is_empty() && (is_short(&order) || self.threads == 1) {
            self.reported += 1;
            self.vitals.begin(self.reported)?;
            return Ok(Some(finish(&order, true)));
        }
        self.orders.push_back((order, None));
        Ok(None)
    }

    /// Runs the first order, and any that can run beside it. Returns those that can be reported.
    pub fn advance(&mut self) -> Result<Vec<Done>> {
        let Some((first, _)) = self.orders.front() else { return Ok(Vec::new()) };
        let (mut ready, started) = (self.ready(), Instant::now());
        let wants_time =
            first.timed && ready.len() > 1 && self.alone * SHARED_PER_ALONE <= self.shared;
        if ready.len() == 1 || first.trial || wants_time {
            self.vitals.begin(self.reported + 1)?;
            self.orders[0].1 = Some(finish(first, true));
            self.alone += if wants_time { started.elapsed() } else { Duration::ZERO };
        } else {
            ready.truncate(AT_ONCE * self.threads);
            self.vitals.begin(self.reported + 1 + ready[ready.len() - 1] as u64)?;
            let run = |&index: &usize| {
                let (order, running) = (&self.orders[index].0, &self.vitals.running);
                running.lock().push(order.task);
                let done = finish(order, false);
                running.lock().retain(|task| *task != order.task);
                done
            };
            let results: Vec<_> = ready.par_iter().with_max_len(1).map(run).collect();
            ready
                .into_iter()
                .zip(results)
                .for_each(|(index, done)| self.orders[index].1 = Some(done));
            self.shared += started.elapsed();
        }
        let mut reported = Vec::new();
        while let Some((order, done)) = self.orders.front_mut() {
            // A short job that queued behind a long one needs no look. A trial may never return, so
            // what has ended is reported first.
            let may_run =
                || is_short(order) && !order.trial && self.vitals.begin(self.reported + 1).is_ok();
            let done = done.take().or_else(|| may_run().then(|| finish(order, true)));
            let Some(done) = done else { break };
            reported.push(done);
            self.orders.pop_front();
            self.reported += 1;
        }
        Ok(reported)
    }

    /// The orders that conflict with no earlier one that has yet to run. A trial runs by itself.
    fn ready(&self) -> Vec<usize> {
        let (mut earlier, mut ready) = (Vec::<(TensorId, bool)>::new(), Vec::new());
        let waiting = self.orders.iter().enumerate().filter(|(_, (_, done))| done.is_none());
        for (index, (order, _)) in waiting.take(LOOKED_AT * self.threads) {
            let accesses = order.action.accesses();
            let conflicts = |&(tensor, writes): &(TensorId, bool)| {
                earlier.iter().any(|&(other, written)| other == tensor && (writes || written))
            };
            if (index == 0 || !order.trial) && !accesses.iter().any(conflicts) {
                ready.push(index);
            }
            earlier.extend(accesses);
        }
        ready
    }
}

fn is_short(order: &Order) -> bool {
    order.expected.is_some_and(|time| time < WORTH_A_THREAD)
}
