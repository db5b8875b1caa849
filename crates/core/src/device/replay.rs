//! Runs a replay's orders on any device, and turns their reports into one.

use std::collections::VecDeque;

use super::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Done, Order, ReplayOrders, ReplayReport, TaskId};

/// The orders in a batch. A timed job or a trial spoils only its own batch, and a new winner changes
/// only those that it is in.
pub const BATCH: usize = 64;

/// The replays that a device has begun and not yet finished, the oldest first.
#[derive(Default)]
pub struct OpenReplays(VecDeque<OpenReplay>);

struct OpenReplay {
    task: TaskId,
    /// How many of its orders the device has taken.
    started: usize,
    report: ReplayReport,
}

impl OpenReplays {
    /// Gives a device the orders of one task, as [`Device::start`] does with one.
    ///
    /// If memory runs out after the first, the rest are dropped. The error is then returned beside
    /// the report, which says how far the replay got.
    pub fn start(
        &mut self,
        device: &mut dyn Device,
        ReplayOrders { orders, first, total, launcher }: ReplayOrders,
    ) -> Result<(Option<Done>, Option<Error>)> {
        if let Some(slot) = launcher
            && let Some(launcher) = device.capture(&orders)
        {
            let _ = slot.set(launcher);
        }
        let task = orders[0].task;
        let mut open = OpenReplay { task, started: 0, report: ReplayReport::default() };
        let (mut orders, mut refusal) = (orders.into_iter(), None);
        while orders.len() > 0 && refusal.is_none() {
            let place = first + open.started;
            let count = orders.len().min(BATCH - place % BATCH);
            let is_whole =
                place.is_multiple_of(BATCH) && (count == BATCH || place + count == total);
            if is_whole && orders.as_slice()[..count].iter().all(|order| !order.timed) {
                device.begin_batch(place);
            }
            let started =
                orders.by_ref().take(count).try_for_each(|order| open.start(device, order));
            device.end_batch();
            match started {
                Err(error) if error.kind() != ErrorKind::OutOfMemory || open.started == 0 => {
                    return Err(error);
                }
                _ => refusal = started.err(),
            }
        }
        // Two long replays that ended together would leave the device idle until the next came.
        if open.started >= BATCH {
            device.end_replay()?;
        }
        if open.is_finished() {
            return Ok((Some(open.into_done()), refusal));
        }
        self.0.push_back(open);
        Ok((None, refusal))
    }

    /// Takes a device's report of one order. Returns it if it is no part of a replay, and otherwise
    /// the replay's report once that is whole.
    pub fn gather(&mut self, done: Done) -> Option<Done> {
        let Some(open) = self.0.front_mut().filter(|open| open.task == done.task) else {
            return Some(done);
        };
        open.add(done);
        if open.is_finished() { self.0.pop_front().map(OpenReplay::into_done) } else { None }
    }
}

impl OpenReplay {
    fn start(&mut self, device: &mut dyn Device, order: Order) -> Result<()> {
        device.start(order)?.into_iter().for_each(|done| self.add(done));
        self.started += 1;
        Ok(())
    }

    fn add(&mut self, done: Done) {
        if done.result.is_err() || done.device_time.is_some() || done.started.is_some() {
            self.report.notable.push((self.report.ran, done));
        }
        self.report.ran += 1;
    }

    fn is_finished(&self) -> bool {
        self.report.ran == self.started
    }

    fn into_done(self) -> Done {
        Done { replay: Some(self.report.into()), ..Done::untimed(self.task, Ok(())) }
    }
}
