//! Resolve: a task with nothing left to wait for moves on to its next stage.

use super::components::{Stage, Tasks, Work};
use super::{Waiter, World};
use crate::message::TaskId;

impl<W: Waiter> World<W> {
    pub(super) fn resolve(&mut self) {
        while let Some(id) = self.unblocked.pop_front() {
            let task = &mut self.tasks[id];
            match (task.stage, task.device) {
                (Stage::Admitted, _) => self.place(id, None),
                (_, None) => self.retire_at_once(id),
                (_, Some(device)) => {
                    task.stage = Stage::Runnable;
                    let runnable = &mut self.queues[device.0].runnable;
                    match task.work {
                        Work::Transfer { .. } | Work::Read { .. } | Work::Write { .. } => {
                            runnable.urgent.push_back(id)
                        }
                        _ => runnable.push_back(id, task.priority),
                    }
                }
            }
        }
    }

    /// Holds a placed task until it is safe to dispatch after `earlier`.
    pub(super) fn follow(&mut self, id: TaskId, earlier: TaskId) {
        let device = self.tasks[id].device;
        match self.tasks.get_mut(earlier) {
            None => {}
            Some(task) if task.device == device => self.wait_for_dispatch(id, earlier),
            Some(task) => {
                task.links.woken_by_finish.push(id);
                self.tasks[id].links.blockers += 1;
            }
        }
    }

    pub(super) fn wait_for_dispatch(&mut self, id: TaskId, earlier: TaskId) {
        if self.tasks[earlier].stage != Stage::Dispatched {
            self.tasks[earlier].links.woken_by_dispatch.push(id);
            self.tasks[id].links.blockers += 1;
        }
    }

    pub(super) fn wake(&mut self, waiting: Tasks) {
        for id in waiting {
            self.tasks[id].links.blockers -= 1;
            self.unblock_if_free(id);
        }
    }

    pub(super) fn unblock_if_free(&mut self, id: TaskId) {
        if self.tasks[id].links.blockers == 0 {
            self.unblocked.push_back(id);
        }
    }
}
